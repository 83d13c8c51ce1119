"""Records the launches of many steps, and replays them in one call of compiled code."""

import contextvars
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numkern.kernels.compiler.simd.host import CHECKED
from numkern.kernels.core.places import Place, recorder
from numkern.kernels.core.specs import Spec
from numkern.kernels.runtime.cpu import launcher
from numkern.kernels.runtime.cpu.interrupts import LONG_CYCLES
from numkern.kernels.runtime.cpu.job import FAILURE, Job
from numkern.kernels.runtime.cpu.launcher import CLEAR, FIRST_ENTRY, PAUSE, Argument, argument_at, entry, runner
from numkern.kernels.runtime.cpu.scratch import LINE, borrow, give_back

SCRATCH = 0  # the base that holds the temporary arrays, and then the launches' scratch
_WORD = np.dtype(np.int64)

Run = Callable[..., None]


class _Pause(NamedTuple):
    function: Run
    arrays: Sequence[Any]
    resume: int  # the position from which the replay goes on


class Tape:
    """What cannot be recorded is a *pause*, in which the replay returns to Python and calls a function."""

    def __init__(self) -> None:
        self._words: list[int] = []
        self._pauses: dict[int, _Pause] = {}  # by the position after their entry
        self._kept: list[Any] = []  # what the words hold addresses of
        self._taken = self._temporary_bytes = self._scratch_bytes = 0
        self._workers, self._cycles = 1, 0.0  # those since the last pause

    @property
    def _position(self) -> int:
        return FIRST_ENTRY + len(self._words)

    def record(self, run: Run, arrays: Sequence[Any]) -> bool:
        """Add what `run(*arrays)` launches, or nothing if it needs values. They are places, None or read-only."""

        def recording() -> None:
            recorder.set(self)
            run(*arrays)

        start, taken = self._position, self._taken
        try:
            contextvars.copy_context().run(recording)
        except (AttributeError, IndexError, TypeError, ValueError):
            del self._words[start - FIRST_ENTRY :]
            while self._pauses and next(reversed(self._pauses)) > start:
                self._pauses.popitem()
            return False
        finally:
            self._taken = taken
        return True

    def temporary(self, spec: Spec) -> Place:
        """It lasts until the `record` that is under way ends."""
        place, size = Place(SCRATCH, self._taken, spec), spec.size * spec.dtype.itemsize
        self._taken += size + -size % LINE
        self._temporary_bytes = max(self._temporary_bytes, self._taken)
        return place

    def _argument(self, array: Any) -> Argument:
        if type(array) is Place:
            low, high = Spec.of(array).byte_bounds() if CHECKED else (0, 0)
            return Argument(array.base, array.offset, -low, high)
        if array is not None and array.flags.writeable:
            raise TypeError("Python may read or write this array")
        self._kept.append(array)
        return argument_at(array)

    def launch(self, job: Job, arrays: Sequence[Any]) -> None:
        arguments = list(map(self._argument, arrays))
        if job.cycles > LONG_CYCLES:  # it watches for Ctrl-C itself
            self.pause(job, arrays)
            return
        if self._cycles + job.cycles > LONG_CYCLES:  # Python notices Ctrl-C only when it runs
            self.pause(lambda: None, ())
        self._words += job.entry(arguments)
        self._kept.append(job)
        self._cycles += job.cycles
        self._workers, self._scratch_bytes = (
            max(self._workers, job.workers),
            max(self._scratch_bytes, job.scratch_bytes),
        )

    def pause(self, function: Run, arrays: Sequence[Any]) -> None:
        self._words += entry(PAUSE)
        self._pauses[self._position], self._cycles = _Pause(function, arrays, self._position), 0.0

    def clear(self, flags: Place) -> None:
        self._words += entry(CLEAR, [self._argument(flags)], flags.shape[0])

    def pause_if(self, flags: Place, rare: Run, usual: Run | None, arrays: Sequence[Any]) -> None:
        self._words += entry(PAUSE, [self._argument(flags)], flags.shape[0])
        position = self._position
        self._pauses[position] = pause = _Pause(rare, arrays, position)
        if usual:
            usual(*arrays)
        self._pauses[position] = pause._replace(resume=self._position)

    def finish(self) -> None:
        self._table = launcher.table(self._words, self._workers, self._temporary_bytes, self._scratch_bytes)
        self._start, self._words = self._table.ctypes.data, []
        self.nbytes: int = self._table.nbytes

    def replay(self, *arrays: np.ndarray) -> None:
        """They are the bases from 1 on."""
        bases = (scratch := borrow(self._temporary_bytes + self._scratch_bytes), *arrays)
        if self._workers > 1:
            runner.ready(self._workers)
        go, position = launcher.go(), FIRST_ENTRY
        while position := go(self._start, position, *bases):
            if position < 0:
                raise IndexError(FAILURE)
            function, places, position = self._pauses[position]
            found = {id(each): _array_at(each, bases[each.base]) for each in places if type(each) is Place}
            function(*[found.get(id(each), each) for each in places])
        give_back(scratch)


def _array_at(place: Place, base: np.ndarray) -> np.ndarray:
    shape, strides, dtype = place.shape, place.strides, place.dtype
    if not place.offset and shape == base.shape and strides == base.strides and dtype == base.dtype:
        return base
    if base.flags.c_contiguous and 0 not in shape:
        return np.ndarray(shape, dtype, base, place.offset, strides)
    data = (base.ctypes.data + place.offset, not base.flags.writeable)
    interface = {"version": 3, "data": data, "shape": shape, "strides": strides, "typestr": dtype.str}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, base=base))


def lowered_flags(count: int) -> Any:
    """Words for a kernel to set, and for `if_raised` to look at."""
    tape = recorder.get()
    if tape is None:
        return np.zeros(count, _WORD)
    tape.clear(flags := tape.temporary(Spec.dense((count,), _WORD)))
    return flags


def if_raised(flags: Any, rare: Run, arrays: Sequence[Any], otherwise: Run | None = None) -> None:
    """Call one function or the other with the arrays. A replay returns to Python only for the rare one."""
    if tape := recorder.get():
        tape.pause_if(flags, rare, otherwise, arrays)
    elif np.count_nonzero(flags):
        rare(*arrays)
    elif otherwise:
        otherwise(*arrays)
