"""What the processor that Numba compiles for can do."""

import os

import llvmlite.binding as llvm
from numba.core import codegen, config

CPU_NAME: str = config.CPU_NAME or llvm.get_host_cpu_name()
CPU_FEATURES: str = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
TRIPLE: str = llvm.get_process_triple()

_features = set(CPU_FEATURES.split(","))
X86 = TRIPLE.startswith("x86")
ARM = TRIPLE.startswith(("aarch64", "arm64"))
HALF_INSTRUCTIONS = ARM or "+f16c" in _features
CHEAP_MASKS = "+avx512f" in _features

# name: (bytes in a vector, vector registers)
_SHAPES = {"avx512": (64, 32), "avx2": (32, 16), "neon": (16, 32), "sse": (16, 16)}


def _vector_shape() -> str:
    chosen = os.environ.get("NUMKERN_SIMD")
    if chosen and chosen not in _SHAPES:
        raise ValueError(f"NUMKERN_SIMD is {chosen!r}; use one of {', '.join(_SHAPES)}")
    return chosen or ("avx512" if CHEAP_MASKS else "avx2" if "+avx" in _features else "neon" if ARM else "sse")


SHAPE = _vector_shape()
VECTOR_BYTES, _registers = _SHAPES[SHAPE]

# The largest tile whose sums, one row of the right operand and one broadcast value all stay in registers.
TILE_ROWS = 6
TILE_VECTORS = (_registers - 1) // (TILE_ROWS + 1)

# With NUMBA_BOUNDSCHECK=1 every pointer carries the limits of its array, and every access is checked.
CHECKED = bool(config.BOUNDSCHECK)

TARGET = repr((TRIPLE, CPU_NAME, CPU_FEATURES, SHAPE, CHECKED)).encode()  # all that compiled code depends on
