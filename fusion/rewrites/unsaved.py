"""Stops layers from saving, and loops from computing, what nothing reads."""

from numkern.dispatch.registry import SAVING
from numkern.fusion.graph import operations
from numkern.fusion.graph.graph import Graph
from numkern.fusion.graph.nodes import Node, ancestors
from numkern.fusion.loops.scan import Loop, ScanSettings
from numkern.fusion.rewrites.engine import Replacement, rewrite


@rewrite("fusion", "simplify")
def unread_gates(node: Node, graph: Graph) -> Replacement | None:
    plain = next((op for op, saving in SAVING.items() if saving is node.op), None)
    results = operations.call(plain, node.inputs, node.settings).results if plain else []
    if not results or any(map(graph.readers, node.results[len(results) :])):
        return None
    return dict(zip(node.results, results, strict=False))


@rewrite("fusion", "simplify")
def unread_loop_results(node: Node, graph: Graph) -> Replacement | None:
    if not isinstance(node.settings, ScanSettings):
        return None
    loop = Loop.of(node)
    needed, known = {value.position for value in node.results if graph.readers(value)}, 0
    while len(needed) > known:  # a carry is also needed if another that is reads it
        known = len(needed)
        read = set(ancestors(loop.outputs[position] for position in needed))
        needed |= {position for position, carry in enumerate(loop.carries) if carry.before.node in read}
    if len(needed) == len(node.results):
        return None
    carries = [carry for position, carry in enumerate(loop.carries) if position in needed]
    stacked = [value for position, value in enumerate(loop.stacked, len(loop.carries)) if position in needed]
    smaller = loop._replace(carries=carries, stacked=stacked).node(node.op)
    return {node.results[position]: value for position, value in zip(sorted(needed), smaller.results, strict=True)}


REWRITES = (unread_gates, unread_loop_results)
