"""The language that the CPU kernels are written in. No other part of numkern touches LLVM."""

from numkern.kernels.cpu.simd.compiler import inline, one_of, routine
from numkern.kernels.cpu.simd.host import TILE_ROWS, TILE_VECTORS, VECTOR_BYTES
from numkern.kernels.cpu.simd.pointer import (
    Bytes,
    Floats,
    Table,
    as_bytes,
    as_table,
    cast,
    itemsize,
    lanes,
    narrow,
    prefetch,
)
from numkern.kernels.cpu.simd.storage import (
    NATIVE,
    decode_one,
    decode_vector,
    encode_one,
    encode_vector,
    storage_of,
    storage_size,
)
from numkern.kernels.cpu.simd.threads import Tasks
from numkern.kernels.cpu.simd.tile import add_rows, rank_one, store_rows, transpose_corner, transpose_square, zero_tile
from numkern.kernels.cpu.simd.vector import (
    Vector,
    constant,
    even_lanes,
    first_lanes,
    lane_max,
    lane_min,
    lane_sum,
    load,
    maximum,
    minimum,
    polynomial,
    power_of_two,
    splat,
    sqrt,
    store,
    where,
)
