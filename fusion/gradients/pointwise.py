"""The gradients of ufuncs and activations. For complex values the derivative is conjugated, as in PyTorch."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from numkern.dispatch.ops.epilogue import Activation
from numkern.dispatch.ops.pointwise import ACTIVATION, ADD, RELU_GRAD, NoSettings, ReluSettings
from numkern.fusion.gradients.rules import Forward, apply, gradient_of, wide
from numkern.fusion.graph import operations
from numkern.fusion.graph.calls import activation_of, gradient_needs_input, name_and_slope
from numkern.fusion.graph.operations import function_named
from numkern.fusion.tracing.tracer import Tracer

_LN2, _LN10 = math.log(2), math.log(10)

# dy times the derivative of y = f(x). None of them subtracts what is nearly equal, or overflows on the way.
_UNARY: dict[str, Callable[[Any, Any, Any], Any]] = {
    "square": lambda dy, x, y: 2 * (dy * x),
    "reciprocal": lambda dy, x, y: -(dy * y) * y,
    "sqrt": lambda dy, x, y: dy / (2 * y),
    "cbrt": lambda dy, x, y: dy / (3 * y * y),
    "exp": lambda dy, x, y: dy * y,
    "exp2": lambda dy, x, y: dy * _LN2 * y,
    "expm1": lambda dy, x, y: dy * np.exp(x),
    "log": lambda dy, x, y: dy / x,
    "log2": lambda dy, x, y: dy / _LN2 / x,
    "log10": lambda dy, x, y: dy / _LN10 / x,
    "log1p": lambda dy, x, y: dy / (1 + x),
    "sin": lambda dy, x, y: dy * np.cos(x),
    "cos": lambda dy, x, y: -dy * np.sin(x),
    "tan": lambda dy, x, y: dy * (1 + y * y),
    "arcsin": lambda dy, x, y: dy / np.sqrt((1 - x) * (1 + x)),
    "arccos": lambda dy, x, y: -dy / np.sqrt((1 - x) * (1 + x)),
    "arctan": lambda dy, x, y: dy / (1 + x * x),
    "erf": lambda dy, x, y: dy * (2 / math.sqrt(math.pi)) * np.exp(-x * x),
    "sinh": lambda dy, x, y: dy * np.cosh(x),
    "cosh": lambda dy, x, y: dy * np.sinh(x),
    "arcsinh": lambda dy, x, y: dy / (np.cosh(y) if x.dtype.kind == "c" else np.hypot(x, 1)),
    "arccosh": lambda dy, x, y: dy / np.sqrt(x - 1) / np.sqrt(x + 1),
    "arctanh": lambda dy, x, y: dy / (1 - x) / (1 + x),
    **dict.fromkeys(("deg2rad", "radians"), lambda dy, x, y: dy * (math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda dy, x, y: dy * (180 / math.pi)),
}


def _power(dy: Any, a: Any, b: Any, y: Any) -> tuple[Any, Any]:
    """Both are 0 where their formulas would give 0 * infinity."""
    da, db = np.where(b == 0, 0, b * a ** (b - 1)), np.where((a == 0) & (b.real >= 0), 0, y * np.log(a))
    return dy * da, dy * db


def _direction(a: Any, b: Any) -> tuple[Any, Any, Any]:
    """a and b over the larger magnitude, so that their squares stay in range; and that magnitude. At 0 it is 1."""
    larger = np.maximum(abs(a), abs(b))
    larger = np.where(larger == 0, 1, larger)
    a, b = (np.where(abs(each) == math.inf, np.sign(each), each / larger) for each in (a, b))
    return a, b, larger


def _hypot(dy: Any, a: Any, b: Any, y: Any) -> tuple[Any, Any]:
    a, b, _ = _direction(a, b)
    length = np.sqrt(np.maximum(a * a + b * b, 1))
    return dy * (a / length), dy * (b / length)


def _arctan2(dy: Any, a: Any, b: Any, y: Any) -> tuple[Any, Any]:
    a, b, larger = _direction(a, b)
    square = np.maximum(a * a + b * b, 1)
    return dy * (b / square) / larger, -dy * (a / square) / larger


def _shares(dy: Any, lead: Any) -> tuple[Any, Any]:
    """Of a sum of two exponentials. `exp(a - y)` would take on y's rounding error, which is 64 at -1e9."""
    first, second = (apply(ACTIVATION["sigmoid"], [each], NoSettings()) for each in (lead, -lead))
    return dy * first, dy * second


# The same for both operands of y = f(a, b).
_BINARY: dict[str, Callable[[Any, Any, Any, Any], tuple[Any, Any]]] = {
    "divide": lambda dy, a, b, y: (dy / b, -dy * (y / b)),
    "power": _power,
    "float_power": _power,
    "remainder": lambda dy, a, b, y: (dy, -dy * np.floor_divide(a, b)),
    "fmod": lambda dy, a, b, y: (dy, -dy * np.floor_divide(abs(a), abs(b)) * np.sign(a) * np.sign(b)),
    "hypot": _hypot,
    "arctan2": _arctan2,
    "logaddexp": lambda dy, a, b, y: _shares(dy, a - b),
    "logaddexp2": lambda dy, a, b, y: _shares(dy, (a - b) * _LN2),
    "copysign": lambda dy, a, b, y: (dy * np.sign(a) * np.sign(y), None),
}


def _for(*names: str) -> Any:
    return gradient_of(*map(function_named, names))


def _operands(f: Forward) -> list[Tracer]:
    """In the dtypes that the function computed with."""
    return [each.astype(dtype, copy=False) for each, dtype in zip(f.inputs, f.settings, strict=False)]


@_for(*_UNARY, *_BINARY)
def _by_formula(f: Forward) -> list[Any]:
    """float16 would overflow on the way, and its y has too few digits, so that is computed again in float32."""
    operands = list(map(wide, _operands(f)))
    y = getattr(np, f.node.name)(*operands) if f.y.dtype == np.float16 and hasattr(np, f.node.name) else f.y
    given = wide(f.dy), *(each.conj() for each in (*operands, y))
    return [_UNARY[f.node.name](*given)] if len(operands) == 1 else list(_BINARY[f.node.name](*given))


@_for("multiply")
def _multiply(f: Forward) -> list[Any]:
    return [f.dy * other.conj() for other in _operands(f)[::-1]]


@_for("ldexp")
def _ldexp(f: Forward) -> list[Any]:
    return [np.ldexp(f.dy, f.inputs[1]), None]


@gradient_of(ADD)
@_for("add", "positive", "astype")
def _passing(f: Forward) -> list[Any]:
    return [f.dy] * len(f.inputs)


@_for("negative")
def _negative(f: Forward) -> list[Any]:
    return [-f.dy]


@_for("subtract")
def _subtract(f: Forward) -> list[Any]:
    return [f.dy, -f.dy]


@_for("absolute", "fabs")
def _absolute(f: Forward) -> list[Any]:
    return [f.dy * np.sign(f.inputs[0])]


@_for("conjugate")
def _conjugate(f: Forward) -> list[Any]:
    return [f.dy.conj()]


@_for("imag")
def _imaginary(f: Forward) -> list[Any]:
    return [f.dy * 1j]


@_for("sign")
def _sign(f: Forward) -> list[Any]:
    (x,) = f.inputs
    return [np.where(x == 0, 0, 1j * f.y * (f.dy * f.y.conj()).imag / abs(x)) if x.dtype.kind == "c" else None]


@_for("floor", "ceil", "trunc", "rint", "floor_divide", "heaviside")
def _stepwise(f: Forward) -> list[Any]:
    return [None] * len(f.inputs)


@_for("fmax", "fmin")
def _extreme_number(f: Forward) -> list[Any]:
    """A tie goes to the first."""
    first_wins = (_operands(f)[0] == f.y) | (f.y != f.y)
    return [np.where(first_wins, f.dy, 0), np.where(first_wins, 0, f.dy)]


@_for("maximum", "minimum")
def _extreme(f: Forward) -> list[Any]:
    """A tie shares the gradient."""
    a, b = _operands(f)
    share = np.where(a == b, 0.5 * f.dy, f.dy)
    a_loses, b_loses = (a < b, b < a) if f.node.name == "maximum" else (b < a, a < b)
    return [np.where(a_loses, 0, share), np.where(b_loses, 0, share)]


@_for("where")
def _where(f: Forward) -> list[Any]:
    return [None, np.where(f.inputs[0], f.dy, 0), np.where(f.inputs[0], 0, f.dy)]


@_for("tanh")
def _tanh(f: Forward) -> list[Any]:
    (x,) = _operands(f)
    return [f.dy * np.square(1 / np.cosh(x.conj())) if x.dtype.kind == "c" else behind_activation("tanh", f.dy, x)]


def behind_activation(activation: Activation, dy: Tracer, kept: Tracer) -> Tracer:
    """`kept` is its input if the gradient needs that, and otherwise its result."""
    if activation is None:
        return dy
    name, slope = name_and_slope(activation)
    if name == "relu":
        return apply(RELU_GRAD, (dy, kept), ReluSettings(slope))
    return Tracer(dy.tracing, operations.pointwise(f"{name}_grad", (dy.value, kept.value), (dy.dtype,) * 3))


@gradient_of(*ACTIVATION.values())
def _activation(f: Forward) -> list[Any]:
    activation = activation_of(f.node)
    assert activation is not None
    return [behind_activation(activation, f.dy, f.inputs[0] if gradient_needs_input(activation) else f.y)]
