"""Slopes and curvatures. In an unsigned dtype the negative ones wrap around, so pass `output=np.float32`."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from numkern.fusion.tracing.tracer import Tracer
from numkern.ndimage import _arguments as read
from numkern.ndimage._arguments import Array, Ints, Modes, Output
from numkern.ndimage._blocks import combined, summed, total
from numkern.ndimage._linear import gaussians, line
from numkern.ndimage._recipes import with_recipes
from numkern.ndimage._running import filtered, target_of


def _slope(smoothing: list[int], input: Any, axis: int, output: Output, mode: Modes, cval: complex) -> Array:
    x = read.image(input)
    axis, modes = read.axis_of(axis, x), read.each_axis("mode", mode, x.ndim)
    across = [line(x, other, smoothing, modes[other]) for other in range(x.ndim) if other != axis]
    return filtered(x, [line(x, axis, [-1, 0, 1], modes[axis]), *across], cval, target_of(output, x))


@with_recipes
def sobel(
    input: ArrayLike, axis: int = -1, output: Output = None, mode: Modes = "reflect", cval: complex = 0.0
) -> Array:
    """The difference `[-1, 0, 1]` along one axis, smoothed by `[1, 2, 1]` along the others."""
    return _slope([1, 2, 1], input, axis, output, mode, cval)


@with_recipes
def prewitt(
    input: ArrayLike, axis: int = -1, output: Output = None, mode: Modes = "reflect", cval: complex = 0.0
) -> Array:
    """The difference `[-1, 0, 1]` along one axis, smoothed by `[1, 1, 1]` along the others."""
    return _slope([1, 1, 1], input, axis, output, mode, cval)


def _length(terms: Iterator[Array]) -> Array:
    square = total(term * term for term in terms)
    if isinstance(square, Tracer) and square.dtype.kind == "f":  # or else a flat region's gradient would be NaN
        return np.where(square == 0, 0, np.sqrt(np.where(square == 0, 1, square)))
    return np.sqrt(square)


def _with_modes(x: Array, axes: Ints | None, mode: Modes) -> list[tuple[int, str]]:
    chosen = read.axes_of(axes, x.ndim)
    return list(zip(chosen, read.each_axis("mode", mode, len(chosen)), strict=True))


@with_recipes
def laplace(
    input: ArrayLike, output: Output = None, mode: Modes = "reflect", cval: complex = 0.0, *, axes: Ints | None = None
) -> Array:
    """The sum of the second differences `[1, -2, 1]` along the axes."""
    x = read.image(input)
    terms = [[line(x, axis, [1, -2, 1], own)] for axis, own in _with_modes(x, axes, mode)]
    return summed(x, terms, cval, target_of(output, x))


def _derivatives(x: Array, order: int, sigma: Any, axes: Ints | None, mode: Modes, more: dict[str, Any]) -> list[Any]:
    """One along each axis. That axis's mode holds for all its stages."""
    if unknown := more.keys() - {"truncate", "radius"}:
        raise TypeError(f"{min(unknown)!r} is no argument of this function, or of gaussian_filter")
    every = range(x.ndim)
    return [
        gaussians(x, every, sigma, [order * (i == axis) for i in every], own, **more)
        for axis, own in _with_modes(x, axes, mode)
    ]


@with_recipes
def gaussian_laplace(
    input: ArrayLike,
    sigma: float | Sequence[float],
    output: Output = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    *,
    axes: Ints | None = None,
    **kwargs: Any,
) -> Array:
    """The sum of a Gaussian blur's second derivatives. `truncate` and `radius` are as for `gaussian_filter`."""
    x = read.image(input)
    chosen = read.axes_of(axes, x.ndim)
    sigmas = read.by_axis("sigma", sigma, chosen, x)
    terms = _derivatives(x, 2, [sigmas.get(axis, 0) for axis in range(x.ndim)], chosen, mode, kwargs)
    return summed(x, terms, cval, target_of(output, x))


def gaussian_gradient_magnitude(
    input: ArrayLike,
    sigma: float | Sequence[float],
    output: Output = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    *,
    axes: Ints | None = None,
    **kwargs: Any,
) -> Array:
    """The length of a Gaussian blur's gradient along `axes`. `sigma`, `truncate` and `radius` are for all axes."""
    x = read.image(input)
    return combined(x, _derivatives(x, 1, sigma, axes, mode, kwargs), _length, cval, target_of(output, x))
