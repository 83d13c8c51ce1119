"""Ctrl-C during a long job.

Python handles signals in its main thread, and not while that runs compiled code. So another thread takes the caller's
part in a long job, while the caller waits where it can be interrupted. It then raises each thread's flag, which
lies just before that thread's scratch.
"""

from collections.abc import Callable

import numpy as np

from numkern.kernels.compiler.simd import Bytes, Floats, inline
from numkern.kernels.compiler.simd.pointer import address
from numkern.kernels.compiler.simd.threads import peek
from numkern.kernels.core.errands import sheltered
from numkern.kernels.runtime.cpu.scratch import LINE

FLAG_BYTES = LINE
LONG_CYCLES = 300_000_000  # for each thread


@inline
def is_interrupted(scratch: Floats | Bytes) -> bool:
    """For the loops of a task that can be long. The kernel should then return, and its results are never used."""
    return peek(address(scratch) - FLAG_BYTES) != 0


def interruptibly(launch: Callable[[], int], flags: np.ndarray) -> int:
    """The flags are raised again and again, since a launch begins by lowering them."""
    return sheltered(launch, hurry=lambda: flags.fill(1))
