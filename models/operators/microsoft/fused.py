"""Activations, and products that are joined with one. numkern's rewrites join them again."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import numkern as nk
from numkern.onnx.operators.checks import check_shape
from numkern.onnx.operators.microsoft.table import Flag, contributed
from numkern.onnx.operators.products import gemm
from numkern.onnx.operators.table import OPERATORS, Array, with_attributes_of
from numkern.onnx.operators.windows import conv

# The names of each activation's numbers, in FusedConv's order.
_NUMBERS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("", "HardSwish", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    **dict.fromkeys(("Celu", "Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    **dict.fromkeys(("HardSigmoid", "ParametricSoftplus", "ScaledTanh"), ("alpha", "beta")),
    "Clip": ("min", "max"),
    "Selu": ("alpha", "gamma"),
}
_NOT_IN_ONNX: dict[str, Callable[..., Array]] = {
    "": lambda x: x,
    "ParametricSoftplus": lambda x, alpha, beta: alpha * np.logaddexp(beta * x, 0),
    "ScaledTanh": lambda x, alpha, beta: alpha * np.tanh(beta * x),
}


def _activated(x: Array, activation: str, numbers: Mapping[str, Any]) -> Array:
    function = _NOT_IN_ONNX.get(activation) or OPERATORS[activation].function
    return function(x, **numbers)


def _names_for(activation: str) -> tuple[str, ...]:
    if activation not in _NUMBERS:
        raise ValueError(f"its activation is {activation!r}, but must be one of {', '.join(sorted(_NUMBERS)[1:])}")
    return _NUMBERS[activation]


def _check_conv(attributes: Mapping[str, Any]) -> None:
    names, numbers = _names_for(attributes["activation"]), attributes["activation_params"] or []
    if len(numbers) != len(names):
        raise ValueError(f"its activation takes {len(names)} numbers, but activation_params has {len(numbers)}")


def _check_gemm(attributes: Mapping[str, Any]) -> None:
    names = list(_names_for(attributes["activation"]))
    given = [name for name in ("alpha", "beta", "gamma") if attributes[f"activation_{name}"] is not None]
    if given != names:
        raise ValueError(f"its activation takes the numbers {names}, but it has {given}")


@contributed("FusedConv", check=_check_conv)
@with_attributes_of(conv)
def _fused_conv(
    x: Array,
    w: Array,
    b: Array = None,
    z: Array = None,
    *,
    activation: str = "",
    activation_params: list[float] | None = None,
    **geometry: Any,
) -> Array:
    y = conv(x, w, b, **geometry)
    check_shape("Z", z, y.shape)
    numbers = dict(zip(_NUMBERS[activation], activation_params or (), strict=True))
    return _activated(y if z is None else y + z, activation, numbers)


@contributed("FusedGemm", check=_check_gemm)
@with_attributes_of(gemm)
def _fused_gemm(
    a: Array,
    b: Array,
    c: Array = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **product: Any,
) -> Array:
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    return _activated(gemm(a, b, c, **product), activation, {name: given[name] for name in _NUMBERS[activation]})


def _arranged(x: Array, is_transposed: int, has_rows_first: int) -> Array:
    if has_rows_first:
        if x.ndim < 3:
            raise ValueError(f"an input has shape {x.shape}, but transBatchA and transBatchB need three axes or more")
        x = np.moveaxis(x, 0, -2)
    return x.mT if is_transposed and x.ndim > 1 else x


@contributed("FusedMatMul", "TransposeMatMul")
def _fused_matmul(
    a: Array,
    b: Array,
    *,
    alpha: float = 1.0,
    transA: Flag = 0,
    transB: Flag = 0,
    transBatchA: Flag = 0,
    transBatchB: Flag = 0,
) -> Array:
    """The factor stands apart, where the rewrite that finds attention looks for it."""
    y = nk.gemm(_arranged(a, transA, transBatchA), _arranged(b, transB, transBatchB))
    return y if alpha == 1 else y * alpha


def _biased(x: Array, bias: Array) -> Array:
    check_shape("the bias", bias, x.shape[-1:])
    return x if bias is None else x + bias


@contributed("Gelu")
def _gelu(x: Array) -> Array:
    return nk.gelu(x)


@contributed("BiasGelu")
def _bias_gelu(x: Array, bias: Array) -> Array:
    return nk.gelu(_biased(x, bias))


@contributed("FastGelu")
def _fast_gelu(x: Array, bias: Array = None) -> Array:
    return nk.gelu(_biased(x, bias), approximate=True)


@contributed("QuickGelu")
def _quick_gelu(x: Array, *, alpha: float = 1.702) -> Array:
    return _activated(x, "Swish", {"alpha": alpha})
