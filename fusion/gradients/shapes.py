"""The gradients of views, reductions, indexing, padding, and of joining and splitting."""

import itertools
from typing import Any

import numpy as np

from numkern.dispatch.fused.assembly import ASSEMBLIES, SLICE_GRAD_ONTO
from numkern.dispatch.fused.copies import REORDER, ReorderSettings
from numkern.dispatch.fused.indexing import CUMSUM, GATHER, SCATTER_ADD, GatherSettings, ScatterSettings
from numkern.dispatch.fused.library import PROD
from numkern.dispatch.fused.reductions import COUNT, MAX, MEAN, MIN, SUM, ReduceSettings
from numkern.dispatch.ops.pieces import CONCAT, SPLIT, ConcatSettings
from numkern.fusion.gradients.rules import Forward, Partial, apply, gradient_of, wide
from numkern.fusion.graph import views
from numkern.fusion.graph.assembly import assembled
from numkern.fusion.graph.nodes import constant
from numkern.fusion.graph.views import BROADCAST, IDENTITY, RESHAPE, SLICE, STOP_GRADIENT, TRANSPOSE
from numkern.fusion.tracing.tracer import Tracer


@gradient_of(IDENTITY, BROADCAST, REORDER)
def _passing(f: Forward) -> list[Any]:
    return [f.dy]


@gradient_of(RESHAPE)
def _reshape(f: Forward) -> list[Any]:
    return [f.dy.reshape(f.inputs[0].shape)]


@gradient_of(TRANSPOSE)
def _transpose(f: Forward) -> list[Any]:
    return [f.dy.transpose(np.argsort(f.settings))]


@gradient_of(SLICE)
def _slice(f: Forward) -> list[Any]:
    return [Partial(f.settings, f.dy.value)]


def _count(dy: Tracer, shape: tuple[int, ...], axes: tuple[int, ...], dtype: np.dtype) -> Any:
    """The last of several axes holds features, whose number seldom changes. As a constant, that fuses further."""
    if len(shape) > 1 and axes == (len(shape) - 1,):
        return shape[-1]
    summed = Tracer(dy.tracing, views.broadcast_to(constant(np.zeros((), dtype)), shape))
    return apply(COUNT, [summed], ReduceSettings(axes, dtype))


def spread(dy: Tracer, shape: tuple[int, ...], axes: tuple[int, ...], *, mean: bool) -> Any:
    """The gradient of a sum or a mean over these axes."""
    if mean and all(shape[axis] for axis in axes):
        dtype = np.finfo(np.promote_types(dy.dtype, np.float32)).dtype  # float16 ends at 65504
        dy = (dy.astype(np.promote_types(dy.dtype, dtype)) / _count(dy, shape, axes, dtype)).astype(dy.dtype)
    return np.broadcast_to(dy.reshape([1 if axis in axes else size for axis, size in enumerate(shape)]), shape)


@gradient_of(SUM, MEAN)
def _sum(f: Forward) -> list[Any]:
    return [spread(f.dy, f.inputs[0].shape, f.settings.axes, mean=f.node.op is MEAN)]


@gradient_of(MAX, MIN)
def _extreme(f: Forward) -> list[Any]:
    """Ties share the gradient. A NaN takes it all."""
    (x,), axes = f.inputs, f.settings.axes
    wins: Any = (x == np.expand_dims(f.y, axes)) | (x != x)
    dy = wide(np.expand_dims(f.dy, axes))  # type: ignore[arg-type]
    return [np.where(wins, dy / wins.sum(axes, dy.dtype, keepdims=True), 0)]


@gradient_of(PROD)
def _prod(f: Forward) -> list[Any]:
    """The product of the others. Beside a zero, dividing would not give it."""
    x, axes = wide(f.inputs[0]).conj(), f.settings.axis
    is_zero: Any = x == 0
    factors: Any = np.where(is_zero, 1, x)
    others = np.where(
        is_zero.sum(axes, np.float32, keepdims=True) > is_zero, 0, factors.prod(axes, keepdims=True) / factors
    )
    return [np.expand_dims(f.dy, axes) * others]


@gradient_of(*ASSEMBLIES)
def _assembly(f: Forward) -> list[Any]:
    shape, parts, adds = f.settings
    pieces = [Tracer(f.dy.tracing, views.sliced(f.dy.value, part)) for part in parts]
    if len(f.inputs) == len(parts) or adds:
        return [f.dy] * (len(f.inputs) - len(parts)) + pieces
    # They are copied out first, so that the base's gradient can be cleared in place however many assignments there are.
    copies = [apply(REORDER, [piece], ReorderSettings(tuple(range(len(shape))))) for piece in pieces]
    zero = constant(np.zeros((), f.dy.dtype))
    return [
        Tracer(f.dy.tracing, assembled(SLICE_GRAD_ONTO, shape, [(part, zero) for part in parts], f.dy.value)),
        *copies,
    ]


@gradient_of(SCATTER_ADD)
def _scatter_add(f: Forward) -> list[Any]:
    return [apply(GATHER, (f.dy, f.inputs[1]), GatherSettings(f.settings.axis, checked=False)), None]


@gradient_of(GATHER)
def _gather(f: Forward) -> list[Any]:
    """It checks the indices too, since the gather is dropped if nothing reads it."""
    (x, indices), (axis, checked) = f.inputs, f.settings
    return [apply(SCATTER_ADD, (wide(f.dy), indices), ScatterSettings(axis, x.shape[axis], checked)), None]


@gradient_of(CUMSUM)
def _cumsum(f: Forward) -> list[Any]:
    backwards = (*[slice(None)] * f.settings.axis, slice(None, None, -1))
    return [f.dy[backwards].cumsum(f.settings.axis)[backwards]]


@gradient_of(STOP_GRADIENT)
def _stopping(f: Forward) -> list[Any]:
    return [None]


@gradient_of(CONCAT)
def _concat(f: Forward) -> list[Any]:
    axis = f.settings.axis % f.y.ndim
    ends = itertools.accumulate((piece.shape[axis] for piece in f.inputs), initial=0)
    return [f.dy[*[slice(None)] * axis, first:end] for first, end in itertools.pairwise(ends)]


@gradient_of(SPLIT)
def _split(f: Forward) -> list[Any]:
    trace = f.y.tracing
    zero = Tracer(trace, trace.capture(np.zeros((), f.y.dtype)))
    pieces: list[Any] = [
        np.broadcast_to(zero, y.shape) if dy is None else dy for y, dy in zip(f.results, f.cotangents, strict=True)
    ]
    return [apply(CONCAT, pieces, ConcatSettings(f.settings.axis))]
