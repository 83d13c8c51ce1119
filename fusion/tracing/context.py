"""The state of one tracing."""

import contextvars
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from numkern.dispatch.arrays import as_array, device_of, mixed_devices
from numkern.fusion.graph.nodes import Type, Value, constant, current_source, placeholder
from numkern.fusion.graph.operations import Varying
from numkern.fusion.tracing.accumulators import Accumulators
from numkern.fusion.tracing.captures import Captures
from numkern.fusion.tracing.watches import Watches, is_mapped
from numkern.kernels.core.devices import CPU, Device
from numkern.kernels.core.sizes import Size
from numkern.kernels.core.specs import Spec

Result = TypeVar("Result")

active: contextvars.ContextVar["Trace | None"] = contextvars.ContextVar("numkern trace", default=None)


@dataclass(eq=False)
class Scope:
    """The whole of a trace, or the body of a loop in it."""

    is_open: bool = True


class Trace:
    def __init__(self, *, snapshots: bool = False, device: Device | None = None) -> None:
        self._device = device
        self.snapshots = snapshots  # its program is for later calls too, so it has copies of all that it captures
        self.function: Any = None  # the one whose call is recorded
        self.has_records = False  # whether that gets containers whose arrays are plain, such as dataclasses
        self.scope = self.whole = Scope()
        self.differentiating = 0  # the number of functions under way whose gradients will be asked for
        self.has_user_ops = False
        self.inputs: list[Value] = []
        self.effects: list[Value] = []  # the results of steps that must run although nothing reads them
        self.given: set[int] = set()  # the ids of plain arrays in the call's arguments that nothing can change
        self.trained: list[tuple[np.ndarray, np.ndarray]] = []  # plain arrays that get gradients, with their copies
        self.captures = Captures(snapshots)
        self.watches = Watches()
        self.accumulators = Accumulators()

    def run(self, body: Callable[["Trace"], Result]) -> Result:
        """The trace is active in a context of its own, so wherever Ctrl-C lands, the caller's is as it was."""

        def in_context() -> Result:
            active.set(self)
            return body(self)

        scope = self.scope
        try:
            result = contextvars.copy_context().run(in_context)
        except BaseException as error:
            self.accumulators.restore()
            if isinstance(error, ValueError) and hasattr(error.__cause__, "is_refusal"):  # NumPy has put its own on top
                raise error.__cause__ or error from None
            raise
        finally:
            scope.is_open = False
        self.accumulators.finish()
        self.watches.finish()
        return result

    def in_loop(self, body: Callable[[], Result]) -> Result:
        outer, self.scope = self.scope, Scope()
        try:
            return body()
        finally:
            self.scope.is_open, self.scope = False, outer

    @property
    def device(self) -> Device:
        """That of the first array that the trace met."""
        return self._device or CPU

    def meet(self, device: Device) -> None:
        self._device = self._device or device
        if device is not self._device:
            error = mixed_devices([("the traced arrays", self._device), ("an operand", device)])
            raise TypeError(f"{current_source()}: {error}")

    def operand_for(self, size: Size) -> Any:
        """Returns what stands for a size in arithmetic with arrays. Only a model's trace can leave it open."""
        return size.pinned()

    def input(self, array: np.ndarray | Spec) -> Value:
        self.inputs.append(placeholder(Type(array.shape, array.dtype)))
        return self.inputs[-1]

    def capture(self, given: Any, *, in_place: bool = False) -> Value:
        """Something that has no stand-in, but met a traced array. `in_place` is for one that nothing can change."""
        if isinstance(given, Varying):
            return given.as_value()
        array = given if type(given) is np.ndarray else as_array("an operand", given)
        if array.dtype.kind not in "biufc":
            raise TypeError(f"an operand has dtype {array.dtype}, but must hold numbers")
        if array.ndim == 0 and isinstance(array, np.ndarray):
            return constant(array.copy())
        self.meet(device := device_of(array))
        if not self.snapshots and (in_place or self.watches.is_constant(array)):
            return constant(array)
        if not self.snapshots and is_mapped(array):
            value = constant(array)
            if watch := self.watches.of_file(array, value):
                watch(value)
            return value
        with device.selected():
            return self.captures.value_of(array, device)
