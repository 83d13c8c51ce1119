"""Limits LAPACK's threads while tasks run.

Some builds keep that limit for each thread, so every task sets its own. Others have one for the process, which must
last from the first task to the last, and which threadpoolctl lets only the thread that set it lift.
"""

import contextlib
import functools
import importlib
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import threadpoolctl


@functools.cache
def _libraries() -> Any:
    importlib.import_module("scipy.linalg")  # it brings a BLAS of its own
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def _limited_by_another_thread(threads: int) -> Iterator[None]:
    with ThreadPoolExecutor(1) as keeper:
        limit = keeper.submit(_libraries().limit, limits=threads).result()
        try:
            yield
        finally:
            keeper.submit(limit.restore_original_limits).result()


class _SharedLimit:
    def __init__(self) -> None:
        self._lock, self._tasks, self._for_process = threading.Lock(), 0, contextlib.ExitStack()

    @contextlib.contextmanager
    def __call__(self, threads: int) -> Iterator[None]:
        with self._lock:
            if not self._tasks:
                self._for_process.enter_context(_limited_by_another_thread(threads))
            self._tasks += 1
        try:
            with _libraries().limit(limits=threads):
                yield
        finally:
            with self._lock:
                self._tasks -= 1
                if not self._tasks:
                    self._for_process.close()


limited = _SharedLimit()
