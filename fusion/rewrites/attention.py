"""Finds attention in two products around a softmax. The step that it makes keeps the formula's masks and NaN."""

import math
from typing import NamedTuple

import numpy as np

from numkern.dispatch.ops.attention import ATTENTION_FORMULA, FormulaSettings
from numkern.dispatch.ops.gemm import GEMM, GemmSettings
from numkern.dispatch.ops.softmax import SOFTMAX
from numkern.fusion.graph import operations, views
from numkern.fusion.graph.graph import Graph
from numkern.fusion.graph.nodes import Node, Value, constant
from numkern.fusion.rewrites.engine import Replacement, need, need_free, need_sole_reader, rewrite
from numkern.fusion.rewrites.matching import factors_of, nan_guard, number_in, operands
from numkern.fusion.rewrites.terms import terms_of
from numkern.kernels.core.specs import working_dtype

FEWEST_QUERIES = 8  # attention's kernel has a query in each lane
_HIDING = -1e4  # BERT's score for a hidden key. A choice of any higher one is not taken for a mask
_MOST_MASKS = 3


class _Scores(NamedTuple):
    """where(mask, factor * product, hidden) + added"""

    product: Value
    factor: float
    mask: Value | None = None
    hidden: float = -math.inf
    added: Value | None = None

    def _number(self, number: float) -> Value:
        return constant(np.array(number, working_dtype(self.product.dtype)))

    def plus(self, term: Value) -> "_Scores":
        term = operations.astype(term, working_dtype(self.product.dtype))
        return self._replace(added=operations.ufunc(np.add, self.added, term) if self.added else term)

    def where(self, seen: Value, hidden: float) -> "_Scores":
        mask = operations.ufunc(np.logical_and, self.mask, seen) if self.mask else seen
        if not self.added and (not self.mask or hidden == self.hidden):
            return self._replace(mask=mask, hidden=hidden)
        # The hidden keys now differ in their scores. So the mask leaves them 0, and those scores are added.
        added = self.added or self._number(0)
        if self.mask:
            added = operations.ufunc(np.add, operations.where(self.mask, *map(self._number, (0, self.hidden))), added)
        return self._replace(mask=mask, hidden=0.0, added=operations.where(seen, added, self._number(hidden)))


def _unscaled(value: Value, graph: Graph) -> tuple[Value, float]:
    number, over, under = factors_of(value, graph, is_own=False)
    return (over[0], number) if len(over) == 1 and not under and over[0].type == value.type else (value, 1)


def _is_plain_product(value: Value) -> bool:
    node = value.node
    is_plain = node.op is GEMM and node.settings == GemmSettings(None, 1, 0) and len(node.given) == 2
    return is_plain and all(len(x.shape) > 1 for x in node.given)


def _scores_in(value: Value, graph: Graph, depth: int = _MOST_MASKS) -> _Scores | None:
    product, factor = _unscaled(value, graph)
    if not graph.is_read_once(value) or not graph.is_read_once(product):
        return None
    if _is_plain_product(product):
        return _Scores(product, factor)

    def inner(scores: Value) -> _Scores | None:
        return _scores_in(scores, graph, depth - 1) if depth and scores.type == value.type else None

    terms = terms_of(value.node)
    for own, other in (terms, terms[::-1]) if terms else ():
        if own.factor == other.factor == 1 and (found := inner(own.value)):
            return found.plus(other.value)
    if given := operands(value, "where"):
        for place in (1, 2):
            hidden = number_in(given[3 - place])
            if hidden is not None and hidden <= _HIDING and (found := inner(given[place])):
                seen = operations.astype(given[0], bool) if place == 1 else operations.ufunc(np.logical_not, given[0])
                return found.where(seen, hidden)
    return None


def _without_nan_guard(weights: Value) -> Value | None:
    """PyTorch's exporter turns the NaN of a row that is masked whole into zeros."""
    tested, kept = nan_guard(weights) or (None, None)
    return kept if kept and kept == tested and kept.type == weights.type else None


@rewrite("fusion", "layers")
def find_attention(node: Node, graph: Graph) -> Replacement | None:
    if not _is_plain_product(node.result):
        return None
    weights, v = node.given
    if guarded := _without_nan_guard(weights):
        need(graph.is_read_once(weights) and len(graph.readers(guarded)) == 2, "the weights are needed elsewhere too")
        weights = guarded
    elif weights.node.op is SOFTMAX:
        need_sole_reader(graph, weights)
    is_softmax = weights.node.op is SOFTMAX and weights.node.settings.axis in (-1, len(weights.shape) - 1)
    if not (scores := is_softmax and _scores_in(weights.node.input(0), graph)):
        return None
    (q, first), (keys, second) = (_unscaled(each, graph) for each in scores.product.node.given)
    need_free(graph, scores.product.node)
    need(q.shape[-2] >= FEWEST_QUERIES, "there are few queries")
    need(keys.shape[-1] > 0, "there are no keys")
    need(q.dtype == keys.dtype == v.dtype and q.dtype.kind == "f", "q, k and v differ in dtype")
    scale, info = scores.factor * first * second, np.finfo(working_dtype(q.dtype))
    need(float(info.tiny) < abs(scale) < float(info.max), "the scale is extreme")
    inputs = q, views.transpose_as(np.swapaxes, keys, -1, -2), v, scores.mask, scores.added
    settings = FormulaSettings(scale, scores.hidden, clears_nan=bool(guarded))
    return {node.result: operations.call(ATTENTION_FORMULA, inputs, settings).result}
