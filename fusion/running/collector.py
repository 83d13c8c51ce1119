"""Holds off Python's garbage collector while a program is made.

A large graph's passing nodes would grow old, and set off full collections that take a third of the time.
"""

import functools
import gc
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_pauses: set["_Pause"] = set()  # those that found the collector on, and switched it off


class _Pause:
    def __enter__(self) -> None:
        if gc.isenabled():
            _pauses.add(self)
            gc.disable()

    def __exit__(self, *_: object) -> None:
        if self in _pauses:
            gc.enable()
            _pauses.discard(self)


def uncollected(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """It is a decorator, since a bare `with` is not safe from Ctrl-C."""

    @functools.wraps(function)
    def paused(*args: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        pause = _Pause()
        try:
            with pause:
                return function(*args, **keywords)
        finally:
            pause.__exit__()  # Ctrl-C may have landed inside `__enter__` or `__exit__`

    return paused


def _end_pauses() -> None:
    """A child does not have the threads that would end them."""
    for pause in list(_pauses):
        pause.__exit__()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_end_pauses)
