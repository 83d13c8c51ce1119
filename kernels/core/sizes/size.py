"""A number that stands for many: an expression over symbols, with its value in one example.

Arithmetic makes a new expression. A comparison answers from the example, and leaves a guard. Code that needs a plain
number, as `range` and NumPy do, gets the example's, and *pins* the expression to it. So code that knows nothing of
sizes is still right, if for fewer of them.

The one exception is the hash, which goes by the expression. A cache then merely misses, but a set or a dict cannot tell
which sizes are equal. Users' code cannot be expected to know that, so there a hash pins the size, and so does its text.
"""

import contextvars
import math
import operator
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from numkern.kernels.core.sizes.terms import (
    ADD,
    DIVIDE,
    EQUAL,
    EXACT,
    FLOOR_DIVIDE,
    LARGER,
    LESS,
    MULTIPLY,
    ROOT,
    SINGLE,
    SMALLER,
    Operand,
    Term,
    constant,
)

# To a type checker a size must pass for any number, as it does for the code that gets it.
if TYPE_CHECKING:
    _Number = Any
else:
    _Number = object

in_users_code = contextvars.ContextVar("numkern in user's code", default=False)


def _is_users_call() -> bool:
    """Whether the method that asks was called from outside numkern, whose own caches hash sizes all the time."""
    return not sys._getframe(2).f_globals.get("__name__", "").startswith("numkern.")


class Size(_Number):
    """`scale * term + offset`. Constant factors and summands are kept so, and cost no term. A float has neither."""

    __slots__ = ("offset", "scale", "term", "value")

    def __init__(self, term: Term, scale: int = 1, offset: int = 0) -> None:
        self.term = term
        self.scale = scale
        self.offset = offset
        self.value = scale * term.value + offset

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So `isinstance` takes it for the number that it stands for."""
        return type(self.value)

    @property
    def operand(self) -> Operand:
        return self.term.number, self.scale, self.offset

    def __hash__(self) -> int:
        if in_users_code.get() and _is_users_call():
            return hash(self.pinned())
        return hash((id(self.term), self.scale, self.offset))

    def __repr__(self) -> str:
        return repr(self.pinned() if in_users_code.get() and _is_users_call() else self.value)

    def __format__(self, how: str) -> str:
        return format(self.pinned() if in_users_code.get() and _is_users_call() else self.value, how)

    def pinned(self) -> Any:
        self.term.pin()
        return self.value

    def __index__(self) -> int:
        return operator.index(self.pinned())

    def __int__(self) -> int:
        return int(self.pinned())

    def __float__(self) -> float:
        return float(self.pinned())

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.pinned(), dtype)

    def __array_ufunc__(self, function: np.ufunc, method: str, *inputs: Any, **more: Any) -> Any:
        """A NumPy scalar to the left of an operator arrives here, as an array if the operator compares."""
        if function in _OPERATORS and method == "__call__" and not more:
            numbers = [each.item() if type(each) is np.ndarray and not each.ndim else _number(each) for each in inputs]
            if None not in map(_number, numbers):
                return _OPERATORS[function](*numbers)
        return getattr(function, method)(*map(pinned, inputs), **more)

    def __getattr__(self, name: str) -> Any:
        """Such as `bit_length`."""
        if name.startswith("_") or not hasattr(self.value, name):
            raise AttributeError(name)
        return getattr(self.pinned(), name)

    def __bool__(self) -> bool:
        return not _equals(self, 0)

    def __neg__(self) -> Any:
        return _product(self, -1)

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return -self if _is_below(self, 0) else self

    def __floor__(self) -> Any:
        return self if type(self.value) is int else _applied(FLOOR_DIVIDE, self, 1, math.floor(self.value))

    def __ceil__(self) -> Any:
        return -math.floor(-self)

    def __trunc__(self) -> Any:
        return math.ceil(self) if _is_below(self, 0) else math.floor(self)

    def __round__(self, digits: Any = None) -> Any:
        return round(self.pinned(), digits)


def pinned(number: Any) -> Any:
    """Returns the plain number, and narrows the guards to it."""
    return number.pinned() if type(number) is Size else number


def example(number: Any) -> Any:
    """Returns the plain number, and leaves no guard. It is for choices that are right for any size."""
    return number.value if type(number) is Size else number


def _number(value: Any) -> Any:
    """Returns a size or a Python number, or None for anything else."""
    kind = type(value)
    if kind is int or kind is Size or kind is float:
        return value
    if kind is bool or isinstance(value, np.integer | np.bool_):
        return int(value)
    return float(value) if kind is np.float64 else None


def _is_whole(number: Any) -> bool:
    return type(number.value if type(number) is Size else number) is int


def _applied(op: int, a: Any, b: Any, value: Any) -> Any:
    """Returns the size that is a new term. At least one operand is a size."""
    symbols = (a if type(a) is Size else b).term.symbols
    is_foreign = type(b) is Size and b.term.symbols is not symbols
    if is_foreign or not abs(value) <= (EXACT if type(value) is int else 1e300):
        pinned(a), pinned(b)
        return value
    left = a.operand if type(a) is Size else constant(a)
    right = b.operand if type(b) is Size else constant(b)
    return Size(symbols.term(op, left, right, value))


def _affine(term: Term, scale: int, offset: int) -> Any:
    if not scale:
        return offset
    size = Size(term, scale, offset)
    return size if -EXACT < scale < EXACT and -EXACT < offset < EXACT else size.pinned()


def _factored(size: Size) -> tuple[int, Size]:
    """Returns the largest constant factor, and the rest."""
    factor = math.gcd(size.scale, size.offset) * (1 if size.scale > 0 else -1)
    return factor, size if factor == 1 else Size(size.term, size.scale // factor, size.offset // factor)


def _sum(a: Any, b: Any) -> Any:
    if type(a) is not Size:
        a, b = b, a
    if type(a.value) is not int or not _is_whole(b):
        return b if type(b) is float and math.isinf(b) else _applied(ADD, a, b, a.value + example(b))
    if type(b) is int:
        return _affine(a.term, a.scale, a.offset + b)
    if a.term is b.term:
        return _affine(a.term, a.scale + b.scale, a.offset + b.offset)
    if a.term.number > b.term.number:
        a, b = b, a
    factor = math.gcd(a.scale, b.scale) * (1 if a.scale > 0 else -1)
    left, right = Size(a.term, a.scale // factor), Size(b.term, b.scale // factor)
    return _applied(ADD, left, right, left.value + right.value) * factor + (a.offset + b.offset)


def _product(a: Any, b: Any) -> Any:
    if type(a) is not Size:
        a, b = b, a
    if type(a.value) is not int or not _is_whole(b):
        return _applied(MULTIPLY, a, b, a.value * example(b))
    if type(b) is int:
        return a if b == 1 else _affine(a.term, a.scale * b, a.offset * b)
    if a.term.number > b.term.number:
        a, b = b, a
    (first, a), (second, b) = _factored(a), _factored(b)
    return _applied(MULTIPLY, a, b, a.value * b.value) * (first * second)


def _cancelled(a: Size, b: Size) -> Any:
    """Returns the quotient if b is seen to be a factor of a, as an axis is of a stride. Otherwise it is None."""
    (first, a), (second, b) = _factored(a), _factored(b)
    if first % second or a.term.symbols is not b.term.symbols:
        return None
    if a.operand == b.operand:
        return first // second
    factors = (a.term.left, a.term.right)
    if a.term.op == MULTIPLY and (a.scale, a.offset) == (1, 0) and b.operand in factors:
        number, scale, offset = factors[factors[0] == b.operand]
        return Size(a.term.symbols.terms[number], scale, offset) * (first // second)
    return None


def _floor_quotient(a: Any, b: Any) -> Any:
    if not (_is_whole(a) and _is_whole(b)):
        return pinned(a) // pinned(b)
    value = example(a) // example(b)
    if type(b) is int:
        common = math.gcd(a.scale, b) * (1 if b > 0 else -1)
        if common == b:
            return Size(a.term, a.scale // b, a.offset // b)
        divisor, offset = b // common, a.offset // common
        rest = Size(a.term, a.scale // common, offset % divisor)
        return _applied(FLOOR_DIVIDE, rest, divisor, rest.value // divisor) + offset // divisor
    if type(a) is Size and (quotient := _cancelled(a, b)) is not None and b:
        return quotient
    return _applied(FLOOR_DIVIDE, a, b, value)


def _bound(size: Size, most: int) -> None:
    """Leaves the guard that a whole size is at most so much."""
    if size.scale > 0:
        size.term.at_most((most - size.offset) // size.scale)
    else:
        size.term.at_least(-((most - size.offset) // -size.scale))


def _is_below(a: Any, b: Any) -> bool:
    answer = example(a) < example(b)
    if not (_is_whole(a) and _is_whole(b)):
        pinned(_applied(LESS, a, b, int(answer)))
    elif type(b) is int:
        _bound(a, b - 1) if answer else _bound(Size(a.term, -a.scale, -a.offset), -b)
    elif type(a) is int:
        _is_below(b, a + 1)
    elif type(gap := a - b) is Size:
        _is_below(gap, 0)
    return answer


def _equals(a: Any, b: Any) -> bool:
    if type(a) is not Size:
        a, b = b, a
    answer = a.value == example(b)
    if type(b) is Size and a.term is b.term and a.operand == b.operand:
        return True
    if type(b) is int and type(a.value) is int:
        root, rest = divmod(b - a.offset, a.scale)
        if answer:
            a.term.pin()
        elif b in (0, 1):  # Sizes seldom lie on both sides of these, and a bound costs no term.
            _is_below(a, b), _is_below(b, a)
        elif not rest and a.term.low <= root <= a.term.high:
            pinned(_applied(EQUAL, a, b, 0))
    else:
        pinned(_applied(EQUAL, a, b, int(answer)))
    return answer


def _define(name: str, function: Callable[[Any, Any], Any], *, has_reflection: bool = True) -> None:
    plain = getattr(operator, f"__{name}__", divmod)

    def method(size: Size, other: Any) -> Any:
        number = other if type(other) is int else _number(other)
        if number is not None:
            return function(size, number)
        return plain(size.pinned(), other) if isinstance(other, np.ndarray | np.generic | complex) else NotImplemented

    def reflected(size: Size, other: Any) -> Any:
        number = other if type(other) is int else _number(other)
        return plain(other, size.pinned()) if number is None else function(number, size)

    setattr(Size, f"__{name}__", method)
    if has_reflection:
        setattr(Size, f"__r{name}__", reflected)


def _pinning(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: function(pinned(a), pinned(b))


def _remainder(a: Any, b: Any) -> Any:
    return a - a // b * b if _is_whole(a) and _is_whole(b) else pinned(a) % pinned(b)


_define("add", _sum)
_define("sub", lambda a, b: _sum(a, -b))
_define("mul", _product)
_define("floordiv", _floor_quotient)
_define("truediv", lambda a, b: _applied(DIVIDE, a, b, example(a) / example(b)))
_define("mod", _remainder)
_define("divmod", lambda a, b: (a // b, a % b))
for _name in ("pow", "lshift", "rshift", "and", "or", "xor"):
    _define(_name, _pinning(getattr(operator, f"__{_name}__")))
_define("eq", _equals, has_reflection=False)
_define("ne", lambda a, b: not _equals(a, b), has_reflection=False)
_define("lt", _is_below, has_reflection=False)
_define("gt", lambda a, b: _is_below(b, a), has_reflection=False)
_define("le", lambda a, b: b == b and not _is_below(b, a), has_reflection=False)
_define("ge", lambda a, b: b == b and not _is_below(a, b), has_reflection=False)

_OPERATORS: dict[np.ufunc, Callable[[Any, Any], Any]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.floor_divide: operator.floordiv,
    np.true_divide: operator.truediv,
}


def _extreme(op: int, a: Any, b: Any, value: Any) -> Any:
    if a is b:
        return a
    return _applied(op, a, b, value if _is_whole(a) and _is_whole(b) else float(value))


def smaller(a: Any, b: Any) -> Any:
    """It is `min` without a guard, for where either may win."""
    if type(a) is not Size and type(b) is not Size:
        return b if b < a else a
    return _extreme(SMALLER, a, b, min(example(a), example(b)))


def larger(a: Any, b: Any) -> Any:
    """It is `max` without a guard."""
    if type(a) is not Size and type(b) is not Size:
        return b if b > a else a
    return _extreme(LARGER, a, b, max(example(a), example(b)))


def is_less(a: Any, b: Any) -> Any:
    """Returns 1 or 0 without a guard, for `chosen` or for a plan."""
    if type(a) is not Size and type(b) is not Size:
        return a < b
    return _applied(LESS, a, b, int(example(a) < example(b)))


def chosen(condition: Any, a: Any, b: Any) -> Any:
    """Returns `a if condition else b` without a guard. They are whole numbers, or named tuples of those."""
    if type(condition) is not Size:
        return a if condition else b
    if a is b:
        return a
    if isinstance(a, tuple):
        return type(a)(*[chosen(condition, *pair) for pair in zip(a, b, strict=True)])
    return b + condition * (a - b)


def in_single(number: Any) -> Any:
    """Returns it rounded to float32."""
    value = float(np.float32(example(number)))
    return _applied(SINGLE, number, 0, value) if type(number) is Size else value


def square_root(number: Any) -> Any:
    value = float(np.sqrt(example(number)))
    return _applied(ROOT, number, 0, value) if type(number) is Size else value
