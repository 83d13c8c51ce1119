"""Joins pointwise functions into chains, each of which makes one pass over memory."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from numkern.dispatch.fused.map_reduce import CHAIN
from numkern.dispatch.ops.pointwise import ACTIVATION, ADD, RELU_GRAD
from numkern.dispatch.ops.rules import broadcast_shapes
from numkern.fusion.graph import operations
from numkern.fusion.graph.graph import Graph
from numkern.fusion.graph.nodes import Node, Value, on_behalf_of
from numkern.fusion.graph.operations import Function
from numkern.fusion.rewrites.engine import Declined, Replacement, rewrite
from numkern.kernels.mapreduce.lowering import lanes_for
from numkern.kernels.mapreduce.problem import MOST_ARRAYS, Formula, Instruction

LONGEST = 128
_OPS = frozenset({*ACTIVATION.values(), ADD, RELU_GRAD})

Description = tuple[str, Sequence[Value | np.generic], tuple[np.dtype, ...]]


def is_pointwise(node: Node) -> bool:
    return isinstance(node.op, Function) or node.op in _OPS


def described(node: Node) -> Description:
    """As an instruction: its function, its operands and its dtypes. It may be a reduction too."""
    if isinstance(node.op, Function):
        return node.name, [*node.given], node.settings
    dtype, slope = node.result.dtype, getattr(node.settings, "slope", 0)
    operands = [*node.given, dtype.type(slope)] if slope else [*node.given]
    return f"leaky_{node.name}" if slope else node.name, operands, (dtype,) * (len(operands) + 1)


def numbered(steps: Mapping[Value, Description], inputs: Sequence[Value]) -> Formula:
    """For steps in the order in which they run, by their results. What else they read must be a number."""
    constants: list[Any] = []
    places: list[int] = []
    made = {value: ~i for i, value in enumerate(steps)} | {value: i for i, value in enumerate(inputs)}
    for operand in (operand for _, operands, _ in steps.values() for operand in operands):
        if isinstance(operand, Value) and operand in made:
            places.append(made[operand])
        else:
            places.append(len(inputs) + len(constants))
            constants.append(operand.number if isinstance(operand, Value) else operand)
    final = iter(place if place >= 0 else len(inputs) + len(constants) + ~place for place in places)
    instructions = (Instruction(name, tuple(next(final) for _ in read), to) for name, read, to in steps.values())
    return Formula(tuple(constants), tuple(instructions))


def formula_of(nodes: Sequence[Node]) -> tuple[Formula, list[Value]]:
    """For a chain in the order in which it runs, and the arrays that it reads."""
    steps = {node.result: described(node) for node in nodes}
    read = list(dict.fromkeys(value for node in nodes for value in node.given if value not in steps))
    inputs = [value for value in read if value.number is None]
    if not inputs or broadcast_shapes(*(value.shape for value in inputs)) != nodes[-1].result.shape:
        inputs = read  # the numbers give the result its shape
    return numbered(steps, inputs), inputs


def _chain(nodes: Sequence[Node]) -> Value:
    formula, inputs = formula_of(nodes)
    return operations.call(CHAIN, inputs, formula).result


def lanes_of(node: Node) -> np.dtype | str | None:
    """As `lanes_for` gives them."""
    name, operands, dtypes = described(node)
    return lanes_for(name, tuple(each.dtype for each in operands), dtypes)


def can_share_lanes(nodes: Iterable[Node]) -> bool:
    """Functions without vector code keep to themselves, so that they send no others to the reference kernel."""
    needs = {None if isinstance(need, str) else need for need in map(lanes_of, nodes) if need is not None}
    return len(needs) <= 1


def _objection(graph: Graph, node: Node, members: list[Node]) -> str | None:
    """Why a node that the chain reads cannot join it."""
    if node in graph.kept:
        return f"a registered kernel accepts the {node.name}"
    if any(reader not in members for reader in graph.readers(node.result)):
        return f"the result of the {node.name} is needed elsewhere too"
    if node.result.shape != members[0].result.shape:
        return f"the {node.name} is smaller, and would be repeated for each element"
    if not can_share_lanes([node, *members]):
        lacking = next((each for each in (node, *members) if isinstance(lanes_of(each), str)), None)
        return f"the {lacking.name} has no vector code" if lacking else f"the {node.name} computes in another dtype"
    arrays = {v for each in (node, *members) for v in each.given if v.number is None} - {m.result for m in members}
    if len(arrays) - 1 >= MOST_ARRAYS or len(members) == LONGEST:
        return f"a chain reads at most {MOST_ARRAYS - 1} arrays, for at most {LONGEST} functions"
    return None


@rewrite("fusion")
def pointwise_chain(node: Node, graph: Graph) -> Replacement | None:
    """It is tried from the end of the graph, so `node` is the last of its chain."""
    if not is_pointwise(node):
        return None
    members, objections = [node], {}
    pending = [value.node for value in node.given]
    while pending:
        if is_pointwise(candidate := pending.pop(0)) and candidate not in members:
            objections[candidate] = _objection(graph, candidate, members)
            if not objections[candidate]:  # else it is tried again when its next reader joins
                members.append(candidate)
                pending += [value.node for value in candidate.given]
    if len(members) == 1 and objections:
        raise Declined(next(iter(objections.values())))
    return {node.result: _chain(members[::-1])} if len(members) > 1 else None


def lower_functions(graph: Graph) -> None:
    """A function that is left over is a chain of one."""
    for node in graph.nodes():
        if isinstance(node.op, Function):
            with on_behalf_of(node):
                graph.replace({node.result: _chain([node])}, node.number)


REWRITES = (pointwise_chain,)
