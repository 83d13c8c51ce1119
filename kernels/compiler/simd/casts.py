"""Conversions between two dtypes that are known while compiling. As in C, integers drop fractions and wrap around."""

from typing import Any

import numpy as np
from llvmlite import ir

from numkern.kernels.compiler.simd.pointer import access
from numkern.kernels.compiler.simd.primitive import WORD, Code, Primitive, Value, primitive
from numkern.kernels.compiler.simd.storage import decoded, encoded, in_host_order, integers_of

_REALS = {4: ir.FloatType(), 8: ir.DoubleType()}


def _resized(code: Code, bits: Any, is_signed: bool, size: int) -> Any:
    target = integers_of(size, bits.type.count)
    if 8 * size == bits.type.element.width:
        return bits
    widen = code.builder.sext if is_signed else code.builder.zext
    return (code.builder.trunc if 8 * size < bits.type.element.width else widen)(bits, target)


def _truncated(code: Code, reals: Any, target: np.dtype) -> Any:
    builder, words = code.builder, integers_of(4 if target.itemsize < 4 or target.char == "i" else 8, reals.type.count)
    bits = builder.fptosi(reals, words)
    if target.kind == "u" and target.itemsize == 8:
        is_large = builder.fcmp_ordered(">=", reals, reals.type(2.0**63))
        bits = builder.select(is_large, builder.fptosi(builder.fsub(reals, reals.type(2.0**64)), words), bits)
    return bits


def _converted(code: Code, bits: Any, source: np.dtype, target: np.dtype) -> Any:
    builder, count = code.builder, bits.type.count
    if source == target:
        return bits
    if target.kind == "f":
        return encoded(code, decoded(code, bits, source, ir.VectorType(_REALS[max(target.itemsize, 4)], count)), target)
    if source.kind == "f":
        bits = _truncated(
            code, decoded(code, bits, source, ir.VectorType(_REALS[max(source.itemsize, 4)], count)), target
        )
    else:
        bits = in_host_order(code, bits, source)
    bits = _resized(code, bits, source.kind != "u", target.itemsize)
    if "b" in (source.kind, target.kind):
        bits = builder.zext(builder.icmp_unsigned("!=", bits, bits.type(None)), bits.type)
    return in_host_order(code, bits, target)


def caster(stored: np.dtype | None, count: int, *, inward: bool) -> Primitive:
    """A function of two pointers that copies so many elements. One is to bytes, in the stored dtype or the other's."""

    @primitive()
    def convert(code: Code, a: Value, b: Value) -> None:
        lanes = np.dtype(str((b if inward else a).type.dtype))
        own, to = (lanes if stored is None else stored, lanes)[:: 1 if inward else -1]
        read = code.builder.load(access(code, a, integers_of(own.itemsize, count), WORD(own.itemsize * count)), align=1)
        bits = _converted(code, read, own, to)
        code.builder.store(bits, access(code, b, bits.type, WORD(to.itemsize * count)), align=1)

    return convert
