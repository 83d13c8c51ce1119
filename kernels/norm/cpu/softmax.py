"""Softmax, its logarithm and cross entropy. Vectors run along the classes if those are contiguous, or across."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from numkern.kernels.blocks.cpu.grid import CELL_VALUES, Grid, cell_at, grid_of, matrix_in
from numkern.kernels.blocks.cpu.matrix import copy, finish_writing, has_rows, matrix_of, row_of, writable
from numkern.kernels.blocks.cpu.walk import ceil_div
from numkern.kernels.compiler.simd import (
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
from numkern.kernels.compiler.simd.exponential import exp_of_negative
from numkern.kernels.compiler.simd.powers import log1p
from numkern.kernels.core.loops import loops_over
from numkern.kernels.core.sizes import larger
from numkern.kernels.core.slabs import Cut, Part, along, fits, halves_of, in_slabs, outermost
from numkern.kernels.core.specs import Prepared, Spec, quietly, working_dtype
from numkern.kernels.norm.problem import CrossEntropy, Softmax
from numkern.kernels.runtime.cpu.job import Job, Kernel
from numkern.kernels.runtime.cpu.tasks import Tasks

_Y, _X = range(2)
_TERMS = 128  # summed before they join the total, so that long axes stay accurate
_LABEL_BYTES = 64  # that NumPy needs for each label of a cross entropy
_FEW_CLASSES = 48  # are quicker to transpose than to sum across the lanes


class Plan(NamedTuple):
    grid: Grid
    along: bool
    log: bool
    transposes: bool = False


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
        result = writable(target, cell.columns, scratch)
        if not has_rows(values, scratch) or values.row != result.row:
            copy(values, result, cell.rows, cell.columns, scratch)
            values = result
        if plan.along:
            line = Line(ceil_div(cell.columns, side), side, cell.columns, side)
            for row in range(cell.rows):
                _normalise(row_of(values, row, scratch), row_of(result, row, scratch), line, True, plan.log)
        else:
            for i in range(0, cell.columns, side):
                line = Line(cell.rows, result.row // itemsize(scratch), cell.columns - i, 0)
                _normalise(row_of(values, 0, scratch) + i, row_of(result, 0, scratch) + i, line, False, plan.log)
        finish_writing(result, target, cell.rows, cell.columns, scratch)


@Kernel
def _totals(tasks: Tasks, scratch: Floats, plan: Plan, peaks: Bytes, rests: Bytes, x: Bytes) -> None:
    grid, side = plan.grid, lanes(scratch)
    for task in tasks:
        cell = cell_at(grid, task)
        values = matrix_in(grid, cell, _X, x)
        if not has_rows(values, scratch) or values.row % itemsize(scratch):
            copy(values, matrix_of(scratch, cell.columns), cell.rows, cell.columns, scratch)
            values = matrix_of(scratch, cell.columns)
        for i in range(0, cell.rows if plan.along else cell.columns, 1 if plan.along else side):
            if plan.along:
                row = i
                column = 0
                count = 1
                line = Line(ceil_div(cell.columns, side), side, cell.columns, side)
            else:
                row, column, count = 0, i, cell.columns - i
                line = Line(cell.rows, values.row // itemsize(scratch), count, 0)
            peak, rest = _peak_and_rest(row_of(values, row, scratch) + column, scratch, line, plan.along, False)
            store(row_of(matrix_in(grid, cell, _Y, peaks), row, scratch) + column, peak, count)
            store(row_of(matrix_in(grid, cell, _Y, rests), row, scratch) + column, rest, count)


@inline
def _logits(x: Floats, line: Line, i: int) -> Vector:
    count = line.used - i * line.fewer
    values = load(x + i * line.step, count)
    return values if count >= lanes(x) else first_lanes(values, count, -math.inf)


@inline
def _peak_and_rest(x: Floats, y: Floats, line: Line, along: bool, keep_terms: bool) -> tuple[Vector, Vector]:
    """The largest logit, and the sum of exp(logit - it) over the others. All the terms can be kept in y.

    The peak's own term, 1, would round a small sum away, which is all of a confident prediction's loss.
    """
    peak = splat(-math.inf, x)
    for i in range(line.vectors):
        logits = _logits(x, line, i)
        peak = where(logits > peak, logits, peak)  # a NaN is passed over here, and reaches everything through the sum
    peak = splat(lane_max(peak), x) if along else peak

    rest = lost = peaks = splat(0.0, x)
    for first in range(0, line.vectors, _TERMS):
        part, ones = lost, splat(0.0, x)  # Kahan's sum of the parts
        for i in range(first, min(first + _TERMS, line.vectors)):
            term = exp_of_negative(_logits(x, line, i) - peak)
            one = where(term == 1.0, term, 0.0)
            part, ones = part + (term - one), ones + one
            if keep_terms:
                store(y + i * line.step, term, line.used - i * line.fewer)
        total = rest + part
        rest, lost, peaks = total, part - (total - rest), peaks + ones
    if along:
        rest, peaks = splat(lane_sum(rest), x), splat(lane_sum(peaks), x)
    return peak, rest + (peaks - 1.0)


@inline
def _normalise(x: Floats, y: Floats, line: Line, along: bool, log: bool) -> None:
    peak, rest = _peak_and_rest(x, y, line, along, not log)
    if log:
        log_total = log1p(rest)
        for i in range(line.vectors):
            store(y + i * line.step, _logits(x, line, i) - peak - log_total, line.used - i * line.fewer)
    else:
        share = 1.0 / (1.0 + rest)
        for i in range(line.vectors):
            store(y + i * line.step, _logits(y, line, i) * share, line.used - i * line.fewer)


def _plan(y: Spec, x: Spec, leader: int, dtype: np.dtype, log: bool) -> Plan:
    """The classes are the last axis. The array `leader` decides which way the vectors run."""
    specs, last = [y, x], len(x.shape) - 1
    (axis,), (*outer, other) = loops_over(specs, [last], at_least=1), loops_over(specs, range(last), at_least=1)
    along = other.size == 1 or (axis.size > 1 and abs(axis.strides[leader]) < abs(other.strides[leader]))
    lines = larger(1, CELL_VALUES // axis.size)
    if along and axis.size <= _FEW_CLASSES <= other.size:
        return Plan(grid_of(specs, [*outer, axis, other], axis.size, _FEW_CLASSES, dtype), False, log, transposes=True)
    if along:
        return Plan(grid_of(specs, [*outer, other, axis], lines, axis.size, dtype), along, log)
    return Plan(grid_of(specs, [*outer, axis, other], axis.size, larger(lines, 64), dtype), along, log)


def _job(kernel: Kernel, plan: Plan, x: Spec, dtype: np.dtype, threads: int, *, in_place: bool) -> Job:
    scratch = 0 if in_place and x.size > 1 and not plan.transposes else plan.grid.cell_values * dtype.itemsize
    return Job(kernel, dtype, plan, tasks=plan.grid.cells, cycles=2 * x.size, threads=threads, scratch=scratch)


def has_short_lines(problem: Softmax) -> bool:
    """Lines of a result that is not in the working dtype go through the scratch."""
    dtype = working_dtype(problem.y.dtype)
    cell = _plan(problem.y, problem.x, _Y, dtype, problem.log).grid.cell_values
    return problem.y.dtype == dtype or fits(cell * dtype.itemsize)


def prepare(problem: Softmax, threads: int) -> Prepared:
    dtype = working_dtype(problem.y.dtype)
    plan = _plan(problem.y, problem.x, _Y, dtype, problem.log)
    job = _job(_softmax, plan, problem.x, dtype, threads, in_place=problem.y.dtype == dtype)
    return Prepared(job, job.nbytes)


def _prepare_losses(problem: CrossEntropy, threads: int) -> Prepared:
    """Its run takes the losses, or else their sum and their count to add to. Then come the logits and the labels."""
    logits, dtype = problem.logits, working_dtype(problem.dtype)
    each = Spec.dense((*logits.shape[:-1], 1), dtype, logits.memory_order())
    plan = _plan(each.broadcast(logits.shape), logits, _X, dtype, log=True)
    job = _job(_totals, plan, logits, dtype, threads, in_place=logits == Spec.dense(logits.shape, dtype))

    def run(result: np.ndarray, x: np.ndarray, labels: np.ndarray) -> None:
        peaks, rests = each.empty(), each.empty()
        job(peaks, rests, x)  # `1 + rests` are the sums of `exp(logits - peaks)`
        labels = labels.astype(np.int64)
        counted = labels != problem.ignore_index
        chosen = np.take_along_axis(logits.view(x), np.where(counted, labels, 0)[..., None], -1)
        losses = np.where(counted, (np.subtract(peaks, chosen, dtype=np.float64) + np.log1p(rests))[..., 0], 0)
        if problem.reduction == "none":
            result[...] = losses
        else:
            result += losses.sum(), counted.sum()

    return Prepared(run, job.nbytes)


def _halves(problem: CrossEntropy) -> Iterator[tuple[CrossEntropy, Cut]]:
    def cut(part: Part, result: np.ndarray, x: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
        result = along(result, part.axis, part.span) if problem.reduction == "none" else result
        return [result, part.of(x), along(labels, part.axis, part.span)]

    if (axis := outermost(problem.logits, range(len(problem.logits.shape) - 1))) is not None:
        for span in halves_of(range(problem.logits.shape[axis])):
            part = Part(problem.logits, axis, span)
            yield problem._replace(logits=part.spec), functools.partial(cut, part)


def prepare_cross_entropy(problem: CrossEntropy, threads: int) -> Prepared:
    whole = functools.partial(_prepare_losses, threads=threads)
    losses = in_slabs(problem, whole, lambda part: math.prod(part.logits.shape[:-1]) * _LABEL_BYTES, _halves)

    @quietly
    def run(loss: np.ndarray, x: np.ndarray, labels: np.ndarray) -> None:
        if problem.reduction == "none":
            losses.run(loss, x, labels)
        else:
            losses.run(sums := np.zeros(2), x, labels)
            loss[...] = sums[0] / sums[1] if problem.reduction == "mean" else sums[0]

    return Prepared(run, losses.nbytes)
