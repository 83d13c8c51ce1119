"""The table of operators, and what they share.

An operator's function takes the node's inputs in order, and its attributes by name. What was an attribute in an old
opset and is an input in a new one is then one parameter. It may also ask for `opset`, and for its number of `outputs`.
"""

import functools
import inspect
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, TypeVar

import numpy as np
from onnx import helper

from numkern.fusion.tracing.tracer import Tracer, on_device
from numkern.kernels.core.sizes import Size
from numkern.kernels.runtime.cuda.launch import is_cupy
from numkern.onnx.limits import checked_shape
from numkern.onnx.operators.sized import Sized, counting, items_of, traced_number

Array = Any  # plain or traced. If one input is traced, all are
Known = Annotated[Any, "a plain array, since sizes or choices depend on its values"]
AsGiven = Annotated[Any, "it stays plain if it is, so that the function can look at it"]
Indices = Annotated[Any, "an array whose values can be out of range"]
Function = TypeVar("Function", bound=Callable[..., Any])

DTYPES: dict[int, np.dtype] = {
    helper.np_dtype_to_tensor_dtype(np.dtype(code)): np.dtype(code)
    for code in ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16")
}


@dataclass(frozen=True)
class Map:
    """An input that is a dict. Its values keep their dtype even if there are none."""

    entries: dict[Any, Any]
    kind: np.dtype


class Appended:
    """A sequence that is the start of a list. Longer ones share the list, so a loop appends without copying."""

    def __init__(self, items: list[Array], length: int) -> None:
        self._items, self._length = items, length

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Array]:
        return iter(self._items[: self._length])

    def __getitem__(self, place: int) -> Array:
        return self._items[range(self._length)[place]]

    def followed_by(self, array: Array) -> "Appended":
        items = self._items if len(self._items) == self._length else list(self)
        items.append(array)
        return Appended(items, self._length + 1)


SEQUENCES = (list, Appended)  # constants and results are lists, so only one call ever sees an `Appended`


@dataclass(eq=False)
class Operator:
    function: Callable[..., Any]
    _: KW_ONLY
    name: str
    domain: str = ""
    declines: Callable[[Mapping[str, Any]], bool] = lambda attributes: False  # for onnx.reference to run those
    state: Callable[[Mapping[str, Any]], Any] | None = (
        None  # makes what a node keeps between calls, from its attributes
    )
    is_eager: bool = False  # outside a trace it runs as it is, between two programs
    is_always_traced: bool = False  # its results are never plain arrays, or constant
    is_opaque: bool = False  # it takes only NumPy's arrays, so in a trace it is one step that has no gradient
    is_reference: bool = False
    reads_only_shapes: bool = False
    only_hands_on: bool = False  # it computes nothing with its arrays, so they may be traced or plain, on any device
    takes_any_type: bool = False  # strings and the narrow numbers too
    has_new_results: bool = False  # it is eager, and they are in C order and share no memory
    may_trace_known: bool = False
    body_conditions: int = 0  # the first outputs of its body, which it must know
    most_outputs: int = 1  # if it has no schema
    check: Callable[[Mapping[str, Any]], None] | None = None  # raises at load for attributes that do not go together

    @functools.cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    def _places_of(self, kind: Any) -> frozenset[int]:
        return frozenset(place for place, each in enumerate(self.parameters.values()) if each.annotation is kind)

    @functools.cached_property
    def known(self) -> frozenset[int]:
        return self._places_of(Known)

    @functools.cached_property
    def as_given(self) -> frozenset[int]:
        return self._places_of(AsGiven)

    @functools.cached_property
    def indices(self) -> frozenset[int]:
        return self._places_of(Indices)

    def takes(self, inputs: int, attributes: Collection[str]) -> bool:
        """A later opset may add some, which must not be ignored."""
        kinds = [each.kind for each in self.parameters.values()]
        fits = inspect.Parameter.VAR_POSITIONAL in kinds or inputs <= kinds.count(
            inspect.Parameter.POSITIONAL_OR_KEYWORD
        )
        return fits and all(name in self.parameters for name in attributes)


OPERATORS: dict[str, Operator] = {}


def operator(*names: str, **traits: Any) -> Callable[[Function], Function]:
    def enter(function: Function) -> Function:
        OPERATORS.update({name: Operator(function, name=name, **traits) for name in names})
        return function

    return enter


def with_attributes_of(other: Callable[..., Any]) -> Callable[[Function], Function]:
    """For a function that hands its `**keywords` on to the other."""

    def decorate(function: Any) -> Any:
        theirs = (each for each in inspect.signature(other).parameters.values() if each.kind is each.KEYWORD_ONLY)
        function.__signature__ = inspect.Signature(
            [*list(inspect.signature(function).parameters.values())[:-1], *theirs]
        )
        return function

    return decorate


def define(**functions: Callable[..., Any]) -> None:
    for name, function in functions.items():
        operator(name)(function)


def dtype_of(code: int) -> np.dtype:
    if code not in DTYPES:
        raise TypeError(f"numkern has no dtype for ONNX's type {code}")
    return DTYPES[code]


def on_host(value: Any) -> Any:
    return list(map(on_host, value)) if isinstance(value, SEQUENCES) else value.get() if is_cupy(value) else value


def ints(known: Any) -> list[int]:
    return [math.trunc(each) for each in items_of(known)]


def number(known: Any) -> Any:
    return known.items[0] if type(known) is Sized and known.size == 1 else np.asarray(on_host(known)).item()


def beside(x: Array, table: Any, dtype: Any = None) -> Array:
    """A table that can meet x, on whatever device that is."""
    if type(table) is Size:
        return traced_number(table, dtype or np.int64)
    table = np.asarray(table, dtype)
    return on_device(x.tracing, table) if isinstance(x, Tracer) else table


def positions(x: Array, size: int, after: int = 0) -> Array:
    """`np.arange(size)`, with so many axes of length 1 after it."""
    if type(size) is Size:
        return counting(size).reshape(size, *[1] * after)
    return beside(x, np.arange(size).reshape(size, *[1] * after))


def filled(x: Array, shape: Any, value: Any = 0) -> Array:
    """Returns one value in x's dtype, and in its trace if it has one."""
    return np.broadcast_to(beside(x, value, x.dtype), checked_shape(shape, x.dtype))


def along(axis: int, index: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * axis, index)


def floating(x: Array) -> Array:
    return x if x.dtype.kind in "fc" else x.astype(np.float64)


def wide(x: Array) -> Array:
    return x.astype(np.float32) if x.dtype == np.float16 else floating(x)


def like(y: Array, x: Array) -> Array:
    """In x's dtype."""
    return y if y.dtype == x.dtype else y.astype(x.dtype)
