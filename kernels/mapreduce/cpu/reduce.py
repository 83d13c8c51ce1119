"""Pooling over whole axes."""

import functools
from collections.abc import Iterator

import numpy as np

from numkern.kernels.blocks.cpu.folding import FOLDS, fold_matrix
from numkern.kernels.blocks.cpu.grid import Cell
from numkern.kernels.compiler.simd import Bytes, Floats
from numkern.kernels.core.slabs import Cut, Part, cut_to, halves_of, in_slabs, outermost
from numkern.kernels.core.specs import Prepared, Spec, working_dtype
from numkern.kernels.mapreduce.cpu import tiling
from numkern.kernels.mapreduce.cpu.parts import Plan, reducing, reduction_job, rows_in
from numkern.kernels.mapreduce.problem import Reduce
from numkern.kernels.runtime.cpu.job import Job

_RESULT_BYTES = 16  # that NumPy needs for each, if it has to finish them


@reducing
def _fold(plan: Plan, cell: Cell, x: Bytes, _: Bytes, __: Bytes, terms: Floats, scratch: Floats) -> None:
    fold_matrix(plan.how, plan.along, rows_in(plan, cell, 0, x, scratch), cell.rows, cell.columns, terms)


def _prepare_adding(problem: Reduce, first: Job, shape: tuple[int, ...], divisor: float) -> Prepared | None:
    """The parts are added in float64 by a second launch, so that the step stays on the tape."""
    y = problem.y
    parts, totals = Spec.dense(shape, y.dtype), Spec.dense(y.shape, np.dtype(np.float64))
    terms, how = parts.pick([*range(2, len(shape)), 0]), FOLDS[problem.mode]
    second, rest = reduction_job(_fold, [terms, None, None], len(y.shape), totals.dtype, 1, how=how, divisor=divisor)
    if rest[0] > 1:
        return None
    rounding = tiling.prepare_copy(totals, y, 1)

    def run(result: np.ndarray, x: np.ndarray) -> None:
        first(partial := parts.empty(), x)
        second(wide := totals.empty(), partial)
        rounding.run(result, wide)

    return Prepared(run, first.nbytes + second.nbytes + rounding.nbytes)


def _prepare_whole(problem: Reduce, threads: int) -> Prepared:
    x, y, dtype = problem.x, problem.y, working_dtype(problem.y.dtype)
    how, divisor = FOLDS[problem.mode], x.size / y.size if problem.mode == "mean" else 1.0
    job, shape = reduction_job(_fold, [x, None, None], len(y.shape), dtype, threads, how=how, divisor=divisor)
    if shape[0] == 1 and y == Spec.dense(y.shape, dtype):
        return Prepared(job, job.nbytes)

    if shape[0] > 1 and y.dtype == dtype and (adding := _prepare_adding(problem, job, shape, divisor)):
        return adding

    @np.errstate(all="ignore")
    def run(y: np.ndarray, x: np.ndarray) -> None:
        parts = np.empty(shape, dtype)
        job(parts, x)
        totals = (np.maximum, np.minimum, np.add)[how].reduce(parts, dtype=np.float64).reshape(problem.y.shape)
        problem.y.view(y)[...] = totals / divisor if len(parts) > 1 else totals

    return Prepared(run, job.nbytes)


def _needs(problem: Reduce) -> int:
    y = problem.y
    return 0 if y == Spec.dense(y.shape, working_dtype(y.dtype)) else y.size * _RESULT_BYTES


def _halves(problem: Reduce) -> Iterator[tuple[Reduce, Cut]]:
    if (axis := outermost(problem.x, range(len(problem.y.shape)))) is not None:
        for span in halves_of(range(problem.y.shape[axis])):
            x, y = Part(problem.x, axis, span), Part(problem.y, axis, span)
            yield Reduce(x.spec, y.spec, problem.mode), cut_to(y, x)


def prepare(problem: Reduce, threads: int) -> Prepared:
    return in_slabs(problem, functools.partial(_prepare_whole, threads=threads), _needs, _halves)
