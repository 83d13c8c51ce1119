"""Tells a person at a terminal why a first call takes long."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

_LINE = "numkern is compiling kernels for their first use; later runs will find them in its cache."
_patience = 3.0  # the seconds of compiling that are left until it is said


def keep_quiet() -> None:
    global _patience
    _patience = 0.0


def _say() -> None:
    if _patience > 0:
        keep_quiet()
        print(_LINE, file=sys.stderr, flush=True)


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """The time in all such blocks adds up, and the line is said once."""
    global _patience
    timer, start = threading.Timer(_patience, _say), time.monotonic()
    timer.daemon = True
    # Standard error may be None or closed, and the process may have no more threads.
    with contextlib.suppress(AttributeError, ValueError, RuntimeError):
        if _patience > 0 and sys.stderr.isatty():
            timer.start()
    try:
        yield
    finally:
        timer.cancel()
        _patience = _patience and max(_patience - (time.monotonic() - start), 1e-3)
