"""Slices of a padded array, one for each tap of a sliding window."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from numkern.kernels.problems import Axis


def padded(x: np.ndarray, axes: Sequence[Axis], **how: Any) -> np.ndarray:
    return np.pad(x, [(0, 0)] * (x.ndim - len(axes)) + [(axis.before, axis.overhang) for axis in axes], **how)


def each_tap(x: np.ndarray, axes: Sequence[Axis]) -> Iterator[tuple[tuple[int, ...], np.ndarray]]:
    """Each tap's index, and what it reads for every output."""
    for tap in np.ndindex(*(axis.taps for axis in axes)):
        index: list[Any] = [...]
        for position, axis in zip(tap, axes, strict=True):
            start = position * axis.dilation
            index.append(slice(start, start + axis.outputs * axis.stride, axis.stride))
        yield tap, x[tuple(index)]
