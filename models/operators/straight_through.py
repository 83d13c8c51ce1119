"""Passes gradients through quantised values as if nothing had been rounded, as PyTorch's `fake_quantize` does.

Integers have no gradient. So what turns them into floats again looks in the trace for the floats that they came from.
"""

from typing import Any

import numpy as np

import numkern as nk
from numkern.dispatch.fused.library import ARGMAX, ARGMIN, ARGSORT
from numkern.dispatch.ops.pointwise import NoSettings
from numkern.dispatch.ops.rules import result_spec
from numkern.dispatch.registry import GENERAL, Kernel, Op, Outcome
from numkern.fusion.gradients.rules import Forward, apply, gradient_of
from numkern.fusion.graph import views
from numkern.fusion.graph.assembly import seen_through
from numkern.fusion.graph.nodes import Node, Source, Value, current_source, on_behalf_of, refusal
from numkern.fusion.tracing.tracer import Tracer
from numkern.kernels.core.conversions import assign
from numkern.kernels.core.specs import Prepared
from numkern.onnx.operators.table import Array


class _Quantiser(Source):
    """The source of a conversion to integers that the gradient passes."""


def _copy_rule(*arguments: Any) -> Outcome:
    x, *_, out, settings = arguments
    return Outcome(result_spec(x.shape, x.dtype, out), settings)


# It copies its first array. The others are there so that a gradient that should reach them meets its rule.
_BARRIER = Op("dequantise", ("arrays",), _copy_rule, variadic=True, public=False)
_BARRIER.add(Kernel("copy", GENERAL, lambda call: Prepared(lambda y, x, *others: assign(y, x))))


@gradient_of(_BARRIER)
def _refuse(f: Forward) -> list[Any]:
    raise refusal(
        "no gradient can pass the operators that changed its quantised input; "
        "differentiate the model from before it was quantised"
    )


def _is_differentiated(x: Array) -> bool:
    return isinstance(x, Tracer) and x.tracing.differentiating > 0


def _with_gradient_of(exact: Array, smooth: Array) -> Array:
    change = smooth - nk.stop_gradient(smooth)
    return nk.stop_gradient(exact) + np.where(np.isfinite(smooth), change, 0).astype(exact.dtype)


def rounded(x: Array) -> Array:
    return _with_gradient_of(np.rint(x), x) if _is_differentiated(x) else np.rint(x)


def to_integers(whole: Array, dtype: Any) -> Array:
    """Converts floats that hold whole numbers, so that `to_floats` can find them."""
    if not _is_differentiated(whole):
        return whole.astype(dtype)
    with on_behalf_of(_Quantiser(*current_source())):
        return whole.astype(dtype)


def _quantisers_of(value: Value) -> list[Node]:
    """Returns those from which it is computed in integers."""
    found, seen, pending = [], set(), [value]
    while pending:
        value = pending.pop()
        if value.dtype.kind in "iu" and value not in seen and value.node.op not in (ARGMAX, ARGMIN, ARGSORT):
            seen.add(value)
            if isinstance(value.node.source, _Quantiser):
                found.append(value.node)
            else:
                pending += value.node.given
    return found


def to_floats(x: Array, dtype: Any) -> Array:
    """Converts any array. Quantised values get their gradient back, or refuse it if more than views changed them."""
    y = x.astype(dtype, copy=False)
    if not _is_differentiated(x) or y.dtype.kind != "f" or not (quantisers := _quantisers_of(x.value)):
        return y
    path, node = list[Node](), x.value.node
    while node not in quantisers and isinstance(node.op, views.View):
        path.insert(0, node)
        node = node.input(0).node
    if node not in quantisers:
        return apply(_BARRIER, [y, *(Tracer(x.tracing, each.input(0)) for each in quantisers)], NoSettings())
    whole = node.input(0)
    steps = [Node(each.op, (), each.settings, (each.result.type._replace(dtype=whole.dtype),)) for each in path]
    return _with_gradient_of(y, Tracer(x.tracing, seen_through(whole, steps)))
