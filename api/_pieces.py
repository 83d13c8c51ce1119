"""Joining and splitting arrays."""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from numkern import _arguments as check
from numkern.dispatch.call import dispatch
from numkern.dispatch.ops.pieces import CONCAT, MOST_PIECES, SPLIT, ConcatSettings, SplitSettings


def concat(arrays: Iterable[ArrayLike], axis: int) -> np.ndarray:
    """The arrays one after the other along an axis, in the first one's memory order."""
    if not isinstance(arrays, Iterable):
        raise TypeError(f"arrays is a {type(arrays).__name__}, but must be a list of arrays")
    pieces = tuple(itertools.islice(arrays, MOST_PIECES + 1))
    if len(pieces) > MOST_PIECES:
        raise ValueError(f"arrays holds more than {MOST_PIECES} arrays, which is the most that can be joined at once")
    if not pieces:
        raise ValueError("arrays is empty, but must hold at least one array")
    names = tuple(f"arrays[{i}]" for i in range(len(pieces)))
    return dispatch(CONCAT, check.arrays(names, pieces), ConcatSettings(check.integer("axis", axis)))


def split(x: ArrayLike, sizes: int | Sequence[int], axis: int) -> tuple[np.ndarray, ...]:
    """New arrays with those lengths along an axis. An int is the length of each, but the last may be shorter."""
    settings = SplitSettings(check.per_axis("sizes", sizes, most=MOST_PIECES), check.integer("axis", axis))
    return dispatch(SPLIT, check.arrays(SPLIT.arrays, (x,)), settings)
