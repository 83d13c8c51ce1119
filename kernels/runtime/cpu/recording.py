"""Writes down the launches of many steps, as the entries of a tape."""

import contextvars
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numkern.kernels.compiler.simd.host import CHECKED
from numkern.kernels.core.devices import CPU
from numkern.kernels.core.places import Place, recorder
from numkern.kernels.core.sizes import Size, Symbols, example, larger, replaced
from numkern.kernels.core.sizes.words import AnyWords, Words, joined, words_of
from numkern.kernels.core.specs import Spec
from numkern.kernels.runtime.cpu.interrupts import LONG_CYCLES
from numkern.kernels.runtime.cpu.job import Job
from numkern.kernels.runtime.cpu.launcher import CLEAR, END, NEXT, NO_BASE, PAUSE, SKIP, Argument, argument_at, entry
from numkern.kernels.runtime.cpu.scratch import LINE, whole_lines

SCRATCH = 0  # the base that holds where a replay has stopped, then the temporary arrays, and then the launches' scratch
_WORD = np.dtype(np.int64)

Run = Callable[..., None]


class Pause(NamedTuple):
    """The replay returns to Python, which calls the function."""

    function: Run
    arrays: Sequence[Any]
    note: str | None = None  # for an error that it raises


class Needs(NamedTuple):
    """What a tape needs in order to be replayed."""

    workers: int = 1
    temporary_bytes: int = LINE
    scratch_bytes: int = 0

    @property
    def nbytes(self) -> int:
        return self.temporary_bytes + self.scratch_bytes


class Recording:
    """With `symbols` it takes jobs whose plans hold sizes, and its words are then for a stamp.

    Those words start with `heading` words of the caller's. The plans that hold sizes follow, and then the entries.
    """

    def __init__(self, symbols: Symbols | None = None, heading: int = 0) -> None:
        self.entries: list[int] = []
        self.pauses: list[Pause] = []
        self.first_pause = 0  # the number that the entries give to the first of those
        self.kept: list[Any] = []  # what the entries hold addresses of
        self.needs = Needs()
        self.address: Any = symbols and Size(symbols.address())  # of the stamped words
        self._plans: dict[Words, int] = {}  # with the position of each
        self._first_entry = heading
        self._taken = LINE
        self._note: str | None = None

    def record(self, run: Run, arrays: Sequence[Any], note: str | None = None) -> bool:
        """Adds what `run(*arrays)` launches, or nothing if it needs values. They are places, None or read-only."""
        entries, pauses, taken, outer = len(self.entries), len(self.pauses), self._taken, self._note
        self._note = outer or note
        try:
            _with_recorder(self, run, arrays)
        except (AttributeError, IndexError, TypeError, ValueError):
            del self.entries[entries:], self.pauses[pauses:]
            return False
        finally:
            self._taken, self._note = taken, outer
        return True

    def temporary(self, spec: Spec) -> Place:
        """It lasts until the `record` that is under way ends."""
        place, size = Place(SCRATCH, self._taken, spec), spec.size * spec.dtype.itemsize
        self._taken += whole_lines(size)
        self.needs = self.needs._replace(temporary_bytes=larger(self.needs.temporary_bytes, self._taken))
        return place

    def _argument(self, array: Any) -> Argument:
        if type(array) is Place:
            low, high = Spec.of(array).byte_bounds() if CHECKED else (0, 0)
            if isinstance(array.base, int):
                return Argument(array.base, array.offset, -low, high)
            return Argument(NO_BASE, self._argument(array.base).offset + array.offset, -low, high)
        if type(array) is Words:
            if array not in self._plans:
                self._plans[array] = self._first_entry
                self._first_entry += array.size
            return Argument(NO_BASE, self.address + 8 * self._plans[array], 0, array.nbytes)
        if array is not None and array.flags.writeable:
            raise TypeError("Python may read or write this array")
        self.kept.append(array)
        return argument_at(array)

    def launch(self, job: Job, arrays: Sequence[Any]) -> None:
        arguments = list(map(self._argument, arrays))
        if job.cycles > LONG_CYCLES:  # It watches for Ctrl-C itself.
            self.pause(job, arrays)
            return
        self.entries += job.entry([self._argument(job.plan), *arguments])
        workers, temporary_bytes, scratch_bytes = self.needs
        self.needs = Needs(larger(workers, job.workers), temporary_bytes, larger(scratch_bytes, job.scratch_bytes))

    def pause(self, function: Run, arrays: Sequence[Any], note: str | None = None, flags: Place | None = None) -> None:
        """With flags, the replay pauses only if one of them is set."""
        given, count = ([], 0) if flags is None else ([self._argument(flags)], flags.shape[0])
        self.entries += entry(PAUSE, given, count, self.first_pause + len(self.pauses))
        self.pauses.append(Pause(function, arrays, self._note or note))

    def pause_for(self, number: int) -> None:
        """For a pause that the tape's owner looks up by that number."""
        self.entries += entry(PAUSE, (), 0, number)

    def clear(self, flags: Place) -> None:
        self.entries += entry(CLEAR, [self._argument(flags)], flags.shape[0])

    def pause_if(self, flags: Place, rare: Run, usual: Run | None, arrays: Sequence[Any]) -> None:
        start = len(self.entries)
        self.pause(rare, arrays, flags=flags)
        end = len(self.entries)
        if usual:
            usual(*arrays)
        self.entries[start + SKIP] = len(self.entries) - end

    def go_on(self, slot: int) -> None:
        """The next entry is the one whose address lies in that word of the tape's table."""
        self.entries += entry(NEXT, (), slot)

    def end(self) -> None:
        self.entries.append(END)

    def address_of(self, position: int) -> int:
        """Returns that of an entry among the stamped words. It holds once all has been recorded."""
        return self.address + 8 * (self._first_entry + position)

    def words(self, heading: Sequence[int]) -> AnyWords:
        return joined([words_of(heading), *self._plans, words_of(self.entries)])


class _AtOnce:
    """It stands in a recording's place, and runs each job."""

    def temporary(self, spec: Spec) -> np.ndarray:
        return CPU.empty(replaced(spec, example))

    def launch(self, job: Job, arrays: Sequence[Any]) -> None:
        _with_recorder(None, job.in_example(), arrays)


def _with_recorder(recording: Any, run: Run, arrays: Sequence[Any]) -> None:
    context = contextvars.copy_context()
    context.run(recorder.set, recording)
    context.run(run, *arrays)


def at_once(run: Run, *arrays: np.ndarray) -> None:
    """Runs some work on frozen weights now, even while a tape is being recorded. Its result must suit all sizes."""
    _with_recorder(recorder.get() and _AtOnce(), run, arrays)


def lowered_flags(count: int) -> Any:
    """Returns words for a kernel to set, and for `if_raised` to look at."""
    recording = recorder.get()
    if recording is None:
        return np.zeros(count, _WORD)
    recording.clear(flags := recording.temporary(Spec.dense((count,), _WORD)))
    return flags


def if_raised(flags: Any, rare: Run, arrays: Sequence[Any], otherwise: Run | None = None) -> None:
    """Calls one function or the other with the arrays. A replay returns to Python only for the rare one."""
    if recording := recorder.get():
        recording.pause_if(flags, rare, otherwise, arrays)
    elif np.count_nonzero(flags):
        rare(*arrays)
    elif otherwise:
        otherwise(*arrays)
