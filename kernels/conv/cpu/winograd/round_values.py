"""Finds filters and channels that hold only *round* values: whole numbers, or multiples of 1/256 as in a binomial blur.

People count with those, and the plain kernel's sums of them are exact. Winograd's are not, so it leaves them alone.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from numkern.kernels.blocks.cpu.matrix import Matrix, copy, matrix_of, storage_of
from numkern.kernels.blocks.cpu.walk import Walk, ceil_div, offset, walk_of
from numkern.kernels.compiler.simd import (
    VECTOR_BYTES,
    Bytes,
    Floats,
    Table,
    any_lane,
    first_lanes,
    inline,
    lanes,
    load,
    rint,
    splat,
    where,
)
from numkern.kernels.conv.problem import Conv
from numkern.kernels.core.loops import Loop, loops_over
from numkern.kernels.core.sharing import made_once
from numkern.kernels.core.sizes import pinned, replaced
from numkern.kernels.core.specs import Spec, working_dtype
from numkern.kernels.runtime.cpu.interrupts import is_interrupted
from numkern.kernels.runtime.cpu.job import Job, Kernel
from numkern.kernels.runtime.cpu.recording import Run, at_once, if_raised, lowered_flags
from numkern.kernels.runtime.cpu.tasks import Tasks

_STEPS = 256.0  # in 1
_FIRST_LOOK, _LATER_LOOKS = 16, 256  # values of each line. Nearly always the first of them settles the matter
_ZEROS, _ROUND, _OTHER = 0.0, 1.0, 2.0  # what a line has shown so far


class RoundPlan(NamedTuple):
    storage: int
    groups: Walk
    lines: int  # in a group. Each lane searches one
    line_stride: int
    runs: Walk  # of a line
    run: int
    step: int


@Kernel
def _search(tasks: Tasks, scratch: Floats, plan: RoundPlan, array: Bytes, found: Table) -> None:
    vectors = ceil_div(plan.lines, lanes(scratch))
    for task in tasks:
        first = task % vectors * lanes(scratch)
        start = array + (offset(plan.groups, task // vectors, 0) + first * plan.line_stride)
        if _has_round_line(plan, start, min(lanes(scratch), plan.lines - first), scratch):
            found[0] = 1


@inline
def _has_round_line(plan: RoundPlan, start: Bytes, lines: int, scratch: Floats) -> bool:
    shown, look = first_lanes(splat(_ZEROS, scratch), lines, _OTHER), _FIRST_LOOK
    for run in range(plan.runs.steps):
        done = 0
        while done < plan.run:
            count, values = min(look, plan.run - done), start + (offset(plan.runs, run, 0) + done * plan.step)
            source = Matrix(values, plan.storage, plan.step, plan.line_stride)
            copy(source, matrix_of(scratch, lanes(scratch)), count, lines, scratch)
            for i in range(count):
                steps = _STEPS * load(scratch + i * lanes(scratch))
                kind = where(steps != rint(steps), _OTHER, where(steps != 0.0, splat(_ROUND, steps), _ZEROS))
                shown = where(kind > shown, kind, shown)
            if not any_lane(shown < _OTHER) or is_interrupted(scratch):
                return False
            done, look = done + count, _LATER_LOOKS
    return any_lane(shown == _ROUND)


def prepare_search(array: Spec, lines: int, dtype: np.dtype) -> Job:
    """The job takes the array and a flag, which it sets if some line is round and not all zeros.

    `lines` is an axis among the last five, and a line has the other four. Those before them are groups.
    """
    rank = len(array.shape)
    groups = walk_of(loops_over([array], range(rank - 5)))
    *runs, run = _longest_last(loops_over([array], [rank + i for i in range(-5, 0) if i != lines], at_least=1))
    storage, count = storage_of(array.dtype, dtype), array.shape[lines]
    plan = RoundPlan(storage, groups, count, array.strides[lines], walk_of(runs), run.size, run.strides[0])
    tasks = groups.steps * ceil_div(count * dtype.itemsize, VECTOR_BYTES)
    return Job(_search, dtype, plan, tasks=tasks, cycles=0, threads=1, scratch=_LATER_LOOKS * VECTOR_BYTES)


def _longest_last(loops: Sequence[Loop]) -> list[Loop]:
    """Short runs would make many small copies."""
    return sorted(loops, key=lambda loop: min(loop.size, _LATER_LOOKS))


def is_found(search: Job, array: np.ndarray) -> np.ndarray:
    """Returns the flag. The search runs at once, even while a tape is being recorded."""
    at_once(search, array, found := np.zeros(1, np.int64))
    return found


def unless_round(conv: Conv, usual: Run, plain: Callable[[], Run]) -> Run:
    """Returns a run that goes the `usual` way unless a filter is round. Frozen weights are searched only once."""
    search = prepare_search(conv.w, -5, working_dtype(conv.y.dtype))
    verdicts: dict[int, np.ndarray] = {}  # by the weights' address. Each keeps its weights alive

    def run(*arrays: np.ndarray) -> None:
        search(arrays[2], found := lowered_flags(1))
        if_raised(found, lambda *arrays: plain()(*arrays), arrays, otherwise=usual)

    def run_frozen(y: np.ndarray, x: np.ndarray, w: np.ndarray, bias: np.ndarray | None = None) -> None:
        if (address := w.ctypes.data) not in verdicts:
            verdicts[address] = made_once((_search, replaced(conv.w, pinned), address), w, lambda: is_found(search, w))
        (plain() if verdicts[address] else usual)(y, x, w, bias)

    return run_frozen if conv.frozen else run
