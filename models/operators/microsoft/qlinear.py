"""The operators between statically quantised values. Most are a float operator between two conversions."""

from collections.abc import Callable
from typing import Any

import numpy as np

import numkern as nk
from numkern.onnx.operators import reductions, windows
from numkern.onnx.operators.checks import check_shape
from numkern.onnx.operators.microsoft.table import Count, Flag, contributed
from numkern.onnx.operators.quantised import dequantised, matmul_integer, qlinear_conv, quantised, requantised
from numkern.onnx.operators.shapes import concatenated
from numkern.onnx.operators.straight_through import to_floats
from numkern.onnx.operators.table import Array, filled, with_attributes_of


def _check_single(scale: Array, zero: Array) -> None:
    check_shape("a scale", scale, (), (1,))
    check_shape("a zero point", zero, (), (1,))


def _floats(x: Array, scale: Array, zero: Array) -> Array:
    _check_single(scale, zero)
    return dequantised(x, scale, zero)


def _steps(y: Array, scale: Array, zero: Array, like: Array) -> Array:
    """Without a zero point, they have the input's dtype."""
    _check_single(scale, zero)
    return quantised(y, scale, filled(like, ()) if zero is None else zero)


def _in_layout(function: Callable[[Array], Array], x: Array, channels_last: int) -> Array:
    return np.moveaxis(function(np.moveaxis(x, -1, 1)), 1, -1) if channels_last else function(x)


@contributed("QuantizeLinear")
def _quantize(x: Array, scale: Array, zero: Array = None, *, axis: int = 1) -> Array:
    return quantised(x, scale, zero, axis=axis)


@contributed("DequantizeLinear")
def _dequantize(x: Array, scale: Array, zero: Array = None, *, axis: int = 1) -> Array:
    return dequantised(x, scale, zero, axis=axis)


def _binary(function: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    def between(
        a: Array,
        a_scale: Array,
        a_zero: Array = None,
        b: Array = ...,
        b_scale: Array = ...,
        b_zero: Array = None,
        scale: Array = ...,
        zero: Array = None,
    ) -> Array:
        return _steps(function(_floats(a, a_scale, a_zero), _floats(b, b_scale, b_zero)), scale, zero, a)

    return between


contributed("QLinearAdd")(_binary(np.add))
contributed("QLinearMul")(_binary(np.multiply))


def _unary(name: str) -> Callable[[Callable[..., Array]], None]:
    """Enters a function of floats, whose keywords are the attributes."""

    def enter(function: Callable[..., Array]) -> None:
        @contributed(name)
        @with_attributes_of(function)
        def between(
            x: Array, x_scale: Array, x_zero: Array = None, scale: Array = ..., zero: Array = None, **attributes: Any
        ) -> Array:
            return _steps(function(_floats(x, x_scale, x_zero), **attributes), scale, zero, x)

    return enter


@_unary("QLinearSigmoid")
def _sigmoid(x: Array) -> Array:
    return nk.sigmoid(x)


@_unary("QLinearLeakyRelu")
def _leaky_relu(x: Array, *, alpha: float = 0.01) -> Array:
    return nk.relu(x, alpha)


@_unary("QLinearSoftmax")
def _softmax(x: Array, *, opset: Count, axis: int = -1) -> Array:
    return reductions.normalised(nk.softmax, x, axis=axis, opset=opset)


@_unary("QLinearReduceMean")
def _mean(x: Array, *, axes: list[int], keepdims: Flag) -> Array:
    return reductions.reduced(reductions.REDUCTIONS["ReduceMean"], x, axes, keepdims=keepdims)


@_unary("QLinearGlobalAveragePool")
def _global_average_pool(x: Array, *, channels_last: Flag = 0) -> Array:
    return _in_layout(lambda maps: windows.globally("mean", maps), x, channels_last)


@_unary("QLinearAveragePool")
@with_attributes_of(windows.average_pool)
def _average_pool(x: Array, *, channels_last: Flag = 0, **geometry: Any) -> Array:
    return _in_layout(lambda maps: windows.average_pool(maps, **geometry), x, channels_last)


@contributed("NhwcMaxPool")
@with_attributes_of(windows.max_pool)
def _max_pool(x: Array, **geometry: Any) -> Array:
    return _in_layout(lambda maps: windows.max_pool(maps, **geometry), x, True)


@contributed("QLinearConv")
@with_attributes_of(qlinear_conv)
def _conv(
    x: Array,
    x_scale: Array,
    x_zero: Array,
    w: Array,
    w_scale: Array,
    w_zero: Array,
    scale: Array,
    zero: Array,
    b: Array = None,
    *,
    channels_last: Flag = 0,
    **geometry: Any,
) -> Array:
    others = x_scale, x_zero, w, w_scale, w_zero, scale, zero, b
    return _in_layout(lambda maps: qlinear_conv(maps, *others, **geometry), x, channels_last)


@contributed("QLinearConcat")
def _concat(scale: Array, zero: Array, *triples: Array, axis: int) -> Array:
    if not triples or len(triples) % 3:
        raise ValueError("each of its tensors must come with a scale and a zero point")
    parts = [_steps(_floats(*triples[i : i + 3]), scale, zero, zero) for i in range(0, len(triples), 3)]
    return concatenated(*parts, axis=axis)


@contributed("QLinearWhere")
def _where(
    condition: Array,
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array,
    scale: Array,
    zero: Array,
) -> Array:
    return _steps(np.where(condition, _floats(a, a_scale, a_zero), _floats(b, b_scale, b_zero)), scale, zero, a)


@contributed("QGemm")
def _gemm(
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array = None,
    c: Array = None,
    scale: Array = None,
    zero: Array = None,
    *,
    alpha: float = 1.0,
    transA: Flag = 0,
    transB: Flag = 0,
) -> Array:
    """Without a scale for its result, that stays in float32."""
    _check_single(a_scale, a_zero)
    sums = to_floats(matmul_integer(a.T if transA else a, b.T if transB else b, a_zero, b_zero), np.float64)
    sums = sums if c is None else sums + np.broadcast_to(to_floats(c, np.float64), sums.shape)
    factor = alpha * a_scale * b_scale
    if scale is None:
        return sums.astype(np.float32) * factor
    _check_single(scale, zero)
    return requantised(sums, factor / scale, filled(a, ()) if zero is None else zero)
