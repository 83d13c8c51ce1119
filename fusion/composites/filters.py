"""Image filters, as padding and then a convolution or a fold of shifted views."""

import functools
import math
from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from numkern.dispatch.ops.conv import CONV, ConvSettings
from numkern.dispatch.ops.conv_geometry import GeometrySettings
from numkern.dispatch.ops.filters import FILTER, RANK_FILTER, FilterSettings
from numkern.fusion.composites.composite import Array, AsGiven, body_of
from numkern.fusion.gradients.rules import Forward, apply, gradient_of
from numkern.fusion.graph.nodes import refusal
from numkern.fusion.tracing.tracer import on_device
from numkern.kernels.core.padding import NUMPY_MODES
from numkern.kernels.core.specs import Spec, working_dtype
from numkern.kernels.filters.precision import Rounding, lanes_of, lifts_of, rounding_of, share_of
from numkern.kernels.filters.problem import CONSTANT, Filter, Stage

_VALID = ConvSettings(GeometrySettings(1, 0, "zeros", 1, 1, False, None), None, 1, 0)


def _padded(x: Array, stage: Stage, cval: float) -> Array:
    for mode in dict.fromkeys(side.mode for side in stage.sides):
        own = {side.axis: (side.before, side.after) for side in stage.sides if side.mode == mode}
        more = {"constant_values": cval} if mode == CONSTANT else {}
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


def _extreme(problem: Filter, stage: Stage, x: Array) -> Array:
    axes, fold = [side.axis for side in stage.sides], np.maximum if stage.kind == "max" else np.minimum
    if stage.is_box:  # windows double in length
        done = 1
        while step := min(done, stage.terms - done):
            x, done = fold(*(_shifted(x, axes, [step + 1], [tap]) for tap in (0, step))), done + step
        return x
    terms = [_shifted(x, axes, stage.shape, tap) for tap in np.argwhere(stage.mask()).tolist()]
    if stage.numbers:
        heights, wrapping = lifts_of(problem, stage)
        terms = [term + height for term, height in zip(terms, heights.tolist(), strict=True)]
        terms[1:] = [_wrapped(term, wrapping) for term in terms[1:]]
    return functools.reduce(fold, terms)


def _sum(stage: Stage, x: Array, weights: Array) -> Array:
    axes = [side.axis for side in stage.sides]
    if weights is not None:
        return _correlated(x, axes, weights.astype(x.dtype).reshape(stage.shape))
    if stage.footprint:  # a weight of 0 must not meet a NaN
        taps = zip(np.argwhere(stage.mask()).tolist(), stage.values().tolist(), strict=True)
        terms = [_shifted(x, axes, stage.shape, tap) * weight for tap, weight in taps]
        return (
            functools.reduce(np.add, terms) if terms else np.zeros_like(_shifted(x, axes, stage.shape, [0] * len(axes)))
        )
    values = np.full(stage.shape, share_of(stage)) if stage.kind == "mean" else stage.values().reshape(stage.shape)
    return _correlated(x, axes, on_device(x.tracing, values.astype(x.dtype)))


@body_of(FILTER, differentiable=True)
def _filter(x: AsGiven, weights: AsGiven, settings: FilterSettings) -> Array:
    stages, cval, dtype = settings
    problem = Filter(Spec.dense(x.shape, x.dtype), Spec.dense(x.shape, dtype), stages, cval)
    lanes = lanes_of(problem)
    if stages[0].kind in ("sum", "mean"):  # the nudge of float32 sums holds only for the CPU kernel's order
        lanes = np.promote_types(lanes, working_dtype(dtype) if dtype.kind == "f" else np.float64)
    x = x.astype(lanes)
    for stage in stages:
        x, rounding = _padded(x, stage, cval), rounding_of(problem, stage, lanes)
        x = _sum(stage, x, weights) if stage.kind in ("sum", "mean") else _extreme(problem, stage, x)
        x = x * rounding.scale if rounding.scale != 1 else x
        x = _wrapped(np.trunc(x), rounding) if rounding.truncates else x
    if lanes.kind == "f" and dtype.kind != "f":  # a GPU would saturate where a CPU wraps
        x = np.where(x >= 2.0**63, x - 2.0**64, x).astype(np.int64)
    if dtype.kind == "b":
        return x.astype(np.uint8)
    return x


@gradient_of(RANK_FILTER)
def _rank_gradient(f: Forward) -> NoReturn:
    raise refusal("a median, rank or percentile filter has no gradient; put nk.stop_gradient around its input")
