"""Layer, RMS, group and instance norm."""

import functools
from typing import Any

import numpy as np

from numkern.dispatch.ops.sample_norm import GROUP_NORM, INSTANCE_NORM, LAYER_NORM, NORM_GRAD, RMS_NORM
from numkern.dispatch.registry import Op
from numkern.fusion.composites.composite import Array, body_of, stop_gradient
from numkern.fusion.gradients.rules import Forward, apply, gradient_of
from numkern.kernels.core.specs import Spec
from numkern.kernels.norm.problem import Sets


def moments(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array, Array]:
    """x less its mean, that mean and the biased variance. A mean far from zero costs the others no digits."""
    estimate = stop_gradient(x.mean(axes, keepdims=True))  # the results do not depend on it
    near = x - estimate
    off = near.mean(axes, keepdims=True)
    var = np.maximum((near * near).mean(axes, keepdims=True) - off * off, 0)
    return near - off, np.where(np.isfinite(estimate), estimate + off, estimate), var


def _grouped(x: Array, sets: Sets) -> tuple[Array, tuple[int, ...], list[int]]:
    """x with an axis for its groups, the axes that a set spans, and the shape in which scale goes with it."""
    shape = [size if axis in sets.along else 1 for axis, size in enumerate(x.shape)]
    if not sets.groups:
        return x, sets.along, shape
    (channel,), batch = sets.along, sets.batch
    shape[channel : channel + 1] = split = [sets.groups, x.shape[channel] // sets.groups]
    kept = (channel, None if batch is None else batch + (batch > channel))
    axes = tuple(axis for axis in range(x.ndim + 1) if axis not in kept)
    return x.reshape(*x.shape[:channel], *split, *x.shape[channel + 1 :]), axes, shape


def _standardised(x: Array, axes: tuple[int, ...], sets: Sets) -> tuple[Array, Array]:
    """And the factor that it took."""
    centred, _, var = moments(x, axes) if sets.centred else (x, None, (x * x).mean(axes, keepdims=True))
    inverse = 1 / np.sqrt(var + sets.eps)
    return centred * inverse, inverse


def _sets_of(op: Op, x: Array, settings: Any) -> Sets:
    return op.rule(Spec.dense(x.shape, x.dtype), *[None] * len(op.arrays), settings).problem.sets


def _normalised(op: Op, x: Array, scale: Array, shift: Array, settings: Any) -> Array:
    """Ba, Kiros and Hinton (2016); Ulyanov and others (2016); Wu and He (2018); Zhang and Sennrich (2019)."""
    sets = _sets_of(op, x, settings)
    grouped, axes, shape = _grouped(x, sets)
    y = _standardised(grouped, axes, sets)[0]
    y = y if scale is None else y * scale.reshape(shape)
    return (y if shift is None else y + shift.reshape(shape)).reshape(x.shape)


for _op in (LAYER_NORM, GROUP_NORM, INSTANCE_NORM):
    body_of(_op)(functools.partial(_normalised, _op))
body_of(RMS_NORM)(lambda x, scale, settings: _normalised(RMS_NORM, x, scale, None, settings))


@body_of(NORM_GRAD, differentiable=True)
def _norm_grad(dy: Array, x: Array, scale: Array, sets: Sets) -> tuple[Array, ...]:
    grouped, axes, shape = _grouped(x, sets)
    (normal, inverse), dy = _standardised(grouped, axes, sets), dy.reshape(grouped.shape)
    change = dy if scale is None else dy * scale.reshape(shape)
    dx = change - normal * (change * normal).mean(axes, keepdims=True)
    dx = dx - change.mean(axes, keepdims=True) if sets.centred else dx
    others = tuple(axis for axis in range(x.ndim) if axis not in sets.along)
    return (dx * inverse).reshape(x.shape), (dy * normal).reshape(x.shape).sum(others), dy.reshape(x.shape).sum(others)


@gradient_of(LAYER_NORM, RMS_NORM, GROUP_NORM, INSTANCE_NORM)
def _norm_gradient(f: Forward) -> list[Any]:
    """The statistics are taken again, while each set is in the cache."""
    return apply(NORM_GRAD, (f.dy, *f.inputs[:2]), f.problem.sets)[: len(f.inputs)]
