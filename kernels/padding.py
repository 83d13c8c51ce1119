"""Which inputs the padding repeats, and the transpose of padding."""

from typing import Any

import numpy as np

from numkern.kernels.problems import Axis


def at_end(*index: Any) -> tuple[Any, ...]:
    """An index for an array's last axes."""
    return (..., *index)


def source_indices(axis: Axis, mode: str, indices: np.ndarray) -> np.ndarray:
    """The inputs that stand at these indices of the padded axis, for any mode but "zeros"."""
    if mode == "replicate" or axis.size == 1:
        return np.clip(indices, 0, axis.size - 1)
    if mode == "circular":
        return indices % axis.size
    period, mirror = (2 * axis.size - 2,) * 2 if mode == "reflect" else (2 * axis.size, 2 * axis.size - 1)
    return np.minimum(indices % period, mirror - indices % period)


def fold_axis(padded: np.ndarray, position: int, axis: Axis, mode: str) -> np.ndarray:
    """Add an axis's padding, in place, to the inputs that it repeats. Return the view without it."""
    rows = np.moveaxis(padded, position, 0)
    inside = rows[axis.before : axis.before + axis.size]
    if mode != "zeros":
        outside = np.r_[-axis.before : 0, axis.size : len(rows) - axis.before]
        for index, source in zip(outside, source_indices(axis, mode, outside), strict=True):
            inside[source] += rows[axis.before + index]
    return np.moveaxis(inside, 0, position)
