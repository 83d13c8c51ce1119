"""Batch norm with given statistics."""

import numpy as np

from numkern.kernels.cpu.grid import Grid, cell_at, elementwise_grid, matrix_in
from numkern.kernels.cpu.matrix import copy, has_rows, matrix_of, readable, row_of, vector_at
from numkern.kernels.cpu.runtime.job import Job, Kernel
from numkern.kernels.cpu.runtime.tasks import Tasks
from numkern.kernels.cpu.simd import Bytes, Floats, lanes, store
from numkern.kernels.problems import BatchNorm, Prepared, Spec, working_dtype

_Y, _X, _CENTRE, _FACTOR, _SHIFT = range(5)


@Kernel
def _normalise(
    tasks: Tasks, scratch: Floats, grid: Grid, y: Bytes, x: Bytes, centre: Bytes, factor: Bytes, shift: Bytes
) -> None:
    for task in tasks:
        cell = cell_at(grid, task)
        rows, columns, room = cell.rows, cell.columns, cell.rows * cell.columns
        values = readable(matrix_in(grid, cell, _X, x), rows, columns, scratch)
        centres = readable(matrix_in(grid, cell, _CENTRE, centre), rows, columns, scratch + room)
        factors = readable(matrix_in(grid, cell, _FACTOR, factor), rows, columns, scratch + 2 * room)
        shifts = readable(matrix_in(grid, cell, _SHIFT, shift), rows, columns, scratch + 3 * room)
        target = matrix_in(grid, cell, _Y, y)
        result = target if has_rows(target, scratch) else matrix_of(scratch + 4 * room, columns)
        for row in range(rows):
            for i in range(0, columns, lanes(scratch)):
                count = columns - i
                # Centring first keeps the spread of values that lie far from zero.
                centred = vector_at(values, row, i, count, scratch) - vector_at(centres, row, i, count, scratch)
                scaled = centred * vector_at(factors, row, i, count, scratch)
                store(row_of(result, row, scratch) + i, scaled + vector_at(shifts, row, i, count, scratch), count)
        if not has_rows(target, scratch):
            copy(result, target, rows, columns, scratch)


def prepare(problem: BatchNorm, threads: int) -> Prepared:
    dtype = working_dtype(problem.y.dtype)
    statistic = Spec.dense(problem.statistics_shape, dtype).broadcast(problem.y.shape)
    grid = elementwise_grid([problem.y, problem.x, statistic, statistic, statistic], dtype)
    scratch = 5 * grid.cell_values * dtype.itemsize
    job = Job(_normalise, dtype, grid, tasks=grid.cells, cycles=problem.y.size / 2, threads=threads, scratch=scratch)

    @np.errstate(all="ignore")
    def run(
        y: np.ndarray, x: np.ndarray, scale: np.ndarray, shift: np.ndarray, mean: np.ndarray, var: np.ndarray
    ) -> None:
        factor, centre = scale / np.sqrt(var.astype(np.float64) + problem.eps), mean.astype(dtype, order="C")
        if not np.can_cast(mean.dtype, dtype):
            shift = (
                shift + np.nan_to_num(centre - mean, posinf=0, neginf=0) * factor
            )  # what rounding took from the mean
        job(y, x, centre, factor.astype(dtype, order="C"), shift.astype(dtype, order="C"))

    return Prepared(run, job.nbytes)
