"""Softmax and its logarithm. Vectors run along the normalised axis if that is contiguous, and otherwise across it."""

import math
from typing import NamedTuple

from numkern.kernels.cpu.activations import exp_of_negative
from numkern.kernels.cpu.grid import CELL_VALUES, Grid, cell_at, grid_of, matrix_in
from numkern.kernels.cpu.matrix import copy, has_rows, matrix_of, row_of
from numkern.kernels.cpu.runtime.job import Job, Kernel
from numkern.kernels.cpu.runtime.tasks import Tasks
from numkern.kernels.cpu.simd import (
    Bytes,
    Floats,
    Vector,
    first_lanes,
    inline,
    itemsize,
    lane_max,
    lane_sum,
    lanes,
    load,
    splat,
    store,
    where,
)
from numkern.kernels.cpu.walk import ceil_div, loops_over
from numkern.kernels.problems import Prepared, Softmax, working_dtype

_Y, _X = range(2)
_TERMS = 128  # summed before they join the total, so that long axes stay accurate


class Plan(NamedTuple):
    grid: Grid
    along: bool
    log: bool


class Line(NamedTuple):
    """Vectors at equal steps. The i-th has `used - i * fewer` lanes in use."""

    vectors: int
    step: int
    used: int
    fewer: int


@Kernel
def _softmax(tasks: Tasks, scratch: Floats, plan: Plan, y: Bytes, x: Bytes) -> None:
    grid, side = plan.grid, lanes(scratch)
    for task in tasks:
        cell = cell_at(grid, task)
        values, target = matrix_in(grid, cell, _X, x), matrix_in(grid, cell, _Y, y)
        result = target if has_rows(target, scratch) else matrix_of(scratch + side, cell.columns)
        if not has_rows(values, scratch) or values.row != result.row:
            copy(values, result, cell.rows, cell.columns, scratch)
            values = result
        if plan.along:
            line = Line(ceil_div(cell.columns, side), side, cell.columns, side)
            for row in range(cell.rows):
                _normalise(row_of(values, row, scratch), row_of(result, row, scratch), line, True, plan.log, scratch)
        else:
            for i in range(0, cell.columns, side):
                line = Line(cell.rows, result.row // itemsize(scratch), cell.columns - i, 0)
                _normalise(
                    row_of(values, 0, scratch) + i, row_of(result, 0, scratch) + i, line, False, plan.log, scratch
                )
        if not has_rows(target, scratch):
            copy(result, target, cell.rows, cell.columns, scratch)


@inline
def _logits(x: Floats, line: Line, i: int) -> Vector:
    count = line.used - i * line.fewer
    values = load(x + i * line.step, count)
    return values if count >= lanes(x) else first_lanes(values, count, -math.inf)


@inline
def _normalise(x: Floats, y: Floats, line: Line, along: bool, log: bool, spare: Floats) -> None:
    peak = splat(-math.inf, x)
    for i in range(line.vectors):
        logits = _logits(x, line, i)
        peak = where(logits > peak, logits, peak)  # a NaN is passed over here, and reaches everything through the sum
    peak = splat(lane_max(peak), x) if along else peak

    total = splat(0.0, x)
    for first in range(0, line.vectors, _TERMS):
        part = splat(0.0, x)
        for i in range(first, min(first + _TERMS, line.vectors)):
            term = exp_of_negative(_logits(x, line, i) - peak)
            part += term
            if not log:
                store(y + i * line.step, term, line.used - i * line.fewer)
        total += part
    total = splat(lane_sum(total), x) if along else total

    if log:
        log_total = _logarithm(total, along, spare)
        for i in range(line.vectors):
            store(y + i * line.step, _logits(x, line, i) - peak - log_total, line.used - i * line.fewer)
    else:
        share = 1.0 / total
        for i in range(line.vectors):
            store(y + i * line.step, _logits(y, line, i) * share, line.used - i * line.fewer)


@inline
def _logarithm(total: Vector, all_equal: bool, spare: Floats) -> Vector:
    store(spare, total)
    if all_equal:
        return splat(math.log(spare[0]), spare)
    for lane in range(lanes(spare)):
        spare[lane] = math.log(spare[lane])
    return load(spare)


def prepare(problem: Softmax, threads: int) -> Prepared:
    dtype, specs, last = working_dtype(problem.y.dtype), [problem.y, problem.x], len(problem.y.shape) - 1
    (axis,) = loops_over(specs, [last], at_least=1)
    *outer, other = loops_over(specs, range(last), at_least=1)
    along = other.size == 1 or (axis.size > 1 and axis.strides[_Y] < other.strides[_Y])
    lines = max(1, CELL_VALUES // axis.size)
    if along:
        grid = grid_of(specs, [*outer, other, axis], lines, axis.size, dtype)
    else:
        grid = grid_of(specs, [*outer, axis, other], axis.size, max(lines, 64), dtype)
    scratch = 64 + (0 if problem.y.dtype == dtype and problem.y.size > 1 else grid.cell_values * dtype.itemsize)
    plan = Plan(grid, along, problem.log)
    job = Job(_softmax, dtype, plan, tasks=grid.cells, cycles=2 * problem.y.size, threads=threads, scratch=scratch)
    return Prepared(job, job.nbytes)
