"""The one program that Python calls. It goes through a table of *entries*, most of which launch a kernel.

An entry's arrays are given as a *base* and an offset. The bases are the call's arrays, whose first is the scratch.
"""

import functools
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numba import types

from numkern.kernels.compiler.cache import source_digest
from numkern.kernels.compiler.simd import (
    POINTER_WORDS,
    Bytes,
    Table,
    as_table,
    inline,
    keep_pointer,
    machine_code,
    pass_on,
)
from numkern.kernels.compiler.simd.compiler import python_entry, translated
from numkern.kernels.compiler.simd.pointer import BYTES, bytes_at
from numkern.kernels.compiler.simd.threads import call_address, leave, peek, spill, unspill
from numkern.kernels.runtime.cpu import programs
from numkern.kernels.runtime.cpu.interrupts import LONG_CYCLES
from numkern.kernels.runtime.cpu.pool import Pool
from numkern.kernels.runtime.cpu.prange import Prange
from numkern.kernels.runtime.cpu.tasks import COUNTER_BYTES, deal

MAX_ARGUMENTS = 13  # the plan and the arrays
FRAME_BYTES = 128 * POINTER_WORDS  # a launch's scratch starts with its arguments
NO_BASE = -1  # the offset is an address

# An entry is its kind, four numbers, the number of its arrays, and four words for each of those.
END, CLEAR, NEXT, PAUSE = range(4)  # any other kind is a kernel's address
_KIND, _TASKS, _WORKERS, _SIZE, _CYCLES, _COUNT, _ARRAYS = range(7)
_NUMBER, SKIP = _WORKERS, _SIZE  # of a pause, and the words after it that are left out if it is taken
NO_PAUSE = -1  # in place of a pause's number
_BASE, _OFFSET, _BEFORE, _AFTER, _ARRAY_WORDS = range(5)
# The table's heading. CPython's layouts are data here, so that the code suits any version of it.
_DATA, _NONE, _RUN, _STATE, _SCRATCH_START, _SCRATCH_BYTES, FIRST_ENTRY = range(7)
_ANY_LENGTH = 1 << 40

read_frame = unspill(types.Tuple([types.int64, BYTES, types.int64]))
read_arguments = unspill(types.UniTuple(BYTES, MAX_ARGUMENTS))
_RUNNERS: dict[str, type[Pool | Prange]] = {"pool": Pool, "prange": Prange}


def runner_name() -> str:
    name = os.environ.get("NUMKERN_RUNNER") or "pool"
    if name not in _RUNNERS:
        raise ValueError(f"NUMKERN_RUNNER is {name!r}; use one of {', '.join(_RUNNERS)}")
    return name


runner = _RUNNERS[runner_name()]()


@inline
def _first_element(table: Table, items: int, base: int) -> int:
    """NumPy's ABI puts an array's data pointer directly after the object's header."""
    array = peek(items + 8 * base)
    return 0 if array == table[_NONE] else peek(array + table[_DATA])


@inline
def _array(table: Table, items: int, bases: int, words: Table) -> Bytes:
    start = _first_element(table, items, words[_BASE]) if 0 <= words[_BASE] < bases else 0
    return bytes_at(start + words[_OFFSET], words[_BEFORE], words[_AFTER])


@inline
def _launch(table: Table, items: int, bases: int, entry: Table) -> None:
    """After the arguments, the scratch holds all threads' counters, and then `size` bytes for each, its flag first."""
    kernel, workers, size = entry[_KIND], entry[_WORKERS], entry[_SIZE]
    whole = bytes_at(_first_element(table, items, 0) + table[_SCRATCH_START], 0, table[_SCRATCH_BYTES])
    for i in range(MAX_ARGUMENTS):
        words = entry + (_ARRAYS + i * _ARRAY_WORDS)
        keep_pointer(as_table(whole), i, _array(table, items, bases, words) if i < entry[_COUNT] else bytes_at(0, 0, 0))
    scratch = whole + FRAME_BYTES
    deal(as_table(scratch), entry[_TASKS], workers)
    for worker in range(workers):
        flag = as_table(scratch + (workers * COUNTER_BYTES + worker * size))
        if flag[0]:  # a needless store would take the line from its thread's cache
            flag[0] = 0
    frame = spill((workers, scratch, size))
    pass_on(
        call_address(kernel, frame, 0)
        if workers == 1
        else call_address(table[_RUN], table[_STATE], kernel, frame, workers)
    )


@inline
def _any_set(flags: Table, count: int) -> bool:
    found = 0
    for i in range(count):
        found |= flags[i]
    return found != 0


@inline
def _note_stop(table: Table, items: int, pause: int, resume: int) -> None:
    stop = as_table(bytes_at(_first_element(table, items, 0), 0, 16))
    stop[0], stop[1] = pause, resume


def _go(start: int, at: int, items: int, bases: int) -> None:
    """CLEAR and PAUSE have an array of `tasks` flags. The second stops if one is set, or if it has none.

    NEXT goes on at the address in the table's word number `tasks`, or ends if that is 0.
    """
    table, cycles = as_table(bytes_at(start, 0, _ANY_LENGTH)), 0
    at = at if at else start + 8 * FIRST_ENTRY
    while at and peek(at) != END:
        entry = as_table(bytes_at(at, 0, _ANY_LENGTH))
        kind, after = entry[_KIND], at + 8 * (_ARRAYS + entry[_COUNT] * _ARRAY_WORDS)
        if kind > PAUSE:
            if cycles and cycles + entry[_CYCLES] > LONG_CYCLES:  # Python notices Ctrl-C only when it runs.
                _note_stop(table, items, NO_PAUSE, at)
                leave(1)
            cycles += entry[_CYCLES]
            _launch(table, items, bases, entry)
        elif kind == NEXT:
            after = table[entry[_TASKS]]
        elif kind == CLEAR:
            flags = as_table(_array(table, items, bases, entry + _ARRAYS))
            for i in range(entry[_TASKS]):
                flags[i] = 0
        elif entry[_COUNT] == 0 or _any_set(as_table(_array(table, items, bases, entry + _ARRAYS)), entry[_TASKS]):
            _note_stop(table, items, entry[_NUMBER], after + 8 * entry[SKIP])
            leave(1)
        at = after


_SOURCES = source_digest(__name__)


def program() -> programs.Program:
    return programs.program("launch", _SOURCES, lambda: translated(_go, [types.int64] * 4, python_entry))


@functools.cache
def go() -> Callable[..., int]:
    """It takes a table's address, an entry's or 0 for the first, and the bases. It gives 0, or -1 on failure.

    If it gives 1, it has stopped. The scratch then starts with a pause's number, and the entry to go on from.
    """
    return machine_code.as_builtin(b"launch", program().address)


class Argument(NamedTuple):
    base: int
    offset: int = 0
    before: int = 0  # the bytes around it that bounds checks allow
    after: int = 0


def argument_at(array: np.ndarray | None) -> Argument:
    if array is None:
        return Argument(NO_BASE)
    first, (low, high) = array.ctypes.data, np.lib.array_utils.byte_bounds(array)
    return Argument(NO_BASE, first, first - low, high - first)


def entry(
    kind: int, arguments: Sequence[Argument] = (), tasks: int = 0, workers: int = 0, size: int = 0, cycles: int = 0
) -> list[int]:
    return [kind, tasks, workers, size, cycles, len(arguments), *(word for argument in arguments for word in argument)]


def table(entries: Sequence[int], has_threads: bool, scratch_start: int, scratch_bytes: int) -> list[int]:
    run, state = runner.addresses() if has_threads else (0, 0)
    return [object.__basicsize__, id(None), run, state, scratch_start, scratch_bytes, *entries, END]
