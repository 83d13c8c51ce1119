"""`vjp` and `value_and_grad`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numkern.fusion import nested, views
from numkern.fusion.gradients.backward import gradients, is_differentiable, needed_later
from numkern.fusion.nodes import Value, constant, refusal
from numkern.fusion.program import SHARED_WORKSPACE_BYTES, Workspace
from numkern.fusion.programs import Programs
from numkern.fusion.recording import Results, enclosing_trace, is_array, traced_arguments
from numkern.fusion.trace import Trace, tracing
from numkern.fusion.tracer import Memory, Tracer, value_of
from numkern.kernels.devices import Device

_programs, _workspace = Programs(), Workspace(SHARED_WORKSPACE_BYTES)


class Pullback:
    """Calls f in a trace, and can then add the nodes for its gradients."""

    def __init__(self, trace: Trace, f: Callable[..., Any], args: Sequence[Any]) -> None:
        leaves, self._nest = nested.flatten(tuple(args))
        marked = [_marked(trace, leaf) for leaf in leaves]
        self._arguments = [None if each is None else (each.value, each.order) for each in marked]
        given = (leaf if each is None else each for leaf, each in zip(leaves, marked, strict=True))
        trace.differentiating += 1
        try:
            self.result = f(*nested.unflatten(self._nest, given))
        finally:
            trace.differentiating -= 1

    def __call__(self, trace: Trace, seeds: Sequence[tuple[Value, Value]]) -> tuple[Any, ...]:
        found = iter(gradients(trace, seeds, [each[0] for each in self._arguments if each]))
        leaves = (each and Tracer(trace, views.identity(next(found), each[1])) for each in self._arguments)
        return nested.unflatten(self._nest, leaves)


def _marked(trace: Trace, leaf: Any) -> Tracer | None:
    """An argument as a value of its own, so that other ways to the same array do not count. None has no gradient."""
    if not (is_array(leaf) or isinstance(leaf, Tracer | float | complex | np.inexact)):
        return None
    value = value_of(trace, leaf)
    if not is_differentiable(value):
        return None
    marked = Tracer(trace, views.identity(value), Memory(is_argument=True))
    marked.is_weak = leaf.is_weak if isinstance(leaf, Tracer) else type(leaf) in (float, complex)
    marked.order = leaf.order if isinstance(leaf, Tracer) else None
    return marked


def _seeds(trace: Trace, results: Results, cotangent: Any) -> list[tuple[Value, Value]]:
    seeds = []
    for result, given in zip(results.places, nested.leaves_like(results.nest, cotangent, "the cotangent"), strict=True):
        if isinstance(result, Value) and given is not None:
            value = value_of(trace, given)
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
        inner = Pullback(outer, f, args)
        traced = Results.of(outer, inner.result)
        return inner.result, lambda cotangent: inner(outer, _seeds(outer, traced, cotangent))

    with tracing() as trace:
        (stand_ins, _), arrays = traced_arguments(trace, f, tuple(args), {})
        pullback = Pullback(trace, f, stand_ins)
        results = Results.of(trace, pullback.result)
        inputs, device = list(trace.inputs), trace.device
        saved = needed_later(results.values, lambda seeds: Results.of(trace, pullback(trace, seeds)).values)
    # Saved values are arrays of their own, so nothing that the caller does to an argument or a result reaches them.
    computed = _run(device, inputs, arrays, [*results.values, *saved], in_any_order=len(saved))
    kept = computed[len(results.values) :]

    def pull_back(cotangent: Any) -> tuple[Any, ...]:
        with tracing(device=device) as trace:
            back = Results.of(trace, pullback(trace, _seeds(trace, results, cotangent)))
        return back.filled(_run(device, saved, kept, back.values))

    return results.filled(computed), pull_back


def with_gradient(f: Callable[..., Any], argnums: int | tuple[int, ...], has_aux: bool) -> Callable[..., Any]:
    """A function that must be called in a trace. It can be pickled if f can."""
    return functools.update_wrapper(functools.partial(_value_and_gradient, f, argnums, has_aux), f, updated=())


def _value_and_gradient(
    f: Callable[..., Any], argnums: int | tuple[int, ...], has_aux: bool, /, *args: Any, **kwargs: Any
) -> Any:
    trace = enclosing_trace()
    assert trace is not None
    positions = _positions(argnums, len(args))

    def of_chosen(*chosen: Any) -> Any:
        replaced = dict(zip(positions, chosen, strict=True))
        return f(*(replaced.get(position, given) for position, given in enumerate(args)), **kwargs)

    pullback = Pullback(trace, of_chosen, [args[position] for position in positions])
    loss = _loss_in(trace, pullback.result, has_aux)
    found = pullback(trace, [(loss, views.broadcast_to(constant(np.ones((), loss.dtype)), loss.shape))])
    return pullback.result, found[0] if isinstance(argnums, int) else found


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
    if isinstance(loss, tuple | list | dict) or loss is None:
        raise refusal(f"f must return one number, or with has_aux (loss, aux), but it returned {result!r}")
    value = value_of(trace, loss)
    if any(size != 1 for size in value.shape):
        raise ValueError(f"the loss has shape {value.shape}, but must be a scalar; sum it, or use vjp")
    if value.dtype.kind != "f":
        raise TypeError(f"the loss has dtype {value.dtype}, but must be a real floating number")
    return value
