"""Removes what need not be computed, and puts cheap functions in place of dear ones."""

import itertools
import math
from collections.abc import Hashable
from typing import Any

import numpy as np

from numkern.dispatch.fused.reductions import COUNT
from numkern.dispatch.ops.pieces import SPLIT
from numkern.dispatch.registry import Op
from numkern.fusion.graph import operations, views
from numkern.fusion.graph.graph import Graph
from numkern.fusion.graph.nodes import Node, Value, constant
from numkern.fusion.graph.operations import Function
from numkern.fusion.rewrites.chains import formula_of, is_pointwise
from numkern.fusion.rewrites.constants import derived
from numkern.fusion.rewrites.engine import Replacement, rewrite
from numkern.kernels.core.sizes import Size, example, pinned, replaced, sizes_in
from numkern.kernels.core.specs import compact
from numkern.kernels.mapreduce.reference import evaluate


def _view_of(node: Node, settings: Any) -> np.ndarray:
    """It is a copy if it reshapes a transpose."""
    return node.op.of_array(node.input(0).node.settings, settings)[...]


def _is_broadcast_along_sizes(node: Node) -> bool:
    """Whether a view of a constant has the same values for all sizes."""
    x = node.input(0).constant_spec
    y = node.op.of_spec(x, node.settings)
    if y is None or sizes_in((y.strides, node.op.start(x, node.settings))):
        return False
    return all(not stride and size > 1 for size, stride in zip(y.shape, y.strides, strict=True) if type(size) is Size)


def _folded_view(node: Node, graph: Graph) -> Value | None:
    settings, shape = node.settings, node.result.shape
    if sizes_in(node.input(0).shape) or sizes_in(settings):
        if not _is_broadcast_along_sizes(node):
            if not graph.has_plain_twin:
                return None
            _, settings, shape = replaced((node.input(0).shape, settings, shape), pinned)
        settings = replaced(settings, example)
    return derived(graph, (node.op, settings), node.given, lambda: _view_of(node, settings), shape)


@rewrite("fusion", "simplify")
def fold_constants(node: Node, graph: Graph) -> Replacement | None:
    if not node.inputs or any(value.constant is None for value in node.given):
        return None
    if isinstance(node.op, views.View):
        folded = _folded_view(node, graph)
        return folded and {node.result: folded}
    if not is_pointwise(node):
        return None
    formula, inputs = formula_of([node])
    shape = node.result.shape

    def fold() -> np.ndarray:
        (folded,) = evaluate(formula, [compact(v.node.settings) if v.number is None else v.number for v in inputs])
        return np.broadcast_to(folded, tuple(map(example, shape)))

    if all(value.number is not None for value in inputs):
        return {node.result: constant(fold(), shape)}
    return {node.result: derived(graph, (node.op, node.settings), node.given, fold, shape)}


def _what_it_computes(node: Node) -> Hashable:
    operands = [x if x is None or (number := x.number) is None else (x.type, number.tobytes()) for x in node.inputs]
    return node.op, node.settings, *operands


def _may_hold_sizes(node: Node) -> bool:
    return any(Size in map(type, value.shape) for value in (*node.given, *node.results))


def _earlier_twin(node: Node, graph: Graph) -> Node | None:
    """Sizes that are equal may differ in their hashes, so nodes with sizes are compared one by one."""
    key = _what_it_computes(node)
    if _may_hold_sizes(node):
        operands = [x if x is None or x.number is None else x.number.tobytes() for x in node.inputs]
        # Only a plain twin could find a size equal to a plain number.
        settings = None if graph.has_plain_twin else replaced(node.settings, lambda size: 0)
        others = graph.alike_but_for_sizes.setdefault((node.op, settings, *operands), [])
        if node not in others:
            others.append(node)
    else:
        others = [graph.alike.setdefault(key, node)]
    for other in others:
        if other is not node and other in graph and other.number <= node.number and _what_it_computes(other) == key:
            return other
    graph.alike[key] = node
    return None


@rewrite("fusion", "simplify")
def common_nodes(node: Node, graph: Graph) -> Replacement | None:
    if node.op is not COUNT and all(value.number is not None for value in node.given):
        return None
    if isinstance(node.op, Op) and node.op.from_user:  # it may draw random numbers, or count its calls
        return None
    other = _earlier_twin(node, graph)
    return dict(zip(node.results, other.results, strict=True)) if other else None


@rewrite("fusion", "simplify")
def neutral_operands(node: Node, graph: Graph) -> Replacement | None:
    """x * 1, x / 1, x ** 1, and a choice that is already made."""
    if not isinstance(node.op, Function):
        return None
    kept = None
    if node.name != "where" and node.result.dtype.kind == "c":  # times 1 + 0j, an infinity gets a NaN beside it
        return None
    if node.name in ("multiply", "divide", "power") and node.input(1).number == 1:
        kept = node.input(0)
    elif node.name == "multiply" and node.input(0).number == 1:
        kept = node.input(1)
    elif node.name == "where" and node.input(0).number is not None:
        kept = node.input(1 if node.input(0).number else 2)
    return {node.result: kept} if kept and kept.type == node.result.type else None


@rewrite("fusion", "simplify")
def small_powers(node: Node, graph: Graph) -> Replacement | None:
    if not isinstance(node.op, Function) or node.name != "power":
        return None
    x, exponent = node.input(0), node.input(1).number
    if x.type != node.result.type or x.dtype.kind != "f":
        return None
    if exponent == 3:
        return {node.result: operations.ufunc(np.multiply, operations.ufunc(np.square, x), x)}
    function = {2: np.square, 0.5: np.sqrt, -1: np.reciprocal}.get(exponent)
    return {node.result: operations.ufunc(function, x)} if function else None


@rewrite("layout")
def split_into_views(node: Node, graph: Graph) -> Replacement | None:
    if node.op is not SPLIT or (x := node.input(0)).dtype != node.result.dtype:
        return None
    axis = node.settings.axis % len(x.shape)
    ends = itertools.accumulate((piece.shape[axis] for piece in node.results), initial=0)
    pieces = (views.index(x, (*[slice(None)] * axis, slice(*pair))) for pair in itertools.pairwise(ends))
    return dict(zip(node.results, pieces, strict=True))


def settle_counts(graph: Graph) -> None:
    """It follows all rewrites, so that they treat a count that is known just as they treat one that may change."""
    for node in [each for each in graph.nodes() if each.op is COUNT]:
        count = math.prod(node.input(0).shape[axis] for axis in node.settings.axes)
        if type(count) is int:
            readers = list(graph.readers(node.result))
            graph.replace({node.result: constant(np.array(count, node.result.dtype))}, node.number)
            # NumPy and the kernels round a real quotient alike, so it does not matter which of them computes it.
            for reader in readers:
                if reader.name == "divide" and reader.result.dtype.kind == "f":
                    graph.replace(fold_constants.function(reader, graph) or {}, reader.number)


FOLDING = (fold_constants, common_nodes)
SHORTCUTS = (neutral_operands, small_powers, split_into_views)
