"""`vjp` and `value_and_grad`. Released pickles name `_value_and_gradient` here."""

import enum
import functools
import os
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from numkern.dispatch.arrays import as_array
from numkern.fusion.fused import Fused
from numkern.fusion.gradients.backward import deferred_gradients, gradients, is_differentiable, needed_later
from numkern.fusion.graph import views
from numkern.fusion.graph.nodes import Value, constant, on_behalf_of, refusal
from numkern.fusion.running.cache import Programs
from numkern.fusion.running.workspace import SHARED_WORKSPACE_BYTES, Workspace
from numkern.fusion.tracing import containers, trees
from numkern.fusion.tracing.context import Trace
from numkern.fusion.tracing.edits import Loan, apply_edits, check_edits
from numkern.fusion.tracing.known import KnownNumber
from numkern.fusion.tracing.randomness import is_random
from numkern.fusion.tracing.reach import reach_of
from numkern.fusion.tracing.recording import Call, Results, detached, enclosing_trace, is_array, memory_order, recorded
from numkern.fusion.tracing.tracer import Tracer, value_of
from numkern.fusion.tracing.watches import Watch, beside_copy, is_mapped
from numkern.kernels.core.devices import Device

_programs, _workspace = Programs(), Workspace(SHARED_WORKSPACE_BYTES)

# These hold no weights, so a gradient of None for them misleads nobody.
_CODE = (types.FunctionType, types.BuiltinFunctionType, types.ModuleType, type, np.ufunc, type(np.sum), Fused)
_SETTINGS = (int, str, bytes, np.generic, np.dtype, enum.Enum, os.PathLike, range, slice, type(...), type(None), *_CODE)


class _Argument(NamedTuple):
    value: Value
    order: tuple[int, ...] | None
    number: KnownNumber | None


class Pullback:
    """Calls f in a trace, and can then add the nodes for its gradients."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._arguments: list[_Argument | None] = []

    def forward(self, f: Callable[..., Any], *args: Any) -> Any:
        listed = functools.cache(lambda: set(map(id, trees.flatten(args, containers.is_plain)[0])))
        with on_behalf_of():
            loan = Loan(
                args, _holds_weights, lambda leaf: self._marked(leaf, type(leaf) is float and id(leaf) not in listed())
            )
        self._tree, extras = loan.tree, trees.in_extras(loan.tree)
        # What a subclass of dict or list keeps beside its entries, such as a name, goes to its gradient as it is.
        self._others = [
            leaf if extra and not _is_numeric(leaf) else None for leaf, extra in zip(loan.leaves, extras, strict=True)
        ]
        for position, leaf in enumerate(loan.leaves):
            if not (_is_numeric(leaf) or extras[position] or _is_setting(leaf)):
                name = "the argument" + trees.paths(loan.tree)[position].partition("]")[2]
                raise refusal(
                    f"cannot differentiate with respect to {name}, a {type(leaf).__name__}; pass its arrays in a dict, "
                    "a list or a dataclass, or let f close over it"
                )
        self._trace.differentiating += 1
        try:
            result = f(*loan.copy)
        finally:
            self._trace.differentiating -= 1
        check_edits(edits := loan.edits(), loan.parts)
        apply_edits(edits, loan.parts)
        return result

    def _marked(self, leaf: Any, may_be_setting: bool) -> Any:
        """An argument as a value of its own, so that other ways to the same array do not count."""
        trace, order, watch = self._trace, None, None
        value: Value | None
        if isinstance(leaf, Tracer):
            value, order, watch = value_of(trace, leaf), leaf.order, leaf.alias_watch()
        elif _is_plain_weight(leaf):
            array = as_array("an argument", leaf)
            value, order = trace.capture(array, in_place=id(leaf) in trace.given), memory_order(array)
            watch = None if id(leaf) in trace.given else self._watch_of(array, value)
        else:
            value = trace.capture(leaf) if isinstance(leaf, float | complex | np.inexact) else None
        if value is None or not is_differentiable(value):
            self._arguments.append(None)
            return leaf
        marked = Tracer(trace, views.identity(value), is_argument=True, watch=watch)
        marked.is_weak = leaf.is_weak if isinstance(leaf, Tracer) else leaf.__class__ in (float, complex)
        marked.is_scalar = leaf.is_scalar if isinstance(leaf, Tracer) else not is_array(leaf)
        marked.order = order
        if may_be_setting:
            marked.number = KnownNumber(leaf)
        self._arguments.append(_Argument(marked.value, order, marked.number))
        return marked

    def _watch_of(self, array: np.ndarray, value: Value) -> Watch | None:
        """f gets a stand-in for the array as it is now, and may change the array itself under another name."""
        copy = value.node.settings
        if copy is array:
            return self._trace.watches.of_file(array, value) if is_mapped(array) else None
        self._trace.trained.append((array, copy))
        return beside_copy(array, copy, value)

    def __call__(
        self, trace: Trace, seeds: Sequence[tuple[Value, Value]], walk: Callable[..., list[Value]] = gradients
    ) -> tuple[Any, ...]:
        wanted = [each if each and not (each.number and each.number.is_setting) else None for each in self._arguments]
        found = iter(walk(trace, seeds, [each.value for each in wanted if each]))
        leaves = (
            Tracer(trace, views.identity(next(found), each.order)) if each else other
            for each, other in zip(wanted, self._others, strict=True)
        )
        with on_behalf_of():
            return trees.unflatten(self._tree, leaves)


def _is_plain_weight(leaf: Any) -> bool:
    return is_array(leaf) and is_differentiable(as_array("an argument", leaf))


def _spare_copies(trace: Trace, f: Any, chosen: Sequence[Any], others: Any = ()) -> None:
    """Lets the weights in dataclasses and their like be read in place, if f is all that runs and cannot change them."""
    if not trace.has_records:
        return
    reach = reach_of((f, others), chosen, _holds_weights, _is_plain_weight)
    for leaf in filter(_is_plain_weight, trees.flatten(chosen, _holds_weights)[0]):
        array = as_array("an argument", leaf)
        if not (reach.may_write(array) or is_mapped(array)):
            trace.given.add(id(leaf))


def _is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, (Tracer, float, complex, np.inexact)) or is_array(leaf)


def _is_setting(leaf: Any) -> bool:
    if isinstance(leaf, functools.partial):
        return all(
            type(each) is float or _is_setting(each) for each in (leaf.func, *leaf.args, *leaf.keywords.values())
        )
    if isinstance(leaf, Mapping | set | frozenset | list | tuple):
        return all(map(_is_setting, leaf.values() if isinstance(leaf, Mapping) else leaf))
    return (isinstance(leaf, _SETTINGS) and not isinstance(leaf, np.inexact)) or is_random(leaf)


def _holds_weights(value: Any) -> bool:
    """A mapping of settings alone, such as a parsed file, keeps its own ways."""
    if not containers.is_container(value):
        return False
    return containers.is_plain(value) or not (isinstance(value, Mapping) and _is_setting(value))


def _seeds(trace: Trace, results: Results, cotangent: Any, in_place: bool = False) -> list[tuple[Value, Value]]:
    seeds = []
    for result, given in zip(results.places, trees.leaves_like(results.tree, cotangent, "the cotangent"), strict=True):
        if isinstance(result, Value) and given is not None:
            value = value_of(trace, given) if isinstance(given, Tracer) else trace.capture(given, in_place=in_place)
            if value.shape != result.shape:
                raise ValueError(f"a cotangent has shape {value.shape}, but its result has shape {result.shape}")
            if value.dtype.kind == "c" and result.dtype.kind != "c":
                raise TypeError(f"a cotangent has dtype {value.dtype}, but must be real for a {result.dtype} result")
            seeds.append((result, value))
    return seeds


def _run(
    device: Device, inputs: list[Value], arrays: list[np.ndarray], outputs: list[Value], in_any_order: int = 0
) -> list[np.ndarray]:
    program, arrays = _programs.program_for(device, inputs, arrays, outputs, in_any_order)
    return program.run(arrays, _workspace)


def vjp(f: Callable[..., Any], args: Sequence[Any]) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    if outer := enclosing_trace():
        inner = Pullback(outer)
        traced = Results.of(outer, result := detached(inner.forward(f, *args)))
        return result, lambda cotangent: inner(outer, _seeds(outer, traced, cotangent))

    pullback = Pullback(trace := Trace())

    def backward_pass(trace: Trace, seeds: list[tuple[Value, Value]]) -> Results:
        return Results.of_any(trace, pullback(trace, seeds))

    def differentiated(f: Callable[..., Any], *given: Any) -> Any:
        _spare_copies(trace, f, given)
        return pullback.forward(f, *given)

    def forward(trace: Trace) -> tuple[Call, list[Value]]:
        call = recorded(trace, functools.wraps(f, updated=())(functools.partial(differentiated, f)), (tuple(args), {}))
        return call, needed_later(call.recording.results.values, lambda seeds: backward_pass(trace, seeds).values)

    (recording, arrays, parts, _), saved = trace.run(forward)
    # Saved values are arrays of their own, so nothing that the caller does to an argument or a result reaches them.
    device, outputs = recording.device, recording.outputs
    computed = _run(device, recording.inputs, arrays, [*outputs, *saved], in_any_order=len(saved))
    kept = computed[len(outputs) :]

    def pull_back(cotangent: Any) -> tuple[Any, ...]:
        back = (trace := Trace(device=device)).run(
            lambda trace: backward_pass(trace, _seeds(trace, recording.results, cotangent, True))
        )
        return back.filled(_run(device, saved, kept, back.values + trace.effects))

    return recording.finished(computed, parts), pull_back


def with_gradient(f: Callable[..., Any], argnums: int | tuple[int, ...], has_aux: bool) -> Callable[..., Any]:
    """A function that must be called in a trace."""
    return functools.update_wrapper(functools.partial(_value_and_gradient, f, argnums, has_aux), f, updated=())


def arguments_of(function: Callable[..., Any]) -> tuple[Any, ...] | None:
    """Those of `with_gradient`, if that has made the function."""
    return function.args if isinstance(function, functools.partial) and function.func is _value_and_gradient else None


def _value_and_gradient(
    f: Callable[..., Any], argnums: int | tuple[int, ...], has_aux: bool, /, *args: Any, **kwargs: Any
) -> Any:
    trace = enclosing_trace()
    assert trace is not None
    positions = _positions(argnums, len(args))

    def of_chosen(*chosen: Any) -> Any:
        replaced = dict(zip(positions, chosen, strict=True))
        return f(*(replaced.get(position, given) for position, given in enumerate(args)), **kwargs)

    chosen = [args[position] for position in positions]
    if arguments_of(trace.function) and not trace.differentiating:
        _spare_copies(trace, f, chosen, ([each for i, each in enumerate(args) if i not in positions], kwargs))
    pullback = Pullback(trace)
    result = pullback.forward(of_chosen, *chosen)
    loss = _loss_in(trace, result, has_aux)
    found = pullback(trace, [(loss, views.reshape(constant(np.ones((), loss.dtype)), loss.shape))], deferred_gradients)
    return result, found[0] if isinstance(argnums, int) else found


def _positions(argnums: int | tuple[int, ...], count: int) -> list[int]:
    chosen = [argnums] if isinstance(argnums, int) else argnums
    if not all(-count <= position < count for position in chosen):
        raise ValueError(f"argnums is {argnums}, but the call has {count} positional arguments")
    positions = [position % count for position in chosen]
    if len(set(positions)) < len(positions):
        raise ValueError(f"argnums is {argnums}, but must name each argument once")
    return positions


def _loss_in(trace: Trace, result: Any, has_aux: bool) -> Value:
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise refusal(f"with has_aux, f must return (loss, aux), but it returned {result!r}")
    loss = result[0] if has_aux else result
    if containers.is_container(loss) or loss is None:
        raise refusal(f"f must return one number, or with has_aux (loss, aux), but it returned {result!r}")
    value = value_of(trace, loss)
    if any(size != 1 for size in value.shape):
        raise ValueError(f"the loss has shape {value.shape}, but must be a scalar; sum it, or use vjp")
    if value.dtype.kind != "f":
        raise TypeError(f"the loss has dtype {value.dtype}, but must be a real floating number")
    return value
