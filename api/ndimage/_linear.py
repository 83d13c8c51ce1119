"""Correlation, convolution and smoothing."""

import functools
import math
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from numkern import _arguments as check
from numkern.dispatch.arrays import StandIn, as_array
from numkern.kernels.filters.folding import folded_line
from numkern.kernels.filters.problem import Side, Stage
from numkern.ndimage import _arguments as read
from numkern.ndimage._arguments import Array, Ints, Modes, Output
from numkern.ndimage._recipes import with_recipes
from numkern.ndimage._running import Target, filtered, imag, joined, real, target_of

_LEAST_SIGMA = 1e-15
_LONGEST_CACHED = 4096  # of a Gaussian's radii
_STRETCH = 1 << 16  # of its weights, whose powers are held at once


def line(x: Array, axis: int, weights: ArrayLike, mode: str) -> Stage:
    weights = np.asarray(weights, np.float64)
    return folded_line(read.side(axis, len(weights), 0, mode), weights, x.shape)


def _operands(input: Any, weights: Any, cval: complex) -> tuple[Array, Array]:
    x = read.image(input)
    w: Array = weights if isinstance(weights, StandIn) else as_array("weights", weights)
    if w.dtype.kind == "c" and x.dtype.kind != "c" and isinstance(check.number("cval", cval), complex):
        raise ValueError(f"cval is {cval}, but must be real since the input is")
    return x, w


def _weighted(x: Array, w: Array, stage: Stage, cval: complex, target: Target) -> Array:
    """With w as it is: neither flipped nor conjugated."""

    def one_part(part: Callable[[Any], Any], to: Target) -> Array:
        def product(of_x: Callable[[Any], Any], of_w: Callable[[Any], Any], to: Target) -> Array:
            return _weighted(of_x(x), of_w(w), stage, of_x(cval), to)

        if x.dtype.kind != "c":
            return product(real, part, to)
        first, second = (
            product(real, part, Target(to.dtype)),
            product(imag, imag if part is real else real, Target(to.dtype)),
        )
        return to.holding(first - second if part is real else first + second)

    if w.dtype.kind == "c":
        return joined(x, [stage], target, one_part)
    if isinstance(w, np.ndarray):
        return filtered(x, [stage.with_weights(w)], cval, target)
    return filtered(x, [stage], cval, target, w)


def _applied(x: Array, w: Array, sides: tuple[Side, ...], how: str, cval: complex, output: Output) -> Array:
    target = target_of(output, x, is_complex=w.dtype.kind == "c")
    w = (
        w[..., *[slice(None, None, -1)] * w.ndim]
        if how.startswith("convolve")
        else w.conj()
        if w.dtype.kind == "c"
        else w
    )
    stage = Stage("sum", sides, is_line=how.endswith("1d"))
    return _weighted(x, w, stage, check.number("cval", read.known("cval", cval)), target)


def _along_all(
    how: str, input: Any, weights: Any, output: Output, mode: str, cval: complex, origin: Ints, axes: Ints | None
) -> Array:
    x, w = _operands(input, weights, cval)
    sides = read.window("weights", w.shape, x, axes, origin, mode, flipped=how == "convolve")
    return _applied(x, w, sides, how, cval, output)


def _along_one(
    how: str, input: Any, weights: Any, axis: int, output: Output, mode: str, cval: complex, origin: int
) -> Array:
    x, w = _operands(input, weights, cval)
    if w.ndim != 1:
        raise RuntimeError(f"weights has shape {w.shape}, but must have one axis")
    side = read.side(read.axis_of(axis, x), len(w), origin, mode, flipped=how == "convolve1d")
    return _applied(x, w, (side,), how, cval, output)


def correlate(
    input: ArrayLike,
    weights: ArrayLike,
    output: Output = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
) -> Array:
    """The sum of each window times the weights, which are conjugated if complex. Those that are 0 are left out."""
    return _along_all("correlate", input, weights, output, mode, cval, origin, axes)


def convolve(
    input: ArrayLike,
    weights: ArrayLike,
    output: Output = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
) -> Array:
    """The sum of each window times the flipped weights. Those that are 0 are left out."""
    return _along_all("convolve", input, weights, output, mode, cval, origin, axes)


def correlate1d(
    input: ArrayLike,
    weights: ArrayLike,
    axis: int = -1,
    output: Output = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
) -> Array:
    """`correlate` along one axis."""
    return _along_one("correlate1d", input, weights, axis, output, mode, cval, origin)


def convolve1d(
    input: ArrayLike,
    weights: ArrayLike,
    axis: int = -1,
    output: Output = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
) -> Array:
    """`convolve` along one axis."""
    return _along_one("convolve1d", input, weights, axis, output, mode, cval, origin)


def _gaussian(x: Array, axis: int, sigma: float, order: int, mode: str, truncate: float, radius: int | None) -> Stage:
    sigma = float(read.known("sigma", sigma))
    if not math.isfinite(sigma):
        raise ValueError(f"sigma is {sigma}, but must be finite")
    radius = int(truncate * sigma + 0.5) if radius is None else radius
    if not isinstance(radius, numbers.Integral) or radius < 0:
        raise ValueError(f"the radius is {radius} for sigma {sigma}, but must be a nonnegative integer")
    if sigma == 0:
        raise ZeroDivisionError("sigma is 0, but must be positive")
    if order < 0:
        raise ValueError(f"order is {order}, but must not be negative")
    read.check_taps(2 * int(radius) + 1)
    bell = _short_bell if radius <= _LONGEST_CACHED else _bell
    return line(x, axis, bell(sigma, operator.index(order), int(radius)), mode)


def _bell(sigma: float, order: int, radius: int) -> np.ndarray:
    """A Gaussian's derivative, flipped as a convolution needs. Each operation rounds as SciPy's does."""
    variance = sigma * sigma
    bell = np.arange(-radius, radius + 1.0)  # it may be long, so the next steps work in place
    bell *= bell
    bell *= -0.5 / variance
    np.exp(bell, out=bell)
    bell /= bell.sum()
    if order:
        # The derivative of p(x) times the bell is p'(x) - x p(x) / variance times the bell.
        powers = np.arange(order + 1)
        derivative = np.eye(order + 1, k=1) * powers - np.eye(order + 1, k=-1) / variance
        coefficients = np.eye(order + 1)[0]
        for _ in range(order):
            coefficients = derivative @ coefficients
        for first in range(0, len(bell), _STRETCH):
            part = bell[first : first + _STRETCH]
            part *= np.vander(np.arange(len(part), dtype=float) + (first - radius), order + 1, True) @ coefficients
    return bell[::-1]


_short_bell = functools.lru_cache(16)(_bell)


def gaussians(
    x: Array, axes: Sequence[int], sigma: Any, order: Ints, mode: Modes, truncate: float = 4.0, radius: Any = None
) -> list[Stage]:
    named = {"sigma": sigma, "order": order, "mode": mode, "radius": radius}
    each = zip(axes, *(read.each_axis(name, value, len(axes)) for name, value in named.items()), strict=True)
    return [
        _gaussian(x, axis, sigma, order, mode, truncate, radius)
        for axis, sigma, order, mode, radius in each
        if not sigma <= _LEAST_SIGMA
    ]


@with_recipes
def gaussian_filter(
    input: ArrayLike,
    sigma: float | Sequence[float],
    order: Ints = 0,
    output: Output = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | Sequence[int | None] | None = None,
    axes: Ints | None = None,
) -> Array:
    """A Gaussian blur, or with `order` a derivative of one. An axis whose `sigma` is 0 is left alone.

    The window ends `radius` places from its centre, or else after `truncate` standard deviations.
    """
    x = read.image(input)
    return filtered(
        x, gaussians(x, read.axes_of(axes, x.ndim), sigma, order, mode, truncate, radius), cval, target_of(output, x)
    )


@with_recipes
def gaussian_filter1d(
    input: ArrayLike,
    sigma: float,
    axis: int = -1,
    order: int = 0,
    output: Output = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | None = None,
) -> Array:
    """`gaussian_filter` along one axis."""
    x = read.image(input)
    return filtered(
        x, [_gaussian(x, read.axis_of(axis, x), sigma, order, mode, truncate, radius)], cval, target_of(output, x)
    )


def boxes(
    kind: str, axes: Sequence[int], size: Any, origin: Ints, mode: Modes, *, flipped: bool = False
) -> list[Stage]:
    named = {"size": size, "origin": origin, "mode": mode}
    each = zip(axes, *(read.each_axis(name, value, len(axes)) for name, value in named.items()), strict=True)
    return [
        Stage(kind, (read.side(axis, int(size), origin, mode, flipped=flipped),))
        for axis, size, origin, mode in each
        if size > 1
    ]


def box_along(
    kind: str, input: Any, size: int, axis: int, output: Output, mode: str, cval: complex, origin: int
) -> Array:
    x = read.image(input, real=kind != "mean")
    side = read.side(read.axis_of(axis, x), size, origin, mode)
    return filtered(x, [Stage(kind, (side,))], cval, target_of(output, x))


@with_recipes
def uniform_filter(
    input: ArrayLike,
    size: Ints = 3,
    output: Output = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
) -> Array:
    """The mean of each window. A large one takes no more arithmetic than a small one."""
    x = read.image(input)
    return filtered(x, boxes("mean", read.axes_of(axes, x.ndim), size, origin, mode), cval, target_of(output, x))


@with_recipes
def uniform_filter1d(
    input: ArrayLike,
    size: int,
    axis: int = -1,
    output: Output = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
) -> Array:
    """`uniform_filter` along one axis."""
    return box_along("mean", input, size, axis, output, mode, cval, origin)
