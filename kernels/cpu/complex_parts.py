"""Runs a complex convolution or matrix product as real ones, on the real and imaginary parts where they lie."""

from collections.abc import Callable

import numpy as np

from numkern.kernels.problems import Conv, Epilogue, Prepared, Spec

# (part of x, part of w, part of y, sign)
_TERMS = (
    ("real", "real", "real", 1),
    ("imag", "imag", "real", -1),
    ("real", "imag", "imag", 1),
    ("imag", "real", "imag", 1),
)


def _part(array: Spec) -> Spec:
    return array._replace(dtype=np.empty(0, array.dtype).real.dtype)


def also_complex(prepare: Callable[[Conv, int], Prepared], conv: Conv, threads: int) -> Prepared:
    """`prepare(conv, threads)`, for a real kernel and a problem that may be complex."""
    if conv.y.dtype.kind != "c":
        return prepare(conv, threads)
    alpha, beta = complex(conv.epilogue.alpha), conv.epilogue.beta
    parts = conv._replace(x=_part(conv.x), w=_part(conv.w), bias=None, y=_part(conv.y))
    products = []
    for x_part, w_part, y_part, sign in _TERMS:
        if (x_part == "imag" and conv.x.dtype.kind != "c") or (w_part == "imag" and conv.w.dtype.kind != "c"):
            continue
        # An imaginary factor turns the term by a quarter.
        turned = ("imag", sign * alpha.imag) if y_part == "real" else ("real", -sign * alpha.imag)
        for target, factor in ((y_part, sign * alpha.real), turned)[: 2 if alpha.imag else 1]:
            products.append(
                (prepare(parts._replace(epilogue=Epilogue(factor, beta=1)), threads), x_part, w_part, target)
            )

    def run(y: np.ndarray, x: np.ndarray, w: np.ndarray, bias: np.ndarray | None) -> None:
        if beta == 0:
            y.fill(0)
        elif beta != 1:
            y *= beta
        if conv.bias is not None and bias is not None:
            conv.y.view(y)[...] += conv.bias.view(bias)
        for product, x_part, w_part, y_part in products:
            product.run(getattr(y, y_part), getattr(x, x_part), getattr(w, w_part), None)

    return Prepared(run, sum(product.nbytes for product, *_ in products))
