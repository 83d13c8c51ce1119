"""Pointers: how kernels see memory. They need no reference counts, and one type fits every rank and order."""

import operator
from typing import Any, Protocol, Self, TypeVar

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from numkern.kernels.compiler.simd.host import CHECKED, VECTOR_BYTES
from numkern.kernels.compiler.simd.primitive import ADDRESS, BYTE, I32, WORD, Code, Value, like_first, primitive

Element = TypeVar("Element")


class Pointer(Protocol[Element]):
    """`p + n` moves by n elements and `p[n]` is the element there. Negative numbers go backwards."""

    def __add__(self, elements: int, /) -> Self: ...
    def __getitem__(self, index: int, /) -> Element: ...
    def __setitem__(self, index: int, value: Element, /) -> None: ...


Floats = Pointer[float]  # float32 or float64: the dtype that the kernel is compiled for
Table = Pointer[int]
Bytes = Pointer[bytes]
Arrays = tuple[Bytes, ...]  # as a kernel's last argument, all the further ones


class PointerType(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype, self.itemsize = dtype, dtype.bitwidth // 8
        super().__init__(f"pointer({dtype})")


BYTES, TABLE = PointerType(types.uint8), PointerType(types.int64)
_BOUNDED = ir.LiteralStructType([ADDRESS] * 3)  # the address, the first valid byte and the end


@register_model(PointerType)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, pointer: PointerType) -> None:
        super().__init__(manager, pointer, _BOUNDED if CHECKED else ADDRESS)


def address_of(code: Code, pointer: Any) -> Any:
    return code.builder.extract_value(pointer, 0) if CHECKED else pointer


def pointer_to(code: Code, address: Any, size: Any) -> Any:
    """A pointer to `size` valid bytes."""
    address = code.builder.bitcast(address, ADDRESS)
    if not CHECKED:
        return address
    return cgutils.pack_struct(code.builder, [address, address, code.builder.gep(address, [size])])


def moved_bytes(code: Code, pointer: Value, distance: Any) -> Value:
    address = code.builder.gep(address_of(code, pointer.llvm), [distance])
    return Value(pointer.type, code.builder.insert_value(pointer.llvm, address, 0) if CHECKED else address)


def moved(code: Code, pointer: Value, elements: Any) -> Value:
    return moved_bytes(code, pointer, code.builder.mul(elements, WORD(pointer.type.itemsize)))


def access(code: Code, pointer: Value, target: Any, size: Any) -> Any:
    """The address as an LLVM pointer to `target`, for touching `size` bytes. Every load and store uses this."""
    builder, address = code.builder, address_of(code, pointer.llvm)
    if CHECKED:
        before = builder.icmp_unsigned("<", address, builder.extract_value(pointer.llvm, 1))
        after = builder.icmp_unsigned(">", builder.gep(address, [size]), builder.extract_value(pointer.llvm, 2))
        touches = builder.icmp_signed(">", size, WORD(0))
        code.fail_if(builder.and_(touches, builder.or_(before, after)))
    return builder.bitcast(address, target.as_pointer())


def element(code: Code, pointer: Value) -> Any:
    return access(code, pointer, code.context.get_value_type(pointer.type.dtype), WORD(pointer.type.itemsize))


@primitive(like_first, implements=operator.iadd, operands=(PointerType, types.Integer))
@primitive(like_first, implements=operator.add, operands=(PointerType, types.Integer))
def _advance(code: Code, pointer: Value, elements: Value) -> Any:
    return moved(code, pointer, code.integer(elements)).llvm


@primitive(lambda pointer, _: pointer.dtype, implements=operator.getitem, operands=(PointerType, types.Integer))
def _get(code: Code, pointer: Value, index: Value) -> Any:
    return code.builder.load(element(code, moved(code, pointer, code.integer(index))), align=1)


@primitive(implements=operator.setitem, operands=(PointerType, types.Integer, types.Number))
def _set(code: Code, pointer: Value, index: Value, value: Value) -> None:
    target = element(code, moved(code, pointer, code.integer(index)))
    code.builder.store(code.cast(value, pointer.type.dtype), target, align=1)


@primitive(lambda _, like: like)
def cast(code: Code, pointer: Value, like: Value) -> Any:
    """The same address, pointing to the kind of element that `like` does."""
    return pointer.llvm


@primitive(BYTES)
def as_bytes(code: Code, pointer: Value) -> Any:
    return pointer.llvm


@primitive(TABLE)
def as_table(code: Code, pointer: Value) -> Any:
    return pointer.llvm


@primitive(like_first)
def narrow(code: Code, pointer: Value, size: Value) -> Any:
    """The same pointer, for which bounds checks allow only the next `size` bytes."""
    return pointer_to(code, access(code, pointer, ADDRESS.pointee, code.integer(size)), code.integer(size))


@primitive(like_first)
def square_on_stack(code: Code, like: Value) -> Any:
    """Room for as many vectors as one has lanes, until the calling function returns."""
    size = VECTOR_BYTES * VECTOR_BYTES // like.type.itemsize
    room = cgutils.alloca_once(code.builder, ir.ArrayType(BYTE, size))
    room.align = VECTOR_BYTES
    return pointer_to(code, room, WORD(size))


@primitive(types.int64)
def itemsize(code: Code, pointer: Value) -> Any:
    return WORD(pointer.type.itemsize)


@primitive(types.int64)
def lanes(code: Code, pointer: Value) -> Any:
    """How many of the pointer's elements fill a vector."""
    return WORD(VECTOR_BYTES // pointer.type.itemsize)


@primitive(types.int64)
def address(code: Code, pointer: Value) -> Any:
    return code.builder.ptrtoint(address_of(code, pointer.llvm), WORD)


@primitive()
def prefetch(code: Code, where: Value) -> None:
    """Start to bring the line at an `address` into the second-level cache. Any address is harmless."""
    code.call("llvm.prefetch.p0", ir.VoidType(), code.builder.inttoptr(where.llvm, ADDRESS), I32(0), I32(2), I32(1))


POINTER_WORDS = 3 if CHECKED else 1


def _entry(code: Code, table: Value, index: Value) -> Any:
    entry = moved(code, table, code.builder.mul(code.integer(index), WORD(POINTER_WORDS)))
    return access(code, entry, code.context.get_value_type(BYTES), WORD(8 * POINTER_WORDS))


@primitive()
def keep_pointer(code: Code, table: Value, index: Value, pointer: Value) -> None:
    """In a table that has POINTER_WORDS for each."""
    code.builder.store(pointer.llvm, _entry(code, table, index))


@primitive(lambda table, index, like: like)
def kept_pointer(code: Code, table: Value, index: Value, like: Value) -> Any:
    return code.builder.load(_entry(code, table, index))


@primitive()
def pass_on(code: Code, failed: Value) -> None:
    """Fail if a call through an address has."""
    code.fail_if(failed.llvm)


@primitive(BYTES)
def bytes_at(code: Code, address: Value, before: Value, after: Value) -> Any:
    """A pointer for which bounds checks allow so many bytes before it, and so many from it on."""
    builder = code.builder
    first = builder.inttoptr(builder.sub(address.llvm, before.llvm), ADDRESS)
    whole = pointer_to(code, first, builder.add(before.llvm, after.llvm))
    return moved_bytes(code, Value(BYTES, whole), before.llvm).llvm
