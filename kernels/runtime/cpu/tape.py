"""Replays the launches of many steps in one call of compiled code."""

import struct
import types
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from numkern.kernels.core.places import Place
from numkern.kernels.runtime.cpu import launcher
from numkern.kernels.runtime.cpu.job import FAILURE
from numkern.kernels.runtime.cpu.launcher import FIRST_ENTRY, NEXT, NO_PAUSE, entry, runner
from numkern.kernels.runtime.cpu.recording import Needs, Pause, Recording
from numkern.kernels.runtime.cpu.scratch import borrow, give_back

_read_stop: Callable[[Any], tuple[int, ...]] = struct.Struct("qq").unpack_from


def slot_of(part: int) -> int:
    """Returns the word of the table that holds the address of that part, in a `table_through` parts."""
    return FIRST_ENTRY + len(entry(NEXT)) + part


_TO_FIRST_PART = entry(NEXT, (), slot_of(0))


def table_through(parts: Sequence[int], needs: Needs, *, has_threads: bool) -> list[int]:
    """The parts are the addresses of entries elsewhere. Each ends by going on to the next one's slot."""
    return launcher.table([*_TO_FIRST_PART, *parts], has_threads, needs.temporary_bytes, needs.scratch_bytes)


class Tape:
    """`start` is the address of a launcher's table. All that it has addresses of is in `kept`, and so is that table."""

    def __init__(self, start: int, workers: int, nbytes: int, pause_at: Callable[[int], Pause], kept: Any) -> None:
        self._start = start
        self._workers = workers
        self._bytes = nbytes
        self._pause_at = pause_at
        self._kept = kept

    @classmethod
    def with_table(cls, words: Sequence[int], needs: Needs, pause_at: Callable[[int], Pause], kept: Any) -> Self:
        table = np.array(words, np.int64)
        return cls(table.ctypes.data, needs.workers, needs.nbytes, pause_at, (table, kept))

    @classmethod
    def of(cls, recording: Recording) -> Self:
        needs = recording.needs
        words = launcher.table(recording.entries, needs.workers > 1, needs.temporary_bytes, needs.scratch_bytes)
        return cls.with_table(words, needs, recording.pauses.__getitem__, recording.kept)

    def replay(self, *arrays: np.ndarray | None) -> None:
        """They are the bases from 1 on."""
        bases = (scratch := borrow(self._bytes), *arrays)
        if self._workers > 1:
            runner.ready(self._workers)
        go, at = launcher.go(), 0
        while status := go(self._start, at, *bases):
            if status < 0:
                raise IndexError(FAILURE)
            number, at = _read_stop(scratch)
            if number != NO_PAUSE:
                _call(self._pause_at(number), bases)
        give_back(scratch)


def _call(pause: Pause, bases: Sequence[Any]) -> None:
    found = {id(each): _array_at(each, bases) for each in pause.arrays if type(each) is Place}
    try:
        pause.function(*[found.get(id(each), each) for each in pause.arrays])
    except Exception as error:
        if pause.note:
            error.add_note(pause.note)
        raise


def _array_at(place: Place, bases: Sequence[Any]) -> np.ndarray:
    base = bases[place.base] if isinstance(place.base, int) else place.base
    shape, strides, dtype = place.shape, place.strides, place.dtype
    if not place.offset and shape == base.shape and strides == base.strides and dtype == base.dtype:
        return base
    if base.flags.c_contiguous and 0 not in shape:
        return np.ndarray(shape, dtype, base, place.offset, strides)
    data = (base.ctypes.data + place.offset, not base.flags.writeable)
    interface = {"version": 3, "data": data, "shape": shape, "strides": strides, "typestr": dtype.str}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, base=base))
