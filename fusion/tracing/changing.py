"""A number among a frozen function's arguments that changes from call to call, such as a learning rate.

Its stand-in notes the arithmetic that the function does with it. Each call repeats that in Python, so it keeps Python's
own meaning, and the results that meet arrays are inputs of the program.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numkern.fusion.graph.nodes import Type, Value, constant, placeholder
from numkern.fusion.graph.operations import Varying
from numkern.fusion.tracing.context import active
from numkern.fusion.tracing.tracer import Tracer
from numkern.kernels.core.specs import quietly

_NUMBERS = (int, float, complex, np.number, np.bool_)


class ValueNeeded(BaseException):
    """The function asked for the number itself. It is no `Exception`, so that the function does not handle it."""


class _Step(NamedTuple):
    function: Callable[..., Any]
    operands: tuple[Any, ...]  # plain numbers, or the `_Earlier` results of steps
    kind: type  # of its result


class _Earlier(NamedTuple):
    position: int


class Arithmetic:
    """Its values are first the given numbers, and then the result of each step."""

    def __init__(self, given: Sequence[Any]) -> None:
        self._steps: list[_Step] = []
        self._count = len(given)
        self._branches: dict[int, bool] = {}  # the truth of each value that the function has branched on
        self._inputs: dict[tuple[int, np.dtype], Value] = {}
        self.stand_ins = [
            Changing(self, position, number, frozenset([position])) for position, number in enumerate(given)
        ]
        self.is_open = True
        self.needed: set[int] = set()  # the given numbers whose values the function has asked for

    @property
    def inputs(self) -> list[Value]:
        return list(self._inputs.values())

    def applied(self, function: Callable[..., Any], *operands: Any) -> Any:
        changing = [each for each in operands if type(each) is Changing]
        value = function(*(each._value if type(each) is Changing else each for each in operands))
        if not self.is_open:
            return value
        earlier = tuple(_Earlier(each._position) if type(each) is Changing else each for each in operands)
        self._steps.append(_Step(function, earlier, type(value)))
        sources = frozenset().union(*(each._sources for each in changing))
        result = Changing(self, self._count + len(self._steps) - 1, value, sources)
        if isinstance(value, bool | np.bool_):  # `is True` would not recognise a stand-in, so this counts as a branch
            self._branches[result._position] = bool(value)
            return value
        return result

    def repeated(self, given: Sequence[Any]) -> tuple[list[Any], list[np.ndarray]] | None:
        """All values, and the arrays for `inputs`. None if the function would not do the same with these numbers."""
        values = list(given)
        try:
            for function, operands, kind in self._steps:
                values.append(function(*[values[x.position] if type(x) is _Earlier else x for x in operands]))
                if type(values[-1]) is not kind:
                    return None
            if any(bool(values[position]) is not truth for position, truth in self._branches.items()):
                return None
            return values, self._arrays(values)
        except (ArithmeticError, ValueError):  # the function raises it, or goes another way before it
            return None

    @quietly
    def _arrays(self, values: list[Any]) -> list[np.ndarray]:
        return [np.asarray(values[position], dtype) for position, dtype in self._inputs]


def _operator(function: Any, *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: "Changing", *others: Any) -> Any:
        order = -1 if reflected else 1
        if all(isinstance(other, _NUMBERS) for other in others):
            return self._arithmetic.applied(function, *(self, *others)[::order])
        if others[0] is None or hasattr(others[0], "__array_ufunc__"):
            return NotImplemented
        return function(*(self._plain(), *others)[::order])

    return method


def _of_value(function: Any) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: function(self._plain(), *args, **kwargs)


def _operators(function: Callable[..., Any]) -> tuple[Callable[..., Any], ...]:
    return _operator(function), _operator(function, reflected=True)


class Changing(Varying):
    def __init__(self, arithmetic: Arithmetic, position: int, value: Any, sources: frozenset[int]) -> None:
        self._arithmetic, self._position, self._value, self._sources = arithmetic, position, value, sources

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` answers as for the number."""
        return type(self._value)

    def as_value(self, dtype: np.dtype | None = None) -> Value:
        dtype = np.asarray(self._value).dtype if dtype is None else dtype
        if not self._arithmetic.is_open:
            return constant(np.asarray(self._value, dtype))
        return self._arithmetic._inputs.setdefault((self._position, dtype), placeholder(Type((), dtype)))

    def among(self, values: Sequence[Any]) -> Any:
        """What it is in the call for which `repeated` gave these."""
        return values[self._position]

    def __bool__(self) -> bool:
        if self._arithmetic.is_open:
            self._arithmetic._branches[self._position] = bool(self._value)
        return bool(self._value)

    def _plain(self) -> Any:
        """A stand-in that the function has left somewhere is, after the trace, the number that it was."""
        if self._arithmetic.is_open:
            self._arithmetic.needed |= self._sources
            raise ValueNeeded
        return self._value

    __float__, __int__, __complex__, __index__ = map(_of_value, (float, int, complex, operator.index))
    __round__, __trunc__, __floor__, __ceil__ = map(_of_value, (round, math.trunc, math.floor, math.ceil))
    __hash__, __repr__, __format__ = map(_of_value, (hash, repr, format))
    __str__, __array__ = _of_value(str), _of_value(np.array)
    __divmod__, __rdivmod__ = _of_value(divmod), _of_value(lambda number, other: divmod(other, number))
    __reduce_ex__ = _of_value(lambda number, protocol: (type(number), (number,)))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(self._value, name):
            raise AttributeError(f"{type(self._value).__name__!r} object has no attribute {name!r}")
        return getattr(self._plain(), name)

    def __array_ufunc__(self, function: np.ufunc, method: str, *operands: Any, **more: Any) -> Any:
        if any(isinstance(each, Tracer) for each in operands):
            return NotImplemented
        if method == "__call__" and function.nout == 1 and not more and all(isinstance(x, _NUMBERS) for x in operands):
            return self._arithmetic.applied(function, *operands)
        if method != "__call__" or more or not (trace := active.get()):
            return getattr(function, method)(*(x._plain() if type(x) is Changing else x for x in operands), **more)
        return function(
            *(each if isinstance(each, _NUMBERS) else Tracer(trace, trace.capture(each)) for each in operands)
        )

    __add__, __radd__ = _operators(operator.add)
    __sub__, __rsub__ = _operators(operator.sub)
    __mul__, __rmul__ = _operators(operator.mul)
    __truediv__, __rtruediv__ = _operators(operator.truediv)
    __floordiv__, __rfloordiv__ = _operators(operator.floordiv)
    __mod__, __rmod__ = _operators(operator.mod)
    __pow__, __rpow__ = _operators(pow)
    __and__, __rand__ = _operators(operator.and_)
    __or__, __ror__ = _operators(operator.or_)
    __xor__, __rxor__ = _operators(operator.xor)
    __lshift__, __rlshift__ = _operators(operator.lshift)
    __rshift__, __rrshift__ = _operators(operator.rshift)
    __neg__, __pos__, __abs__, __invert__ = map(_operator, (operator.neg, operator.pos, abs, operator.invert))
    __lt__, __le__, __gt__, __ge__ = map(_operator, (operator.lt, operator.le, operator.gt, operator.ge))
    __eq__, __ne__ = _operator(operator.eq), _operator(operator.ne)
