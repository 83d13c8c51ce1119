"""What both products share: arrays of blocks, and the sum into a tile of the result."""

from typing import NamedTuple

import numpy as np

from numkern.kernels.blocks.cpu.lookahead import QUEUE_LENGTH
from numkern.kernels.blocks.cpu.matrix import Matrix, has_rows, row_of, shifted, storage_of
from numkern.kernels.blocks.cpu.microkernel import ROW_VECTORS, Gathered, Panel, multiply, multiply_row
from numkern.kernels.blocks.cpu.packing import pack_panel
from numkern.kernels.blocks.cpu.walk import even_part, round_up
from numkern.kernels.compiler.simd import (
    TILE_VECTORS,
    VECTOR_BYTES,
    Bytes,
    Floats,
    Table,
    inline,
    itemsize,
    lanes,
    routine,
)
from numkern.kernels.core.specs import Spec
from numkern.kernels.runtime.cpu.scratch import Layout, Region, floats_at, table_at

MOST_ROWS, DEPTH, _MOST_COLUMNS = 128, 256, 256


class Blocks(NamedTuple):
    """An array of shape (*, *, rows, columns). Its strides are in bytes."""

    storage: int
    first: int
    second: int
    row: int
    column: int


def blocks_of(array: Spec, dtype: np.dtype) -> Blocks:
    return Blocks(storage_of(array.dtype, dtype), *array.strides)


@inline
def block_at(blocks: Blocks, data: Bytes, first: int, second: int, row: int, column: int) -> Matrix:
    """From that row and column on."""
    start = first * blocks.first + second * blocks.second + row * blocks.row + column * blocks.column
    return Matrix(data + start, blocks.storage, blocks.row, blocks.column)


class Tiles(NamedTuple):
    columns: int  # of the result's blocks
    width: int  # of a tile, in whole vectors
    ramp: Table  # 0, 1, 2, ...
    sums: Region
    panel: Region
    ahead: Region


def tiles_for(columns: int, dtype: np.dtype, layout: Layout) -> Tiles:
    vector = VECTOR_BYTES // dtype.itemsize
    width = round_up(even_part(columns, _MOST_COLUMNS), vector)
    rooms = layout.floats(MOST_ROWS * width), layout.floats(DEPTH * TILE_VECTORS * vector), layout.table(QUEUE_LENGTH)
    return Tiles(columns, width, np.arange(max(DEPTH, MOST_ROWS)), *rooms)


@routine
def add_product(
    tiles: Tiles, a: Gathered, rows: int, b: Matrix, depth: int, columns: int, c: Floats, c_rows: Table, scratch: Floats
) -> None:
    """c += a @ b, in whole vectors. b is read in place where it can be, since it may be used only once."""
    width, ahead = TILE_VECTORS * lanes(c), table_at(scratch, tiles.ahead)
    is_readable = has_rows(b, c) and b.row % itemsize(c) == 0
    wide = ROW_VECTORS * lanes(c)
    in_wide_tiles = columns - columns % wide if is_readable and rows == 1 else 0
    for first in range(0, in_wide_tiles, wide):
        multiply_row(
            a, Panel(row_of(b, 0, c) + first, b.row // itemsize(c), depth, wide), c + first, c_rows, True, ahead
        )
    for first in range(in_wide_tiles, columns, width):
        part, used = shifted(b, first * b.column), min(width, columns - first)
        if is_readable and used % lanes(c) == 0:
            panel = Panel(row_of(part, 0, c), b.row // itemsize(c), depth, used)
        else:
            panel = Panel(floats_at(scratch, tiles.panel), width, depth, used)
            pack_panel(part, depth, used, panel.data, width)
        multiply(a, rows, panel, c + first, c_rows, True, ahead)
