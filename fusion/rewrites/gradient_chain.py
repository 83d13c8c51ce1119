"""The gradients of an activation, a bias and a convolution as one step."""

from numkern.dispatch.fused.conv_backward import GRADIENT_CHAIN, BackwardSettings
from numkern.dispatch.fused.reductions import SUM, ReduceSettings
from numkern.dispatch.ops.conv import CONV_GRAD_INPUT, CONV_GRAD_WEIGHT
from numkern.dispatch.ops.rules import layout_of
from numkern.fusion.graph import operations
from numkern.fusion.graph.graph import Graph
from numkern.fusion.graph.nodes import Node, Value, on_behalf_of
from numkern.fusion.rewrites.chains import described, is_pointwise
from numkern.fusion.rewrites.engine import Replacement, need, need_free, need_sole_reader, rewrite
from numkern.fusion.rewrites.terms import Term, either_way
from numkern.kernels.mapreduce.problem import Formula, Instruction


def _is_partner(other: Node, node: Node) -> bool:
    if other.op is not CONV_GRAD_WEIGHT or other.input(0) != node.input(0):
        return False
    same_shapes = other.input(1).shape == node.result.shape and other.result.shape == node.input(1).shape
    return same_shapes and other.settings.geometry == node.settings.geometry


def _bias_sum(dy: Value, layout: str | None, graph: Graph) -> Node | None:
    channel = layout_of(dy.shape, layout).channel
    wanted = ReduceSettings(tuple(axis for axis in range(len(dy.shape)) if axis != channel), dy.dtype)
    return next((node for node in graph.readers(dy) if node.op is SUM and node.settings == wanted), None)


def _gate(node: Node, graph: Graph) -> Formula | None:
    """If the node is an activation's gradient."""
    if not is_pointwise(node) or not node.name.endswith("_grad") or node in graph.kept:
        return None
    name, operands, dtypes = described(node)
    constants = tuple(each for each in operands if not isinstance(each, Value))
    return Formula(constants, (Instruction(name, tuple(range(len(operands))), dtypes),))


@rewrite("fusion")
def gradient_chain(node: Node, graph: Graph) -> Replacement | None:
    if node.op is not CONV_GRAD_INPUT:
        return None
    dy, w = node.given
    partner = next((other for other in graph.readers(dy) if _is_partner(other, node)), None)
    if partner is None:
        return None
    x, geometry = partner.input(1), node.settings.geometry
    need_free(graph, partner)
    need(node.settings.alpha == partner.settings.alpha == 1, "a gradient has a factor")
    need(dy.dtype == node.result.dtype == partner.result.dtype, "the gradients have different dtypes")
    bias_sum, gate = _bias_sum(dy, geometry.layout, graph), _gate(dy.node, graph)
    replaced = [node.result, partner.result, *(bias_sum.results if bias_sum else ()), *([dy] if gate else ())]
    need(not graph.leads_to(replaced, [x, w]), "x or w depends on one of the gradients")
    before, kept = dy.node.given if gate else (dy, None)
    settings = BackwardSettings(geometry, gate, with_bias=bias_sum is not None)
    return dict(
        zip(replaced, operations.call(GRADIENT_CHAIN, (before, x, w, kept, None), settings).results, strict=True)
    )


@rewrite("fusion")
def accumulate_gradient(node: Node, graph: Graph) -> Replacement | None:
    """dx is added to the gradient that has come by another way."""

    def merge(own: Term, other: Term) -> Replacement | None:
        chain = own.value.node
        if chain.op is not GRADIENT_CHAIN or own.value.position or node.name != "add":
            return None
        need_sole_reader(graph, own.value)
        need(chain.inputs[-1] is None, "the conv_backward already accumulates")
        need(node.result.type == own.value.type, f"the add changes the shape or dtype of {own.value.type}")
        need(not graph.leads_to(chain.results[1:], [other.value]), "the other term depends on the conv_backward")
        with on_behalf_of(chain):
            merged = operations.call(GRADIENT_CHAIN, (*chain.inputs[:-1], other.value), chain.settings)
        return dict(zip([node.result, *chain.results[1:]], merged.results, strict=True))

    return either_way(node, merge)


REWRITES = (gradient_chain, accumulate_gradient)
