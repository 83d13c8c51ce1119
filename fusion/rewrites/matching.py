"""Reads a part of the graph as a formula, however that is spelt."""

import math
from typing import NamedTuple

import numpy as np

from numkern.dispatch.fused.reductions import MEAN, SUM
from numkern.dispatch.registry import Op
from numkern.fusion.graph import views
from numkern.fusion.graph.graph import Graph
from numkern.fusion.graph.nodes import Value
from numkern.fusion.graph.operations import Function
from numkern.fusion.rewrites.terms import terms_of


def operands(value: Value, *names: str) -> list[Value]:
    """Those of the pointwise function or the op that makes it, if that has one of these names."""
    op = value.node.op
    is_ours = isinstance(op, Function) or (isinstance(op, Op) and not op.from_user)
    return value.node.given if is_ours and op.name in names else []


def is_near(number: float | None, wanted: float, dtype: np.dtype) -> bool:
    """Exporters round their constants."""
    return number is not None and math.isclose(number, wanted, rel_tol=3 * float(np.finfo(dtype).eps))


def number_in(value: Value) -> float | None:
    return None if value.number is None or value.dtype.kind == "c" else float(value.number)


def nan_guard(value: Value) -> tuple[Value, Value] | None:
    """Returns what is tested and what is kept, if the value is `where(isnan(tested), 0, kept)`."""
    given = operands(value, "where")
    tested = operands(given[0], "isnan") if given and given[1].number == 0 else []
    return (tested[0], given[2]) if tested else None


class Factors(NamedTuple):
    """`number` times the product of `over`, divided by that of `under`."""

    number: float
    over: tuple[Value, ...] = ()
    under: tuple[Value, ...] = ()


def factors_of(value: Value, graph: Graph, depth: int = 4, *, is_own: bool = True) -> Factors:
    """A product that something else reads too counts as one factor."""
    if (number := number_in(value)) is not None:
        return Factors(number)
    given = operands(value, "multiply", "divide", "reciprocal", "negative")
    if not (given and depth and (is_own or graph.is_read_once(value))) or any(
        x.number is None and x.dtype != value.dtype for x in given
    ):
        return Factors(1, (value,))
    *others, last = (factors_of(each, graph, depth - 1, is_own=False) for each in given)
    first = others[0] if others else Factors(-1 if value.node.name == "negative" else 1)
    if value.node.name in ("divide", "reciprocal"):
        last = Factors(1 / last.number if last.number else math.nan, last.under, last.over)
    return Factors(first.number * last.number, first.over + last.over, first.under + last.under)


def multiple_in(value: Value, of: Value, graph: Graph) -> float | None:
    number, over, under = (
        Factors(1, (of,)) if value == of else factors_of(value, graph, 1 if of in value.node.given else 2)
    )
    return number if (over, under) == ((of,), ()) else None


def plus_number(value: Value) -> tuple[Value, float] | None:
    terms = terms_of(value.node)
    for own, other in (terms, terms[::-1]) if terms else ():
        if own.factor == 1 and (number := number_in(other.value)) is not None and own.value.type == value.type:
            return own.value, other.factor.real * number
    return None


class Reduction(NamedTuple):
    x: Value
    axes: tuple[int, ...]


def kept_reduction(value: Value, op: Op) -> Reduction | None:
    """If it is that reduction with `keepdims`."""
    node = value.node.input(0).node if value.node.op is views.RESHAPE else value.node
    if node.op is not op or node.input(0).dtype != value.dtype:
        return None
    x, axes = node.input(0), node.settings.axes
    return Reduction(x, axes) if value.shape == tuple(1 if i in axes else n for i, n in enumerate(x.shape)) else None


def kept_mean(value: Value) -> Reduction | None:
    if given := operands(value, "divide"):
        found = kept_reduction(given[0], SUM)
        return found if found and number_in(given[1]) == math.prod(found.x.shape[axis] for axis in found.axes) else None
    return kept_reduction(value, MEAN)


def squared(value: Value) -> Value | None:
    given = operands(value, "square", "multiply")
    return given[0] if given and given[0] == given[-1] else None
