"""From a trace to a program: rewrite the graph, choose layouts, plan memory, and find each step's kernel."""

import contextvars
import functools
from collections.abc import Callable, Sequence

from numkern.dispatch.options import current
from numkern.dispatch.planning import new_plan
from numkern.dispatch.registry import Op
from numkern.fusion.graph.graph import Graph
from numkern.fusion.graph.nodes import CONSTANT, Node, Value
from numkern.fusion.graph.views import IDENTITY, STOP_GRADIENT
from numkern.fusion.planning import layout, memory
from numkern.fusion.rewrites import (
    attention,
    batch_norm,
    chains,
    custom,
    epilogue,
    frozen,
    gradient_chain,
    inlining,
    layers,
    reductions,
    simplify,
    unsaved,
)
from numkern.fusion.rewrites.engine import Rewriter
from numkern.fusion.running.collector import uncollected
from numkern.fusion.running.outline import Outline, outline_of
from numkern.fusion.running.program import Program
from numkern.kernels.core.devices import Device
from numkern.kernels.core.specs import Spec


@uncollected
def compiled(
    device: Device, inputs: Sequence[Value], specs: Sequence[Spec], outputs: Sequence[Value], in_any_order: int = 0
) -> Program:
    with device.selected():
        return Program(outlined(Graph.copied(device, inputs, outputs), specs, in_any_order))


def outlined(graph: Graph, specs: Sequence[Spec], in_any_order: int = 0) -> Outline:
    """The last `in_any_order` outputs lie as suits the kernels, and the others as unfused calls would leave them."""
    with graph.device.selected():
        outline = contextvars.copy_context().run(_outlined, graph, specs, in_any_order)
        if any(node.op is CONSTANT and node.result.number is None for node in graph.nodes()):
            graph.device.wait()  # for these arrays, which later calls may read on other streams
    return outline


def has_user_code(graph: Graph) -> bool:
    """Users' rewrites, rules and kernels get plain ints, so no template may be made of such a graph."""
    return bool(custom.registered()) or any(isinstance(n.op, Op) and n.op.has_user_code for n in graph.nodes())


def _outlined(graph: Graph, specs: Sequence[Spec], in_any_order: int) -> Outline:
    natural = functools.cache(lambda: layout.natural_specs(graph, specs))
    orders: list[tuple[int, ...] | None] = [_order_of(value, natural) for value in graph.outputs]
    orders[len(orders) - in_any_order :] = [None] * in_any_order
    for node in graph.nodes():
        if node.op in (IDENTITY, STOP_GRADIENT):
            graph.replace({node.result: node.input(0)}, node.number)

    rewriter = Rewriter(graph, current().exclude)
    rewriter.sweep(unsaved.REWRITES, backwards=True)
    graph.kept = _for_user_kernels(graph, specs)
    if theirs := [rewrite for rewrite in custom.registered() if not rewriter.excludes(rewrite)]:
        rewriter.sweep(simplify.FOLDING)
        for rewrite in theirs:
            rewriter.sweep([rewrite])
        graph.kept = _for_user_kernels(graph, specs)
    rewriter.repeat([inlining.inline_composite, *simplify.FOLDING, *simplify.SHORTCUTS])
    rewriter.repeat([*layers.REWRITES, attention.find_attention])
    rewriter.repeat([*gradient_chain.REWRITES, *epilogue.REWRITES, *batch_norm.REWRITES])
    rewriter.sweep([frozen.fold_batch_norm])
    rewriter.sweep([frozen.pack_weights])
    rewriter.sweep([reductions.joining(graph)])
    rewriter.sweep(chains.REWRITES, backwards=True)
    simplify.settle_counts(graph)
    chains.lower_functions(graph)

    placed = layout.Placement(graph, specs, orders, rewriter)
    return outline_of(placed, memory.planned(placed, rewriter), rewriter.attempts())


def _order_of(value: Value, natural: Callable[[], dict[Value, Spec]]) -> tuple[int, ...]:
    if value.node.op is IDENTITY and value.node.settings:
        return value.node.settings
    has_choice = sum(size > 1 for size in value.shape) > 1
    return natural()[value].dense_order() if has_choice else tuple(range(len(value.shape)))


def _for_user_kernels(graph: Graph, specs: Sequence[Spec]) -> set[Node]:
    nodes = [n for n in graph.nodes() if isinstance(n.op, Op) and any(kernel.from_user for kernel in n.op.kernels)]
    natural = layout.natural_specs(graph, specs) if nodes else {}

    def is_accepted(node: Node) -> bool:
        plan = new_plan(
            node.op,
            [*(value and natural[value] for value in node.inputs), None],
            node.settings,
            current(),
            graph.device,
        )
        return any(kernel.from_user for kernel in plan.kernels)

    return set(filter(is_accepted, nodes))
