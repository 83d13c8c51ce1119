"""The runner of NUMKERN_RUNNER=prange: Numba's own `parallel=True` threads, for programs that already use them."""

import os

import numpy as np
from numba import types

from numkern.kernels.compiler.cache import source_digest
from numkern.kernels.compiler.parallel import address_of_spread
from numkern.kernels.compiler.simd import as_table, pass_on
from numkern.kernels.compiler.simd.compiler import translated
from numkern.kernels.compiler.simd.pointer import bytes_at
from numkern.kernels.compiler.simd.threads import call_address, exchange, replace
from numkern.kernels.runtime.cpu.programs import Program, program

_STATUS, _SPREAD = range(2)
_FREE, _TAKEN = range(2)


def _run(words: int, kernel: int, frame: int, workers: int) -> None:
    state = as_table(bytes_at(words, 0, 16))
    # Numba's workqueue layer aborts if two threads enter it, so a second caller does its tasks alone.
    if replace(state + _STATUS, _FREE, _TAKEN):
        failed = call_address(state[_SPREAD], kernel, frame, workers)
        exchange(state + _STATUS, _FREE)
    else:
        failed = call_address(kernel, frame, 0)
    pass_on(failed)


_SOURCES = source_digest(__name__)


class Prange:
    def __init__(self) -> None:
        self._state = np.array([_FREE, 0], np.int64)
        if hasattr(os, "register_at_fork"):
            # OpenMP's threads do not survive a fork, so a child never enters them.
            os.register_at_fork(after_in_child=lambda: self._state.put(_STATUS, _TAKEN))

    def programs(self) -> tuple[Program]:
        self._state[_SPREAD] = address_of_spread()
        return (program("prange.run", _SOURCES, lambda: translated(_run, [types.int64] * 4)),)

    def addresses(self) -> tuple[int, int]:
        """That of the function that runs a kernel on several threads, and that of the state to pass it."""
        return self.programs()[0].address, self._state.ctypes.data

    def ready(self, threads: int) -> None:
        """Numba has started them."""
