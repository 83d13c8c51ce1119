"""Pooling over whole axes. A task folds a part of the reduced axes, for one cell's worth of the kept ones."""

import math
from typing import NamedTuple

import numpy as np

from numkern.kernels.cpu.folding import FOLDS, MAX, MIN, SUM, fold, fold_lanes, neutral
from numkern.kernels.cpu.grid import CELL_VALUES, Grid, cell_of, grid_of, matrix_in
from numkern.kernels.cpu.matrix import Matrix, copy, fill, has_rows, matrix_of, row_of, shifted
from numkern.kernels.cpu.runtime.job import Job, Kernel
from numkern.kernels.cpu.runtime.scratch import Layout, Region, floats_at
from numkern.kernels.cpu.runtime.tasks import Tasks
from numkern.kernels.cpu.simd import Bytes, Floats, first_lanes, inline, lanes, load, routine, splat, store
from numkern.kernels.cpu.walk import ceil_div, loops_over
from numkern.kernels.problems import Prepared, Reduce, Spec, working_dtype

_X, _PARTS = range(2)
_MOST_PARTS, _MOST_PARTIAL_RESULTS = 64, 1 << 16
_MOST_ROWS = 256  # summed one after the other, before they join a total


class Plan(NamedTuple):
    grid: Grid  # its outer walk has the kept axes outside the reduced ones
    how: int
    along: bool  # whether the columns are reduced; otherwise the rows are
    reduced_steps: int
    kept_cells: int  # at one step
    reduced_cells: int
    parts: int
    part_bytes: int
    divisor: float
    most_kept: int
    totals: Region
    terms: Region
    converted: Region


@Kernel
def _reduce(tasks: Tasks, scratch: Floats, plan: Plan, x: Bytes, parts: Bytes) -> None:
    grid, totals, terms = plan.grid, floats_at(scratch, plan.totals), floats_at(scratch, plan.terms)
    cells = plan.reduced_steps * plan.reduced_cells
    for task in tasks:
        kept, part = task // plan.parts, task % plan.parts
        fill(totals, plan.most_kept, neutral(plan.how))
        for reduced in range(part * cells // plan.parts, (part + 1) * cells // plan.parts):
            step = kept // plan.kept_cells * plan.reduced_steps + reduced // plan.reduced_cells
            i, j = kept % plan.kept_cells, reduced % plan.reduced_cells
            cell = cell_of(grid, step, i, j) if plan.along else cell_of(grid, step, j, i)
            values, count = matrix_in(grid, cell, _X, x), cell.rows if plan.along else cell.columns
            if not has_rows(values, scratch):
                converted = matrix_of(floats_at(scratch, plan.converted), cell.columns)
                copy(values, converted, cell.rows, cell.columns, scratch)
                values = converted
            _fold_cell(plan, values, cell.rows, cell.columns, terms)
            for k in range(0, count, lanes(totals)):
                store(totals + k, fold(plan.how, load(totals + k, count - k), load(terms + k, count - k)), count - k)
        for k in range(0, count, lanes(totals)):
            store(totals + k, load(totals + k, count - k) / plan.divisor, count - k)
        target = shifted(matrix_in(grid, cell, _PARTS, parts), part * plan.part_bytes)
        copy(matrix_of(totals, 1), target, count if plan.along else 1, 1 if plan.along else count, scratch)


@routine
def _fold_cell(plan: Plan, values: Matrix, rows: int, columns: int, terms: Floats) -> None:
    if plan.how == SUM:
        _fold_as(SUM, plan.along, values, rows, columns, terms)
    elif plan.how == MAX:
        _fold_as(MAX, plan.along, values, rows, columns, terms)
    else:
        _fold_as(MIN, plan.along, values, rows, columns, terms)


@inline
def _fold_as(how: int, along: bool, values: Matrix, rows: int, columns: int, terms: Floats) -> None:
    side = lanes(terms)
    if along:
        whole = columns - columns % side
        for row in range(rows):
            line = row_of(values, row, terms)
            total = first_lanes(load(line + whole, columns - whole), columns - whole, neutral(how))
            for i in range(0, whole, side):
                total = fold(how, load(line + i), total)
            terms[row] = fold_lanes(how, total)
    else:
        for i in range(0, columns, side):
            total = splat(neutral(how), terms)
            for row in range(rows):
                total = fold(how, load(row_of(values, row, terms) + i, columns - i), total)
            store(terms + i, total, columns - i)


def prepare(problem: Reduce, threads: int) -> Prepared:
    x, y, dtype = problem.x, problem.y, working_dtype(problem.y.dtype)
    rank, how = len(y.shape), FOLDS[problem.mode]
    one_part = Spec.dense(y.shape, dtype)
    specs = [x, Spec(x.shape, one_part.strides + (0,) * (len(x.shape) - rank), dtype)]
    *outer_kept, kept = loops_over(specs, range(rank), at_least=1)
    *outer_reduced, reduced = loops_over(specs, range(rank, len(x.shape)), at_least=1)
    along = kept.size == 1 or (reduced.size > 1 and abs(reduced.strides[_X]) < abs(kept.strides[_X]))
    rows, columns = (kept, reduced) if along else (reduced, kept)
    width = min(columns.size, CELL_VALUES // 4 if along else CELL_VALUES // min(rows.size, _MOST_ROWS))
    height = CELL_VALUES // width if along else _MOST_ROWS
    grid = grid_of(specs, [*outer_kept, *outer_reduced, rows, columns], height, width, dtype)

    down, across = ceil_div(grid.rows, grid.cell_rows), ceil_div(grid.columns, grid.cell_columns)
    kept_cells, reduced_cells, most_kept = (
        (down, across, grid.cell_rows) if along else (across, down, grid.cell_columns)
    )
    reduced_steps, layout = math.prod(loop.size for loop in outer_reduced), Layout(dtype)
    parts = max(1, min(reduced_steps * reduced_cells // 8, _MOST_PARTS, _MOST_PARTIAL_RESULTS // y.size))
    plan = Plan(
        grid,
        how,
        along,
        reduced_steps,
        kept_cells,
        reduced_cells,
        parts,
        part_bytes=y.size * dtype.itemsize,
        divisor=x.size / y.size if problem.mode == "mean" else 1.0,
        most_kept=most_kept,
        totals=layout.floats(most_kept),
        terms=layout.floats(most_kept),
        converted=layout.floats(grid.cell_values),
    )
    tasks = grid.outer.steps // reduced_steps * kept_cells * parts
    job = Job(_reduce, dtype, plan, tasks=tasks, cycles=x.size / 3, threads=threads, scratch=layout.size)
    if parts == 1 and y == one_part:
        return Prepared(lambda y, x: job(x, y), job.nbytes)

    @np.errstate(all="ignore")
    def run(y: np.ndarray, x: np.ndarray) -> None:
        partial = np.empty((parts, *y.shape), dtype)
        job(x, partial)
        y[...] = (np.maximum, np.minimum, np.add)[how].reduce(partial)

    return Prepared(run, job.nbytes)
