"""Reads and writes elements stored in any real dtype and either byte order, named by a number at run time.

So a kernel is compiled once for float32 and once for float64, whatever arrays it is given.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from numkern.kernels.compiler.simd.host import HALF_INSTRUCTIONS
from numkern.kernels.compiler.simd.pointer import access
from numkern.kernels.compiler.simd.primitive import I32, WORD, Code, Value, like_first, primitive
from numkern.kernels.compiler.simd.vector import broadcast, vector_of

NATIVE = 0  # the kernel's own dtype, which needs no conversion

_WIDE = [np.dtype(name) for name in ("f2", "f4", "f8", "i2", "i4", "i8", "u2", "u4", "u8")]
_STORED = [*map(np.dtype, ("?", "i1", "u1")), *_WIDE, *(dtype.newbyteorder() for dtype in _WIDE)]
_FLOATS = {2: ir.HalfType(), 4: ir.FloatType(), 8: ir.DoubleType()}
BOOL, HALF = (_STORED.index(np.dtype(each)) + 1 for each in (np.bool_, np.float16))


def storage_code(stored: np.dtype, computed: np.dtype) -> int:
    """The number by which a kernel that computes in one dtype knows an array stored in another."""
    return NATIVE if stored == computed else _STORED.index(stored) + 1


def integers_of(size: int, lanes: int) -> Any:
    return ir.VectorType(ir.IntType(8 * size), lanes)


def in_host_order(code: Code, bits: Any, dtype: np.dtype) -> Any:
    return bits if dtype.isnative else code.call(f"llvm.bswap.v{bits.type.count}i{8 * dtype.itemsize}", bits.type, bits)


def _half_to_single(code: Code, bits: Any) -> Any:
    builder, lanes = code.builder, bits.type.count
    singles, words = ir.VectorType(_FLOATS[4], lanes), integers_of(4, lanes)
    if HALF_INSTRUCTIONS:
        return builder.fpext(builder.bitcast(bits, ir.VectorType(_FLOATS[2], lanes)), singles)
    bits = builder.zext(bits, words)
    magnitude = builder.shl(builder.and_(bits, words(0x7FFF)), words(13))
    finite = builder.bitcast(builder.fmul(builder.bitcast(magnitude, singles), singles(2.0**112)), words)
    is_finite = builder.icmp_unsigned("<", magnitude, words(0x7C00 << 13))
    unsigned = builder.select(is_finite, finite, builder.or_(magnitude, words(0x7F800000)))
    return builder.bitcast(builder.or_(unsigned, builder.shl(builder.lshr(bits, words(15)), words(31))), singles)


def _single_to_half(code: Code, value: Any) -> Any:
    builder, singles, lanes = code.builder, value.type, value.type.count
    words = integers_of(4, lanes)
    if HALF_INSTRUCTIONS:
        return builder.bitcast(builder.fptrunc(value, ir.VectorType(_FLOATS[2], lanes)), integers_of(2, lanes))
    bits = builder.bitcast(value, words)
    magnitude = builder.and_(bits, words(0x7FFFFFFF))
    # The last place of 0.5 is that of a subnormal half, so adding it rounds to one.
    subnormal = builder.bitcast(builder.fadd(builder.bitcast(magnitude, singles), singles(0.5)), words)
    to_even = builder.add(builder.and_(builder.lshr(magnitude, words(13)), words(1)), words(0xFFF - (112 << 23)))
    half = builder.lshr(builder.add(magnitude, to_even), words(13))
    half = builder.select(builder.icmp_unsigned("<", magnitude, words(113 << 23)), subnormal, half)
    half = builder.select(builder.icmp_unsigned(">=", magnitude, words(143 << 23)), words(0x7C00), half)
    half = builder.select(builder.icmp_unsigned(">", magnitude, words(0x7F800000)), words(0x7E00), half)
    return builder.trunc(
        builder.or_(half, builder.shl(builder.lshr(bits, words(31)), words(15))), integers_of(2, lanes)
    )


def _resized(code: Code, value: Any, target: Any) -> Any:
    if value.type == target:
        return value
    return (code.builder.fpext if target.element == _FLOATS[8] else code.builder.fptrunc)(value, target)


def decoded(code: Code, bits: Any, dtype: np.dtype, target: Any) -> Any:
    builder, bits = code.builder, in_host_order(code, bits, dtype)
    if dtype.kind == "b":
        return builder.uitofp(builder.icmp_unsigned("!=", bits, bits.type(None)), target)
    if dtype.kind != "f":
        return (builder.sitofp if dtype.kind == "i" else builder.uitofp)(bits, target)
    if dtype.itemsize == 2:
        return _resized(code, _half_to_single(code, bits), target)
    return _resized(code, builder.bitcast(bits, ir.VectorType(_FLOATS[dtype.itemsize], target.count)), target)


def encoded(code: Code, value: Any, dtype: np.dtype) -> Any:
    lanes = value.type.count
    value = _resized(code, value, ir.VectorType(_FLOATS[max(dtype.itemsize, 4)], lanes))
    bits = (
        _single_to_half(code, value)
        if dtype.itemsize == 2
        else code.builder.bitcast(value, integers_of(dtype.itemsize, lanes))
    )
    return in_host_order(code, bits, dtype)


def _switch(code: Code, storage: Any, own: Any, dtypes: Sequence[np.dtype], emit: Callable[[np.dtype], Any]) -> None:
    builder = code.builder
    end = builder.append_basic_block()
    switch = builder.switch(storage, end)
    for number, dtype in [(NATIVE, np.dtype(str(own))), *((_STORED.index(dtype) + 1, dtype) for dtype in dtypes)]:
        case = builder.append_basic_block()
        switch.add_case(number, case)
        builder.position_at_end(case)
        emit(dtype)
        builder.branch(end)
    builder.position_at_end(end)


def _decode(code: Code, source: Value, storage: Value, like: Value, lanes: int) -> Any:
    target = ir.VectorType(code.context.get_value_type(like.type.dtype), lanes)
    result = cgutils.alloca_once(code.builder, target)

    def emit(dtype: np.dtype) -> None:
        address = access(code, source, integers_of(dtype.itemsize, lanes), WORD(dtype.itemsize * lanes))
        code.builder.store(decoded(code, code.builder.load(address, align=1), dtype, target), result)

    _switch(code, storage.llvm, like.type.dtype, _STORED, emit)
    return code.builder.load(result)


def _encode(code: Code, target: Value, storage: Value, own: Any, vector: Any) -> None:
    def emit(dtype: np.dtype) -> None:
        bits = encoded(code, vector, dtype)
        code.builder.store(bits, access(code, target, bits.type, WORD(dtype.itemsize * bits.type.count)), align=1)

    _switch(code, storage.llvm, own, [dtype for dtype in _STORED if dtype.kind == "f"], emit)


@primitive(lambda source, storage, like: like.dtype)
def decode_one(code: Code, source: Value, storage: Value, like: Value) -> Any:
    """The element at `source`, in the dtype of the pointer `like`."""
    return code.builder.extract_element(_decode(code, source, storage, like, 1), I32(0))


@primitive(lambda source, storage, like: vector_of(like))
def decode_vector(code: Code, source: Value, storage: Value, like: Value) -> Any:
    return _decode(code, source, storage, like, vector_of(like.type).lanes)


@primitive()
def encode_one(code: Code, target: Value, storage: Value, number: Value) -> None:
    """Write a number at `target`, whose storage must be a floating one."""
    _encode(code, target, storage, number.type, broadcast(code, number.llvm, 1))


@primitive()
def encode_vector(code: Code, target: Value, storage: Value, vector: Value) -> None:
    _encode(code, target, storage, vector.type.dtype, vector.llvm)


@primitive(lambda storage, like: storage)
def storage_size(code: Code, storage: Value, like: Value) -> Any:
    """The bytes in one stored element."""
    sizes = ir.VectorType(I32, len(_STORED) + 1)([like.type.itemsize, *(dtype.itemsize for dtype in _STORED)])
    return code.builder.zext(code.builder.extract_element(sizes, storage.llvm), WORD)


@primitive(lambda source, like: vector_of(like))
def decode_half(code: Code, source: Value, like: Value) -> Any:
    """`decode_vector` for HALF, without its jump."""
    kind = vector_of(like.type)
    address = access(code, source, integers_of(2, kind.lanes), WORD(2 * kind.lanes))
    return decoded(code, code.builder.load(address, align=1), np.dtype(np.float16), kind.llvm)


@primitive()
def encode_half(code: Code, target: Value, vector: Value) -> None:
    bits = encoded(code, vector.llvm, np.dtype(np.float16))
    code.builder.store(bits, access(code, target, bits.type, WORD(2 * bits.type.count)), align=1)


@primitive(like_first)
def rounded_to_half(code: Code, vector: Value) -> Any:
    half = np.dtype(np.float16)
    return decoded(code, encoded(code, vector.llvm, half), half, vector.type.llvm)


@primitive()
def convert_integers(
    code: Code, source: Value, target: Value, storage: Value, inward: Value, is_vector: Value, like: Value
) -> None:
    """Between integers or bools in that storage and integers as wide as `like`'s elements: one, or a vector's worth."""
    builder, size = code.builder, like.type.itemsize

    def convert(dtype: np.dtype, lanes: int, to_lanes: bool) -> None:
        stored, wide = integers_of(dtype.itemsize, lanes), integers_of(size, lanes)
        own, to = (stored, wide) if to_lanes else (wide, stored)
        bits = builder.load(access(code, source, own, WORD(own.element.width // 8 * lanes)), align=1)
        bits = in_host_order(code, bits, dtype) if to_lanes else bits
        if dtype.kind == "b":
            bits = builder.zext(builder.icmp_unsigned("!=", bits, own(None)), to)
        elif own != to:
            bits = (builder.trunc if not to_lanes else builder.sext if dtype.kind == "i" else builder.zext)(bits, to)
        bits = bits if to_lanes else in_host_order(code, bits, dtype)
        builder.store(bits, access(code, target, to, WORD(to.element.width // 8 * lanes)), align=1)

    def emit(dtype: np.dtype) -> None:
        for lanes, has_lanes in ((vector_of(like.type).lanes, is_vector.llvm), (1, builder.not_(is_vector.llvm))):
            for to_lanes, goes in ((True, inward.llvm), (False, builder.not_(inward.llvm))):
                with builder.if_then(builder.and_(has_lanes, goes)):
                    convert(dtype, lanes, to_lanes)

    dtypes = [dtype for dtype in _STORED if dtype.kind != "f" and dtype.itemsize <= size]
    _switch(code, storage.llvm, like.type.dtype, dtypes, emit)
