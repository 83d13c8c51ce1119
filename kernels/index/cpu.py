"""Gather, scatter-add and scan. A task takes a cell of the result, whose rows run along the indexed axis.

Where neighbouring lines share their indices, as in an embedding, they move together in vectors.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numkern.kernels.blocks.cpu.grid import CELL_VALUES, Grid, cell_at, grid_of, matrix_in
from numkern.kernels.blocks.cpu.matrix import Matrix, copy, copy_row, fill, has_rows, shifted
from numkern.kernels.compiler.simd import (
    NATIVE,
    Bytes,
    Floats,
    Table,
    as_bytes,
    as_table,
    cast,
    inline,
    lanes,
    load,
    store,
)
from numkern.kernels.core.loops import Loop, loops_over
from numkern.kernels.core.sizes import larger, smaller
from numkern.kernels.core.specs import Prepared, Spec, working_dtype
from numkern.kernels.index.problem import Gather, Scan, ScatterAdd, check_indices
from numkern.kernels.index.sorting import sorted_indices, sorted_spec
from numkern.kernels.runtime.cpu.interrupts import is_interrupted
from numkern.kernels.runtime.cpu.job import Job, Kernel
from numkern.kernels.runtime.cpu.recording import if_raised, lowered_flags
from numkern.kernels.runtime.cpu.tasks import Tasks

_Y, _X, _INDICES = range(3)
_MOST_LINES = 1024  # in a cell


class Plan(NamedTuple):
    grid: Grid  # only y moves with its rows
    length: int  # of x's lines
    x_step: int  # along them, in bytes
    index_step: int
    checks: bool


@inline
def _at(matrix: Matrix, row: int, column: int, like: Floats) -> Floats:
    return cast(matrix.data + (row * matrix.row + column * matrix.column), like)


@inline
def _index(indices: Matrix, step: int, position: int, column: int) -> int:
    return as_table(indices.data + (position * step + column * indices.column))[0]


@Kernel
def _gather(tasks: Tasks, scratch: Floats, plan: Plan, y: Bytes, x: Bytes, indices: Bytes, wrong: Table) -> None:
    for task in tasks:
        cell = cell_at(plan.grid, task)
        target, source = matrix_in(plan.grid, cell, _Y, y), matrix_in(plan.grid, cell, _X, x)
        chosen = matrix_in(plan.grid, cell, _INDICES, indices)
        together = cell.columns if chosen.column == 0 else 1
        for row in range(cell.rows):
            for column in range(0, cell.columns, together):
                index = _index(chosen, plan.index_step, cell.row + row, column)
                if plan.checks and not -plan.length <= index < plan.length:
                    wrong[0] = 1
                index = min(max(index + plan.length if index < 0 else index, 0), plan.length - 1)
                line = shifted(source, index * plan.x_step + column * source.column)
                if together == 1 and source.storage == NATIVE:
                    _at(target, row, column, scratch)[0] = cast(line.data, scratch)[0]
                elif has_rows(source, scratch) and has_rows(target, scratch):
                    copy_row(cast(line.data, scratch), _at(target, row, column, scratch), together)
                else:
                    copy(line, shifted(target, row * target.row + column * target.column), 1, together, scratch)


@inline
def _first_from(targets: Matrix, plan: Plan, column: int, wanted: int) -> int:
    low, high = 0, plan.length
    while low < high:
        middle = (low + high) // 2
        if _index(targets, plan.index_step, middle, column) < wanted:
            low = middle + 1
        else:
            high = middle
    return low


@inline
def _add_line(total: Floats, term: Floats, count: int) -> None:
    if count == 1:
        total[0] += term[0]
    for i in range(0, count if count > 1 else 0, lanes(total)):
        store(total + i, load(total + i, count - i) + load(term + i, count - i), count - i)


@Kernel
def _scatter_add(tasks: Tasks, scratch: Floats, plan: Plan, y: Bytes, x: Bytes, targets: Bytes, sources: Bytes) -> None:
    for task in tasks:
        cell = cell_at(plan.grid, task)
        sums, terms = matrix_in(plan.grid, cell, _Y, y), matrix_in(plan.grid, cell, _X, x)
        rows, positions = matrix_in(plan.grid, cell, _INDICES, targets), matrix_in(plan.grid, cell, _INDICES, sources)
        fill(scratch, 1, 0.0)
        copy(Matrix(as_bytes(scratch), NATIVE, 0, 0), sums, cell.rows, cell.columns, scratch)
        together = cell.columns if rows.column == 0 and has_rows(sums, scratch) and has_rows(terms, scratch) else 1
        for column in range(0, cell.columns, together):
            for i in range(_first_from(rows, plan, column, cell.row), plan.length):
                row = _index(rows, plan.index_step, i, column) - cell.row
                if row >= cell.rows or is_interrupted(scratch):
                    break
                term = shifted(terms, _index(positions, plan.index_step, i, column) * plan.x_step)
                _add_line(_at(sums, row, column, scratch), _at(term, 0, column, scratch), together)


@Kernel
def _scan(tasks: Tasks, scratch: Floats, plan: Plan, y: Bytes, x: Bytes) -> None:
    for task in tasks:
        cell = cell_at(plan.grid, task)
        sums, terms = matrix_in(plan.grid, cell, _Y, y), matrix_in(plan.grid, cell, _X, x)
        terms = Matrix(terms.data, NATIVE, plan.x_step, terms.column)
        fill(scratch, cell.columns, -0.0)
        if has_rows(sums, scratch) and has_rows(terms, scratch) and cell.columns > 1:
            for row in range(cell.rows):
                _add_line(scratch, _at(terms, row, 0, scratch), cell.columns)
                for i in range(0, cell.columns, lanes(scratch)):
                    store(_at(sums, row, i, scratch), load(scratch + i, cell.columns - i), cell.columns - i)
        else:
            for column in range(cell.columns):
                total = scratch[column]
                for row in range(cell.rows):
                    total += _at(terms, row, column, scratch)[0]
                    _at(sums, row, column, scratch)[0] = total


class LastPositionsPlan(NamedTuple):
    positions: int
    place_step: int  # in bytes, like the next
    step: int
    size: int


def _last_positions(tasks: Tasks, scratch: Floats, plan: LastPositionsPlan, y: Bytes, places: Bytes) -> None:
    for _ in tasks:
        for i in range(plan.size):
            as_table(y + i * plan.step)[0] = -1
        for position in range(plan.positions):
            place = as_table(places + position * plan.place_step)[0]
            if 0 <= place < plan.size:
                as_table(y + place * plan.step)[0] = position


_LAST_POSITIONS = Kernel(_last_positions, dtypes=(np.dtype(np.float64),))


def prepare_last_positions(places: Spec, y: Spec) -> Prepared:
    """Both are vectors of int64. It takes one thread, since the order of the writes matters."""
    plan = LastPositionsPlan(places.size, places.strides[0], y.strides[0], y.size)
    job = Job(_LAST_POSITIONS, np.dtype(np.float64), plan, tasks=1, cycles=places.size + y.size, threads=1)
    return Prepared(job, job.nbytes)


def _job(
    kernel: Kernel,
    specs: Sequence[Spec],
    dtype: np.dtype,
    threads: int,
    *,
    whole_lines: bool = False,
    checks: bool = False,
) -> Job:
    y, x, *indices = specs
    *outer, lines = loops_over(specs, range(len(y.shape) - 1), at_least=1)
    along = Loop(y.shape[-1], (y.strides[-1], *[0] * (len(specs) - 1)))
    is_inner = abs(y.strides[-1]) < abs(lines.strides[_Y])
    columns = larger(CELL_VALUES // along.size, 1) if is_inner else smaller(lines.size, _MOST_LINES)
    grid = grid_of(specs, [*outer, along, lines], along.size if whole_lines else CELL_VALUES // columns, columns, dtype)
    grid = grid._replace(cell_columns=smaller(grid.cell_columns, columns))
    plan = Plan(grid, x.shape[-1], x.strides[-1], indices[0].strides[-1] if indices else 0, checks)
    cycles, scratch = larger(y.size, x.size if kernel is _scatter_add else 0), grid.cell_columns * dtype.itemsize
    return Job(kernel, dtype, plan, tasks=grid.cells, cycles=cycles, threads=threads, scratch=scratch)


def prepare_gather(problem: Gather, threads: int) -> Prepared:
    """Integers of 4 or 8 bytes move as the floats that their bits spell."""
    x, indices, y, checked = problem
    if y.dtype.kind != "f":
        x, y = (each._replace(dtype=np.dtype(f"f{y.dtype.itemsize}")) for each in (x, y))
    job = _job(_gather, [y, x, indices], working_dtype(y.dtype), threads, checks=checked)

    def run(result: np.ndarray, values: np.ndarray, chosen: np.ndarray) -> None:
        job(result, values, chosen, wrong := lowered_flags(1))
        if_raised(wrong, functools.partial(check_indices, x.shape[-1]), [chosen])

    return Prepared(run if checked else job, job.nbytes)


def prepare_scatter_add(problem: ScatterAdd, threads: int) -> Prepared:
    job = _job(_scatter_add, [problem.y, problem.x, sorted_spec(problem, np.int64)], problem.y.dtype, threads)
    return Prepared(lambda y, x, indices: job(y, x, *sorted_indices(problem, indices, np.int64)), job.nbytes)


def prepare_scan(problem: Scan, threads: int) -> Prepared:
    job = _job(_scan, [problem.y, problem.x], problem.y.dtype, threads, whole_lines=True)
    return Prepared(job, job.nbytes)
