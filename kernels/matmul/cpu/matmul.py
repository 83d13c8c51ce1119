"""Batched matrix products, as the convolution with one tap that they are: a's rows are pixels, b's columns filters."""

import functools

import numpy as np

from numkern.kernels.compiler.simd import VECTOR_BYTES
from numkern.kernels.conv.complex_parts import also_complex
from numkern.kernels.conv.cpu import gemm as conv_gemm
from numkern.kernels.conv.cpu import gemm_grad
from numkern.kernels.conv.problem import Conv, WeightGrad
from numkern.kernels.core.specs import Prepared, Spec, working_dtype
from numkern.kernels.core.windows import Axis
from numkern.kernels.matmul.problem import Gemm


def prepare(gemm: Gemm, threads: int) -> Prepared:
    real = functools.partial(conv_gemm.prepare, threads=threads)
    if not _is_better_transposed(gemm):
        return also_complex(real, _as_conv(gemm))
    bias = gemm.bias and _transposed(gemm.bias)
    swapped = Gemm(_transposed(gemm.b), _transposed(gemm.a), bias, _transposed(gemm.y), gemm.epilogue)
    product = also_complex(real, _as_conv(swapped))

    def run(y: np.ndarray, a: np.ndarray, b: np.ndarray, bias: np.ndarray | None) -> None:
        product.run(y, b, a, bias)

    return Prepared(run, product.nbytes)


def prepare_outer(gemm: Gemm, threads: int) -> Prepared:
    """Without a bias, as the weight gradient of that convolution: the sum runs over the pixels."""
    batch, depth = range(len(gemm.y.shape) - 2), gemm.a.shape[-1]
    dy, x = gemm.a.pick([*batch, None, -2, None, None, -1]), gemm.b.pick([*batch, None, -1, None, None, -2])
    dw = gemm.y.pick([*batch, -2, -1, None, None, None])
    product = gemm_grad.prepare(WeightGrad(dy, x, dw, (Axis(), Axis(), Axis(depth, depth)), gemm.epilogue), threads)
    return Prepared(lambda y, a, b, bias: product.run(y, a, b), product.nbytes)


def _is_better_transposed(gemm: Gemm) -> bool:
    """Vectors run along the result's rows, so those should be contiguous, and above all not too short."""
    (rows, columns), (down, across) = gemm.y.shape[-2:], gemm.y.strides[-2:]
    half_a_vector = VECTOR_BYTES // working_dtype(gemm.y.dtype).itemsize // 2
    if columns > 1 and abs(across) < abs(down) and abs(gemm.a.strides[-1]) < abs(gemm.a.strides[-2]):
        return False  # both a and the result would have to be transposed
    return rows > columns if min(rows, columns) < half_a_vector else abs(down) < abs(across)


def _transposed(matrices: Spec) -> Spec:
    return matrices.pick([*range(len(matrices.shape) - 2), -1, -2])


def _as_conv(gemm: Gemm) -> Conv:
    # Batch axes along which b repeats are more rows, so that its panels are packed once for all of them.
    batch = range(len(gemm.y.shape) - 2)
    more_rows = [axis for axis in batch if gemm.b.strides[axis] == 0 and gemm.y.shape[axis] > 1][-3:]
    groups = [axis for axis in batch if axis not in more_rows]
    n, d, h = [None] * (3 - len(more_rows)) + more_rows
    order = [*groups, n, -1, d, h, -2]
    y = gemm.y.pick(order)
    w = gemm.b.pick([*groups, -1, -2, None, None, None])
    axes = tuple(Axis(size, size) for size in y.shape[-3:])
    return Conv(gemm.a.pick(order), w, gemm.bias and gemm.bias.pick(order), y, axes, gemm.epilogue, frozen=gemm.frozen)
