"""Which values are to go where."""

import itertools
from typing import NamedTuple

import numpy as np

from numkern.kernels.core.slabs import first_where
from numkern.kernels.core.specs import Spec

Part = tuple[range, ...]  # of an array, along each of its axes


class Pieces(NamedTuple):
    """Arrays that lie one after the other along an axis of a whole."""

    whole: Spec
    pieces: tuple[Spec, ...]
    axis: int

    def places(self) -> list[tuple[slice, ...]]:
        """The index of each piece in the whole."""
        ends = itertools.accumulate((piece.shape[self.axis] for piece in self.pieces), initial=0)
        return [(slice(None),) * self.axis + (slice(first, end),) for first, end in itertools.pairwise(ends)]


class Gather(NamedTuple):
    """y[..., j] = x[..., indices[..., j]]. A negative index counts from the end, and one out of range is clipped."""

    x: Spec  # (*lines, n)
    indices: Spec  # int64, broadcast to y's shape
    y: Spec  # (*lines, m)
    checked: bool = False  # so that an index out of range raises instead


def check_indices(size: int, indices: np.ndarray) -> None:
    if indices.size and (wrong := first_where(indices, lambda some: (some < -size) | (some >= size))) is not None:
        raise IndexError(f"index {wrong} is out of bounds for an axis of size {size}")


class ScatterAdd(NamedTuple):
    """y = 0, and then y[..., indices[..., j]] += x[..., j] for one j after the other. It is `Gather`'s transpose."""

    x: Spec  # (*lines, m)
    indices: Spec
    y: Spec  # (*lines, n)


class Scan(NamedTuple):
    """y[..., j] = y[..., j - 1] + x[..., j]"""

    x: Spec
    y: Spec


class Assembly(NamedTuple):
    """y starts as `base`, or else as zeros. Each piece in turn then replaces its part of y, or is added to it."""

    y: Spec
    base: Spec | None
    pieces: tuple[Spec, ...]
    parts: tuple[Part, ...]
    adds: bool
