"""Cuts arrays of one shape into cells: matrices small enough to stay in the cache, and to convert on the way."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numkern.kernels.blocks.cpu.matrix import Matrix, storage_of
from numkern.kernels.blocks.cpu.walk import Walk, ceil_div, even_part, offset, round_up, walk_of
from numkern.kernels.compiler.simd import NATIVE, VECTOR_BYTES, Bytes, Table, inline
from numkern.kernels.core.loops import Loop, loops_over
from numkern.kernels.core.sizes import smaller, words_of
from numkern.kernels.core.specs import Spec

CELL_VALUES = 16384


class Grid(NamedTuple):
    outer: Walk
    rows: int
    columns: int
    cell_rows: int
    cell_columns: int
    arrays: Table  # for each: its storage, and its strides along rows and columns

    @property
    def cells(self) -> int:
        return self.outer.steps * ceil_div(self.rows, self.cell_rows) * ceil_div(self.columns, self.cell_columns)

    @property
    def cell_values(self) -> int:
        return self.cell_rows * self.cell_columns


class Cell(NamedTuple):
    step: int  # of the outer walk
    row: int
    column: int
    rows: int
    columns: int


def grid_of(
    specs: Sequence[Spec | None], loops: Sequence[Loop], cell_rows: int, cell_columns: int, dtype: np.dtype
) -> Grid:
    """The last two loops are the rows and the columns. A cell is at most as large as given."""
    *outer, rows, columns = loops
    storages = [storage_of(spec.dtype, dtype) if spec else NATIVE for spec in specs]
    width = round_up(even_part(columns.size, cell_columns), VECTOR_BYTES // dtype.itemsize)
    arrays = words_of([word for row in zip(storages, rows.strides, columns.strides, strict=True) for word in row])
    return Grid(
        walk_of(outer), rows.size, columns.size, even_part(rows.size, cell_rows), smaller(width, columns.size), arrays
    )


def elementwise_grid(specs: Sequence[Spec | None], dtype: np.dtype) -> Grid:
    """Follows the memory order of the first array, which is the result."""
    assert specs[0] is not None
    *outer, columns = loops_over(specs, range(len(specs[0].shape)), at_least=2)
    width = smaller(columns.size, CELL_VALUES)
    # An input in another order is transposed a square at a time, so its contiguous axis has to be in the cell.
    for array, stride in enumerate(columns.strides):
        closer = [loop for loop in outer if 0 < abs(loop.strides[array]) < abs(stride) and loop.size > 3]
        if closer:
            rows = min(closer, key=lambda loop: abs(loop.strides[array]))
            outer.append(outer.pop(outer.index(rows)))
            width = smaller(width, CELL_VALUES // smaller(rows.size, 128))
            break
    return grid_of(specs, [*outer, columns], CELL_VALUES // width, width, dtype)


@inline
def cell_of(grid: Grid, step: int, down: int, across: int) -> Cell:
    row, column = down * grid.cell_rows, across * grid.cell_columns
    return Cell(step, row, column, min(grid.cell_rows, grid.rows - row), min(grid.cell_columns, grid.columns - column))


@inline
def cell_at(grid: Grid, index: int) -> Cell:
    down, across = ceil_div(grid.rows, grid.cell_rows), ceil_div(grid.columns, grid.cell_columns)
    return cell_of(grid, index // across // down, index // across % down, index % across)


@inline
def matrix_in(grid: Grid, cell: Cell, array: int, data: Bytes) -> Matrix:
    entry = grid.arrays + 3 * array
    start = offset(grid.outer, cell.step, array) + cell.row * entry[1] + cell.column * entry[2]
    return Matrix(data + start, entry[0], entry[1], entry[2])
