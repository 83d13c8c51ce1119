"""The gradients of convolutions, and of dense and block-sparse matrix products."""

import math
from typing import Any

import numpy as np

from numkern.dispatch.ops.conv import (
    CONV,
    CONV_GRAD_INPUT,
    CONV_GRAD_WEIGHT,
    CONV_TRANSPOSE,
    ConvSettings,
    InputGradSettings,
    WeightGradSettings,
)
from numkern.dispatch.ops.conv_geometry import transposing
from numkern.dispatch.ops.gemm import GEMM, LINEAR
from numkern.dispatch.ops.pointwise import NoSettings
from numkern.dispatch.ops.rules import broadcast_shapes, layout_of
from numkern.dispatch.ops.sparse import BLOCK_GEMV, BLOCK_GER, GerSettings
from numkern.fusion.gradients.pointwise import behind_activation
from numkern.fusion.gradients.rules import Forward, apply, gradient_of, zeros
from numkern.fusion.tracing.tracer import Tracer


def _scaled(gradient: Tracer, alpha: complex) -> Tracer:
    return gradient if alpha == 1 else gradient * (alpha.conjugate() if alpha.imag else alpha.real)


def _bias_gradient(dy: Tracer, layout: str | None) -> Tracer:
    channel = layout_of(dy.shape, layout).channel
    return dy.sum(tuple(axis for axis in range(dy.ndim) if axis != channel))


@gradient_of(CONV)
def _conv(f: Forward) -> list[Any]:
    (x, w, b), (geometry, activation, alpha, _) = f.inputs, f.settings
    dy = behind_activation(activation, f.dy, f.y)
    dx = apply(CONV_GRAD_INPUT, (dy, w), InputGradSettings(geometry, x.shape, 1, 0))
    dw = apply(CONV_GRAD_WEIGHT, (dy, x), WeightGradSettings(geometry, w.shape, 1, 0))
    db = None if b is None else _bias_gradient(dy, geometry.layout).reshape(b.shape)
    return [_scaled(dx, alpha), _scaled(dw, alpha), db]


@gradient_of(CONV_TRANSPOSE)
def _conv_transpose(f: Forward) -> list[Any]:
    (x, w, b), (geometry, output_padding, output_size, activation) = f.inputs, f.settings
    dy = behind_activation(activation, f.dy, f.y)
    at = transposing(x.shape, w.shape, geometry, output_padding, output_size)
    padding = tuple((axis.before, axis.overhang) for axis in at.axes[-len(at.layout.spatial) :])
    geometry = geometry._replace(padding=padding)
    # A result beyond its natural size has room for more windows than x has elements.
    dx = apply(CONV, (dy, w.conj(), None), ConvSettings(geometry, None, 1, 0))
    whole = x if dx.shape == x.shape else np.pad(x, [(0, a - b) for a, b in zip(dx.shape, x.shape, strict=True)])
    dw = apply(CONV_GRAD_WEIGHT, (whole, dy), WeightGradSettings(geometry, w.shape, 1, 0))
    db = None if b is None else _bias_gradient(dy, geometry.layout).reshape(b.shape)
    return [dx[*map(slice, x.shape)], dw.conj(), db]


def _rows(stack: Tracer) -> Tracer:
    return stack.reshape(math.prod(stack.shape[:-1]), stack.shape[-1])


@gradient_of(GEMM)
def _gemm(f: Forward) -> list[Any]:
    a, b, _ = f.inputs
    gated = behind_activation(f.settings.activation, f.dy, f.y)
    left, right = a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None]
    dy = gated.reshape(*broadcast_shapes(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1])
    da = dy @ right.conj().mT
    db = _rows(left).conj().T @ _rows(dy) if right.ndim == 2 else left.conj().mT @ dy
    return [_scaled(da, f.settings.alpha), _scaled(db if b.ndim > 1 else db[:, 0], f.settings.alpha), gated]


@gradient_of(LINEAR)
def _linear(f: Forward) -> list[Any]:
    x, w, _ = f.inputs
    gated = behind_activation(f.settings.activation, f.dy, f.y)
    dy, matrix = (gated, w) if w.ndim == 2 else (gated[..., None], w[None])
    return [dy @ matrix.conj(), (_rows(dy).T @ _rows(x).conj()).reshape(w.shape), gated]


def _zeros_like(array: Tracer) -> Tracer:
    return Tracer(array.tracing, zeros(array.value.type))


def _through_blocks(like: Tracer, w: Any, h: Tracer, in_idx: Tracer, out_idx: Tracer) -> Tracer:
    return apply(BLOCK_GEMV, (_zeros_like(like), w, h, in_idx, out_idx), NoSettings())


@gradient_of(BLOCK_GEMV)
def _block_gemv(f: Forward) -> list[Any]:
    _, w, h, in_idx, out_idx = f.inputs
    dw = apply(BLOCK_GER, (_zeros_like(w), h, f.dy, in_idx, out_idx), GerSettings(1.0))
    return [f.dy, dw, _through_blocks(h, w.transpose(1, 0, 3, 2), f.dy, out_idx, in_idx), None, None]


@gradient_of(BLOCK_GER)
def _block_ger(f: Forward) -> list[Any]:
    _, x, y, x_idx, y_idx = f.inputs
    dx, dy = _through_blocks(x, f.dy.transpose(1, 0, 3, 2), y, y_idx, x_idx), _through_blocks(y, f.dy, x, x_idx, y_idx)
    return [f.dy, _scaled(dx, f.settings.alpha), _scaled(dy, f.settings.alpha), None, None]
