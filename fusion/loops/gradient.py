"""The gradient of a loop is a loop in the other direction, whose body is the gradient of the first one's."""

import functools
from typing import Any

import numpy as np

from numkern.dispatch.registry import Op
from numkern.fusion.gradients.backward import gradients, is_differentiable, needed_later
from numkern.fusion.gradients.rules import Forward, zeros
from numkern.fusion.graph import operations, views
from numkern.fusion.graph.nodes import Node, Type, Value, placeholder, refusal
from numkern.fusion.loops.running import loop_op
from numkern.fusion.loops.scan import Carry, Loop
from numkern.fusion.tracing.context import Trace
from numkern.fusion.tracing.tracer import Tracer
from numkern.kernels.core.specs import working_dtype


def differentiable_loop(name: str) -> Op:
    op = loop_op(name)
    op.gradient = functools.partial(_gradients, loop_op(f"{name}_grad"))
    return op


def looped(trace: Trace, op: Op, loop: Loop) -> list[Value]:
    """The last carries, and then the stacked values. It also saves what its gradients will need, if any."""
    node = loop.node(op)
    if trace.differentiating:
        closed = Loop.of(node)
        needed = needed_later(closed.outputs, functools.partial(_step_gradients, trace, closed))
        saved = [value for value in needed if value not in closed.sequences and value not in closed.constants]
        node = closed._replace(stacked=[*closed.stacked, *saved]).node(op, len(saved))
    return node.results[: len(loop.outputs)]


def _arguments(loop: Loop) -> list[Value]:
    inputs = (*(carry.before for carry in loop.carries), *loop.sequences, *loop.constants)
    return list(filter(is_differentiable, inputs))


def _step_gradients(trace: Trace, loop: Loop, seeds: list[tuple[Value, Value]]) -> list[Value]:
    effects = [*trace.effects]
    found = gradients(trace, seeds, _arguments(loop))
    if trace.effects != effects:
        raise refusal("a gradient rule cannot print inside lstm_custom; print in its transform instead")
    return list(map(views.identity, found))


def _backward_pass(trace: Trace, node: Node, cotangents: list[Value | None]) -> tuple[Loop, list[Value]]:
    """And the forward body's inputs for which its results are the gradients."""
    loop = Loop.of(node)
    ends = list(zip(loop.outputs, cotangents, strict=True))
    carried = [
        (carry, placeholder(carry.after.type), last or zeros(carry.after.type))
        for carry, last in zip(loop.carries, cotangents, strict=False)
        if is_differentiable(carry.after)
    ]
    stacked = [(value, placeholder(value.type), whole) for value, whole in ends[len(loop.carries) :] if whole]
    seeds = [*((carry.after, seed) for carry, seed, _ in carried), *((value, seed) for value, seed, _ in stacked)]
    found = dict(zip(_arguments(loop), _step_gradients(trace, loop, seeds), strict=True))

    carries = {carry.before: Carry(seed, found[carry.before], last) for carry, seed, last in carried}
    for constant in filter(is_differentiable, loop.constants):
        total = placeholder(Type(constant.shape, working_dtype(constant.dtype)))
        carries[constant] = Carry(total, operations.ufunc(np.add, total, found[constant]), zeros(total.type))
    saved = list(zip(loop.outputs, node.results, strict=True))[len(ends) - node.settings.body.saved :]
    sequences = {**loop.sequences, **dict(saved), **{seed: whole for _, seed, whole in stacked}}
    stepped = list(filter(is_differentiable, loop.sequences))
    back = Loop(
        list(carries.values()), sequences, loop.constants, [found[x] for x in stepped], loop.steps, not loop.reverse
    )
    return back, [*carries, *stepped]


def _gradients(back_op: Op, f: Forward) -> list[Any]:
    trace = f.y.tracing
    back, inputs = _backward_pass(trace, f.node, [None if each is None else each.value for each in f.cotangents])
    found = {value: Tracer(trace, result) for value, result in zip(inputs, back.node(back_op).results, strict=True)}
    return [found.get(value) for value in f.settings.body.inputs]
