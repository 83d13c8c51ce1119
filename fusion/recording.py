"""The way into a trace for a call's arguments, and the way out for its results."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np

from numkern.dispatch.arrays import as_array, refuse_devices
from numkern.fusion import nested
from numkern.fusion.nodes import Value, refusal
from numkern.fusion.trace import Trace, active
from numkern.fusion.tracer import Memory, Tracer, value_of
from numkern.kernels.problems import Spec

_PLAIN = (bool, int, float, complex, str, bytes, np.generic, np.dtype, type(None))


def is_array(leaf: Any) -> bool:
    if type(leaf) is np.ndarray:
        return True
    converts = hasattr(type(leaf), "__array__") or hasattr(type(leaf), "__dlpack__")
    return converts and not isinstance(leaf, np.generic | Tracer)


def numeric_array(leaf: Any) -> np.ndarray:
    if type(leaf) is not np.ndarray:
        refuse_devices(("an argument",), (leaf,))
        leaf = as_array("an argument", leaf)
    if leaf.dtype.kind not in "biufc":
        raise TypeError(f"an argument has dtype {leaf.dtype}, but must hold numbers")
    return leaf


def enclosing_trace() -> Trace | None:
    """That of the traced function from which this call is made."""
    trace = active.get()
    return trace if trace and trace.is_open else None


def traced_arguments(trace: Trace, arguments: Any) -> tuple[Any, list[np.ndarray]]:
    """The arguments with a stand-in for each array, and those arrays."""
    arrays = []

    def stand_in(leaf: Any) -> Any:
        if not is_array(leaf):
            return leaf
        arrays.append(array := numeric_array(leaf))
        traced = Tracer(trace, trace.input(array), Memory(is_argument=True))
        traced.order = tuple(range(array.ndim)) if array.flags.c_contiguous else Spec.of(array).dense_order()
        return traced

    return nested.mapped(stand_in, arguments), arrays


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
