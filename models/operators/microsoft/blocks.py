"""Weights of 2, 4 or 8 bits, with a scale for each block of them."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

import numkern as nk
from numkern.fusion.graph.nodes import constant
from numkern.fusion.tracing.tracer import Tracer
from numkern.kernels.core.sharing import made_once
from numkern.onnx.limits import checked_shape
from numkern.onnx.operators.checks import check_shape, rows_at
from numkern.onnx.operators.microsoft.table import Count, contributed
from numkern.onnx.operators.table import Array, AsGiven, Indices, along, beside, filled, like, positions, wide

Bits = Literal[2, 4, 8]


def _made_beside(x: Array, make: Callable[..., Array], arrays: Sequence[Array], *settings: Hashable) -> Array:
    """Returns `make(*arrays, *settings)` in x's trace. From constants it is made once, and leaves nothing between."""
    if not isinstance(x, Tracer):
        return make(*arrays, *settings)
    if any(isinstance(each, Tracer) for each in arrays):
        return make(*(beside(x, each) if isinstance(each, np.ndarray) else each for each in arrays), *settings)
    device = x.tracing.device
    with device.selected():
        key = (make, device, settings, *map(id, arrays))
        made = made_once(key, arrays, lambda: device.xp.asarray(make(*arrays, *settings))[...])
    return Tracer(x.tracing, constant(made))


def _unpacked(packed: Array, bits: int) -> Array:
    """Each byte along the last axis holds several numbers, the first in its lowest bits."""
    if bits == 8:
        return packed
    numbers = np.stack([(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], -1)
    return numbers.reshape(*packed.shape[:-1], packed.shape[-1] * (8 // bits))


def _check_block_size(attributes: Mapping[str, Any]) -> None:
    size = attributes["block_size"]
    if size < 16 or size.bit_count() != 1:
        raise ValueError(f"block_size is {size}, but must be a power of two from 16 on")


def _in_rows(name: str, array: Array, rows: int, columns: int) -> Array:
    """Older files store these flat."""
    if array.size != rows * columns:
        raise ValueError(f"{name} has shape {array.shape}, but K, N and block_size call for {rows} rows of {columns}")
    return array.reshape(rows, columns)


def _matrix(b: Array, scales: Array, zeros: Array, groups: Array, n: int, k: int, bits: int, size: int) -> Array:
    """Returns the weights as floats, with a row for each output."""
    blocks = -(-k // size)
    steps = _unpacked(_in_rows("B", b, n, blocks * size * bits // 8), bits).astype(np.float32)
    scales = wide(_in_rows("scales", scales, n, blocks))
    if zeros is None:
        zeros = filled(scales, scales.shape, 2 ** (bits - 1))
    elif zeros.dtype == np.uint8:
        zeros = _unpacked(_in_rows("zero_points", zeros, n, -(-blocks * bits // 8)), bits)[:, :blocks]
    else:
        zeros = _in_rows("zero_points", zeros, n, blocks)
    zeros = like(zeros, scales)
    if groups is None:
        return ((steps.reshape(n, blocks, size) - zeros[..., None]) * scales[..., None]).reshape(steps.shape)[:, :k]
    check_shape("g_idx", groups, (k,), (blocks * size,))
    zeros, scales = (rows_at(each.T, groups[:k], "a group's number").T for each in (zeros, scales))
    return (steps[:, :k] - zeros) * scales


@contributed("MatMulNBits", check=_check_block_size)
def _matmul_n_bits(
    a: Array,
    b: AsGiven,
    scales: AsGiven,
    zero_points: AsGiven = None,
    g_idx: AsGiven = None,
    bias: Array = None,
    *,
    K: Count,
    N: Count,
    block_size: Count,
    accuracy_level: Literal[0, 1, 2, 3, 4] = 0,
    bits: Bits = 4,
    weight_prepacked: Literal[0] = 0,
) -> Array:
    """`accuracy_level` is the least that the file accepts, so float32 serves all. Empty weights stand for zeros."""
    check_shape("A", a, (*a.shape[:-1], K))
    check_shape("the bias", bias, (N,))
    if b.dtype != np.uint8:
        raise TypeError(f"B has dtype {b.dtype}, but must be uint8")
    if not b.size:
        zeros = filled(a, (*a.shape[:-1], N))
        return zeros if bias is None else zeros + bias
    weights = _made_beside(a, _matrix, (b, scales, zero_points, g_idx), N, K, bits, block_size)
    return like(nk.linear(a, weights, bias), a)


def _as_numbers(stored: Array) -> Array:
    """NumPy holds each integer of 4 bits in a byte, but cannot compute with it."""
    wider = {"int4": np.int8, "uint4": np.uint8, "uint8": np.uint8, "float16": np.float16}
    return stored.astype(wider.get(stored.dtype.name, np.float32), copy=False)


@contributed("GatherBlockQuantized", takes_any_type=True)
def _gather_blocks(
    data: AsGiven,
    indices: Indices,
    scales: Array,
    zero_points: AsGiven = None,
    *,
    bits: Bits = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Array:
    """Only the rows that it takes are turned into floats. A block size of 0 stands for the whole axis."""
    axis, blocked = (normalize_axis_index(each, data.ndim) for each in (gather_axis, quantize_axis))
    is_packed = data.dtype == np.uint8
    bits = bits if is_packed else 8
    if is_packed and bits < 8 and not axis < blocked == data.ndim - 1:
        raise ValueError("packed bytes must be quantised along their last axis, and gathered along another")
    length = data.shape[blocked] * 8 // bits
    size = block_size or max(length, 1)
    blocks = -(-length // size)
    shape = (*data.shape[:blocked], blocks, *data.shape[blocked + 1 :])
    if scales.ndim != data.ndim or scales.shape[blocked] != blocks:
        raise ValueError(f"scales has shape {scales.shape}, but must have {shape}")
    checked_shape((*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :]), np.float32)
    place = blocked + (indices.ndim - 1) * (blocked > axis)  # of the blocks' axis in the result

    def taken(stored: Array, chosen: Array) -> Array:
        return _unpacked(_made_beside(indices, _as_numbers, [stored]).take(chosen, axis), bits)

    def spread(factors: Array) -> Array:
        if blocked == axis:
            return factors
        return factors[along(place, slice(blocks))].repeat(size, place)[along(place, slice(length))]

    chosen = positions(indices, length).take(indices) // size if blocked == axis else indices
    steps = taken(data, indices).astype(np.float32)
    if zero_points is not None:
        check_shape("zero_points", zero_points, (*shape[:-1], -(-shape[-1] * bits // 8)))
        steps = steps - spread(taken(zero_points, chosen).astype(np.float32))
    elif is_packed:
        steps = steps - 2 ** (bits - 1)
    return like(steps * spread(np.broadcast_to(scales, shape).take(chosen, axis)), scales)
