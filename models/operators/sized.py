"""Small arrays that hold sizes, as `Shape` gives them while a template is made."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from numkern.fusion.graph.nodes import Value, constant
from numkern.fusion.graph.operations import Varying
from numkern.fusion.tracing.context import Trace, active
from numkern.fusion.tracing.tracer import Tracer
from numkern.kernels.core.devices import Device
from numkern.kernels.core.sharing import made_once
from numkern.kernels.core.sizes import Size, example, pinned
from numkern.kernels.core.specs import Spec, read_only

_LEAST_COUNTING = 1 << 16


class Sized:
    """Its own shape is plain. An operator that takes it for an array pins its sizes."""

    def __init__(self, items: Sequence[Any], shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.items = items
        self.shape = shape
        self.dtype = dtype
        self.ndim = len(shape)
        self.size = len(items)

    @property
    def spec(self) -> Spec:
        return Spec.dense(self.shape, self.dtype)

    def with_sizes(self, change: Callable[[Any], Any]) -> Any:
        return sized(change(self.items), self.dtype, self.shape)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(list(map(pinned, self.items)), self.dtype).reshape(self.shape).astype(dtype or self.dtype)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.__array__(), name)


def sized(items: Sequence[Any], dtype: Any, shape: tuple[int, ...] | None = None) -> Any:
    """Returns a plain array if no item is a size. The default shape is a vector's."""
    shape = (len(items),) if shape is None else shape
    if Size in map(type, items):
        return Sized(tuple(items), shape, np.dtype(dtype))
    return read_only(np.array(items, dtype).reshape(shape))


def items_of(array: Any) -> Sequence[Any]:
    return array.items if type(array) is Sized else np.ravel(array).tolist()


class SizedTrace(Trace):
    """Sizes that are computed with become further inputs of its program."""

    def __init__(self, device: Device) -> None:
        super().__init__(snapshots=True, device=device)
        self.sized: list[Sized] = []
        self._entered: dict[Hashable, Value] = {}

    def lifted(self, array: Sized) -> Tracer:
        """Arrays of the same expressions are one input, so that what each layer computes from them is merged."""
        key = array.spec, *(each.operand if type(each) is Size else repr(each) for each in array.items)
        if key not in self._entered:
            self.sized.append(array)
            self._entered[key] = self.input(array.spec)
        return Tracer(self, self._entered[key], is_argument=True)

    def start_of(self, array: Any, size: Any) -> Tracer:
        """Only one expression shares it. For two, the rewrites would ask whether they are equal, and leave a guard."""
        key = id(array), size.operand if type(size) is Size else size
        if key not in self._entered:
            self._entered[key] = Tracer(self, constant(array))[:size].value
        return Tracer(self, self._entered[key])

    def operand_for(self, size: Size) -> "_SizeOperand":
        return _SizeOperand(self, size)


class _SizeOperand(Varying):
    def __init__(self, trace: SizedTrace, size: Size) -> None:
        self._trace, self._size = trace, size

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._size.__class__

    def as_value(self, dtype: np.dtype | None = None) -> Value:
        return self._trace.lifted(Sized((self._size,), (), np.dtype(dtype or self.__class__))).value


def sized_trace() -> Any:
    """Returns the trace under way, for an operator that has been given sizes and no traced array."""
    return active.get()


def traced_number(number: Any, dtype: Any) -> Tracer:
    trace = sized_trace()
    if type(number) is Size:
        return trace.lifted(Sized((number,), (), np.dtype(dtype)))
    return Tracer(trace, constant(np.array(number, dtype)))


def counting(size: int) -> Tracer:
    """Returns `np.arange` of a size, as the start of a longer constant."""
    trace, room = sized_trace(), max(_LEAST_COUNTING, 2 << math.frexp(example(size))[1])
    with trace.device.selected():
        numbers = made_once((counting, trace.device, room), None, lambda: trace.device.xp.arange(room, dtype=np.int64))
    return trace.start_of(numbers, size)
