"""Walks a trace backwards, and adds the nodes that compute gradients."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numkern.dispatch.fused.assembly import SLICE_GRAD, SLICE_GRAD_ONTO
from numkern.dispatch.registry import Op
from numkern.fusion.gradients import linalg, pointwise, pool, products, recurrent, shapes  # noqa: F401  (for their rules)
from numkern.fusion.gradients.rules import RULES, Forward, Partial, zeros
from numkern.fusion.graph import operations, views
from numkern.fusion.graph.assembly import assembled
from numkern.fusion.graph.nodes import (
    Deferred,
    Node,
    Type,
    Value,
    ancestors,
    constant,
    on_behalf_of,
    placeholder,
    refusal,
)
from numkern.fusion.tracing.context import Trace
from numkern.fusion.tracing.tracer import Tracer, value_of
from numkern.kernels.core.devices import Device
from numkern.kernels.core.specs import working_dtype
from numkern.kernels.index.assembly import lie_apart

_LONG_SUM = 3  # from this many terms on, a float16 gradient is added up in float32
_VERY_LONG_SUM = 200  # and from this many overlapping parts on, any gradient in float64


def is_differentiable(array: Any) -> bool:
    return array.dtype.kind in "fc"


def gradients(trace: Trace, seeds: Sequence[tuple[Value, Value]], arguments: Sequence[Value]) -> list[Value]:
    """The gradient for each argument, given pairs of a result and its cotangent."""
    varying, nodes = set(arguments), []
    for node in ancestors((result for result, _ in seeds), known=arguments):
        if not varying.isdisjoint(node.inputs):
            varying.update(filter(is_differentiable, node.results))
            nodes.append(node)
    cotangents: dict[Value, Value] = {}
    terms: Counter[Value] = Counter()
    partials: defaultdict[Value, list[Partial]] = defaultdict(list)

    def add(value: Value, gradient: Value) -> None:
        total, terms[value] = cotangents.get(value), terms[value] + 1
        if total and terms[value] == _LONG_SUM:
            total = operations.astype(total, working_dtype(total.dtype))
        gradient = _fitted(gradient, value.type)
        cotangents[value] = operations.ufunc(np.add, total, gradient) if total else gradient

    def cotangent_of(value: Value) -> Value | None:
        if value in partials:
            cotangents[value] = _with_partials(cotangents.get(value), partials.pop(value), value.type)
        return operations.astype(cotangents[value], value.dtype) if value in cotangents else None

    for result, cotangent in seeds:
        if result in varying:
            add(result, cotangent)
    for node in reversed(nodes):
        given = [cotangent_of(Value(node, position)) for position in range(len(node.types))]
        if any(given):
            with on_behalf_of(node):
                for value, gradient in zip(node.inputs, _input_gradients(trace, node, given), strict=True):
                    if value in varying and isinstance(gradient, Partial):
                        partials[value].append(gradient)
                    elif value in varying and gradient is not None:
                        add(value, value_of(trace, gradient))
    return [cotangent_of(argument) or zeros(argument.type) for argument in arguments]


def _with_partials(total: Value | None, partials: Sequence[Partial], type: Type) -> Value:
    is_long = len(partials) >= _LONG_SUM and not lie_apart([each.part for each in partials])
    dtype = np.result_type(working_dtype(type.dtype) if is_long else type.dtype, (total or type).dtype)
    dtype = np.promote_types(dtype, np.float64) if is_long and len(partials) >= _VERY_LONG_SUM else dtype
    pieces = [(part, operations.astype(values, dtype)) for part, values in partials]
    base = total and operations.astype(total, dtype)
    return assembled(SLICE_GRAD_ONTO if base else SLICE_GRAD, type.shape, pieces, base, adds=True)


def _expanded(inputs: Sequence[Value], device: Device) -> list[Value]:
    result, cotangent, *arguments = inputs
    return Trace(snapshots=True, device=device).run(lambda trace: gradients(trace, [(result, cotangent)], arguments))


_BACKWARD = Deferred("value_and_grad", _expanded)


def deferred_gradients(trace: Trace, seeds: Sequence[tuple[Value, Value]], arguments: Sequence[Value]) -> list[Value]:
    """`gradients` for one seed, as one node. The backward pass follows from the forward one, so it need not be traced.

    That is not so with a user's rule in it, if it will itself be differentiated, or in a loop, which parts its nodes.
    """
    if trace.has_user_ops or trace.differentiating or trace.scope is not trace.whole:
        return gradients(trace, seeds, arguments)
    (seed,) = seeds
    return Node(_BACKWARD, (*seed, *arguments), None, tuple([each.type for each in arguments])).results


def needed_later(
    results: Sequence[Value], pull_back: Callable[[list[tuple[Value, Value]]], list[Value]]
) -> list[Value]:
    """The values of the forward pass that the gradients read. Views and numbers cost nothing to make again."""
    start = constant(np.zeros(())).node.number
    later = ancestors(pull_back([(result, placeholder(result.type)) for result in results]))
    pending = [value for node in later if node.number > start for value in node.given]
    needed: dict[Value, None] = {}
    while pending:
        value = pending.pop()
        if value.node.number < start and isinstance(value.node.op, views.View):
            pending += value.node.given
        elif value.node.number < start and (value.shape or value.number is None):
            needed[value] = None
    return list(needed)


def _input_gradients(trace: Trace, node: Node, cotangents: list[Value | None]) -> Sequence[Any]:
    rule = node.op.gradient if isinstance(node.op, Op) else RULES.get(node.op)
    if rule is None:
        raise refusal(f"{node.name} has no gradient; gradients are first order, and cannot pass through a gradient op")
    results = [type and Value(node, position) for position, type in enumerate(node.types)]
    traced = ([value and Tracer(trace, value) for value in values] for values in (node.inputs, results, cotangents))
    return rule(Forward(node, *traced))


def _fitted(gradient: Value, type: Type) -> Value:
    """Summed over the axes along which the value was broadcast, and in its dtype."""
    if gradient.shape != type.shape:
        added = len(gradient.shape) - len(type.shape)
        axes = [axis for axis, size in enumerate(gradient.shape) if axis < added or size != type.shape[axis - added]]
        total = operations.total(gradient, tuple(axes), np.promote_types(gradient.dtype, type.dtype))
        gradient = views.reshape(total, type.shape)
    return operations.astype(gradient, type.dtype)
