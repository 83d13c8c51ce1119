"""Work for another thread, where Ctrl-C cannot land in it.

Python raises KeyboardInterrupt in its main thread, between any two lines. That includes the lines of `Thread`, `Event`
and `Future`, whose locks then stay held. So the caller's side of an errand uses only parts that are written in C.
"""

import _thread
import contextlib
import queue
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

Result = TypeVar("Result")

_LOOK_SECONDS = 0.05  # on some systems, a signal does not end a wait
_NAP_SECONDS = 0.001


class Errand(Generic[Result]):
    """Its work runs at most once, however often it is started."""

    def __init__(self, work: Callable[[], Result]) -> None:
        self.is_done = False
        self._work: Callable[[], Result] | None = work
        self._error: Exception | None = None
        self._working = threading.Lock()
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()

    def start(self) -> None:
        if self.is_done or self._working.locked():
            return
        try:
            _thread.start_new_thread(self._run, ())
        except RuntimeError:  # the process may have no more threads
            self._run()

    def _run(self) -> None:
        with self._working:
            if work := self._work:
                try:
                    self._result = work()
                except Exception as error:
                    self._error = error
                self._work = None
                self.is_done = True
        self._bell.put(None)

    def wait(self) -> None:
        self.start()
        while not self.is_done:
            with contextlib.suppress(queue.Empty):
                self._bell.get(timeout=_LOOK_SECONDS)

    def result(self) -> Result:
        """Waits for it, and raises what the work did."""
        self.wait()
        if self._error:
            raise self._error
        return self._result

    def call_off(self, hurry: Callable[[], None]) -> None:
        """Returns once the work has ended or can no longer begin. Until then it keeps calling `hurry`."""
        self._work = None
        while self._working.locked():
            hurry()
            time.sleep(_NAP_SECONDS)


def sheltered(work: Callable[[], Result], hurry: Callable[[], None] = lambda: None) -> Result:
    """Calls `work` so that it runs whole or not at all. After Ctrl-C, `hurry` may ask it to end early."""
    if threading.get_ident() != threading.main_thread().ident:
        return work()
    errand = Errand(work)
    try:
        return errand.result()
    except BaseException:
        errand.call_off(hurry)
        raise
