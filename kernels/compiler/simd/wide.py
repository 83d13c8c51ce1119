"""Wide vectors, which fill four registers. A loop over them has four sums under way, and a quarter of the overhead."""

from typing import Any

from numba import types

from numkern.kernels.compiler.simd.host import VECTOR_BYTES
from numkern.kernels.compiler.simd.pointer import access
from numkern.kernels.compiler.simd.primitive import WORD, Code, Value, primitive
from numkern.kernels.compiler.simd.vector import VectorType

REGISTERS = 4
WIDE_BYTES = REGISTERS * VECTOR_BYTES


def _wide(like: Any) -> VectorType:
    return VectorType(like.dtype, REGISTERS)


@primitive(types.int64)
def wide_lanes(code: Code, like: Value) -> Any:
    return WORD(_wide(like.type).lanes)


@primitive(_wide)
def wide_zeros(code: Code, like: Value) -> Any:
    return _wide(like.type).llvm(None)


@primitive(_wide)
def load_wide(code: Code, source: Value) -> Any:
    return code.builder.load(access(code, source, _wide(source.type).llvm, WORD(WIDE_BYTES)), align=1)


@primitive()
def store_whole(code: Code, target: Value, vector: Value) -> None:
    """A vector of either width."""
    size = WORD(vector.type.registers * VECTOR_BYTES)
    code.builder.store(vector.llvm, access(code, target, vector.type.llvm, size), align=1)
