"""Finds layers in the small graphs that exporters write for them, and that people write in NumPy."""

import math

import numpy as np

from numkern.dispatch.fused.reductions import MAX, SUM
from numkern.dispatch.ops.sample_norm import LAYER_NORM, RMS_NORM, AxisSettings
from numkern.dispatch.ops.softmax import LOG_SOFTMAX, SOFTMAX, SoftmaxSettings
from numkern.fusion.graph import operations, views
from numkern.fusion.graph.calls import activated
from numkern.fusion.graph.graph import Graph
from numkern.fusion.graph.nodes import Node, Value
from numkern.fusion.rewrites.engine import Replacement, need, need_sole_reader, rewrite
from numkern.fusion.rewrites.matching import (
    Reduction,
    factors_of,
    is_near,
    kept_mean,
    kept_reduction,
    multiple_in,
    operands,
    plus_number,
    squared,
)

_SHORTEST_ROW = 16  # map-reduce takes shorter ones across the lanes


def _is_real_product(node: Node) -> bool:
    return bool(operands(node.result, "multiply", "divide")) and node.result.dtype.kind == "f"


def _clipped_to_six(value: Value) -> Value | None:
    """As `relu6`, `np.clip` or `np.minimum` of `np.maximum`."""

    def bounded(value: Value, bound: float, extreme: str, beyond: str) -> Value | None:
        if given := operands(value, extreme):
            return next((x for x, other in (given, given[::-1]) if other.number == bound), None)
        is_beyond, limit, x = operands(value, "where") or [value] * 3
        compared = operands(is_beyond, beyond)
        return x if compared and compared[0] == x and compared[1].number == limit.number == bound else None

    if given := operands(value, "relu6"):
        return given[0]
    inner = bounded(value, 6, "minimum", "greater")
    return inner and bounded(inner, 0, "maximum", "less")


def _gate(x: Value, gate: Value, is_divisor: bool, graph: Graph) -> tuple[str, float] | None:
    """The activation that x times or over that value is, and the factor which that needs."""
    inner, one = plus_number(gate) or (gate, 0)
    if is_divisor:
        given = operands(inner, "exp")
        return ("silu", 1) if one == 1 and given and multiple_in(given[0], x, graph) == -1 else None
    if operands(gate, "sigmoid") == [x]:
        return "silu", 1
    if (
        one == 1
        and (given := operands(inner, "erf"))
        and is_near(multiple_in(given[0], x, graph), math.sqrt(0.5), x.dtype)
    ):
        return "gelu", 0.5
    clipped = _clipped_to_six(gate)
    return ("hardswish", 1 / 6) if clipped and plus_number(clipped) == (x, 3) else None


@rewrite("fusion", "layers")
def find_activation(node: Node, graph: Graph) -> Replacement | None:
    """gelu, silu and hardswish."""
    number, over, under = factors_of(node.result, graph) if _is_real_product(node) else (0, (), ())
    pair = over + under
    for x, gate in (pair, pair[::-1])[: len(over)] if len(pair) == 2 else ():
        found = x.type == node.result.type and _gate(x, gate, bool(under), graph)
        if found and is_near(number, found[1], x.dtype):
            need_sole_reader(graph, gate)
            return {node.result: activated(x, found[0])}
    return None


def _spread_under(value: Value, is_divisor: bool) -> tuple[Reduction, float] | None:
    """For `sqrt(mean(x²) + eps)` or 1 over that: x with the axes, and eps."""
    if is_divisor and value.dtype == np.float16 and (given := operands(value, "astype")):  # the squares were wider
        found = _spread_under(given[0], True)
        narrow = operands(found[0].x, "astype") if found else []
        is_own = narrow and narrow[0].dtype == np.float16
        return (Reduction(narrow[0], found[0].axes), found[1]) if found and is_own else None
    if not is_divisor and (given := operands(value, "reciprocal", "divide")) and all(x.number == 1 for x in given[:-1]):
        value, is_divisor = given[-1], True
    given = operands(value, "sqrt") if is_divisor else operands(value, "power")
    total = given and (is_divisor or given[1].number == -0.5) and plus_number(given[0])
    mean = total and total[1] >= 0 and kept_mean(total[0])
    x = mean and squared(mean.x)
    return (Reduction(x, mean.axes), total[1]) if total and mean and x else None


@rewrite("fusion", "layers")
def find_norm(node: Node, graph: Graph) -> Replacement | None:
    """Layer norm and RMS norm, over the last axes."""
    number, over, under = factors_of(node.result, graph) if _is_real_product(node) else (0, (), ())
    for divisor in under + over if number == 1 and len(over + under) in (2, 3) else ():
        found, scales = _spread_under(divisor, divisor in under), [each for each in over + under if each != divisor]
        if not found or found[0].x not in scales or len(under) > (divisor in under):
            continue
        (centred, axes), eps = found
        scales.remove(centred)
        need(
            len(graph.readers(centred)) == 2 or not operands(centred, "subtract"),
            "the centred values are needed elsewhere too",
        )
        need_sole_reader(graph, divisor)
        need(axes[0] + len(axes) == len(centred.shape), "its axes are not the last ones")
        need(math.prod(centred.shape[axes[0] :]) >= _SHORTEST_ROW, "its rows are short")
        given, settings = operands(centred, "subtract"), AxisSettings(axes, eps)
        if given and kept_mean(given[1]) == (given[0], axes):
            y = operations.call(LAYER_NORM, (given[0], None, None), settings).result
        else:
            y = operations.call(RMS_NORM, (centred, None), settings).result
        y = operations.ufunc(np.multiply, y, scales[0]) if scales else y
        return {node.result: y} if y.type == node.result.type else None
    return None


@rewrite("fusion", "layers")
def merge_scale_and_shift(node: Node, graph: Graph) -> Replacement | None:
    given = operands(node.result, "multiply", "add")
    for y, weights in (given, given[::-1]) if given else ():
        norm, place = y.node, 1 if node.name == "multiply" else 2
        if norm.op not in (LAYER_NORM, RMS_NORM) or place == len(norm.inputs) or any(norm.inputs[place:]):
            continue
        axes = sorted(axis % len(y.shape) for axis in np.ravel(norm.settings.axis).tolist())
        shape = tuple(size if axis in axes else 1 for axis, size in enumerate(y.shape))
        if y.type == node.result.type and (1,) * (len(shape) - len(weights.shape)) + weights.shape == shape:
            need_sole_reader(graph, y)
            inputs = [*norm.inputs[:place], views.reshape(weights, [y.shape[axis] for axis in axes]), None]
            return {node.result: operations.call(norm.op, inputs[: len(norm.inputs)], norm.settings).result}
    return None


def _less_its_peak(shifted: Value, total: Value) -> Reduction | None:
    """For `x - x.max(axis)` and the sum of its exponentials."""
    given, summed = operands(shifted, "subtract"), kept_reduction(total, SUM)
    peak = given and summed and operands(summed.x, "exp") == [shifted] and kept_reduction(given[1], MAX)
    return peak if peak and summed and peak == (given[0], summed.axes) and len(peak.axes) == 1 else None


@rewrite("fusion", "layers")
def find_softmax(node: Node, graph: Graph) -> Replacement | None:
    """And its logarithm."""
    if not (given := operands(node.result, "divide", "subtract")) or node.result.dtype.kind != "f":
        return None
    is_log = node.name == "subtract"
    pair = [given[0], *operands(given[1], "log")] if is_log else [*operands(given[0], "exp"), given[1]]
    if len(pair) < 2 or not (found := _less_its_peak(*pair)):
        return None
    need(found.x.dtype == node.result.dtype, "integers may wrap around as their peak is subtracted")
    need(len(graph.readers(given[0])) == 2 and graph.is_read_once(pair[1]), "its terms are needed elsewhere too")
    return {
        node.result: operations.call(LOG_SOFTMAX if is_log else SOFTMAX, [found.x], SoftmaxSettings(*found.axes)).result
    }


REWRITES = (find_activation, find_norm, merge_scale_and_shift, find_softmax)
