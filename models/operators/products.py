"""Matrix products and determinants."""

import numpy as np

import numkern as nk
from numkern.onnx.operators.table import Array, floating, like, operator


@operator("MatMul")
def matmul(a: Array, b: Array) -> Array:
    if a.dtype.kind == "f":
        return nk.gemm(a, b)
    left, right = "...ij" if a.ndim > 1 else "j", "...jk" if b.ndim > 1 else "j"
    return np.einsum(f"{left},{right}->...{'i' * (a.ndim > 1)}{'k' * (b.ndim > 1)}", a, b)


@operator("Gemm")
def gemm(
    a: Array, b: Array, c: Array = None, *, alpha: float = 1.0, beta: float = 1.0, transA: int = 0, transB: int = 0
) -> Array:
    if b.ndim != 2:
        raise ValueError(f"B has shape {b.shape}, but must be a matrix")
    a, b = a.mT if transA and a.ndim > 1 else a, b.T if transB else b
    if a.dtype.kind != "f" and alpha.is_integer() and beta.is_integer():  # so no digit is lost
        y = matmul(a, b) * np.array(int(alpha)).astype(a.dtype)
        return y if c is None else y + c * np.array(int(beta)).astype(a.dtype)
    bias = None if c is None or not beta else c if beta == 1 else c * beta
    return like(nk.gemm(floating(a), b, bias, alpha=alpha), a)


@operator("Einsum")
def _einsum(*arrays: Array, equation: str) -> Array:
    return np.einsum(equation, *arrays, optimize=True)


@operator("Det")
def _det(x: Array) -> Array:
    sign, logarithm = nk.linalg.slogdet(floating(x).astype(np.float64), on_error="nan")
    return like(sign * np.exp(logarithm), x)
