"""Medians and other ranks."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from numkern.kernels.filters.problem import Stage
from numkern.ndimage import _arguments as read
from numkern.ndimage._arguments import Array, Ints, Output
from numkern.ndimage._morphology import Window, maximum_filter, minimum_filter
from numkern.ndimage._recipes import with_recipes
from numkern.ndimage._running import filtered, target_of


def _mask(window: Window, axes: int) -> np.ndarray:
    if window.footprint is not None:
        return read.on_host("footprint", window.footprint, bool)
    if window.size is None:
        raise RuntimeError("give a size or a footprint")
    sizes = list(map(operator.index, read.each_axis("size", window.size, axes)))
    read.check_taps(math.prod(sizes))
    return np.broadcast_to(True, sizes)


def _ranked(rank_among: Callable[[int], int], input: Any, window: Window, cval: float, output: Output) -> Array:
    read.note_ignored(window.size, window.footprint)
    x = read.image(input, real=True)
    axes = read.axes_of(window.axes, x.ndim)
    mask = _mask(window, len(axes))
    count = np.count_nonzero(mask)
    if not count:
        raise RuntimeError("the window has no taps, but needs at least one")
    if not -count <= (rank := rank_among(int(count))) < count:
        raise RuntimeError(f"the rank is {rank}, but the window has only {count} taps")
    rank %= int(count)
    if rank in (0, count - 1) and mask.ndim == len(axes):
        origins, modes = (
            read.by_axis("origin", window.origin, axes, x),
            dict(zip(axes, read.each_axis("mode", window.mode, len(axes)), strict=True)),
        )
        mode = window.mode if isinstance(window.mode, str) else [modes[axis] for axis in sorted(axes)]
        extreme = maximum_filter if rank else minimum_filter
        return extreme(x, None, mask, output, mode, cval, [origins[axis] for axis in sorted(axes)], axes=sorted(axes))
    sides = read.window("footprint", mask.shape, x, axes, window.origin, window.mode)
    cval = read.stored(cval, x.dtype) if x.ndim > 1 else cval
    footprint = None if count == mask.size else mask.tobytes()
    return filtered(x, [Stage("rank", sides, footprint, rank=rank)], cval, target_of(output, x))


@with_recipes
def median_filter(
    input: ArrayLike,
    size: Ints | None = None,
    footprint: ArrayLike | None = None,
    output: Output = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
) -> Array:
    """The median of each window, or NaN if it holds one. Of an even number of values, the upper of the middle two."""
    return _ranked(lambda count: count // 2, input, Window(size, footprint, None, origin, mode, axes), cval, output)


@with_recipes
def rank_filter(
    input: ArrayLike,
    rank: int,
    size: Ints | None = None,
    footprint: ArrayLike | None = None,
    output: Output = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
) -> Array:
    """The value of that rank in each window, or NaN if it holds one. 0 is the least, and -1 the greatest."""
    return _ranked(
        lambda _: operator.index(rank), input, Window(size, footprint, None, origin, mode, axes), cval, output
    )


@with_recipes
def percentile_filter(
    input: ArrayLike,
    percentile: float,
    size: Ints | None = None,
    footprint: ArrayLike | None = None,
    output: Output = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
) -> Array:
    """The value at that percentile of each window, or NaN if it holds one. A negative one counts back from 100."""
    if not -100 <= percentile <= 100:
        raise RuntimeError(f"percentile is {percentile}, but must be from -100 to 100")

    def rank_among(count: int) -> int:
        return min(int(float(count) * (percentile + 100.0 if percentile < 0 else percentile) / 100), count - 1)

    return _ranked(rank_among, input, Window(size, footprint, None, origin, mode, axes), cval, output)
