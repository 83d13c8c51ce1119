"""Convolution and matrix products."""

import numpy as np

from numkern.kernels.problems import Conv, Gemm, Prepared, working_dtype
from numkern.kernels.reference.pointwise import finish, quietly
from numkern.kernels.reference.windows import each_tap, padded

_NUMPY_MODES = {"zeros": "constant", "replicate": "edge", "circular": "wrap"}


def prepare(conv: Conv) -> Prepared:
    dtype, mode = working_dtype(conv.y.dtype), _NUMPY_MODES.get(conv.padding_mode, conv.padding_mode)

    @quietly
    def run(y: np.ndarray, x: np.ndarray, w: np.ndarray, bias: np.ndarray | None) -> None:
        x, w = padded(conv.x.view(x).astype(dtype), conv.axes, mode=mode), conv.w.view(w).astype(dtype)
        w = np.flip(w, (-3, -2, -1)) if conv.flip else w
        total = np.zeros(conv.y.shape, dtype)
        for tap, inputs in each_tap(x, conv.axes):
            pixels = inputs.reshape(*inputs.shape[:-3], np.prod(inputs.shape[-3:]))
            total += (w[..., None, :, :, *tap] @ pixels).reshape(total.shape)
        finish(total, conv.epilogue, conv.bias, bias, conv.y.view(y))

    return Prepared(run)


def prepare_gemm(gemm: Gemm) -> Prepared:
    dtype = working_dtype(gemm.y.dtype)

    @quietly
    def run(y: np.ndarray, a: np.ndarray, b: np.ndarray, bias: np.ndarray | None) -> None:
        product = np.matmul(gemm.a.view(a), gemm.b.view(b), dtype=dtype)
        finish(product, gemm.epilogue, gemm.bias, bias, gemm.y.view(y))

    return Prepared(run)
