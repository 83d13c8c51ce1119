"""The state of one tracing."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

from numkern.dispatch.arrays import as_array
from numkern.fusion.nodes import INPUT, Node, Type, Value, compact, constant
from numkern.kernels.problems import Spec

_COPIED_BYTES = 16 << 10

active: ContextVar["Trace | None"] = ContextVar("numkern trace", default=None)


class Trace:
    def __init__(self, *, snapshots: bool = False) -> None:
        self.is_open = True
        self.differentiating = 0  # the number of functions under way whose gradients will be asked for
        self.inputs: list[Value] = []
        self._snapshots = snapshots
        self._captured: dict[tuple[Any, ...], tuple[np.ndarray, Value]] = {}

    def input(self, array: np.ndarray | Spec) -> Value:
        self.inputs.append(Node(INPUT, (), None, (Type(array.shape, array.dtype),)).result)
        return self.inputs[-1]

    def capture(self, given: Any) -> Value:
        """Something that was not passed in, but met a traced array."""
        array = given if type(given) is np.ndarray else as_array("an operand", given)
        if array.dtype.kind not in "biufc":
            raise TypeError(f"an operand has dtype {array.dtype}, but must hold numbers")
        if array.ndim == 0:
            return constant(array.copy())
        # A small array is copied, since the function may go on to change it. A large one is known by its address,
        # which no other can come to have while the entry keeps it alive.
        is_small = array.nbytes <= _COPIED_BYTES
        key = (array.tobytes() if is_small else array.ctypes.data, array.shape, array.strides, array.dtype)
        if key not in self._captured:
            self._captured[key] = array, constant(_snapshot(array) if self._snapshots or is_small else array)
        return self._captured[key][1]


def _snapshot(array: np.ndarray) -> np.ndarray:
    return np.broadcast_to(compact(array).copy("K"), array.shape) if 0 in array.strides else array.copy("K")


@contextlib.contextmanager
def tracing(*, snapshots: bool = False) -> Iterator[Trace]:
    trace = Trace(snapshots=snapshots)
    token = active.set(trace)
    try:
        yield trace
    finally:
        trace.is_open = False
        active.reset(token)
