"""The state of one tracing."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

from numkern.dispatch.arrays import as_array, device_of, mixed_devices
from numkern.fusion.nodes import Type, Value, constant, current_source, placeholder
from numkern.kernels.devices import CPU, Device
from numkern.kernels.problems import Spec, compact

_COPIED_BYTES = 16 << 10

active: ContextVar["Trace | None"] = ContextVar("numkern trace", default=None)


class Trace:
    def __init__(self, *, snapshots: bool = False, device: Device | None = None) -> None:
        self._device = device
        self.is_open = True
        self.differentiating = 0  # the number of functions under way whose gradients will be asked for
        self.inputs: list[Value] = []
        self._snapshots = snapshots
        self._captured: dict[tuple[Any, ...], tuple[np.ndarray, Value]] = {}

    @property
    def device(self) -> Device:
        """That of the first array that the trace met."""
        return self._device or CPU

    def meet(self, device: Device) -> None:
        self._device = self._device or device
        if device is not self._device:
            error = mixed_devices([("the traced arrays", self._device), ("an operand", device)])
            raise TypeError(f"{current_source()}: {error}")

    def filled(self, shape: tuple[int, ...], value: int, dtype: Any) -> np.ndarray:
        with self.device.selected():
            return self.device.xp.full(shape, value, dtype)

    def input(self, array: np.ndarray | Spec) -> Value:
        self.inputs.append(placeholder(Type(array.shape, array.dtype)))
        return self.inputs[-1]

    def capture(self, given: Any) -> Value:
        """Something that was not passed in, but met a traced array."""
        array = given if type(given) is np.ndarray else as_array("an operand", given)
        if array.dtype.kind not in "biufc":
            raise TypeError(f"an operand has dtype {array.dtype}, but must hold numbers")
        if array.ndim == 0 and isinstance(array, np.ndarray):
            return constant(array.copy())
        self.meet(device := device_of(array))
        # A small array is copied, since the function may go on to change it. A large one is known by its address,
        # which no other can come to have while the entry keeps it alive.
        is_small = array.nbytes <= _COPIED_BYTES
        values = array.tobytes() if is_small and device is CPU else object()  # those on a GPU cannot be compared
        key = (values if is_small else device.address(array), array.shape, array.strides, array.dtype)
        if key not in self._captured:
            with device.selected():
                self._captured[key] = array, constant(_snapshot(array) if self._snapshots or is_small else array)
        return self._captured[key][1]


def _snapshot(array: np.ndarray) -> np.ndarray:
    return np.broadcast_to(compact(array).copy("K"), array.shape) if 0 in array.strides else array.copy("K")


@contextlib.contextmanager
def tracing(*, snapshots: bool = False, device: Device | None = None) -> Iterator[Trace]:
    trace = Trace(snapshots=snapshots, device=device)
    token = active.set(trace)
    try:
        yield trace
    finally:
        trace.is_open = False
        active.reset(token)
