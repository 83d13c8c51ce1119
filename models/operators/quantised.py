"""Quantised values. Their products run in float64, where they are exact."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

import numkern as nk
from numkern.onnx.operators.straight_through import rounded, to_floats, to_integers
from numkern.onnx.operators.table import (
    Array,
    dtype_of,
    filled,
    floating,
    like,
    operator,
    positions,
    wide,
    with_attributes_of,
)
from numkern.onnx.operators.windows import conv


def _spread(factor: Array, x: Array, axis: int, block_size: int = 0) -> Array:
    """A scale or a zero point, so that it broadcasts against x."""
    if factor.size == 1 and not block_size:
        return factor.reshape(())
    axis = normalize_axis_index(axis, x.ndim)
    if not block_size:
        return factor.reshape(-1, *[1] * (x.ndim - 1 - axis))
    return factor.take(positions(x, x.shape[axis]) // block_size, axis)


def _saturated(values: Array, dtype: np.dtype) -> Array:
    return to_integers(np.clip(values, float(np.iinfo(dtype).min), float(np.iinfo(dtype).max)), dtype)


@operator("QuantizeLinear")
def quantised(
    x: Array,
    scale: Array,
    zero: Array = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Array:
    dtype = zero.dtype if zero is not None else dtype_of(output_dtype) if output_dtype else np.dtype(np.uint8)
    real = dtype_of(precision) if precision else floating(scale).dtype
    steps = wide(rounded((to_floats(x, real) / _spread(scale, x, axis, block_size).astype(real)).astype(real)))
    return _saturated(steps if zero is None else steps + like(_spread(zero, x, axis, block_size), steps), dtype)


@operator("DequantizeLinear")
def dequantised(
    x: Array, scale: Array, zero: Array = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Array:
    steps = to_floats(x, np.float32)
    if zero is not None:
        steps = steps - _spread(zero, x, axis, block_size).astype(np.float32)
    return (steps * _spread(scale, x, axis, block_size)).astype(dtype_of(output_dtype) if output_dtype else scale.dtype)


@operator("DynamicQuantizeLinear")
def dynamically_quantised(x: Array) -> tuple[Array, Array, Array]:
    """The range counts as a constant in the gradient."""
    values = nk.stop_gradient(x) if x.size else filled(x, ())
    low, high = np.minimum(values.min(), 0), np.maximum(values.max(), 0)
    scale = np.where(high == low, 1, (high - low) / 255)
    zero = _saturated(np.rint(0 - low / scale), np.dtype(np.uint8))
    return quantised(x, scale, zero), scale, zero


def _centred(x: Array, zero: Array, axis: int) -> Array:
    steps = to_floats(x, np.float64)
    return steps if zero is None else steps - floating(_spread(zero, x, axis) if zero.ndim < 2 else zero)


@operator("MatMulInteger")
def matmul_integer(a: Array, b: Array, a_zero: Array = None, b_zero: Array = None) -> Array:
    sums = nk.gemm(_centred(a, a_zero, -2), _centred(b, b_zero, -1))
    may_wrap = a.shape[-1] * 255**2 >= 2**31
    return to_integers((sums + 2**31) % 2**32 - 2**31 if may_wrap else sums, np.int32)


def requantised(sums: Array, factor: Array, zero: Array) -> Array:
    return _saturated(rounded(sums * floating(factor).astype(np.float64)) + zero, zero.dtype)


@operator("QLinearMatMul")
def _qlinear_matmul(
    a: Array, a_scale: Array, a_zero: Array, b: Array, b_scale: Array, b_zero: Array, scale: Array, zero: Array
) -> Array:
    factor = wide(_spread(a_scale, a, -2) if a_scale.ndim < 2 else a_scale) * wide(b_scale) / wide(scale)
    return requantised(to_floats(matmul_integer(a, b, a_zero, b_zero), np.float64), factor, zero)


@operator("ConvInteger")
@with_attributes_of(conv)
def _conv_integer(x: Array, w: Array, x_zero: Array = None, w_zero: Array = None, **geometry: Any) -> Array:
    return to_integers(rounded(conv(_centred(x, x_zero, 1), _centred(w, w_zero, 0), **geometry)), np.int32)


@operator("QLinearConv")
@with_attributes_of(conv)
def qlinear_conv(
    x: Array,
    x_scale: Array,
    x_zero: Array,
    w: Array,
    w_scale: Array,
    w_zero: Array,
    scale: Array,
    zero: Array,
    b: Array = None,
    **geometry: Any,
) -> Array:
    sums = to_floats(_conv_integer(x, w, x_zero, w_zero, **geometry), np.float64)
    sums = sums if b is None else sums + _spread(to_floats(b, np.float64), sums, 1)
    return requantised(sums, x_scale * _spread(w_scale, sums, 1) / scale, zero)
