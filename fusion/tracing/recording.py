"""The way into a trace for a call's arguments, and the way out for its results."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from numkern.dispatch.arrays import StandIn, as_array, device_of, mixed_devices
from numkern.fusion.graph.nodes import Value, on_behalf_of, refusal
from numkern.fusion.tracing import containers, functions, trees  # noqa: F401  (functions fills the tracer's tables)
from numkern.fusion.tracing.changing import Changing
from numkern.fusion.tracing.context import Trace, active
from numkern.fusion.tracing.edits import Edit, Loan, apply_edits, check_edits
from numkern.fusion.tracing.reach import reach_of
from numkern.fusion.tracing.tracer import Tracer, value_of
from numkern.kernels.core.devices import Device
from numkern.kernels.core.specs import Spec

_RETURNABLE = (Tracer, bool, int, float, complex, str, bytes, np.generic, np.dtype, type(None))


def is_array(leaf: Any) -> bool:
    if type(leaf) is np.ndarray:
        return True
    return containers.converts_to_array(type(leaf)) and not isinstance(leaf, np.generic | Tracer | Changing)


def numeric_array(leaf: Any) -> np.ndarray:
    if type(leaf) is not np.ndarray:
        leaf = as_array("an argument", leaf)
    if leaf.dtype.kind not in "biufc":
        raise TypeError(f"an argument has dtype {leaf.dtype}, but must hold numbers")
    return leaf


def memory_order(array: np.ndarray) -> tuple[int, ...]:
    return tuple(range(array.ndim)) if array.flags.c_contiguous else Spec.of(array).dense_order()


def enclosing_trace() -> Trace | None:
    """That of the traced function from which this call is made."""
    trace = active.get()
    return trace if trace and trace.scope.is_open else None


def named_arguments(f: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    try:
        return dict(inspect.signature(f).bind(*args, **kwargs).arguments)
    except (TypeError, ValueError):
        return {f"argument {position}": value for position, value in enumerate(args)} | kwargs


def _named_devices(named: dict[str, Any], opens: Callable[[Any], bool]) -> Iterator[tuple[str, Device]]:
    for name, value in named.items():
        leaves = filter(is_array, trees.flatten(value, opens)[0])
        yield from dict.fromkeys((name, device_of(numeric_array(leaf))) for leaf in leaves)


def detached(returned: Any) -> Any:
    """The results of a call inside a trace, as new arrays like those of a call outside."""

    def new(leaf: Any) -> Any:
        if not isinstance(leaf, Tracer):
            return leaf
        return leaf if leaf.is_weak else Tracer(leaf.tracing, leaf.value)

    return trees.mapped(new, returned)


class Results(NamedTuple):
    """What a traced function returned."""

    tree: trees.Tree | None
    places: list[Any]  # the leaves: a value for each array, and the others as they are

    @classmethod
    def of(cls, trace: Trace, returned: Any) -> Self:
        leaves, tree = trees.flatten(returned)
        for position, leaf in enumerate(leaves):
            if not (isinstance(leaf, _RETURNABLE) or is_array(leaf) or trees.in_extras(tree)[position]):
                fits = "arrays, numbers and strings, in containers such as dicts, lists, tuples and dataclasses"
                raise refusal(f"a traced function returned a {type(leaf).__name__}, but may return only {fits}")
        return cls(tree, [value_of(trace, x) if isinstance(x, Tracer) or is_array(x) else x for x in leaves])

    @classmethod
    def of_any(cls, trace: Trace, held: Any) -> Self:
        leaves, tree = trees.flatten(held)
        return cls(tree, [value_of(trace, leaf) if _is_numeric(leaf) else leaf for leaf in leaves])

    @property
    def values(self) -> list[Value]:
        return [place for place in self.places if isinstance(place, Value)]

    def filled(self, arrays: Iterable[Any], numbers: Sequence[Any] = ()) -> Any:
        arrays = iter(arrays)
        if self.tree is None and type(self.places[0]) is Value:  # the usual case, which small programs notice
            return next(arrays)
        leaves = [
            next(arrays) if type(p) is Value else p.among(numbers) if type(p) is Changing else p for p in self.places
        ]
        return leaves[0] if self.tree is None else trees.unflatten(self.tree, leaves)


def _is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, StandIn) or (type(leaf) is np.ndarray and leaf.dtype.kind in "biufc")


class Recording(NamedTuple):
    """A call that has been traced."""

    inputs: list[Value]
    results: Results
    edits: Results | None  # to the containers among its arguments
    effects: list[Value]
    device: Device

    @property
    def outputs(self) -> list[Value]:
        return self.results.values + (self.edits.values if self.edits else []) + self.effects

    def finished(self, outputs: Sequence[np.ndarray], parts: Sequence[Any], numbers: Sequence[Any] = ()) -> Any:
        """The call's results, once its edits have been made."""
        arrays = iter(outputs)
        results = self.results.filled(arrays, numbers)
        if self.edits:
            edits = self.edits.filled(arrays, numbers)
            check_edits(edits, parts)
            apply_edits(edits, parts)
        return results


class Call(NamedTuple):
    recording: Recording
    arrays: list[np.ndarray]  # for its inputs
    parts: list[Any]  # of its arguments, which its edits refer to
    numbers: Sequence[Any] = ()  # the values of its changing ones


def recorded(
    trace: Trace,
    f: Callable[..., Any],
    arguments: tuple[Sequence[Any], dict[str, Any]],
    opens: Callable[[Any], bool] = containers.is_plain,
    check: Callable[[list[Edit]], None] = lambda edits: None,
    other: Callable[[Any], Any] = lambda leaf: leaf,
) -> Call:
    """Call f with a stand-in for each array in its `(args, kwargs)`, and with `other(leaf)` for any other leaf.

    By default a dataclass reaches f as it is, so that f may look at the values of the arrays in it.
    """
    arrays = []

    def stand_in(leaf: Any) -> Any:
        if not is_array(leaf):
            trace.has_records |= containers.is_container(leaf)
            return other(leaf)
        arrays.append(array := numeric_array(leaf))
        value = trace.input(array)
        traced = Tracer(trace, value, is_argument=True, watch=trace.watches.of_argument(array, value))
        traced.order = memory_order(array)
        return traced

    trace.function = f
    trace.watches.search = functools.partial(reach_of, f, arguments, opens, is_array)
    with on_behalf_of():
        loan = Loan(arguments, opens, stand_in)
    devices = set(map(device_of, arrays))
    if len(devices) > 1:
        raise mixed_devices(_named_devices(named_arguments(f, *arguments), opens))
    for device in devices:
        trace.meet(device)
    loan.watch_leaves()
    try:
        args, kwargs = loan.copy
        results = Results.of(trace, f(*args, **kwargs))
    finally:
        edits = loan.edits()
    check(edits)
    loan.refuse_shared(f, edits)
    recording = Recording(
        trace.inputs, results, Results.of_any(trace, edits) if edits else None, [*trace.effects], trace.device
    )
    return Call(recording, arrays, loan.parts)
