"""Arithmetic for kernels whose results must be the same to the last bit on every processor."""

from typing import Any

from llvmlite import ir
from numba import types

from numkern.kernels.compiler.simd.primitive import WORD, Code, Value, like_first, primitive
from numkern.kernels.compiler.simd.vector import as_vectors, vector_among

_TRAILING_BITS = 27


@primitive(vector_among)
def product(code: Code, a: Value, b: Value) -> Any:
    """Unlike `a * b`, it is rounded before anything is added to it."""
    return code.builder.fmul(*as_vectors(code, a, b))


@primitive(vector_among)
def integer_sum(code: Code, a: Value, b: Value) -> Any:
    """For integer lanes. It wraps around."""
    return code.builder.add(*as_vectors(code, a, b))


@primitive(like_first)
def rounded_to_single(code: Code, x: Value) -> Any:
    """The nearest float32, in the vector's own dtype."""
    if x.type.itemsize == 4:
        return x.llvm
    return code.builder.fpext(code.builder.fptrunc(x.llvm, ir.VectorType(ir.FloatType(), x.type.lanes)), x.type.llvm)


@primitive(like_first)
def leading_half(code: Code, x: Value) -> Any:
    """The first 26 significant bits of a float64."""
    words = ir.VectorType(WORD, x.type.lanes)
    kept = code.builder.and_(code.builder.bitcast(x.llvm, words), words(-1 << _TRAILING_BITS))
    return code.builder.bitcast(kept, x.type.llvm)


@primitive(types.int64)
def bits_of(code: Code, number: Value) -> Any:
    """The bits of one number, rounded to float32."""
    return code.builder.zext(code.builder.bitcast(code.cast(number, types.float32), ir.IntType(32)), WORD)
