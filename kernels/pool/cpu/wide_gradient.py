"""The gradient of pooling with wide windows. A task owns a plane, and its vectors run along each window's rows."""

import math
from typing import NamedTuple

import numpy as np

from numkern.kernels.blocks.cpu.boxes import Box, Strides, corner
from numkern.kernels.blocks.cpu.folding import MAX, SUM
from numkern.kernels.blocks.cpu.matrix import fill
from numkern.kernels.compiler.simd import (
    Floats,
    any_lane,
    first_lanes,
    inline,
    lane_max,
    lanes,
    load,
    maximum,
    splat,
    store,
    where,
)
from numkern.kernels.core.specs import Prepared, Spec, working_dtype
from numkern.kernels.pointwise.cpu import pointwise
from numkern.kernels.pointwise.problem import Epilogue, Pointwise
from numkern.kernels.pool.cpu.windows import Windows, count_in, inputs_in, tap_steps, windows_of
from numkern.kernels.pool.problem import PoolGrad
from numkern.kernels.runtime.cpu.interrupts import is_interrupted
from numkern.kernels.runtime.cpu.job import Job, Kernel
from numkern.kernels.runtime.cpu.tasks import Tasks


class Plan(NamedTuple):
    windows: Windows
    all_ties: bool
    pitch: Strides  # of x and dx, which are dense. n steps through the planes


@Kernel
def _spread(tasks: Tasks, scratch: Floats, plan: Plan, dx: Floats, dy: Floats, x: Floats) -> None:
    windows, pitch = plan.windows, plan.pitch
    steps, sign = tap_steps(windows, pitch), 1.0 if windows.how == MAX else -1.0
    for plane in tasks:
        fill(dx + plane * pitch.n, pitch.n, 0.0)
        for line in range(windows.d.outputs * windows.h.outputs):
            i, j = line // windows.h.outputs, line % windows.h.outputs
            gradients = dy + (plane * windows.d.outputs * windows.h.outputs + line) * windows.w.outputs
            winner, seen = -1, 0  # where the last window had its extreme, and the column at which that window ended
            column = -1  # the winner's
            for k in range(windows.w.outputs):
                if is_interrupted(scratch):
                    return
                inputs = inputs_in(windows, i, j, k)
                start = plane * pitch.n + corner(pitch, inputs)
                if windows.how == SUM:
                    _add_to_all(
                        gradients[k] / (count_in(windows, i, j, k) if windows.mean else 1), dx + start, steps, inputs
                    )
                elif column >= inputs.w.first:
                    winner, column = _challenged(sign, x, winner, column, start, steps, inputs, seen)
                    dx[winner] += gradients[k]
                else:
                    at = _add_to_extremes(sign, plan.all_ties, gradients[k], x + start, dx + start, steps, inputs)
                    winner, column = start + at, (start + at) % pitch.h if at >= 0 else -1
                seen = inputs.w.first + inputs.w.length


@inline
def _row(steps: Strides, inputs: Box, row: int) -> int:
    return row // inputs.h.length * steps.d + row % inputs.h.length * steps.h


@inline
def _add_to_all(gradient: float, dx: Floats, steps: Strides, inputs: Box) -> None:
    for row in range(inputs.d.length * inputs.h.length):
        target = dx + _row(steps, inputs, row)
        for i in range(0, inputs.w.length, lanes(dx)):
            store(target + i, load(target + i, inputs.w.length - i) + gradient, inputs.w.length - i)


@inline
def _peak(sign: float, x: Floats, width: int) -> float:
    """NaN if there is one. A sum finds those more quickly than a maximum that passes them on."""
    side, a, unordered = lanes(x), splat(-math.inf, x), splat(0.0, x)
    b = a
    for i in range(0, width - 2 * side + 1, 2 * side):
        u, v = sign * load(x + i), sign * load(x + (i + side))
        a, b, unordered = where(u > a, u, a), where(v > b, v, b), unordered + (abs(u) + abs(v))
    for i in range(width - width % (2 * side), width, side):
        a = maximum(first_lanes(sign * load(x + i, width - i), width - i, -math.inf), a)
    return math.nan if any_lane(unordered != unordered) else lane_max(maximum(a, b))


@inline
def _add_to_extremes(
    sign: float, all_ties: bool, gradient: float, x: Floats, dx: Floats, steps: Strides, inputs: Box
) -> int:
    """Gives the place of the one that it added to, or -1."""
    rows, width, largest, first = inputs.d.length * inputs.h.length, inputs.w.length, -math.inf, 0
    for row in range(rows):
        if largest == largest:
            peak = _peak(sign, x + _row(steps, inputs, row), width)
            if not peak <= largest:
                largest, first = peak, row
    extreme = sign * largest
    for row in range(first, rows):
        start = _row(steps, inputs, row)
        for i in range(0, width, lanes(x)):
            seen = load(x + (start + i), width - i)
            if any_lane((seen == extreme) | (seen != seen)):  # if there is a NaN, the extreme equals nothing
                for at in range(start + i, start + min(i + lanes(x), width)):
                    if x[at] == extreme or x[at] != x[at]:
                        dx[at] += gradient
                        if not all_ties:
                            return at
    return -1


@inline
def _challenged(
    sign: float, x: Floats, winner: int, column: int, start: int, steps: Strides, inputs: Box, seen: int
) -> tuple[int, int]:
    """The last window's first extreme is in this one too, so only the new columns can hold another."""
    for d in range(inputs.d.length):
        for h in range(inputs.h.length):
            for new in range(seen, inputs.w.first + inputs.w.length):
                at = start + d * steps.d + h * steps.h + new - inputs.w.first
                value, best = sign * x[at], sign * x[winner]
                if not value < best:
                    is_tied = value == best or (value != value and best != best)
                    if at < winner if is_tied else best == best:
                        winner, column = at, new
    return winner, column


def takes(problem: PoolGrad) -> bool:
    return problem.pool.axes[2].dilation == 1


def prepare(problem: PoolGrad, threads: int) -> Prepared:
    """Arrays in any other form go through dense copies."""
    pool, dtype = problem.pool, working_dtype(problem.dx.dtype)
    dx, dy = Spec.dense(pool.x.shape, dtype), Spec.dense(pool.y.shape, dtype)
    depth, height, width = dx.shape[-3:]
    plan = Plan(
        windows_of(pool, pool.axes), problem.all_ties, Strides(depth * height * width, 0, height * width, width, 1)
    )
    cycles = dx.size + dy.size * math.prod(axis.taps for axis in pool.axes) / 2
    job = Job(_spread, dtype, plan, tasks=math.prod(dx.shape[:-3]), cycles=cycles, threads=threads)

    def is_plain(array: Spec) -> bool:
        return array.dtype == dtype and array.is_dense(range(len(array.shape)))

    reads = [
        (None if is_plain(given) else pointwise.prepare_copy(given, own, threads), own)
        for given, own in ((pool.y, dy), (pool.x, dx))
    ]
    write = pointwise.prepare(Pointwise(dx, None, problem.dx, Epilogue(beta=problem.beta)), threads)
    in_place = is_plain(problem.dx) and problem.beta == 0

    def run(result: np.ndarray, *given: np.ndarray) -> None:
        arrays = list(given)
        for i, (copy, own) in enumerate(reads):
            if copy:
                arrays[i] = own.empty()
                copy.run(arrays[i], given[i])
        job(sums := result if in_place else dx.empty(), *arrays)
        if not in_place:
            write.run(result, sums)

    return Prepared(run, job.nbytes)
