"""Stand-ins for arrays, with which a kernel's `run` shows what it launches without running anything.

A place knows where its array will lie, but has no values. So a `run` that gets through with places cannot depend on
values, and its launches can be replayed without it. One that needs more raises, and stays in Python.
"""

from contextvars import ContextVar
from typing import Any, NoReturn

import numpy as np

recorder: ContextVar[Any] = ContextVar("numkern recorder", default=None)  # the tape that is being recorded


class Place:
    """`offset` bytes from the first element of the replay's array number `base`. `constant` may hold frozen values."""

    __slots__ = ("base", "constant", "dtype", "offset", "shape", "strides")
    __array_ufunc__ = None

    def __init__(self, base: int, offset: int, spec: Any, constant: np.ndarray | None = None) -> None:
        self.base, self.offset, self.constant = base, offset, constant
        self.shape, self.strides, self.dtype = spec

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("a place has no values")

    __array__ = __bool__ = _refuse
