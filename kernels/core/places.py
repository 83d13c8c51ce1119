"""Stand-ins for arrays, with which a kernel's `run` shows what it launches without running anything.

A place knows where its array will lie, but has no values. So a `run` that gets through with places cannot depend on
values, and its launches can be replayed without it. One that needs more raises, and stays in Python.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NoReturn

from numkern.kernels.core.sizes import length, part_of

recorder: ContextVar[Any] = ContextVar("numkern recorder", default=None)  # the tape that is being recorded


class Place:
    """It starts `offset` bytes from the first element of the replay's array number `base`, or of a constant array."""

    __slots__ = ("base", "dtype", "offset", "shape", "strides")
    __array_ufunc__ = None

    def __init__(self, base: Any, offset: int, spec: Any) -> None:
        self.base, self.offset = base, offset
        self.shape, self.strides, self.dtype = spec

    def seen_as(self, spec: Any, distance: int = 0) -> "Place":
        return Place(self.base, self.offset + distance, spec)

    def with_sizes(self, change: Callable[[Any], Any]) -> "Place":
        return Place(self.base, change(self.offset), (change(self.shape), change(self.strides), self.dtype))

    def __getitem__(self, index: tuple[Any, ...]) -> "Place":
        """For slices, of the first axes or after an ellipsis of the last ones."""
        whole = (slice(None),) * (len(self.shape) - len(index) + (index[0] is ...))
        slices = (*whole, *index[1:]) if index[0] is ... else (*index, *whole)
        axes = [(part_of(n, part), step) for n, part, step in zip(self.shape, slices, self.strides, strict=True)]
        shape, strides = tuple(length(each) for each, _ in axes), tuple(each.step * step for each, step in axes)
        return self.seen_as((shape, strides, self.dtype), sum(each.start * step for each, step in axes))

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("a place has no values")

    __array__ = __bool__ = __iter__ = _refuse
