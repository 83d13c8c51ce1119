"""Turns a Python function into a kernel, and a kernel with its plan into a job that runs on threads."""

import copy
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import types

from numkern.kernels.compiler.simd import Arrays, address, as_table, narrow
from numkern.kernels.compiler.simd.compiler import Translation, translated
from numkern.kernels.compiler.simd.host import CHECKED
from numkern.kernels.compiler.simd.pointer import BYTES
from numkern.kernels.compiler.simd.record import lay_out
from numkern.kernels.compiler.simd.threads import call_with
from numkern.kernels.core.places import recorder
from numkern.kernels.core.sizes import example, larger, smaller
from numkern.kernels.core.sizes.words import Words
from numkern.kernels.core.specs import read_only
from numkern.kernels.runtime.cpu import launcher
from numkern.kernels.runtime.cpu.interrupts import FLAG_BYTES, LONG_CYCLES, interruptibly
from numkern.kernels.runtime.cpu.launcher import (
    FRAME_BYTES,
    MAX_ARGUMENTS,
    Argument,
    argument_at,
    read_arguments,
    read_frame,
    runner,
)
from numkern.kernels.runtime.cpu.routines import Routine, type_of
from numkern.kernels.runtime.cpu.scratch import LINE, borrow, give_back, whole_lines
from numkern.kernels.runtime.cpu.tasks import COUNTER_BYTES, tasks_of

_SCRATCH_BYTES = 48 << 20  # for all threads together
_CYCLES_PER_THREAD = 30_000  # less work than this is not worth sharing
_AS_GIVEN = [Argument(base) for base in range(1, MAX_ARGUMENTS)]
FAILURE = "a kernel reached outside an array"


class Kernel(Routine):
    """Decorates `function(tasks, scratch, plan, *arrays)`, which each thread calls once to loop over `tasks`."""

    def _translated(self, dtype: np.dtype) -> Translation:
        rest = types.UniTuple(BYTES, MAX_ARGUMENTS - (len(self._annotations) - 3))
        call = call_with(
            self._function, [rest if each == Arrays else type_of(each, dtype) for each in self._annotations[1:]]
        )

        def enter(frame: int, worker: int) -> None:
            workers, scratch, size = read_frame(frame)
            own = narrow(scratch + (workers * COUNTER_BYTES + worker * size + FLAG_BYTES), size - FLAG_BYTES)
            call(
                tasks_of((as_table(scratch), workers, worker, own)), own, read_arguments(address(scratch) - FRAME_BYTES)
            )

        return translated(enter, (types.int64, types.int64))


def useful_threads(threads: int, cycles: float) -> int:
    """How many of the allowed threads are worth starting for work of about that many processor cycles."""
    return larger(1, smaller(threads, math.floor(cycles / _CYCLES_PER_THREAD)))


class Job:
    """A kernel with all but its arrays settled. Calling it with them runs every task.

    The kernel gets a pointer to each array's first element, so the plan must hold the strides.
    """

    def __init__(
        self, kernel: Kernel, dtype: np.dtype, plan: Any, *, tasks: int, cycles: float, threads: int, scratch: int = 0
    ) -> None:
        self._program = kernel.program(dtype)
        self.plan = read_only(lay_out(plan))
        self.tasks = tasks
        # With a gap, so that one thread's prefetches do not take another's lines.
        self._size = FLAG_BYTES + whole_lines(scratch) + 2 * LINE
        self.workers = larger(1, smaller(smaller(useful_threads(threads, cycles), tasks), _SCRATCH_BYTES // self._size))
        self.scratch_bytes = FRAME_BYTES + self.workers * (COUNTER_BYTES + self._size)
        self.cycles = cycles / self.workers
        self.nbytes: int = self.plan.nbytes
        self._start = 0  # the address of its table
        _ask_for_runtime(example(self.workers) > 1)

    def entry(self, arguments: Sequence[Argument]) -> list[int]:
        """The first argument is the plan."""
        cycles = math.floor(self.cycles)
        return launcher.entry(self._program.address, arguments, self.tasks, self.workers, self._size, cycles)

    def _table(self, arguments: Sequence[Argument]) -> np.ndarray:
        entry = self.entry([argument_at(self.plan), *arguments])
        return np.array(launcher.table(entry, self.workers > 1, 0, self.scratch_bytes), np.int64)

    def in_example(self) -> "Job":
        """Returns the job for its sizes' present values. That is for work whose result does not depend on them."""
        job = copy.copy(self)
        vars(job).update({name: example(value) for name, value in vars(self).items()})
        job.plan = self.plan.in_example() if isinstance(self.plan, Words) else self.plan
        vars(job).pop("_own_table", None)
        job._start = 0
        return job

    def __call__(self, *arrays: np.ndarray | None) -> None:
        if not self.tasks:
            return
        if recording := recorder.get():
            recording.launch(self, arrays)
            return
        scratch = borrow(self.scratch_bytes)
        if CHECKED:
            scratch.fill(0xFF)  # NaN, so that reading what was never written shows
            table = self._table(list(map(argument_at, arrays)))
            start = table.ctypes.data
        else:
            start = self._start or self._first_start()
        if self.workers > 1:
            runner.ready(self.workers)
        if self.cycles > LONG_CYCLES:
            flags = scratch[FRAME_BYTES + self.workers * COUNTER_BYTES :: self._size][: self.workers]
            failed = interruptibly(lambda: launcher.go()(start, 0, scratch, *arrays), flags)
        else:
            failed = launcher.go()(start, 0, scratch, *arrays)
        if failed:
            raise IndexError(FAILURE)
        give_back(scratch)

    def _first_start(self) -> int:
        table = vars(self).setdefault("_own_table", self._table(_AS_GIVEN))  # the first of several threads' stays
        self._start = table.ctypes.data
        return self._start


@functools.cache
def _ask_for_runtime(with_threads: bool) -> None:
    """So that it compiles side by side with the kernel."""
    launcher.program()
    if with_threads:
        runner.programs()
