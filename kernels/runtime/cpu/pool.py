"""The default runner: threads that wait for work inside compiled code, so that they join a job within a microsecond.

The caller works too, and never waits for a worker to wake. An idle worker spins briefly, then sleeps on a lock.
"""

import ctypes
import functools
import os
import threading
from collections.abc import Callable

import numpy as np
from numba import types

from numkern.kernels.compiler.cache import source_digest
from numkern.kernels.compiler.simd import Table, as_table, inline, pass_on
from numkern.kernels.compiler.simd.compiler import translated
from numkern.kernels.compiler.simd.pointer import bytes_at
from numkern.kernels.compiler.simd.threads import acquire, atomic_load, call_address, exchange, pause, release, replace
from numkern.kernels.core.errands import sheltered
from numkern.kernels.runtime.cpu.programs import Program, program

MAX_THREADS = 1024

# The state has a row for each thread, with its own cache lines. Row 0 belongs to the caller that holds the pool.
_ROW = 16
_STATUS, _LOCK, _KERNEL, _FRAME, _FAILED = range(5)
_IDLE, _POSTED, _RUNNING, _ASLEEP = range(4)
_SPINS = 10_000  # a few hundred microseconds, which bridges the Python between two calls
_NAP_MICROSECONDS = 50


@inline
def _rows_at(state: int) -> Table:
    return as_table(bytes_at(state, 0, 8 * MAX_THREADS * _ROW))


def _serve(rows: int, worker: int) -> None:
    row, spins = _rows_at(rows) + worker * _ROW, 0
    while True:
        if atomic_load(row + _STATUS) == _POSTED and replace(row + _STATUS, _POSTED, _RUNNING):
            row[_FAILED] = int(call_address(row[_KERNEL], row[_FRAME], worker))
            exchange(row + _STATUS, _IDLE)
            spins = 0
        elif spins < _SPINS:
            pause()
            spins += 1
        elif replace(row + _STATUS, _IDLE, _ASLEEP):
            acquire(row[_LOCK], -1)
            spins = 0


@inline
def _post(row: Table, kernel: int, frame: int) -> None:
    row[_KERNEL], row[_FRAME], row[_FAILED] = kernel, frame, 0
    if exchange(row + _STATUS, _POSTED) == _ASLEEP:
        release(row[_LOCK])


@inline
def _join(row: Table, nap_lock: int) -> None:
    replace(row + _STATUS, _POSTED, _IDLE)  # a worker that has not started has nothing left to do
    spins = 0
    while atomic_load(row + _STATUS) == _RUNNING:
        spins += 1
        if spins < 10 * _SPINS:
            pause()
        else:
            acquire(nap_lock, _NAP_MICROSECONDS)  # it may be waiting for this very core


def _run(rows: int, kernel: int, frame: int, workers: int) -> None:
    state = _rows_at(rows)
    # A caller that finds the pool taken does its tasks alone.
    shared = replace(state + _STATUS, _IDLE, _RUNNING)
    helpers = range(1, workers if shared else 1)
    for worker in helpers:
        _post(state + worker * _ROW, kernel, frame)
    failed = call_address(kernel, frame, 0)
    for worker in helpers:
        _join(state + worker * _ROW, state[_LOCK])
        failed |= state[worker * _ROW + _FAILED] != 0
    if shared:
        exchange(state + _STATUS, _IDLE)
    pass_on(failed)


_SOURCES = source_digest(__name__)


@functools.cache
def _programs() -> tuple[Program, Program]:
    return (
        program("pool.run", _SOURCES, lambda: translated(_run, [types.int64] * 4)),
        program("pool.serve", _SOURCES, lambda: translated(_serve, [types.int64] * 2)),
    )


def _held_lock() -> int:
    lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))()
    ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))(lock, 1)
    return lock


class Pool:
    programs = staticmethod(_programs)

    def __init__(self) -> None:
        self._state = np.zeros((MAX_THREADS, _ROW), np.int64)
        self._forget_threads()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_threads)

    def _forget_threads(self) -> None:
        self._state.fill(0)
        self._threads = 0
        self._growing = threading.Lock()

    def addresses(self) -> tuple[int, int]:
        """That of the function that runs a kernel on several threads, and that of the state to pass it."""
        return _programs()[0].address, self._state.ctypes.data

    def ready(self, threads: int) -> None:
        """A row without its thread is harmless: its tasks go to the others. Two threads on one row would not be."""
        if self._threads >= threads:
            return
        serve = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int64, ctypes.c_int64)(_programs()[1].address)
        sheltered(lambda: self._grow(threads, serve))

    def _grow(self, threads: int, serve: Callable[[int, int], int]) -> None:
        with self._growing:
            while self._threads < threads:
                worker, row = self._threads, self._state[self._threads]
                row[_LOCK] = row[_LOCK] or _held_lock()
                self._threads += 1
                if worker and not self._started(serve, worker):
                    self._threads -= 1  # so that the next job tries again
                    return

    def _started(self, serve: Callable[[int, int], int], worker: int) -> bool:
        def work() -> None:  # it holds the pool, and so the state, even while Python shuts down
            serve(self._state.ctypes.data, worker)

        try:
            threading.Thread(target=work, name=f"numkern-{worker}", daemon=True).start()
        except RuntimeError:  # the process may have no more threads
            return False
        return True
