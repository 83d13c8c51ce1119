"""Vectors of the host's width, with Python's operators. A number beside a vector stands for each of its lanes."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from numkern.kernels.compiler.simd.host import CHEAP_MASKS, VECTOR_BYTES
from numkern.kernels.compiler.simd.pointer import access, moved
from numkern.kernels.compiler.simd.primitive import I32, WORD, Code, Primitive, Value, like_first, primitive

CONTRACT = ("contract",)  # allows fused multiply-adds, and nothing that would change NaN or infinity


class Vector(Protocol):
    def __add__(self, other: Self | float, /) -> Self: ...
    def __radd__(self, other: float, /) -> Self: ...
    def __sub__(self, other: Self | float, /) -> Self: ...
    def __rsub__(self, other: float, /) -> Self: ...
    def __mul__(self, other: Self | float, /) -> Self: ...
    def __rmul__(self, other: float, /) -> Self: ...
    def __truediv__(self, other: Self | float, /) -> Self: ...
    def __rtruediv__(self, other: float, /) -> Self: ...
    def __lt__(self, other: Self | float, /) -> Any: ...
    def __le__(self, other: Self | float, /) -> Any: ...
    def __gt__(self, other: Self | float, /) -> Any: ...
    def __ge__(self, other: Self | float, /) -> Any: ...
    def __eq__(self, other: object, /) -> Any: ...
    def __ne__(self, other: object, /) -> Any: ...
    def __neg__(self) -> Self: ...
    def __abs__(self) -> Self: ...


class RegisterType(types.Type):
    """A type whose values are one LLVM value."""

    llvm: Any


class VectorType(RegisterType):
    """Of integers, it has only `maximum` and `minimum`."""

    def __init__(self, dtype: Any, registers: int = 1) -> None:
        self.dtype, self.itemsize, self.registers = dtype, dtype.bitwidth // 8, registers
        self.lanes, self.is_real = registers * VECTOR_BYTES // self.itemsize, isinstance(dtype, types.Float)
        real = ir.FloatType() if self.itemsize == 4 else ir.DoubleType()
        self.llvm = ir.VectorType(real if self.is_real else ir.IntType(dtype.bitwidth), self.lanes)
        self.suffix = f"v{self.lanes}{'f' if self.is_real else 'i'}{dtype.bitwidth}"
        super().__init__(f"vector({dtype}, {registers})")


class MaskType(RegisterType):
    """The result of comparing vectors."""

    def __init__(self, lanes: int) -> None:
        self.llvm = ir.VectorType(ir.IntType(1), lanes)
        super().__init__(f"mask({lanes})")


@register_model(VectorType)
@register_model(MaskType)
class RegisterModel(models.PrimitiveModel):
    def __init__(self, manager: Any, register: RegisterType) -> None:
        super().__init__(manager, register, register.llvm)


def vector_of(like: Any, *_: Any) -> VectorType:
    return like if isinstance(like, VectorType) else VectorType(like.dtype)


def vector_among(*args: Any) -> VectorType:
    return next(arg for arg in args if isinstance(arg, VectorType))


def shuffle(code: Code, a: Any, b: Any, order: Sequence[int]) -> Any:
    return code.builder.shuffle_vector(a, b, ir.VectorType(I32, len(order))(list(order)))


def broadcast(code: Code, scalar: Any, lanes: int) -> Any:
    first = code.builder.insert_element(ir.VectorType(scalar.type, lanes)(ir.Undefined), scalar, I32(0))
    return code.builder.shuffle_vector(first, first, ir.VectorType(I32, lanes)(None))


def as_vectors(code: Code, *values: Value) -> list[Any]:
    kind = vector_among(*(value.type for value in values))
    return [v.llvm if v.type == kind else broadcast(code, code.cast(v, kind.dtype), kind.lanes) for v in values]


def first_lanes_mask(code: Code, count: Any, lanes: int) -> Any:
    """True in the lanes below `count`, which is between 0 and `lanes`."""
    builder = code.builder
    if CHEAP_MASKS:
        bits = builder.trunc(builder.sub(builder.shl(WORD(1), count), WORD(1)), ir.IntType(lanes))
        return builder.bitcast(bits, ir.VectorType(ir.IntType(1), lanes))
    indices = ir.VectorType(I32, lanes)(list(range(lanes)))
    return builder.icmp_signed("<", indices, broadcast(code, builder.trunc(count, I32), lanes))


def _at_most(code: Code, count: Any, lanes: int) -> Any:
    return code.call("llvm.smin.i64", WORD, count, WORD(lanes))


def emit_load(code: Code, source: Value, count: Any = None) -> Any:
    kind = vector_of(source.type)
    if count is None:
        return code.builder.load(access(code, source, kind.llvm, WORD(VECTOR_BYTES)), align=1)
    count = _at_most(code, count, kind.lanes)
    address = access(code, source, kind.llvm, code.builder.mul(count, WORD(kind.itemsize)))
    return _masked_load(code, kind, address, first_lanes_mask(code, count, kind.lanes))


def _masked_load(code: Code, kind: VectorType, address: Any, mask: Any) -> Any:
    return code.call(f"llvm.masked.load.{kind.suffix}.p0", kind.llvm, address, I32(1), mask, kind.llvm(None))


def emit_store(code: Code, target: Value, vector: Any, count: Any = None) -> None:
    kind = vector_of(target.type)
    if count is None:
        code.builder.store(vector, access(code, target, kind.llvm, WORD(VECTOR_BYTES)), align=1)
        return
    count = _at_most(code, count, kind.lanes)
    address = access(code, target, kind.llvm, code.builder.mul(count, WORD(kind.itemsize)))
    mask = first_lanes_mask(code, count, kind.lanes)
    code.call(f"llvm.masked.store.{kind.suffix}.p0", ir.VoidType(), vector, address, I32(1), mask)


@primitive(vector_of)
def load(code: Code, source: Value, count: Value | None = None) -> Any:
    """The vector at `source`. With a `count`, no more than that many elements are read, and zeros follow them."""
    if count is None:
        return emit_load(code, source)
    builder, kind, wanted = code.builder, vector_of(source.type), code.integer(count)
    result = cgutils.alloca_once(builder, kind.llvm)
    with builder.if_else(builder.icmp_signed(">=", wanted, WORD(kind.lanes)), likely=True) as (whole, part):
        with whole:
            builder.store(emit_load(code, source), result)
        with part:
            builder.store(emit_load(code, source, wanted), result)
    return builder.load(result)


@primitive(vector_of)
def load_between(code: Code, source: Value, first: Value, end: Value) -> Any:
    """The lanes from `first` to `end` of the vector at `source`, and zeros in the others. Any numbers will do."""
    builder, kind = code.builder, vector_of(source.type)
    low, high = (
        code.call("llvm.smax.i64", WORD, _at_most(code, each.llvm, kind.lanes), WORD(0)) for each in (first, end)
    )
    access(code, moved(code, source, low), kind.llvm, builder.mul(builder.sub(high, low), WORD(kind.itemsize)))
    mask = builder.and_(first_lanes_mask(code, high, kind.lanes), builder.not_(first_lanes_mask(code, low, kind.lanes)))
    return _masked_load(code, kind, access(code, source, kind.llvm, WORD(0)), mask)


@primitive()
def store(code: Code, target: Value, vector: Value, count: Value | None = None) -> None:
    """Write a vector at `target`, or no more than its first `count` lanes."""
    if count is None:
        emit_store(code, target, vector.llvm)
        return
    builder, wanted = code.builder, code.integer(count)
    with builder.if_else(builder.icmp_signed(">=", wanted, WORD(vector.type.lanes)), likely=True) as (whole, part):
        with whole:
            emit_store(code, target, vector.llvm)
        with part:
            emit_store(code, target, vector.llvm, wanted)


@primitive(lambda _, like: vector_of(like))
def splat(code: Code, number: Value, like: Value) -> Any:
    """`number` in every lane, in the dtype of the pointer or vector `like`."""
    return broadcast(code, code.cast(number, like.type.dtype), vector_of(like.type).lanes)


@primitive(lambda _, a, b: vector_among(a, b))
def where(code: Code, mask: Value, a: Value, b: Value) -> Any:
    return code.builder.select(mask.llvm, *as_vectors(code, a, b))


@primitive(types.boolean)
def any_lane(code: Code, mask: Value) -> Any:
    bits = code.builder.bitcast(mask.llvm, ir.IntType(mask.type.llvm.count))
    return code.builder.icmp_unsigned("!=", bits, bits.type(0))


@primitive(like_first)
def first_lanes(code: Code, vector: Value, count: Value, rest: Value) -> Any:
    """The vector with `rest` in its lanes from `count` on."""
    lanes = vector.type.lanes
    mask = first_lanes_mask(code, _at_most(code, code.integer(count), lanes), lanes)
    return code.builder.select(mask, *as_vectors(code, vector, rest))


@primitive(like_first)
def even_lanes(code: Code, low: Value, high: Value) -> Any:
    """Every second element of two consecutive vectors."""
    return shuffle(code, low.llvm, high.llvm, range(0, 2 * low.type.lanes, 2))


def _operator(operators: Sequence[Any], returns: Any, emit: Callable[[Any, Any, Any], Any]) -> None:
    for symbol in operators:
        for operands in ((VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)):
            define = primitive(returns, implements=symbol, operands=operands)
            define(lambda code, a, b: emit(code.builder, *as_vectors(code, a, b)))


def _mask_of(*args: Any) -> MaskType:
    return MaskType(vector_among(*args).lanes)


_operator((operator.add, operator.iadd), vector_among, lambda builder, a, b: builder.fadd(a, b, flags=CONTRACT))
_operator((operator.sub, operator.isub), vector_among, lambda builder, a, b: builder.fsub(a, b, flags=CONTRACT))
_operator((operator.mul, operator.imul), vector_among, lambda builder, a, b: builder.fmul(a, b, flags=CONTRACT))
_operator((operator.truediv,), vector_among, lambda builder, a, b: builder.fdiv(a, b))
_operator((operator.lt,), _mask_of, lambda builder, a, b: builder.fcmp_ordered("<", a, b))
_operator((operator.le,), _mask_of, lambda builder, a, b: builder.fcmp_ordered("<=", a, b))
_operator((operator.gt,), _mask_of, lambda builder, a, b: builder.fcmp_ordered(">", a, b))
_operator((operator.ge,), _mask_of, lambda builder, a, b: builder.fcmp_ordered(">=", a, b))
_operator((operator.eq,), _mask_of, lambda builder, a, b: builder.fcmp_ordered("==", a, b))
_operator((operator.ne,), _mask_of, lambda builder, a, b: builder.fcmp_unordered("!=", a, b))


@primitive(like_first, implements=operator.or_, operands=(MaskType, MaskType))
def _either(code: Code, a: Value, b: Value) -> Any:
    return code.builder.or_(a.llvm, b.llvm)


@primitive(like_first, implements=operator.and_, operands=(MaskType, MaskType))
def _both(code: Code, a: Value, b: Value) -> Any:
    return code.builder.and_(a.llvm, b.llvm)


@primitive(like_first, implements=operator.neg, operands=(VectorType,))
def _negate(code: Code, vector: Value) -> Any:
    return code.builder.fneg(vector.llvm)


@primitive(like_first, implements=abs, operands=(VectorType,))
def _absolute(code: Code, vector: Value) -> Any:
    return code.call(f"llvm.fabs.{vector.type.suffix}", vector.type.llvm, vector.llvm)


@primitive(like_first)
def sqrt(code: Code, vector: Value) -> Any:
    return code.call(f"llvm.sqrt.{vector.type.suffix}", vector.type.llvm, vector.llvm)


def _extreme(code: Code, comparison: str, a: Any, b: Any) -> Any:
    # llvm.maximum also orders signed zeros, which costs x86 several more instructions.
    builder = code.builder
    unless_a_is_nan = builder.select(builder.fcmp_ordered(comparison, a, b), a, b)
    return builder.select(builder.fcmp_unordered("uno", a, a), a, unless_a_is_nan)


def emit_integer_extreme(code: Code, name: str, kind: VectorType, *vectors: Any) -> Any:
    return code.call(f"llvm.{'s' if kind.dtype.signed else 'u'}{name}.{kind.suffix}", kind.llvm, *vectors)


def _extreme_of(code: Code, name: str, a: Value, b: Value) -> Any:
    kind, vectors = vector_among(a.type, b.type), as_vectors(code, a, b)
    if kind.is_real:
        return _extreme(code, ">" if name == "max" else "<", *vectors)
    return emit_integer_extreme(code, name, kind, *vectors)


@primitive(vector_among)
def maximum(code: Code, a: Value, b: Value) -> Any:
    """The larger of each pair of lanes, or NaN if either is."""
    return _extreme_of(code, "max", a, b)


@primitive(vector_among)
def minimum(code: Code, a: Value, b: Value) -> Any:
    return _extreme_of(code, "min", a, b)


def _across_lanes(combine: Callable[[Code, Any, Any], Any]) -> Primitive:
    @primitive(lambda vector: vector.dtype)
    def reduce(code: Code, vector: Value) -> Any:
        rest, half = vector.llvm, vector.type.lanes // 2
        while half:
            low, high = shuffle(code, rest, rest, range(half)), shuffle(code, rest, rest, range(half, 2 * half))
            rest, half = combine(code, low, high), half // 2
        return code.builder.extract_element(rest, I32(0))

    return reduce


lane_sum = _across_lanes(lambda code, a, b: code.builder.fadd(a, b))
lane_max = _across_lanes(lambda code, a, b: _extreme(code, ">", a, b))
lane_min = _across_lanes(lambda code, a, b: _extreme(code, "<", a, b))
