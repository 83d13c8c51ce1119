"""Arithmetic, activations and casts."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

import numkern as nk
from numkern.fusion.tracing.tracer import Tracer
from numkern.onnx.limits import checked_shape
from numkern.onnx.operators.straight_through import to_floats
from numkern.onnx.operators.table import (
    Array,
    AsGiven,
    define,
    dtype_of,
    like,
    number,
    operator,
    wide,
)

_UNARY: dict[str, Callable[..., Any]] = {
    "Abs": np.absolute,
    "Acos": np.arccos,
    "Acosh": np.arccosh,
    "Asin": np.arcsin,
    "Asinh": np.arcsinh,
    "Atan": np.arctan,
    "Atanh": np.arctanh,
    "BitwiseNot": np.invert,
    "Ceil": np.ceil,
    "Cos": np.cos,
    "Cosh": np.cosh,
    "Erf": nk.erf,
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Floor": np.floor,
    "HardSwish": nk.hardswish,
    "Log": np.log,
    "Log1p": np.log1p,
    "Mish": nk.mish,
    "Neg": np.negative,
    "Reciprocal": np.reciprocal,
    "Round": np.rint,
    "Sigmoid": nk.sigmoid,
    "Sign": np.sign,
    "Sin": np.sin,
    "Sinh": np.sinh,
    "Sqrt": np.sqrt,
    "Tan": np.tan,
    "Tanh": np.tanh,
}
_BINARY = {
    "Add": np.add,
    "And": np.logical_and,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mul": np.multiply,
    "Or": np.logical_or,
    "Sub": np.subtract,
    "Sum": np.add,
    "Xor": np.logical_xor,
}


def _unary(function: Callable[..., Any], x: Array) -> Array:
    return like(function(x), x)


def _folded(function: Callable[..., Any], *arrays: Array) -> Array:
    if len(dtypes := {each.dtype for each in arrays}) > 1:
        raise TypeError(f"its inputs must have one dtype, but they have {' and '.join(sorted(map(str, dtypes)))}")
    if not isinstance(arrays[0], Tracer):  # NumPy is about to allocate it
        checked_shape(np.broadcast_shapes(*(each.shape for each in arrays)), arrays[0].dtype)
    return functools.reduce(function, arrays)


def _plus(x: Array, term: float) -> Array:
    """Integers keep all their digits, and round towards zero."""
    if x.dtype.kind == "f":
        return x + term
    below = x + np.array(math.floor(term)).astype(x.dtype)
    return below + ((x + term < 0) & (not term.is_integer())).astype(x.dtype)


define(**{name: functools.partial(_unary, each) for name, each in _UNARY.items()})
define(**{name: functools.partial(_folded, each) for name, each in _BINARY.items()})
define(
    Not=lambda x: np.logical_not(x),
    IsNaN=lambda x: np.isnan(x),
    Where=lambda condition, a, b: np.where(condition, a, b),
    Mean=lambda *arrays: _folded(np.add, *arrays) / len(arrays),
    Mod=lambda a, b, *, fmod: _folded(np.fmod if fmod else np.remainder, a, b),
    BitShift=lambda a, b, *, direction: _folded({"LEFT": np.left_shift, "RIGHT": np.right_shift}[direction], a, b),
    Relu=lambda x: nk.relu(x) if x.dtype.kind == "f" else np.maximum(x, 0),
    LeakyRelu=lambda x, *, alpha: nk.relu(x, alpha),
    PRelu=lambda x, slope: np.where(x > 0, x, x * slope),
    ThresholdedRelu=lambda x, *, alpha: np.where(x > alpha, x, 0),
    Elu=lambda x, *, alpha: nk.elu(x) if alpha == 1 else np.where(x > 0, x, alpha * nk.elu(x)),
    Selu=lambda x, *, alpha, gamma: gamma * np.where(x > 0, x, alpha * nk.elu(x)),
    Celu=lambda x, *, alpha: np.where(x > 0, x, alpha * np.expm1(np.where(x > 0, 0, x) / alpha)),
    Gelu=lambda x, *, approximate: nk.gelu(x, approximate={"none": False, "tanh": True}[approximate]),
    Swish=lambda x, *, alpha: nk.silu(x) if alpha == 1 else x * nk.sigmoid(alpha * x),
    Softplus=lambda x: np.logaddexp(x, 0),
    Softsign=lambda x: x / (1 + abs(x)),
    Shrink=lambda x, *, bias, lambd: np.where(x < -lambd, _plus(x, bias), np.where(x > lambd, _plus(x, -bias), 0)),
)


@operator("Div")
def _div(a: Array, b: Array) -> Array:
    """Integers round towards zero."""
    if a.dtype.kind not in "iu":
        return _folded(np.divide, a, b)
    return _folded(np.floor_divide, a, b) + ((a % b != 0) & ((a < 0) != (b < 0))).astype(a.dtype)


def _fits(y: Array, dtype: np.dtype) -> bool:
    """Whether the dtype holds all its values exactly."""
    known = y.constant if isinstance(y, Tracer) else None
    if known is not None:
        return bool(dtype.type(known).item() == known)
    return y.dtype.itemsize < dtype.itemsize or y.dtype == dtype


def _real_power(x: Array, y: Array) -> Array:
    if _fits(y, x.dtype):
        return np.power(x, like(y, x))
    powers = np.power(x.astype(np.float64), y.astype(np.float64))
    if y.dtype.kind == "f":
        return powers
    # Beyond 2**53 the exponent has become even.
    return np.where((x < 0) & (y % 2 == 1) & (powers > 0), -powers, powers)


@operator("Pow")
def _pow(x: Array, y: Array) -> Array:
    """An integer's whole power is computed in integers, which keep all its digits."""
    real = like(_real_power(wide(x), y), x)
    if x.dtype.kind == "f":
        return real
    exponent = y.astype(np.int64)
    is_whole = (exponent >= 0) & (exponent == y)
    return np.where(is_whole, like(np.power(x.astype(np.int64), np.where(is_whole, exponent, 0)), x), real)


@operator("IsInf")
def _is_inf(x: Array, *, detect_negative: int, detect_positive: int) -> Array:
    return ((x == -np.inf) & bool(detect_negative)) | ((x == np.inf) & bool(detect_positive))


@operator("HardSigmoid")
def _hard_sigmoid(x: Array, *, alpha: float, beta: float) -> Array:
    is_usual = math.isclose(alpha, 1 / 6, rel_tol=1e-6) and beta == 0.5 and x.dtype != np.float64
    return nk.hardsigmoid(x) if is_usual else np.clip(alpha * x + beta, 0, 1)


@operator("Clip")
def _clip(x: Array, min: AsGiven = None, max: AsGiven = None) -> Array:
    low, high = (
        each.reshape(()) if isinstance(each, Tracer) else None if each is None else number(each) for each in (min, max)
    )
    if x.dtype.kind == "f" and type(low) is type(high) is float and (low, high) == (0, 6):
        return nk.relu6(x)
    return x if low is None and high is None else np.clip(x, low, high)


@operator("Cast")
def _cast(x: Array, *, to: int, saturate: int = 1, round_mode: str = "up") -> Array:
    return to_floats(x, dtype_of(to))


@operator("CastLike")
def _cast_like(x: Array, other: Array, *, saturate: int = 1, round_mode: str = "up") -> Array:
    return to_floats(x, other.dtype)
