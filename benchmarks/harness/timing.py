"""Times contestants fairly on a noisy machine."""

import contextlib
import ctypes
import functools
import gc
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

Run = Callable[[], Any]  # a peer's results convert to arrays laid out like numkern's
Guard = Callable[[str], contextlib.AbstractContextManager[Any]]  # takes a contestant's name

TURN_SECONDS = 0.04
_FEWEST_CALLS, _LONG_CALL_SECONDS = 3, 0.5
_IDLE_SECONDS, _LONGEST_PAUSE = 0.005, 0.3
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """Stop glibc from handing large results back to the system.

    Otherwise whoever allocates next pays for fresh pages, which can take longer than the op and falls on the
    contestants by chance.
    """
    with contextlib.suppress(AttributeError, OSError, TypeError):
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def release_freed_memory() -> None:
    gc.collect()
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def wait_for_idle_threads() -> None:
    """Each library's workers spin for a while after a call, and would slow the next contestant."""
    deadline = time.perf_counter() + _LONGEST_PAUSE
    while time.perf_counter() < deadline:
        used = time.process_time()
        time.sleep(_IDLE_SECONDS)
        if time.process_time() - used < _IDLE_SECONDS / 5:
            return


def _turn(run: Run) -> float:
    """Its fastest call."""
    wait_for_idle_threads()
    best, calls, end = math.inf, 0, time.perf_counter() + TURN_SECONDS
    while time.perf_counter() < end or (calls < _FEWEST_CALLS and best < _LONG_CALL_SECONDS):
        start = time.perf_counter()
        run()
        best, calls = min(best, time.perf_counter() - start), calls + 1
    return best


def take_turns(
    turns: Mapping[str, Callable[[], float]], rounds: int, guard: Guard = contextlib.nullcontext
) -> dict[str, float]:
    """A turn gives a time, and each contestant keeps its shortest. One whose `guard` swallows an error is left out."""
    best = dict.fromkeys(turns, math.inf)
    for _ in range(rounds):
        before, best = best, {}
        for name, seconds in before.items():
            with guard(name):
                best[name] = min(seconds, turns[name]())
    return best


def best_seconds(runs: Mapping[str, Run], rounds: int) -> dict[str, float]:
    return take_turns({name: functools.partial(_turn, run) for name, run in runs.items()}, rounds)
