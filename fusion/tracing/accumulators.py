"""`total += traced`, where total is a plain NumPy array that the function made.

The array cannot take traced values, but Python binds the name to whatever `+=` returns. That does what NumPy would have
done if the array's memory is freed by that very binding, since nothing else can then have seen it, and if the name does
not outlive the call. Weak references show both.
"""

import gc
import inspect
import sys
import types
import weakref
from typing import Any

import numpy as np

from numkern.fusion.graph.nodes import current_source
from numkern.fusion.tracing import containers
from numkern.kernels.core.sharing import owner_of

NOT_WRITABLE = (
    "a traced function cannot write into an argument or an array from outside, and into a plain array of its own only "
    "by `+=` on its one name; make it with np.zeros(shape, like=a traced array), or return a new array"
)


def can_be_replaced(array: Any) -> bool:
    """Memory that NumPy does not own would outlast its array."""
    return type(array) is np.ndarray and array.flags.writeable and owner_of(array).flags.owndata


def _place_of(frame: types.FrameType) -> tuple[int | None, int | None]:
    """Returns where the running piece of source starts. `a += b` and its binding of `a` start at the same place."""
    positions = inspect.getframeinfo(frame, context=0).positions
    return (positions.lineno, positions.col_offset) if positions else (frame.f_lineno, None)


class _Replacement:
    """A tracer that takes the place of an array, whose values `copy` has."""

    def __init__(self, tracer: Any, array: np.ndarray, copy: np.ndarray, frame: types.FrameType) -> None:
        self.tracer = weakref.ref(tracer)
        self.source = current_source()
        self.is_only_name = False
        self._array, self._copy = weakref.ref(array), copy
        self._frame: types.FrameType | None = frame
        self._place = _place_of(frame)
        self._memory = weakref.ref(owner_of(array), self._on_freeing)

    def _on_freeing(self, _: Any) -> None:
        frame: types.FrameType | None = sys._getframe()
        while frame and frame is not self._frame:  # the binding may run a `__setitem__` or its like
            frame = frame.f_back
        self.is_only_name = frame is not None and _place_of(frame) == self._place
        self._frame = None

    def undo(self) -> None:
        """Gives the tracer's names their array back, or its values if it has been freed."""
        self._frame = None
        tracer, array = self.tracer(), self._array()
        if tracer is not None:
            array = self._copy.copy("K") if array is None else array
            for holder in gc.get_referrers(tracer):
                _replace(holder, tracer, array)


class Accumulators:
    """The arrays whose names were bound to tracers in one trace."""

    def __init__(self) -> None:
        self._replacements: list[_Replacement] = []

    def note(self, tracer: Any, array: np.ndarray, frame: types.FrameType) -> None:
        """The tracer still has the array's values, and the frame is at the statement that writes."""
        self._replacements.append(_Replacement(tracer, array, tracer.value.constant, frame))

    def finish(self) -> None:
        if shared := [each for each in self._replacements if not each.is_only_name]:
            self.restore()
            raise TypeError(f"{shared[0].source}: {NOT_WRITABLE}")
        if self._survivors():
            gc.collect()
        if survivors := self._survivors():
            self.restore()
            raise TypeError(
                f"{survivors[0].source}: a traced function cannot write into an array that outlives the call; "
                "return a new one"
            )
        self._replacements.clear()

    def _survivors(self) -> list[_Replacement]:
        """A tracer that is still alive has taken the place of an array from outside."""
        return [each for each in self._replacements if each.tracer() is not None]

    def restore(self) -> None:
        for each in self._replacements:
            each.undo()
        self._replacements.clear()


def _replace(holder: Any, old: Any, new: Any) -> None:
    if isinstance(holder, types.CellType):
        holder.cell_contents = new
    elif isinstance(holder, dict):  # which may be a module's globals, so it must not be emptied on the way
        holder.update({key: new for key, item in holder.items() if item is old})
    elif isinstance(holder, list) or type(holder).__module__ != "builtins":
        form, items = containers.opened(holder)
        containers.refill(holder, form, [new if item is old else item for item in items])
