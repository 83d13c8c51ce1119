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
from numkern.kernels.runtime.cpu.recording import Pause, Recording
from numkern.kernels.runtime.cpu.scratch import borrow, give_back

_read_stop = struct.Struct("qq").unpack_from


def slot_of(part: int) -> int:
    """Returns the word of the table that holds the address of that part, in a tape that goes `through` parts."""
    return FIRST_ENTRY + len(entry(NEXT)) + part


_TO_FIRST_PART = entry(NEXT, (), slot_of(0))


class Tape:
    """It holds on to `kept`, in which is all that its words have addresses of."""

    def __init__(self, words: Sequence[int], needs: Sequence[int], pause_at: Callable[[int], Pause], kept: Any) -> None:
        self._workers, temporary_bytes, scratch_bytes = needs
        self._table = launcher.table(words, self._workers, temporary_bytes, scratch_bytes)
        self._start = self._table.ctypes.data
        self._bytes = temporary_bytes + scratch_bytes
        self._pause_at = pause_at
        self._kept = kept
        self.nbytes: int = self._table.nbytes

    @classmethod
    def of(cls, recording: Recording) -> Self:
        return cls(recording.entries, recording.needs, recording.pauses.__getitem__, recording.kept)

    @classmethod
    def through(cls, parts: Sequence[int], needs: Sequence[int], pause_at: Callable[[int], Pause], kept: Any) -> Self:
        """The parts are the addresses of entries elsewhere. Each ends by going on to the next one's slot."""
        return cls([*_TO_FIRST_PART, *parts], needs, pause_at, kept)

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
