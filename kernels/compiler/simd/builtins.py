"""Python's own functions in kernels. Numba's forms of them take far more instructions, and so longer to compile."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.imputils import RefType, iternext_impl, lower_builtin
from numba.extending import models, register_model

from numkern.kernels.compiler.simd.contexts import target
from numkern.kernels.compiler.simd.primitive import WORD, Code, Value, primitive


def _common(*args: Any) -> Any:
    return target().typing_context.unify_types(*args)


def _define_extreme(function: Any, beats: str) -> None:
    @primitive(_common, implements=function)
    def extreme(code: Code, *values: Value) -> Any:
        builder, kind = code.builder, _common(*(value.type for value in values))
        compare = builder.fcmp_ordered if isinstance(kind, types.Float) else builder.icmp_signed
        return functools.reduce(
            lambda best, other: builder.select(compare(beats, other, best), other, best),
            [code.cast(value, kind) for value in values],
        )


_define_extreme(min, "<")
_define_extreme(max, ">")
primitive(types.int64, implements=int)(lambda code, value: code.integer(value))


@primitive(types.boolean, implements=bool, operands=((types.Integer, types.Boolean),))
def _truth(code: Code, value: Value) -> Any:
    return code.builder.icmp_signed("!=", value.llvm, value.llvm.type(0))


@primitive(
    lambda items, index: items[index.literal_value],
    implements=operator.getitem,
    operands=(types.BaseTuple, types.IntegerLiteral),
)
def _item(code: Code, items: Value, index: Value) -> Any:
    return code.builder.extract_value(items.llvm, index.type.literal_value % len(items.type))


def _floor_division(code: Code, a: Value, b: Value) -> tuple[Any, Any]:
    """The quotient and the remainder. Both are 0 for a divisor of 0, at which a processor would trap."""
    builder, x, y = code.builder, code.integer(a), code.integer(b)
    is_zero = builder.icmp_signed("==", y, WORD(0))
    x, y = builder.select(is_zero, y, x), builder.select(is_zero, WORD(1), y)
    quotient, rest = builder.sdiv(x, y), builder.srem(x, y)
    has_other_sign = builder.icmp_signed("<", builder.xor(rest, y), WORD(0))
    borrow = builder.sext(builder.and_(builder.icmp_signed("!=", rest, WORD(0)), has_other_sign), WORD)
    return builder.add(quotient, borrow), builder.add(rest, builder.and_(y, borrow))


_INTEGERS = (types.Integer, types.Integer)
primitive(types.int64, implements=operator.floordiv, operands=_INTEGERS)(lambda *args: _floor_division(*args)[0])
primitive(types.int64, implements=operator.mod, operands=_INTEGERS)(lambda *args: _floor_division(*args)[1])


class _Range(types.IterableType):
    """Its start, its stop and its step."""

    iterator_type: Any = None


class _Counter(types.SimpleIteratorType):
    """Where its next number is kept, its stop and its step."""


RANGE, _COUNTER = _Range("range"), _Counter("range's iterator", types.int64)
_Range.iterator_type = _COUNTER


@register_model(_Range)
@register_model(_Counter)
class _Model(models.StructModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        first = types.int64 if kind == RANGE else types.CPointer(types.int64)
        super().__init__(manager, kind, [("first", first), ("stop", types.int64), ("step", types.int64)])


@primitive(lambda *args: RANGE if all(isinstance(arg, types.Integer) for arg in args) else None, implements=range)
def _range(code: Code, *args: Value) -> Any:
    given = list(map(code.integer, args))
    if len(given) == 3:
        code.fail_if(code.builder.icmp_signed("==", given[2], WORD(0)))
    return cgutils.pack_struct(code.builder, [*[WORD(0)] * (len(given) == 1), *given, WORD(1)][:3])


@lower_builtin("getiter", _Range)
def _start(context: Any, builder: Any, signature: Any, args: Sequence[Any]) -> Any:
    start, *rest = cgutils.unpack_tuple(builder, args[0])
    return cgutils.pack_struct(builder, [cgutils.alloca_once_value(builder, start), *rest])


@lower_builtin("iternext", _Counter)
@iternext_impl(RefType.UNTRACKED)
def _count(context: Any, builder: Any, signature: Any, args: Sequence[Any], result: Any) -> None:
    place, stop, step = cgutils.unpack_tuple(builder, args[0])
    number, flip = builder.load(place), builder.ashr(step, WORD(63))  # flipping all bits reverses the order
    result.set_valid(builder.icmp_signed("<", builder.xor(number, flip), builder.xor(stop, flip)))
    result.yield_(number)
    builder.store(builder.add(number, step, flags=["nsw"]), place)
