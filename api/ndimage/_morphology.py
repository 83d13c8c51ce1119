"""Minima and maxima, and the grey morphology that is made of them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from numkern.kernels.filters.problem import Stage
from numkern.ndimage import _arguments as read
from numkern.ndimage._arguments import Array, Ints, Modes, Output
from numkern.ndimage._blocks import chained
from numkern.ndimage._linear import box_along, boxes
from numkern.ndimage._recipes import with_recipes
from numkern.ndimage._running import target_of


class Window(NamedTuple):
    size: Any
    footprint: Any
    structure: Any
    origin: Ints
    mode: Modes
    axes: Ints | None


def _stages(kind: str, x: Array, window: Window, flipped: bool) -> list[Stage]:
    size, footprint, structure, origin, mode, axes = window
    if footprint is None and structure is None:
        if size is None:
            raise RuntimeError("give a size or a footprint")
        return boxes(kind, read.axes_of(axes, x.ndim), size, origin, mode, flipped=flipped)
    heights: Any = None if structure is None else read.on_host("structure", structure, np.float64)
    mask = np.ones(heights.shape, bool) if footprint is None else read.on_host("footprint", footprint, bool)
    if heights is not None and heights.shape != mask.shape:
        raise RuntimeError(f"structure has shape {heights.shape}, but must have the footprint's, {mask.shape}")
    if heights is not None and x.dtype.kind != "f":  # a height of minus infinity never wins
        mask = mask & (heights != -np.inf)
        if not np.isfinite(heights[mask]).all():
            raise ValueError(f"structure holds NaN or infinity, which the input's dtype, {x.dtype}, cannot")
    if not mask.any():
        raise ValueError("the footprint has no taps, but needs at least one that is true")
    if heights is None and mask.all():
        return boxes(kind, read.axes_of(axes, x.ndim), mask.shape, origin, mode, flipped=flipped)
    sides = read.window("footprint", mask.shape, x, axes, origin, mode, flipped=flipped)
    numbers = None if heights is None else (heights[mask][::-1] if flipped else -heights[mask]).tobytes()
    return [Stage(kind, sides, (np.flip(mask) if flipped else mask).tobytes(), numbers)]


def _extremes(kinds: Sequence[str], input: Any, window: Window, cval: float, output: Output) -> Array:
    """The kind "dilation" is a maximum whose window is flipped."""
    read.note_ignored(window.size, window.footprint)
    x = read.image(input, real=True)
    chain = [_stages("min" if kind == "min" else "max", x, window, kind == "dilation") for kind in kinds]
    has_footprint = any(stage.footprint for stage in chain[0])
    return chained(x, chain, read.stored(cval, x.dtype) if has_footprint else cval, target_of(output, x))


def _morphed(kinds: Sequence[str], input: Any, window: Window, cval: float, output: Output) -> Array:
    if all(each is None for each in window[:3]):
        raise ValueError("give a size, a footprint or a structure")
    return _extremes(kinds, input, window, cval, output)


@with_recipes
def minimum_filter(
    input: ArrayLike,
    size: Ints | None = None,
    footprint: ArrayLike | None = None,
    output: Output = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
) -> Array:
    """The minimum of each window, or NaN if it holds one. A large box takes no more arithmetic than a small one."""
    return _extremes(["min"], input, Window(size, footprint, None, origin, mode, axes), cval, output)


@with_recipes
def minimum_filter1d(
    input: ArrayLike,
    size: int,
    axis: int = -1,
    output: Output = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: int = 0,
) -> Array:
    """`minimum_filter` along one axis."""
    return box_along("min", input, size, axis, output, mode, cval, origin)


@with_recipes
def maximum_filter(
    input: ArrayLike,
    size: Ints | None = None,
    footprint: ArrayLike | None = None,
    output: Output = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
) -> Array:
    """The maximum of each window, or NaN if it holds one. A large box takes no more arithmetic than a small one."""
    return _extremes(["max"], input, Window(size, footprint, None, origin, mode, axes), cval, output)


@with_recipes
def maximum_filter1d(
    input: ArrayLike,
    size: int,
    axis: int = -1,
    output: Output = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: int = 0,
) -> Array:
    """`maximum_filter` along one axis."""
    return box_along("max", input, size, axis, output, mode, cval, origin)


@with_recipes
def grey_erosion(
    input: ArrayLike,
    size: Ints | None = None,
    footprint: ArrayLike | None = None,
    structure: ArrayLike | None = None,
    output: Output = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
) -> Array:
    """The minimum of each window, after `structure` has been taken from it."""
    return _morphed(["min"], input, Window(size, footprint, structure, origin, mode, axes), cval, output)


@with_recipes
def grey_dilation(
    input: ArrayLike,
    size: Ints | None = None,
    footprint: ArrayLike | None = None,
    structure: ArrayLike | None = None,
    output: Output = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
) -> Array:
    """The maximum of each flipped window, after `structure` has been added to it."""
    return _morphed(["dilation"], input, Window(size, footprint, structure, origin, mode, axes), cval, output)


def grey_opening(
    input: ArrayLike,
    size: Ints | None = None,
    footprint: ArrayLike | None = None,
    structure: ArrayLike | None = None,
    output: Output = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
) -> Array:
    """An erosion and then a dilation, which removes bright spots that are smaller than the window."""
    return _morphed(["min", "dilation"], input, Window(size, footprint, structure, origin, mode, axes), cval, output)


def grey_closing(
    input: ArrayLike,
    size: Ints | None = None,
    footprint: ArrayLike | None = None,
    structure: ArrayLike | None = None,
    output: Output = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
) -> Array:
    """A dilation and then an erosion, which fills dark spots that are smaller than the window."""
    return _morphed(["dilation", "min"], input, Window(size, footprint, structure, origin, mode, axes), cval, output)
