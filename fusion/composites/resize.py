"""Resizing, as a weighted sum of looked-up pixels along one axis after the other."""

import functools
from typing import Any

import numpy as np

from numkern.dispatch.ops.resize import RESAMPLE, RESIZE, ResampleSettings
from numkern.dispatch.registry import Op
from numkern.fusion.composites.composite import Array, body_of
from numkern.fusion.gradients.rules import Forward, apply, gradient_of
from numkern.fusion.graph import indexing
from numkern.fusion.tracing.tracer import Tracer, on_device
from numkern.kernels.core.sizes import pinned, replaced
from numkern.kernels.core.specs import Spec
from numkern.kernels.resize.problem import Taps


def _along(x: Array, axis: int, taps: Taps) -> Array:
    """Outputs with fewer taps than the others are filled up with some of weight 0."""
    places = taps.starts[:-1] + np.arange(np.diff(taps.starts).max())[:, None]
    is_real = places < taps.starts[1:]
    sources, weights = (np.where(is_real, each.take(places, mode="clip"), 0) for each in (taps.sources, taps.weights))
    terms: Array = Tracer(x.tracing, indexing.take(x.value, on_device(x.tracing, sources).value, axis, checked=False))
    factors = on_device(x.tracing, weights.astype(x.dtype).reshape(*weights.shape, *[1] * (x.ndim - 1 - axis)))
    terms = terms if (weights == 1).all() else np.where(factors == 0, 0, terms * factors)
    return terms.sum(axis) if len(places) > 1 else terms.squeeze(axis)


def _resized(op: Op, x: Array, settings: Any) -> Array:
    problem = replaced(op.rule(Spec.dense(x.shape, x.dtype), None, settings).problem, pinned)
    for stretch in problem.stretches:
        x = _along(x, stretch.axis, problem.taps(stretch))
    return x


for _op in (RESIZE, RESAMPLE):
    body_of(_op)(functools.partial(_resized, _op))


@gradient_of(RESIZE, RESAMPLE)
def _resize_gradient(f: Forward) -> list[Any]:
    _, _, stretches, mode, align_corners, transposed = f.problem
    return [apply(RESAMPLE, [f.dy], ResampleSettings(stretches, mode, align_corners, not transposed))]
