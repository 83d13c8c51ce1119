"""Numba's lock, taken so that Ctrl-C cannot leave it held."""

from collections.abc import Callable

from numba.core.compiler_lock import global_compiler_lock

from numkern.kernels.core.errands import Result, sheltered

# Numba wraps it in Python, where an interrupt can land between taking the lock and entering the `with` block.
compiler_lock = global_compiler_lock._lock


def in_numba(work: Callable[[], Result]) -> Result:
    """For work that takes that lock in Numba's way, or changes what all users of Numba share."""

    def locked() -> Result:
        with compiler_lock:
            return work()

    # While Numba types an `@njit` function, the caller holds the lock, and no other thread could take it.
    return work() if global_compiler_lock.is_locked() else sheltered(locked)
