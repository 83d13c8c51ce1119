"""Products of a few rows and a large matrix in C order, which is read once, row by row, where it lies."""

from typing import NamedTuple

import numpy as np

from numkern.kernels.blocks.cpu.grid import Grid, cell_at, matrix_in
from numkern.kernels.blocks.cpu.lookahead import QUEUE_LENGTH, clear
from numkern.kernels.blocks.cpu.matrix import Matrix, copy, fill, matrix_of, shifted
from numkern.kernels.blocks.cpu.microkernel import ROW_VECTORS, Gathered, Panel, multiply, multiply_row
from numkern.kernels.blocks.cpu.packing import pack_panel
from numkern.kernels.blocks.cpu.patch import odd_lines
from numkern.kernels.compiler.simd import (
    TILE_VECTORS,
    VECTOR_BYTES,
    Bytes,
    Floats,
    Table,
    cast,
    inline,
    lanes,
    load,
    store,
)
from numkern.kernels.core.sizes import offsets_of, smaller
from numkern.kernels.core.specs import Prepared
from numkern.kernels.matmul.cpu.operands import BIAS, A, B, Y, grid_for
from numkern.kernels.matmul.problem import Gemm
from numkern.kernels.pointwise.cpu.epilogue import SPARE_BLOCKS, Steps, finish, steps_of
from numkern.kernels.runtime.cpu.interrupts import is_interrupted
from numkern.kernels.runtime.cpu.job import Job, Kernel
from numkern.kernels.runtime.cpu.scratch import Layout, Region, floats_at, table_at
from numkern.kernels.runtime.cpu.tasks import Tasks

MOST_ROWS = 12
_CELL_COLUMNS = 2048
_STREAMS = 8  # the rows of b that are read side by side. The hardware prefetches few more
_TERMS = 1024  # summed before they join the total, so that long sums stay accurate


class Plan(NamedTuple):
    grid: Grid
    depth: int
    a_step: int  # bytes along the sum
    b_pitch: int  # elements along the sum
    steps: Steps
    pitch: int
    a_rows: Table
    a_columns: Table
    sums_rows: Table
    a_room: Region
    edge_room: Region
    part_room: Region
    sums_room: Region
    spare: Region
    ahead: Region


@Kernel
def _stream(tasks: Tasks, scratch: Floats, plan: Plan, y: Bytes, a: Bytes, b: Bytes, bias: Bytes) -> None:
    grid, left = plan.grid, floats_at(scratch, plan.a_room)
    part, sums = floats_at(scratch, plan.part_room), floats_at(scratch, plan.sums_room)
    clear(table_at(scratch, plan.ahead))
    for task in tasks:
        cell = cell_at(grid, task)
        rows, right = matrix_in(grid, cell, A, a), cast(matrix_in(grid, cell, B, b).data, sums)
        fill(sums, cell.rows * plan.pitch, 0.0)
        for first in range(0, plan.depth, _TERMS):
            if is_interrupted(scratch):
                return
            terms, source = min(_TERMS, plan.depth - first), Matrix(rows.data, rows.storage, rows.row, plan.a_step)
            copy(shifted(source, first * plan.a_step), matrix_of(left, _TERMS), cell.rows, terms, left)
            _sum_part(plan, cell.rows, cell.columns, terms, right + first * plan.b_pitch, scratch)
            for row in range(0, cell.rows * plan.pitch, plan.pitch):
                for i in range(row, row + cell.columns, lanes(sums)):
                    store(sums + i, load(sums + i) + load(part + i))
        addend, result = matrix_in(grid, cell, BIAS, bias), matrix_in(grid, cell, Y, y)
        finish(
            plan.steps,
            matrix_of(sums, plan.pitch),
            addend,
            result,
            cell.rows,
            cell.columns,
            floats_at(scratch, plan.spare),
        )


@inline
def _sum_part(plan: Plan, rows: int, columns: int, terms: int, right: Floats, scratch: Floats) -> None:
    width, part, edge = (
        TILE_VECTORS * lanes(right),
        floats_at(scratch, plan.part_room),
        floats_at(scratch, plan.edge_room),
    )
    for k in range(0, terms, _STREAMS):
        a = Gathered(floats_at(scratch, plan.a_room) + k, plan.a_rows, plan.a_columns)
        long = ROW_VECTORS * lanes(right)
        done = columns - columns % long if rows == 1 else 0
        for j in range(0, done, long):
            b = Panel(right + (k * plan.b_pitch + j), plan.b_pitch, min(_STREAMS, terms - k), long)
            multiply_row(a, b, part + j, plan.sums_rows, k > 0, table_at(scratch, plan.ahead))
        for j in range(done, columns, width):
            b = Panel(right + (k * plan.b_pitch + j), plan.b_pitch, min(_STREAMS, terms - k), min(width, columns - j))
            if b.columns % lanes(right):
                pack_panel(matrix_of(b.data, b.pitch), b.depth, b.columns, edge, width)
                b = Panel(edge, width, b.depth, b.columns)
            multiply(a, rows, b, part + j, plan.sums_rows, k > 0, table_at(scratch, plan.ahead))


def unfit(gemm: Gemm) -> str | None:
    """The reason why `prepare` cannot take the product, if there is one."""
    (rows, columns), dtype = gemm.y.shape[-2:], gemm.y.dtype
    if min(rows, columns) > MOST_ROWS:
        return f"needs at most {MOST_ROWS} rows or columns, got {rows, columns}"
    large = gemm.a.pick([-1, -2]) if rows > columns else gemm.b.pick([-2, -1])
    if large.dtype != dtype or dtype not in (np.float32, np.float64):
        return f"needs the large operand and the result in float32 or float64, got {large.dtype} and {dtype}"
    is_contiguous = large.strides[1] == dtype.itemsize and large.strides[0] % dtype.itemsize == 0
    return None if is_contiguous else "needs the large operand contiguous across the sum"


def prepare(gemm: Gemm, threads: int) -> Prepared:
    """Either operand may be the one with few rows."""
    dtype, depth, layout = gemm.y.dtype, gemm.a.shape[-1], Layout(gemm.y.dtype)
    grid, swapped = grid_for(gemm, MOST_ROWS, smaller(_CELL_COLUMNS, -(-max(gemm.y.shape[-2:]) // threads)))
    a_step, b_step = (gemm.a.strides[-1], gemm.b.strides[-2])[:: -1 if swapped else 1]
    vector, rows = VECTOR_BYTES // dtype.itemsize, np.arange(MOST_ROWS)
    pitch = odd_lines(grid.cell_columns + vector, dtype)
    plan = Plan(
        grid,
        depth,
        a_step,
        b_step // dtype.itemsize,
        steps_of(gemm.epilogue, gemm.bias is not None, dtype),
        pitch,
        a_rows=rows * _TERMS,
        a_columns=np.arange(_STREAMS),
        sums_rows=offsets_of([rows], [pitch]),
        a_room=layout.floats(grid.cell_rows * _TERMS),
        edge_room=layout.floats(_STREAMS * TILE_VECTORS * vector),
        part_room=layout.floats(grid.cell_rows * pitch),
        sums_room=layout.floats(grid.cell_rows * pitch),
        spare=layout.floats(SPARE_BLOCKS * grid.cell_values),
        ahead=layout.table(QUEUE_LENGTH),
    )
    job = Job(
        _stream, dtype, plan, tasks=grid.cells, cycles=gemm.y.size * depth / 4, threads=threads, scratch=layout.size
    )
    return Prepared((lambda y, a, b, bias: job(y, b, a, bias)) if swapped else job, job.nbytes)
