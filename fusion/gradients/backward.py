"""Walks a trace backwards, and adds the nodes that compute gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numkern.fusion import operations, views
from numkern.fusion.gradients import layers, pointwise, products, recurrent, shapes  # noqa: F401  (they fill RULES)
from numkern.fusion.gradients.rules import RULES, Forward, zeros
from numkern.fusion.nodes import Node, Type, Value, ancestors, constant, on_behalf_of, placeholder, refusal
from numkern.fusion.trace import Trace
from numkern.fusion.tracer import Tracer, value_of
from numkern.fusion.user_ops import UserOp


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

    def add(value: Value, gradient: Value) -> None:
        gradient = _fitted(gradient, value.type)
        cotangents[value] = operations.ufunc(np.add, cotangents[value], gradient) if value in cotangents else gradient

    for result, cotangent in seeds:
        if result in varying:
            add(result, cotangent)
    for node in reversed(nodes):
        given = [cotangents.get(Value(node, position)) for position in range(len(node.types))]
        if any(given):
            with on_behalf_of(node):
                for value, gradient in zip(node.inputs, _input_gradients(trace, node, given), strict=True):
                    if value in varying and gradient is not None:
                        add(value, value_of(trace, gradient))
    return [cotangents.get(argument) or zeros(argument.type) for argument in arguments]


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
    rule = node.op.gradients if isinstance(node.op, UserOp) else RULES.get(node.op)
    if rule is None:
        raise refusal(
            f"{node.name} has no gradient; gradients are first order, and cannot pass through linalg or a gradient op"
        )
    results = [type and Value(node, position) for position, type in enumerate(node.types)]
    traced = ([value and Tracer(trace, value) for value in values] for values in (node.inputs, results, cotangents))
    return rule(Forward(node, *traced))


def _fitted(gradient: Value, type: Type) -> Value:
    """Summed over the axes along which the value was broadcast, and in its dtype."""
    if gradient.shape != type.shape:
        added = len(gradient.shape) - len(type.shape)
        axes = [axis for axis, size in enumerate(gradient.shape) if axis < added or size != type.shape[axis - added]]
        gradient = views.reshape(operations.total(gradient, tuple(axes)), type.shape)
    return operations.astype(gradient, type.dtype)
