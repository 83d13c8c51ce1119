"""The way into a trace for a call's arguments, and the way out for its results."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from numkern.dispatch.arrays import as_array, device_of, mixed_devices
from numkern.fusion import nested
from numkern.fusion.nodes import Value, refusal
from numkern.fusion.trace import Trace, active
from numkern.fusion.tracer import Memory, Tracer, value_of
from numkern.kernels.devices import Device
from numkern.kernels.problems import Spec

_PLAIN = (bool, int, float, complex, str, bytes, np.generic, np.dtype, type(None))


def is_array(leaf: Any) -> bool:
    if type(leaf) is np.ndarray:
        return True
    converts = any(hasattr(type(leaf), way) for way in ("__array__", "__dlpack__", "__cuda_array_interface__"))
    return converts and not isinstance(leaf, np.generic | Tracer)


def numeric_array(leaf: Any) -> np.ndarray:
    if type(leaf) is not np.ndarray:
        leaf = as_array("an argument", leaf)
    if leaf.dtype.kind not in "biufc":
        raise TypeError(f"an argument has dtype {leaf.dtype}, but must hold numbers")
    return leaf


def enclosing_trace() -> Trace | None:
    """That of the traced function from which this call is made."""
    trace = active.get()
    return trace if trace and trace.is_open else None


def _named_devices(f: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[tuple[str, Device]]:
    try:
        named = dict(inspect.signature(f).bind(*args, **kwargs).arguments)
    except (TypeError, ValueError):
        named = {f"argument {position}": value for position, value in enumerate(args)} | kwargs
    for name, value in named.items():
        leaves = filter(is_array, nested.flatten(value)[0])
        yield from dict.fromkeys((name, device_of(numeric_array(leaf))) for leaf in leaves)


def traced_arguments(
    trace: Trace, f: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Any, list[np.ndarray]]:
    """f's `(args, kwargs)` with a stand-in for each array, and those arrays."""
    arrays = []

    def stand_in(leaf: Any) -> Any:
        if not is_array(leaf):
            return leaf
        arrays.append(array := numeric_array(leaf))
        traced = Tracer(trace, trace.input(array), Memory(is_argument=True))
        traced.order = tuple(range(array.ndim)) if array.flags.c_contiguous else Spec.of(array).dense_order()
        return traced

    stand_ins, devices = nested.mapped(stand_in, (args, kwargs)), set(map(device_of, arrays))
    if len(devices) > 1:
        raise mixed_devices(_named_devices(f, args, kwargs))
    for device in devices:
        trace.meet(device)
    return stand_ins, arrays


class Results(NamedTuple):
    """What a traced function returned."""

    nest: nested.Nest | None
    places: list[Any]  # the leaves: a value for each array, and the others as they are

    @classmethod
    def of(cls, trace: Trace, returned: Any) -> Self:
        leaves, nest = nested.flatten(returned)
        for leaf in leaves:
            if not (isinstance(leaf, (Tracer, *_PLAIN)) or is_array(leaf)):
                fits = "arrays, numbers and strings, in dicts, lists and tuples"
                raise refusal(f"a traced function returned a {type(leaf).__name__}, but may return only {fits}")
        return cls(nest, [leaf if isinstance(leaf, _PLAIN) else value_of(trace, leaf) for leaf in leaves])

    @property
    def values(self) -> list[Value]:
        return [place for place in self.places if isinstance(place, Value)]

    def filled(self, arrays: Iterable[np.ndarray]) -> Any:
        arrays = iter(arrays)
        return nested.unflatten(self.nest, [next(arrays) if isinstance(p, Value) else p for p in self.places])
