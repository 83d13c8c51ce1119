"""Puts the bodies of pointwise composites in their places, so that they join the chains around them."""

from collections.abc import Callable

from numkern.dispatch.registry import Op
from numkern.fusion.graph.graph import Graph
from numkern.fusion.graph.nodes import Node, Value
from numkern.fusion.rewrites.engine import Replacement, rewrite
from numkern.kernels.core.devices import Device

BODIES: dict[Op, Callable[[Node, Device], Value]] = {}


@rewrite("fusion")
def inline_composite(node: Node, graph: Graph) -> Replacement | None:
    return {node.result: BODIES[node.op](node, graph.device)} if node.op in BODIES else None
