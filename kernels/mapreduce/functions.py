"""The functions that a program is made of, for the CPU and CUDA alike. Most go by NumPy's names.

True is 1 and False is 0. They come in families, so that a program compiles only those that it needs.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from numkern.kernels.compiler import integers
from numkern.kernels.compiler.simd import (
    Vector,
    ceil,
    copysign,
    division,
    floor,
    inline,
    integer_function,
    maximum,
    minimum,
    powers,
    rint,
    rounded_to_half,
    splat,
    sqrt,
    trigonometry,
    trunc,
    where,
)
from numkern.kernels.compiler.simd.exponential import exp, log
from numkern.kernels.compiler.simd.special import erf, tanh
from numkern.kernels.pointwise import activations

Family = dict[str, Callable[..., Vector]]


@inline
def _truth(mask: Any, like: Vector) -> Vector:
    return where(mask, splat(1.0, like), 0.0)


def _of(module: ModuleType, names: str) -> Family:
    return {name: getattr(module, name) for name in names.split()}


_ARITHMETIC: Family = {
    "copy": lambda a: a,
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "divide": lambda a, b: a / b,
    "negative": lambda a: -a,
    "absolute": lambda a: abs(a),
    "sign": lambda a: where(a > 0.0, 1.0, where(a < 0.0, -1.0, abs(a))),
    "sqrt": lambda a: sqrt(a),
    "maximum": lambda a, b: maximum(a, b),
    "minimum": lambda a, b: minimum(a, b),
    "less": lambda a, b: _truth(a < b, a),
    "less_equal": lambda a, b: _truth(a <= b, a),
    "equal": lambda a, b: _truth(a == b, a),
    "not_equal": lambda a, b: _truth(a != b, a),
    "where": lambda a, b, c: where(a != 0.0, b, c),
    "rounded_to_half": lambda a: rounded_to_half(a),
}
_EXPONENTIALS: Family = {
    "exp": exp,
    "log": log,
    **activations.FUNCTIONS,
    **activations.GRADIENTS,
    "tanh": lambda a: where(a == 0.0, a, tanh(a)),  # NumPy's keeps the sign of a zero
}
_ROUNDING: Family = {
    "ceil": lambda a: ceil(a),
    "floor": lambda a: floor(a),
    "rint": lambda a: rint(a),
    "trunc": lambda a: trunc(a),
    "copysign": lambda a, b: copysign(a, b),
    **_of(division, "floor_divide fmod remainder"),
}

FAMILIES: dict[str, Family] = {
    "arithmetic": _ARITHMETIC,
    "exponentials": _EXPONENTIALS,
    "rounding": _ROUNDING,
    "integers": {name: integer_function(name) for name in integers.FUNCTIONS},
    "powers": _of(powers, "power exp2 expm1 log1p log2 log10 cbrt hypot logaddexp"),
    "hyperbolic": _of(powers, "sinh cosh arcsinh arccosh arctanh") | {"erf": erf},
    "trigonometry": _of(trigonometry, "sin cos tan arcsin arccos arctan arctan2"),
}
FUNCTIONS: Family = {name: function for family in FAMILIES.values() for name, function in family.items()}
