"""Ctrl-C during a long job.

Python handles signals in its main thread, and not while that runs compiled code. So another thread takes the caller's
part in a long job, while the caller waits where it can be interrupted. It then raises each thread's flag, which
lies just before that thread's scratch.
"""

import threading
from collections.abc import Callable

import numpy as np

from numkern.kernels.compiler.simd import Bytes, Floats, inline
from numkern.kernels.compiler.simd.pointer import address
from numkern.kernels.compiler.simd.threads import peek
from numkern.kernels.runtime.cpu.scratch import LINE

FLAG_BYTES = LINE
LONG_CYCLES = 300_000_000  # for each thread
_LOOK_SECONDS = 0.05  # on some systems, a signal does not end a wait


@inline
def is_interrupted(scratch: Floats | Bytes) -> bool:
    """For the loops of a task that can be long. The kernel should then return, and its results are never used."""
    return peek(address(scratch) - FLAG_BYTES) != 0


def interruptibly(launch: Callable[[], int], flags: np.ndarray) -> int:
    if threading.current_thread() is not threading.main_thread():
        return launch()
    outcome: list[int] = []
    may_start, done = threading.Lock(), threading.Event()

    def run() -> None:
        try:
            if may_start.acquire(blocking=False):
                outcome.append(launch())
        finally:
            done.set()

    try:
        try:
            threading.Thread(target=run, name="numkern-0", daemon=True).start()
        except RuntimeError:  # the process may have no more threads
            run()
        while not done.wait(_LOOK_SECONDS):
            pass
    finally:
        # Nothing may write to the results once the caller has moved on.
        if not may_start.acquire(blocking=False):
            while not done.is_set():
                flags.fill(1)  # again and again, since a launch begins by lowering them
                done.wait(0.001)
    return outcome[0]
