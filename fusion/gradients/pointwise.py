"""The gradients of ufuncs and activations. For complex values the derivative is conjugated, as in PyTorch."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from numkern.dispatch.ops.epilogue import Activation
from numkern.dispatch.ops.pointwise import ACTIVATION, ADD, RELU_GRAD, ReluSettings
from numkern.fusion import operations
from numkern.fusion.calls import activation_of, gradient_needs_input, name_and_slope
from numkern.fusion.gradients.rules import Forward, apply, gradient_of
from numkern.fusion.operations import function_named
from numkern.fusion.tracer import Tracer

# The derivative of y = f(x).
_DERIVATIVES: dict[str, Callable[[Any, Any], Any]] = {
    "square": lambda x, y: 2 * x,
    "reciprocal": lambda x, y: -(y * y),
    "sqrt": lambda x, y: 0.5 / y,
    "cbrt": lambda x, y: 1 / (3 * y * y),
    "exp": lambda x, y: y,
    "exp2": lambda x, y: y * math.log(2),
    "expm1": lambda x, y: y + 1,
    "log": lambda x, y: 1 / x,
    "log2": lambda x, y: 1 / (x * math.log(2)),
    "log10": lambda x, y: 1 / (x * math.log(10)),
    "log1p": lambda x, y: 1 / (1 + x),
    "sin": lambda x, y: np.cos(x),
    "cos": lambda x, y: -np.sin(x),
    "tan": lambda x, y: 1 + y * y,
    "arcsin": lambda x, y: 1 / np.sqrt(1 - x * x),
    "arccos": lambda x, y: -1 / np.sqrt(1 - x * x),
    "arctan": lambda x, y: 1 / (1 + x * x),
    "sinh": lambda x, y: np.cosh(x),
    "cosh": lambda x, y: np.sinh(x),
    "arcsinh": lambda x, y: 1 / np.cosh(y),
    "arccosh": lambda x, y: 1 / np.sinh(y),
    "arctanh": lambda x, y: 1 / (1 - x * x),
    **dict.fromkeys(("deg2rad", "radians"), lambda x, y: math.pi / 180),
    **dict.fromkeys(("rad2deg", "degrees"), lambda x, y: 180 / math.pi),
}


def _power_derivatives(a: Any, b: Any, y: Any) -> tuple[Any, Any]:
    """Both are 0 where their formulas would give 0 * infinity."""
    return np.where(b == 0, 0, b * a ** (b - 1)), np.where((a == 0) & (b.real >= 0), 0, y * np.log(a))


# The two partial derivatives of y = f(a, b).
_PARTIALS: dict[str, Callable[[Any, Any, Any], tuple[Any, Any]]] = {
    "multiply": lambda a, b, y: (b, a),
    "power": _power_derivatives,
    "float_power": _power_derivatives,
    "remainder": lambda a, b, y: (1, -np.floor_divide(a, b)),
    "fmod": lambda a, b, y: (1, -np.trunc(a / b)),
    "hypot": lambda a, b, y: (a / y, b / y),
    "arctan2": lambda a, b, y: (b / (a * a + b * b), -a / (a * a + b * b)),
    "logaddexp": lambda a, b, y: (np.exp(a - y), np.exp(b - y)),
    "logaddexp2": lambda a, b, y: (np.exp2(a - y), np.exp2(b - y)),
    "copysign": lambda a, b, y: (np.sign(a) * np.sign(y), 0),
}


def _for(*names: str) -> Any:
    return gradient_of(*map(function_named, names))


def _operands(f: Forward) -> list[Tracer]:
    """In the dtypes that the function computed with."""
    return [each.astype(dtype) for each, dtype in zip(f.inputs, f.settings, strict=False)]


@_for(*_DERIVATIVES)
def _unary(f: Forward) -> list[Any]:
    return [f.dy * _DERIVATIVES[f.node.name](*_operands(f), f.y).conjugate()]  # type: ignore[call-arg]


@_for(*_PARTIALS)
def _binary(f: Forward) -> list[Any]:
    a, b = _operands(f)
    return [f.dy * derivative.conjugate() for derivative in _PARTIALS[f.node.name](a, b, f.y)]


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


@_for("divide")
def _divide(f: Forward) -> list[Any]:
    da = f.dy / _operands(f)[1].conj()
    return [da, -da * f.y.conj()]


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


@_for("maximum", "minimum", "fmax", "fmin")
def _extreme(f: Forward) -> list[Any]:
    """A tie shares the gradient."""
    a, b = _operands(f)
    share = np.where(a == b, 0.5 * f.dy, f.dy)
    if f.node.name in ("fmax", "fmin"):
        return [np.where(each == f.y, share, 0) for each in (a, b)]
    a_loses, b_loses = (a < b, b < a) if f.node.name == "maximum" else (b < a, a < b)
    return [np.where(a_loses, 0, share), np.where(b_loses, 0, share)]


@_for("where")
def _where(f: Forward) -> list[Any]:
    return [None, np.where(f.inputs[0], f.dy, 0), np.where(f.inputs[0], 0, f.dy)]


@_for("tanh")
def _tanh(f: Forward) -> list[Any]:
    return [f.dy * (1 - f.y * f.y).conj() if f.y.dtype.kind == "c" else behind_activation("tanh", f.dy, f.y)]


def behind_activation(activation: Activation, dy: Tracer, kept: Tracer) -> Tracer:
    """`kept` is its input if the gradient needs that, and otherwise its result."""
    if activation is None:
        return dy
    name, slope = name_and_slope(activation)
    if name == "relu":
        return apply(RELU_GRAD, (dy, kept), ReluSettings(slope))
    return Tracer(dy.trace, operations.pointwise(f"{name}_grad", (dy.value, kept.value), (dy.dtype,) * 3))


@gradient_of(*ACTIVATION.values())
def _activation(f: Forward) -> list[Any]:
    activation = activation_of(f.node)
    assert activation is not None
    return [behind_activation(activation, f.dy, f.inputs[0] if gradient_needs_input(activation) else f.y)]
