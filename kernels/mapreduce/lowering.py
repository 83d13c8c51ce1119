"""Turns a formula in NumPy's dtypes into terms of `functions.py`, whose values all lie in lanes of one real dtype.

float16 is held as float32, and a truth value as 1 or 0. An integer is the bits of a lane, extended to fill it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from numkern.kernels.core.sizes import Size
from numkern.kernels.core.specs import Spec, quietly
from numkern.kernels.mapreduce.functions import FUNCTIONS
from numkern.kernels.mapreduce.problem import FOLDS, MOST_ARRAYS, MapReduce

_BOOL, _HALF, _SINGLE, _DOUBLE = map(np.dtype, ("?", "f2", "f4", "f8"))
_WRAP = (
    "add",
    "subtract",
    "multiply",
    "square",
    "negative",
    "absolute",
    "floor_divide",
    "invert",
    "left_shift",
)


@dataclass(eq=False)
class Term:
    function: str  # also "input", "constant", or a fold but the mean
    operands: tuple["Term", ...] = ()
    value: Any = None  # of a constant, in the lanes' dtype. The count that a mean divides by may be a size


class Array(NamedTuple):
    """Where a term is read from, or written to."""

    place: int  # among the arrays of the call
    spec: Spec
    term: Term
    is_integer: bool = False
    part_bytes: int = 0  # from one part's totals to the next's


class Lowered(NamedTuple):
    """What one run of a kernel computes. Several `parts` each take a share of the reduced axes."""

    lanes: np.dtype
    axes: tuple[int, ...]
    inputs: Sequence[Array]
    results: Sequence[Array]
    parts: int = 1

    @property
    def arrays(self) -> list[Array]:
        return [*self.results, *self.inputs]

    @property
    def leader(self) -> Spec:
        """The array whose order in memory the kernel follows."""
        whole = (each.spec for each in self.arrays if each.spec.compact().shape == each.spec.shape)
        return next(whole, None) or Spec.dense(self.results[0].spec.shape, self.lanes)


class _Terms:
    """`t.add(a, 1.0)` makes a term. A Python float stands for a real constant, and an int for an integer one."""

    def __init__(self, lanes: np.dtype) -> None:
        self.lanes, self._constants = lanes, dict[bytes, Term]()

    def constant(self, number: Any) -> Term:
        if isinstance(number, Term):
            return number
        if type(number) is Size:
            return Term("constant", value=number)
        if isinstance(number, int):
            number = np.array(number % 256**self.lanes.itemsize, f"u{self.lanes.itemsize}").view(self.lanes)[()]
        value = self.lanes.type(number)
        return self._constants.setdefault(value.tobytes(), Term("constant", value=value))

    def __getattr__(self, function: str) -> Callable[..., Term]:
        return lambda *operands: Term(function, tuple(map(self.constant, operands)))


Rules = dict[str, Callable[..., Term]]


def _same(t: _Terms, a: Term) -> Term:
    return a


def _power(t: _Terms, a: Term, b: Term) -> Term:
    """NumPy takes a square root for the number 0.5, which shows at -0 and at minus infinity."""
    return t.sqrt(a) if b.function == "constant" and b.value == 0.5 else t.power(a, b)


_OF_REALS: Rules = {
    "power": _power,
    **dict.fromkeys(("astype", "positive", "conjugate"), _same),
    **dict.fromkeys(("deg2rad", "radians"), lambda t, a: t.multiply(a, np.deg2rad(t.lanes.type(1)))),
    **dict.fromkeys(("rad2deg", "degrees"), lambda t, a: t.multiply(a, np.rad2deg(t.lanes.type(1)))),
    "fabs": lambda t, a: t.absolute(a),
    "square": lambda t, a: t.multiply(a, a),
    "reciprocal": lambda t, a: t.divide(1.0, a),
    "float_power": lambda t, a, b: t.power(a, b),
    "greater": lambda t, a, b: t.less(b, a),
    "greater_equal": lambda t, a, b: t.less_equal(b, a),
    "isnan": lambda t, a: t.not_equal(a, a),
    "isinf": lambda t, a: t.equal(t.absolute(a), math.inf),
    "isfinite": lambda t, a: t.less(t.absolute(a), math.inf),
    "signbit": lambda t, a: t.less(t.copysign(1.0, a), 0.0),
    "fmax": lambda t, a, b: t.where(t.equal(a, a), t.where(t.less(a, b), b, a), b),
    "fmin": lambda t, a, b: t.where(t.equal(a, a), t.where(t.less(b, a), b, a), b),
    "heaviside": lambda t, a, b: t.where(t.equal(a, 0.0), b, t.maximum(t.sign(a), 0.0)),
}
_LOGIC: Rules = {
    "logical_and": lambda t, a, b: t.multiply(a, b),
    "logical_or": lambda t, a, b: t.maximum(a, b),
    "logical_xor": lambda t, a, b: t.not_equal(a, b),
    "logical_not": lambda t, a: t.equal(a, 0.0),
}
_OF_TRUTHS: Rules = {
    **dict.fromkeys(("multiply", "minimum", "bitwise_and"), _LOGIC["logical_and"]),
    **dict.fromkeys(("add", "maximum", "bitwise_or"), _LOGIC["logical_or"]),
    **dict.fromkeys(("not_equal", "bitwise_xor"), _LOGIC["logical_xor"]),
    **dict.fromkeys(("astype", "absolute"), _same),
    "invert": _LOGIC["logical_not"],
    "equal": lambda t, a, b: t.equal(a, b),
    "where": lambda t, a, b, c: t.where(a, b, c),
}


@functools.cache
def _of_integers(sign: str) -> Rules:
    def less(t: _Terms, a: Any, b: Any) -> Term:
        return getattr(t, f"less_{sign}")(a, b)

    def quotient(t: _Terms, a: Term, b: Term) -> Term:
        return getattr(t, f"divide_{sign}")(a, b)

    def remainder(t: _Terms, a: Term, b: Term) -> Term:
        return t.where(t.equal_integers(b, 0), b, t.subtract_integers(a, t.multiply_integers(quotient(t, a, b), b)))

    return {
        **dict.fromkeys(("astype", "positive", "conjugate", "floor", "ceil", "trunc"), _same),
        "add": lambda t, a, b: t.add_integers(a, b),
        "subtract": lambda t, a, b: t.subtract_integers(a, b),
        "multiply": lambda t, a, b: t.multiply_integers(a, b),
        "square": lambda t, a: t.multiply_integers(a, a),
        "negative": lambda t, a: t.subtract_integers(0, a),
        "absolute": lambda t, a: t.where(less(t, a, 0), t.subtract_integers(0, a), a),
        "sign": lambda t, a: t.where(less(t, a, 0), -1, t.where(less(t, 0, a), 1, 0)),
        "floor_divide": quotient,
        "remainder": remainder,
        "maximum": lambda t, a, b: t.where(less(t, a, b), b, a),
        "minimum": lambda t, a, b: t.where(less(t, b, a), b, a),
        "bitwise_and": lambda t, a, b: t.bitwise_and(a, b),
        "bitwise_or": lambda t, a, b: t.bitwise_or(a, b),
        "bitwise_xor": lambda t, a, b: t.bitwise_xor(a, b),
        "invert": lambda t, a: t.bitwise_xor(a, -1),
        "left_shift": lambda t, a, b: t.left_shift(a, b),
        "right_shift": lambda t, a, b: getattr(t, f"right_shift_{sign}")(a, b),
        "less": less,
        "greater": lambda t, a, b: less(t, b, a),
        "less_equal": lambda t, a, b: t.equal(less(t, b, a), 0.0),
        "greater_equal": lambda t, a, b: t.equal(less(t, a, b), 0.0),
        "equal": lambda t, a, b: t.equal_integers(a, b),
        "not_equal": lambda t, a, b: t.equal(t.equal_integers(a, b), 0.0),
        "where": lambda t, a, b, c: t.where(a, b, c),
    }


def _sign_of(dtype: np.dtype) -> str:
    return "signed" if dtype.kind == "i" else "unsigned"


def _rule(function: str, dtype: np.dtype) -> Callable[..., Term] | None:
    """For operands of that dtype."""
    if function in _LOGIC:
        return _LOGIC[function]
    if dtype.kind != "f":
        return (_OF_TRUTHS if dtype.kind == "b" else _of_integers(_sign_of(dtype))).get(function)
    if function not in _OF_REALS and (function in FUNCTIONS or function in FOLDS):
        return lambda t, *operands: getattr(t, function)(*operands)
    return _OF_REALS.get(function)


@functools.cache
def lanes_for(function: str, held: tuple[np.dtype, ...], dtypes: tuple[np.dtype, ...]) -> np.dtype | str | None:
    """The lanes that an instruction needs, None if either will do, or the reason why it has no vector code.

    `held` are the dtypes that its operands have before they are converted.
    """
    *taken, given = dtypes
    if odd := [each for each in (*held, *dtypes) if each.kind not in "biuf" or each.itemsize > 8]:
        return f"needs real values, got {odd[0]}"
    if not _rule(function, taken[-1]) or len(set(taken[function == "where" :])) > 1:
        return f"has no {function} for {' and '.join(map(str, dict.fromkeys(taken)))}"
    pairs = list(zip(held, taken, strict=True))
    if any(own.kind == "f" and own.itemsize == 8 and to == _HALF for own, to in pairs):
        return "would round float64 twice on its way to float16"
    if any(own.kind == "f" and to.kind == "u" and to.itemsize >= 4 for own, to in pairs):
        return f"does not convert floats to {given}"
    if any(each.itemsize == 8 for each in (*dtypes, *(own for own, to in pairs if to.kind != "f"))):
        is_mixed = any(each.kind == "f" and each.itemsize < 8 for each in dtypes)
        return f"has no {function} that mixes {given} with values of 64 bits" if is_mixed else _DOUBLE
    return _SINGLE if any(each.kind == "f" for each in dtypes) else None


def _needs(problem: MapReduce) -> list[np.dtype | str | None]:
    constants, instructions, _ = problem.formula
    held = [spec.dtype for spec in problem.inputs] + [number.dtype for number in constants]
    held += [each.dtypes[-1] for each in instructions]
    return [lanes_for(name, tuple(held[i] for i in operands), dtypes) for name, operands, dtypes in instructions]


def refusal(problem: MapReduce) -> str | None:
    needs, arrays = _needs(problem), len(problem.inputs) + len(problem.results)
    if reasons := [need for need in needs if isinstance(need, str)]:
        return reasons[0]
    if len(set(needs) - {None}) > 1:
        return "computes in 32 or in 64 bits, but not in both"
    return f"takes up to {MOST_ARRAYS} arrays, got {arrays}" if arrays > MOST_ARRAYS else None


def _wrapped(t: _Terms, term: Term, dtype: np.dtype) -> Term:
    spare_bits = 8 * (t.lanes.itemsize - dtype.itemsize)
    if dtype.kind not in "iu" or not spare_bits:
        return term
    if dtype.kind == "u":
        return t.bitwise_and(term, int(np.iinfo(dtype).max))
    return t.right_shift_signed(t.left_shift(term, spare_bits), spare_bits)


def _converted(t: _Terms, term: Term, own: np.dtype, to: np.dtype) -> Term:
    if own == to:
        return term
    if own == _HALF and term.function != "input":
        term = t.rounded_to_half(term)
    if own.kind in "iu":
        if to.kind in "iu":
            return term if np.can_cast(own, to) else _wrapped(t, term, to)
        term = getattr(t, f"real_of_{_sign_of(own)}")(term)
    if to.kind in "iu":
        # What does not fit becomes the least integer, as on x86. Narrower integers go by way of int32 there.
        limit = 2.0 ** (max(8 * to.itemsize, 32) - 1)
        term = term if own == _BOOL else t.where(t.less(t.absolute(term), limit), term, -limit)
        whole = t.integer_of_real(term, term)
        return whole if own == _BOOL else _wrapped(t, whole, to)
    if to == _BOOL:
        return t.not_equal(term, 0.0)
    return t.rounded_to_half(term) if to == _HALF and not np.can_cast(own, to) else term


@quietly
def lowered(problem: MapReduce) -> Lowered:
    """For a problem without a `refusal`."""
    constants, instructions, given = problem.formula
    t = _Terms(_DOUBLE if any(need is not None and need == _DOUBLE for need in _needs(problem)) else _SINGLE)
    # Integers that are only ever converted to floats are converted as they are read.
    exact = {i for each in instructions for i, to in zip(each.operands, each.dtypes, strict=False) if to.kind != "f"}
    inputs, values = [], list[tuple[Any, np.dtype]]()
    for i, spec in enumerate(problem.inputs):
        own, is_integer = spec.dtype.newbyteorder("="), spec.dtype.kind in "iu" and i in exact
        inputs.append(Array(len(given) + i, spec, Term("input"), is_integer))
        values.append((inputs[-1].term, np.promote_types(own, _HALF) if own.kind in "iu" and not is_integer else own))
    values += [(each, each.dtype) for each in constants]

    count = t.constant(1.0 * math.prod(problem.shape[axis] for axis in problem.axes))

    def operand(i: int, to: np.dtype) -> Term:
        value, own = values[i]
        if isinstance(value, Term):
            return _converted(t, value, own, to)
        return t.constant(int(value.astype(to)) if to.kind in "iu" else float(value.astype(to)))

    for function, operands, (*taken, result) in instructions:
        rule = _rule("sum" if function == "mean" else function, taken[-1])
        assert rule is not None
        term = rule(t, *map(operand, operands, [_BOOL] * len(taken) if function in _LOGIC else taken))
        if function == "mean":
            term = t.divide(term, count)
        elif function == "astype" and result == _HALF and term.function not in ("input", "rounded_to_half"):
            term = t.rounded_to_half(term)
        values.append((_wrapped(t, term, result) if function in _WRAP else term, result))

    results = []
    for place, (spec, instruction) in enumerate(zip(problem.results, given, strict=True)):
        term, _ = values[len(values) - len(instructions) :][instruction]
        if term.function == "rounded_to_half" and spec.dtype.itemsize == 2:  # writing it rounds anyway
            (term,) = term.operands
        results.append(Array(place, spec, term, spec.dtype.kind in "iu"))
    return Lowered(t.lanes, problem.axes, inputs, results)
