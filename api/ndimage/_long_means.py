"""The mean of a window that is far longer than its axis, in a time and memory that do not grow with the window."""

from collections.abc import Callable

import numpy as np

from numkern.kernels.core.specs import quietly
from numkern.kernels.filters.folding import clipped, period_of
from numkern.kernels.filters.problem import CONSTANT, Side
from numkern.ndimage._arguments import Array

Mean = Callable[[Array, Side], Array]  # of a short window, in float64


def _parts(x: Array, side: Side, cval: float, mean: Mean) -> tuple[Array, list[tuple[int, Array]]]:
    """The mean of the window's middle, and for each other part its number of taps and its one mean for the line."""
    size = x.shape[side.axis]
    first, last = ((*[slice(None)] * side.axis, end) for end in (slice(1), slice(size - 1, size)))
    if period := period_of(side, size):
        before, after = side.before % period, side.after % period
        middle = side._replace(taps=before + after + 1, before=before, after=after)
        whole = mean(x, side._replace(taps=period, before=period // 2, after=(period - 1) // 2))
        return mean(x, middle), [(side.taps - middle.taps, whole[first].copy())]
    middle = clipped(side, size)
    ends = [cval if side.mode == CONSTANT else x[end].astype(np.float64) for end in (first, last)]
    counts = side.before - middle.before, side.after - middle.after
    return mean(x, middle), [(count, end) for count, end in zip(counts, ends, strict=True) if count]


@quietly
def long_mean(x: Array, side: Side, cval: float, mean: Mean) -> Array:
    """In float64. It adds the parts' differences, so that a flat line keeps its level."""
    middle, others = _parts(x, side, cval, mean)
    _, base = max(others, key=lambda part: part[0])
    parts = [(side.taps - sum(count for count, _ in others), middle), *others]
    level = base + sum((part - base) * (count / side.taps) for count, part in parts if part is not base)
    # The difference of two infinities, or of two huge values, is of no use.
    return np.where(np.isfinite(level), level, sum(part * (count / side.taps) for count, part in parts))
