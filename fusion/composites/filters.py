"""Image filters, as padding and then a fold of shifted views or a convolution.

The values come from sums in float64, in SciPy's order. The gradients need no such care, and come from convolutions.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NoReturn

import numpy as np

from numkern.dispatch.ops.conv import CONV, ConvSettings
from numkern.dispatch.ops.conv_geometry import GeometrySettings
from numkern.dispatch.ops.filters import FILTER, RANK_FILTER, FilterSettings
from numkern.fusion.composites.composite import Array, AsGiven, body_of, gradient_by_body
from numkern.fusion.gradients.rules import Forward, apply, gradient_of
from numkern.fusion.graph.nodes import refusal
from numkern.fusion.tracing.tracer import on_device
from numkern.kernels.core.padding import NUMPY_MODES
from numkern.kernels.core.specs import Spec, quietly, working_dtype
from numkern.kernels.filters.precision import (
    Rounding,
    has_long_values,
    lanes_of,
    lifts_of,
    rounding_of,
    share_of,
    terms_of,
)
from numkern.kernels.filters.problem import CONSTANT, Filter, Stage

_VALID = ConvSettings(GeometrySettings(1, 0, "zeros", 1, 1, False, None), None, 1, 0)
_MOST_VIEWS = 256  # a longer sum would take too long to compile


@quietly
def _padded(x: Array, stage: Stage, cval: float) -> Array:
    for mode in dict.fromkeys(side.mode for side in stage.sides):
        own = {side.axis: (side.before, side.after) for side in stage.sides if side.mode == mode}
        more = {"constant_values": x.dtype.type(cval)} if mode == CONSTANT else {}
        x = np.pad(x, [own.get(axis, (0, 0)) for axis in range(x.ndim)], NUMPY_MODES.get(mode, mode), **more)  # type: ignore[call-overload]
    return x


def _shifted(x: Array, axes: Sequence[int], shape: Sequence[int], tap: Sequence[int]) -> Array:
    """What that tap of a window of that shape sees."""
    parts = {axis: slice(i, x.shape[axis] - taps + 1 + i) for axis, taps, i in zip(axes, shape, tap, strict=True)}
    return x[*(parts.get(axis, slice(None)) for axis in range(x.ndim))]


def _correlated(x: Array, axes: Sequence[int], w: Array) -> Array:
    if not axes:
        return x * w
    if len(axes) > 3:
        planes = (_correlated(_shifted(x, axes[:1], w.shape[:1], [i]), axes[1:], w[i]) for i in range(len(w)))
        return functools.reduce(np.add, planes)
    last = range(-len(axes), 0)
    images = np.moveaxis(x, axes, last)
    stack, sizes = images.shape[: last[0]], images.shape[last[0] :]
    y = apply(CONV, [images.reshape(math.prod(stack), 1, *sizes), w[None, None], None], _VALID)
    return np.moveaxis(y.reshape(*stack, *y.shape[2:]), last, axes)


def _wrapped(x: Array, rounding: Rounding) -> Array:
    least, period = float(rounding.least), float(rounding.period)
    return x - period * np.floor((x - least) / period) if period else x


def _axes(stage: Stage) -> list[int]:
    return [side.axis for side in stage.sides]


def _views(stage: Stage, x: Array) -> list[Array]:
    """What each tap that counts sees."""
    return [_shifted(x, _axes(stage), stage.shape, tap) for tap in np.argwhere(stage.mask()).tolist()]


def _rounded(x: Array, rounding: Rounding) -> Array:
    """A mean has been divided already."""
    if rounding.to_single:
        return x.astype(np.float32).astype(x.dtype)
    if rounding.tolerance:
        x = np.where(abs(x - np.rint(x)) <= abs(x) * rounding.tolerance, np.rint(x), x)
    return _wrapped(np.trunc(x), rounding) if rounding.truncates else x


def _box_extreme(stage: Stage, x: Array, fold: np.ufunc) -> Array:
    """Windows double in length."""
    done = 1
    while step := min(done, stage.terms - done):
        x, done = fold(*(_shifted(x, _axes(stage), [step + 1], [tap]) for tap in (0, step))), done + step
    return x


def _extreme(problem: Filter, stage: Stage, x: Array) -> Array:
    fold = np.maximum if stage.kind == "max" else np.minimum
    if stage.is_box:
        return _box_extreme(stage, x, fold)
    terms = _views(stage, x)
    if stage.numbers:
        heights, wrapping = lifts_of(problem, stage, x.dtype)
        terms = [term + height for term, height in zip(terms, heights.tolist(), strict=True)]
        if wrapping.period:  # an infinite cval does not wrap
            terms[1:] = [np.where(np.isfinite(term), _wrapped(term, wrapping), term) for term in terms[1:]]
    return functools.reduce(fold, terms)


def _mean(problem: Filter, stage: Stage, x: Array) -> Array:
    """Sums of 1, 2, 4 and more taps make up the window's."""
    axes, share, parts, done = _axes(stage), share_of(stage), [], 0
    sums = x * share
    for length in (1 << bit for bit in range(stage.terms.bit_length())):
        if length > 1:
            sums = np.add(*(_shifted(sums, axes, [length // 2 + 1], [tap]) for tap in (0, length // 2)))
        if stage.terms & length:
            parts.append(_shifted(sums, axes, [stage.terms - length + 1], [done]))
            done += length
    mean = functools.reduce(np.add, parts) / (stage.terms * share)
    if has_long_values(problem):  # the sums were rounded, so a flat region may have left its level
        return np.clip(mean, _box_extreme(stage, x, np.minimum), _box_extreme(stage, x, np.maximum))
    return mean


def _weights_of(stage: Stage, x: Array, weights: Array) -> Array:
    if weights is not None:
        return weights.astype(x.dtype).reshape(stage.shape)
    values = np.zeros(stage.shape, x.dtype)
    values[stage.mask()] = 1 / stage.terms if stage.kind == "mean" else stage.values()
    return on_device(x.tracing, values)


def _correlated_past_zeros(x: Array, axes: Sequence[int], w: Array) -> Array:
    """A weight of 0 must not meet a NaN or an infinity. So those are counted apart, and the infinities' signs too."""
    is_finite = np.isfinite(x)
    count = _correlated((~is_finite).astype(x.dtype), axes, (w != 0).astype(x.dtype))
    signs = _correlated(np.where(np.isinf(x), np.sign(x), 0), axes, np.sign(w))
    special = np.where(abs(signs) > count - 0.5, np.copysign(np.inf, signs), np.nan)
    return np.where(count > 0.5, special, _correlated(np.where(is_finite, x, 0), axes, w))


def _in_order(stage: Stage, x: Array) -> Array:
    views, weights = _views(stage, x), stage.values().tolist()
    symmetry, order = terms_of(stage)
    if not views:
        return np.zeros_like(_shifted(x, _axes(stage), stage.shape, [0] * len(stage.sides)))
    if not symmetry:
        return functools.reduce(np.add, (views[tap] * weights[tap] for tap in order))
    middle = len(views) // 2
    total = views[middle] * weights[middle]
    for tap in range(middle):  # two halves cannot overflow
        total = total + (views[tap] * 0.5 + views[-1 - tap] * (0.5 * symmetry)) * (2 * weights[tap])
    return total


def _careful_sum(problem: Filter, stage: Stage, x: Array, weights: Array) -> Array:
    if stage.kind == "mean":
        return _mean(problem, stage, x)
    if weights is None and stage.terms <= _MOST_VIEWS:
        return _in_order(stage, x)
    has_holes = not stage.is_line if weights is not None else stage.footprint is not None
    return (_correlated_past_zeros if has_holes else _correlated)(x, _axes(stage), _weights_of(stage, x, weights))


def _quick_sum(problem: Filter, stage: Stage, x: Array, weights: Array) -> Array:
    return _in_order(stage, x) if stage.footprint else _correlated(x, _axes(stage), _weights_of(stage, x, weights))


def _problem(x: Array, settings: FilterSettings) -> Filter:
    return Filter(Spec.dense(x.shape, x.dtype), Spec.dense(x.shape, settings.dtype), settings.stages, settings.cval)


def _through_stages(problem: Filter, x: Array, weights: Array, summed: Callable[..., Array]) -> Array:
    for stage in problem.stages:
        x = _padded(x, stage, problem.cval)
        x = summed(problem, stage, x, weights) if stage.is_sum else _extreme(problem, stage, x)
        x = _rounded(x, rounding_of(problem, stage, x.dtype))
    return x


@body_of(FILTER)
def _filter(x: AsGiven, weights: AsGiven, settings: FilterSettings) -> Array:
    problem, dtype = _problem(x, settings), settings.dtype
    lanes = np.dtype(np.float64) if problem.stages[0].is_sum else lanes_of(problem)
    x = _through_stages(problem, x.astype(lanes), weights, _careful_sum)
    if lanes.kind == "f" and dtype.kind != "f":  # a GPU would saturate where a CPU wraps
        x = np.where(x >= 2.0**63, x - 2.0**64, x).astype(np.int64)
    if dtype.kind == "b":
        return x.astype(np.uint8)
    return x


def _quick_filter(x: AsGiven, weights: AsGiven, settings: FilterSettings) -> Array:
    lanes = working_dtype(np.promote_types(x.dtype, settings.dtype))
    return _through_stages(_problem(x, settings), x.astype(lanes), weights, _quick_sum)


FILTER.gradient = functools.partial(gradient_by_body, _quick_filter)


@gradient_of(RANK_FILTER)
def _rank_gradient(f: Forward) -> NoReturn:
    raise refusal("a median, rank or percentile filter has no gradient; put nk.stop_gradient around its input")
