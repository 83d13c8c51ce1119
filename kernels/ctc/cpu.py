"""CTC's forward and backward recursions. A task takes one sequence, with the labels of its target in the lanes.

A path is at a label, or at the blank before one. Both kinds have a row of their own, so each step takes two sums of two
terms. The rows hold logarithms in float64, since in float32 those of a long sequence would leave a gradient few digits.
"""

import math
from typing import NamedTuple

import numpy as np

from numkern.kernels.blocks.cpu.matrix import Matrix, copy, fill, matrix_of, shifted, storage_of
from numkern.kernels.blocks.cpu.walk import round_up
from numkern.kernels.compiler.simd import (
    VECTOR_BYTES,
    Bytes,
    Floats,
    Table,
    Vector,
    decode_one,
    inline,
    lane_max,
    lane_sum,
    lanes,
    load,
    routine,
    splat,
    store,
    where,
)
from numkern.kernels.compiler.simd.exponential import exp_of_negative, ordinary_log
from numkern.kernels.core.specs import Prepared, Spec, quietly
from numkern.kernels.ctc.problem import Ctc
from numkern.kernels.runtime.cpu.interrupts import is_interrupted
from numkern.kernels.runtime.cpu.job import Job, Kernel
from numkern.kernels.runtime.cpu.scratch import Layout, Region, floats_at
from numkern.kernels.runtime.cpu.tasks import Tasks

_DTYPE = np.dtype(np.float64)


class Strides(NamedTuple):
    storage: int
    step: int
    sequence: int
    label: int


class Plan(NamedTuple):
    given: Strides
    gradient: Strides
    backward: bool
    steps: int
    classes: int
    longest: int
    blank: int
    zero_infinity: bool
    pitch: int  # of the rows, which have a spare vector at each end
    history: Region  # for each step, or for the last two, the blanks' and the labels' rows
    later: Region  # the same for two steps of the backward recursion
    emitted: Region
    differs: Region  # 1 where a label is not the one before it, so that a path may leave out the blank between them
    classes_row: Region


class Target(NamedTuple):
    labels: Table
    length: int


@inline
def _either(a: Vector, b: Vector) -> Vector:
    """log(exp(a) + exp(b)). A confident network's whole loss is in terms that 1 + term would round away."""
    larger, term = where(a > b, a, b), exp_of_negative(where(a == b, 0.0, -abs(a - b)))
    total = 1.0 + term
    return where(term == term, larger + (ordinary_log(total) + (term - (total - 1.0)) * (1.5 - 0.5 * total)), term)


@routine
def _emit(plan: Plan, frame: Bytes, target: Target, emitted: Floats) -> float:
    """Fetches the log-probabilities of the target's labels, and returns the blank's."""
    storage, stride, labels = plan.given.storage, plan.given.label, target.labels
    for i in range(target.length):
        emitted[i] = decode_one(frame + labels[i] * stride, storage, emitted)
    return decode_one(frame + plan.blank * stride, storage, emitted)


@inline
def _rows(plan: Plan, region: Floats, step: int) -> tuple[Floats, Floats]:
    blanks = region + (2 * step * plan.pitch + lanes(region))
    return blanks, blanks + plan.pitch


@inline
def _forward(plan: Plan, scratch: Floats, frames: Bytes, steps: int, target: Target) -> float:
    """The logarithm of the target's probability."""
    history, emitted, differs = (
        floats_at(scratch, plan.history),
        floats_at(scratch, plan.emitted),
        floats_at(scratch, plan.differs),
    )
    fill(history, 2 * plan.pitch, -math.inf)
    blanks, labels = _rows(plan, history, 0)
    blanks[0] = 0.0
    for step in range(steps):
        if is_interrupted(scratch):
            break
        silence = _emit(plan, frames + step * plan.given.step, target, emitted)
        new_blanks, new_labels = _rows(plan, history, step + 1 if plan.backward else (step + 1) % 2)
        new_labels[-1] = -math.inf
        for i in range(0, target.length + 1, lanes(scratch)):  # two short loops overlap better than a long one
            store(new_blanks + i, _either(load(blanks + i), load(labels + (i - 1))))
        for i in range(0, target.length + 1, lanes(scratch)):
            arrived = load(new_blanks + i)
            entering = where(load(differs + i) != 0.0, arrived, load(blanks + i))
            store(new_labels + i, _either(load(labels + i), entering) + load(emitted + i))
            store(new_blanks + i, arrived + silence)
        blanks, labels = new_blanks, new_labels
    return lane_max(_either(splat(blanks[target.length], scratch), splat(labels[target.length - 1], scratch)))


@inline
def _backward(
    plan: Plan,
    scratch: Floats,
    frames: Bytes,
    steps: int,
    target: Target,
    total: float,
    gradient: Matrix,
) -> None:
    """The gradient is minus the share of the paths that emit each class at each step."""
    history, emitted, differs = (
        floats_at(scratch, plan.history),
        floats_at(scratch, plan.emitted),
        floats_at(scratch, plan.differs),
    )
    later, row, count = floats_at(scratch, plan.later), floats_at(scratch, plan.classes_row), target.length
    fill(later, 4 * plan.pitch, -math.inf)
    blanks, labels = _rows(plan, later, 0)  # the probability of the rest, from each state
    staying, shares = _rows(plan, later, 1)
    blanks[count] = 0.0
    labels[count - 1] = 0.0
    for step in range(steps - 1, -1, -1):
        if is_interrupted(scratch):
            break
        blanks_so_far, labels_so_far = _rows(plan, history, step + 1)
        silence, silent = _emit(plan, frames + step * plan.given.step, target, emitted), splat(0.0, scratch)
        for i in range(0, count + 1, lanes(scratch)):
            blank, label = load(blanks + i), load(labels + i)
            silent += exp_of_negative(load(blanks_so_far + i) + blank - total)
            store(shares + i, exp_of_negative(load(labels_so_far + i) + label - total))
            store(staying + i, blank + silence)
            store(labels + i, label + load(emitted + i))
        for i in range(0, count + 1, lanes(scratch)):
            store(blanks + i, _either(load(staying + i), load(labels + i)))
        for i in range(0, count, lanes(scratch)):
            leaving = where(load(differs + (i + 1)) != 0.0, load(blanks + (i + 1)), load(staying + (i + 1)))
            store(labels + i, _either(load(labels + i), leaving))
        fill(row, plan.classes, 0.0)
        row[plan.blank] = -lane_sum(silent)
        for i in range(count):
            row[target.labels[i]] -= shares[i]
        copy(matrix_of(row, 0), shifted(gradient, step * gradient.row), 1, plan.classes, row)


@inline
def _set(matrix: Matrix, rows: int, columns: int, value: float, spare: Floats) -> None:
    fill(spare, columns, value)
    copy(matrix_of(spare, 0), matrix, rows, columns, spare)


@Kernel
def _ctc(
    tasks: Tasks,
    scratch: Floats,
    plan: Plan,
    losses: Floats,
    gradient: Bytes,
    log_probs: Bytes,
    targets: Table,
    lengths: Table,
) -> None:
    emitted, differs, row = (
        floats_at(scratch, plan.emitted),
        floats_at(scratch, plan.differs),
        floats_at(scratch, plan.classes_row),
    )
    for task in tasks:
        steps, target = lengths[2 * task], Target(targets + task * plan.longest, lengths[2 * task + 1])
        fill(emitted, plan.pitch, -math.inf)
        fill(differs, plan.pitch, 1.0)
        for i in range(1, target.length):
            differs[i] = 0.0 if target.labels[i] == target.labels[i - 1] else 1.0
        frames = log_probs + task * plan.given.sequence
        total = _forward(plan, scratch, frames, steps, target)
        is_dropped = plan.zero_infinity and total == -math.inf
        losses[task] = 0.0 if is_dropped else 0.0 - total
        if plan.backward:
            strides = plan.gradient
            result = Matrix(gradient + task * strides.sequence, strides.storage, strides.step, strides.label)
            _set(shifted(result, steps * result.row), plan.steps - steps, plan.classes, 0.0, row)
            if abs(total) < math.inf:
                _backward(plan, scratch, frames, steps, target, total, result)
            else:
                _set(result, steps, plan.classes, 0.0 if is_dropped else math.nan, row)


def _strides(array: Spec) -> Strides:
    return Strides(storage_of(array.dtype, _DTYPE), *array.strides)


def prepare(problem: Ctc, threads: int) -> Prepared:
    (steps, batch, classes), longest, settings = problem.log_probs.shape, problem.longest, problem.settings
    side, scratch, backward = VECTOR_BYTES // _DTYPE.itemsize, Layout(_DTYPE), bool(problem.gradient)
    pitch = round_up(longest + 1, side) + 2 * side
    regions = map(scratch.floats, (2 * pitch * (steps + 1 if backward else 2), 4 * pitch, pitch, pitch, classes))
    given, gradient = _strides(problem.log_probs), _strides(problem.gradient or problem.log_probs)
    plan = Plan(
        given, gradient, backward, steps, classes, longest, settings.blank, settings.zero_infinity, pitch, *regions
    )
    cycles = steps * batch * (20 * pitch + backward * (30 * pitch + classes))
    job = Job(_ctc, _DTYPE, plan, tasks=batch, cycles=cycles, threads=threads, scratch=scratch.size)

    @quietly
    def run(loss: np.ndarray, gradient: np.ndarray | None, log_probs: np.ndarray, *integers: np.ndarray) -> None:
        losses, lengths = np.empty(batch), np.stack(integers[1:], 1, dtype=np.int64, casting="unsafe")
        job(losses, gradient, log_probs, np.ascontiguousarray(integers[0], np.int64), lengths)
        losses /= np.maximum(lengths[:, 1], 1) * batch if settings.reduction == "mean" else 1
        loss[...] = losses if settings.reduction == "none" else losses.sum()

    return Prepared(run if backward else lambda loss, *inputs: run(loss, None, *inputs), job.nbytes)
