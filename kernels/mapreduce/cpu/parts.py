"""The frame of every reduction over whole axes. A task folds a part of the reduced axes, for one cell of the kept ones.

The number of parts is bounded and they are combined in order, so that results repeat.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from numkern.kernels.blocks.cpu.folding import SUM, fold, neutral
from numkern.kernels.blocks.cpu.grid import CELL_VALUES, Cell, Grid, cell_of, grid_of, matrix_in
from numkern.kernels.blocks.cpu.matrix import Matrix, copy, fill, matrix_of, shifted, with_rows
from numkern.kernels.blocks.cpu.walk import ceil_div
from numkern.kernels.compiler.simd import Bytes, Floats, inline, lanes, load, store, where
from numkern.kernels.core.loops import loops_over
from numkern.kernels.core.sizes import larger, smaller
from numkern.kernels.core.specs import Spec
from numkern.kernels.runtime.cpu.interrupts import is_interrupted
from numkern.kernels.runtime.cpu.job import Job, Kernel
from numkern.kernels.runtime.cpu.scratch import Layout, Region, floats_at
from numkern.kernels.runtime.cpu.tasks import Tasks

_MOST_PARTS, _MOST_PARTIAL_RESULTS = 64, 1 << 16
_MOST_ROWS = 256  # summed one after the other, before they join a total
_PARTS = 3  # the grid's arrays are three inputs, then this


class Plan(NamedTuple):
    grid: Grid  # its outer walk has the kept axes outside the reduced ones
    how: int
    along: bool  # whether the columns are reduced; otherwise the rows are
    reduced_steps: int
    kept_cells: int  # at one step
    reduced_cells: int
    parts: int
    results: int
    result_bytes: int
    divisor: float  # of a total that is made in one part
    most_kept: int
    totals: Region
    lost: Region  # what rounding has taken from each of those
    terms: Region
    converted: Region


def reducing(fold_cell: Callable[[Plan, Cell, Bytes, Bytes, Bytes, Floats, Floats], None]) -> Kernel:
    """Decorates `fold_cell(plan, cell, a, b, c, terms, scratch)`.

    That writes a term for each kept row or column of the cell; for a second result, `plan.most_kept` further on.
    """
    inline(fold_cell)

    def reduce(tasks: Tasks, scratch: Floats, plan: Plan, parts: Bytes, a: Bytes, b: Bytes, c: Bytes) -> None:
        grid = plan.grid
        totals = floats_at(scratch, plan.totals)
        lost = floats_at(scratch, plan.lost)
        terms = floats_at(scratch, plan.terms)
        cells = plan.reduced_steps * plan.reduced_cells
        for task in tasks:
            kept, part = task // plan.parts, task % plan.parts
            fill(totals, plan.results * plan.most_kept, neutral(plan.how))
            fill(lost, plan.results * plan.most_kept, 0.0)
            for reduced in range(part * cells // plan.parts, (part + 1) * cells // plan.parts):
                if is_interrupted(scratch):
                    return
                step = kept // plan.kept_cells * plan.reduced_steps + reduced // plan.reduced_cells
                i, j = kept % plan.kept_cells, reduced % plan.reduced_cells
                cell = cell_of(grid, step, i, j) if plan.along else cell_of(grid, step, j, i)
                fold_cell(plan, cell, a, b, c, terms, scratch)
                for result in range(plan.results):
                    count, start = cell.rows if plan.along else cell.columns, result * plan.most_kept
                    _fold_into(plan.how, totals + start, lost + start, terms + start, count)
            for result in range(plan.results):
                target = shifted(
                    matrix_in(grid, cell, _PARTS, parts), (part * plan.results + result) * plan.result_bytes
                )
                _write(plan, cell, totals + result * plan.most_kept, target)

    reduce.__module__, reduce.__name__ = fold_cell.__module__, fold_cell.__name__
    return Kernel(reduce)


@inline
def _fold_into(how: int, totals: Floats, lost: Floats, terms: Floats, count: int) -> None:
    """A sum is Kahan's, so that it is accurate at any length."""
    for i in range(0, count, lanes(totals)):
        old, term = load(totals + i, count - i), load(terms + i, count - i)
        if how == SUM:
            term += load(lost + i, count - i)
            total = old + term
            store(lost + i, where(abs(total) < math.inf, term - (total - old), 0.0), count - i)
        store(totals + i, fold(how, old, term), count - i)


@inline
def _write(plan: Plan, cell: Cell, totals: Floats, target: Matrix) -> None:
    rows, columns = (cell.rows, 1) if plan.along else (1, cell.columns)
    for i in range(0, rows * columns, lanes(totals)):
        store(totals + i, load(totals + i, rows * columns - i) / plan.divisor, rows * columns - i)
    copy(matrix_of(totals, 1), target, rows, columns, totals)


@inline
def rows_in(plan: Plan, cell: Cell, array: int, data: Bytes, scratch: Floats) -> Matrix:
    """The cell of the first or second input, with contiguous rows in the kernel's dtype."""
    spare = floats_at(scratch, plan.converted) + array * cell.rows * cell.columns
    return with_rows(matrix_in(plan.grid, cell, array, data), cell.rows, cell.columns, spare)


def reduction_job(
    kernel: Kernel,
    inputs: Sequence[Spec | None],
    kept_axes: int,
    dtype: np.dtype,
    threads: int,
    *,
    how: int,
    results: int = 1,
    divisor: float = 1.0,
) -> tuple[Job, tuple[int, ...]]:
    """The job, and the shape of the array that it fills: (parts, results, *the kept axes, which come first).

    Several parts are left undivided, since rounding each quotient would keep a mean of whole numbers from being exact.
    """
    x = inputs[0]
    assert x is not None
    result = Spec.dense(x.shape[:kept_axes], dtype)
    specs = [*inputs, Spec(x.shape, result.strides + (0,) * (len(x.shape) - kept_axes), dtype)]
    *outer_kept, kept = loops_over(specs, range(kept_axes), at_least=1)
    *outer_reduced, reduced = loops_over(specs, range(kept_axes, len(x.shape)), at_least=1)
    along = kept.size == 1 or (reduced.size > 1 and abs(reduced.strides[0]) < abs(kept.strides[0]))
    rows, columns = (kept, reduced) if along else (reduced, kept)
    width = smaller(columns.size, CELL_VALUES // 4 if along else CELL_VALUES // smaller(rows.size, 16))
    height = CELL_VALUES // width if along else smaller(CELL_VALUES // width, _MOST_ROWS)
    grid = grid_of(specs, [*outer_kept, *outer_reduced, rows, columns], height, width, dtype)

    down, across = ceil_div(grid.rows, grid.cell_rows), ceil_div(grid.columns, grid.cell_columns)
    kept_cells, reduced_cells, most_kept = (
        (down, across, grid.cell_rows) if along else (across, down, grid.cell_columns)
    )
    reduced_steps, layout = math.prod(loop.size for loop in outer_reduced), Layout(dtype)
    most_parts = smaller(_MOST_PARTS, _MOST_PARTIAL_RESULTS // result.size)
    parts = larger(1, smaller(reduced_steps * reduced_cells // 4, most_parts))
    plan = Plan(
        grid,
        how,
        along,
        reduced_steps,
        kept_cells,
        reduced_cells,
        parts,
        results,
        result_bytes=result.size * dtype.itemsize,
        divisor=divisor if parts == 1 else 1.0,
        most_kept=most_kept,
        totals=layout.floats(results * most_kept),
        lost=layout.floats(results * most_kept),
        terms=layout.floats(results * most_kept),
        converted=layout.floats(2 * grid.cell_values),
    )
    tasks = grid.outer.steps // reduced_steps * kept_cells * parts
    job = Job(kernel, dtype, plan, tasks=tasks, cycles=results * x.size / 3, threads=threads, scratch=layout.size)
    return job, (parts, results, *result.shape)
