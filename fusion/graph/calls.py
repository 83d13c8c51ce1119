"""Turns a call of one of numkern's ops into nodes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from numkern.dispatch.ops.epilogue import Activation
from numkern.dispatch.ops.pointwise import ACTIVATION, NoSettings, ReluSettings
from numkern.dispatch.planning import outcome_of
from numkern.dispatch.registry import SAVING, Op
from numkern.fusion.graph import operations
from numkern.fusion.graph.nodes import Node, Value
from numkern.kernels.core.specs import Spec


def name_and_slope(activation: str | tuple[str, float]) -> tuple[str, float]:
    return activation if isinstance(activation, tuple) else (activation, 0.0)


def activation_of(node: Node) -> Activation:
    """If the node is an activation, in the form in which conv and gemm take it."""
    if node.op not in ACTIVATION.values():
        return None
    return ("relu", node.settings.slope) if node.name == "relu" and node.settings.slope else node.name


def activated(x: Value, activation: str | tuple[str, float]) -> Value:
    name, slope = name_and_slope(activation)
    return operations.call(ACTIVATION[name], [x], ReluSettings(slope) if name == "relu" else NoSettings()).result


def gradient_needs_input(activation: str | tuple[str, float]) -> bool:
    """A relu's gradient follows from its result. Sigmoid's and tanh's would, had rounding not saturated theirs."""
    name, slope = name_and_slope(activation)
    return name not in ("relu", "relu6") or slope < 0


def results_of(
    op: Op, inputs: Sequence[Value | None], settings: Any, out: Value | None, differentiating: bool
) -> list[Value | None]:
    """What the op's own node cannot hold follows it as nodes that rewrites can merge again."""
    if differentiating and op in SAVING and not any(kernel.from_user for kernel in op.kernels):
        own = len(operations.call(op, inputs, settings).results)
        return [*operations.call(SAVING[op], inputs, settings).results[:own]]
    if out is not None:
        outcome_of(op, [value and Spec.dense(*value.type) for value in (*inputs, out)], settings)
    beta = settings.beta if op.accumulates and out is not None else 0
    activation = getattr(settings, "activation", None)
    apart = activation and (beta or (differentiating and gradient_needs_input(activation)))
    if apart and not beta:
        operations.call(op, inputs, settings)  # for its checks
    settings = settings._replace(beta=0) if beta else settings
    node = operations.call(op, inputs, settings._replace(activation=None) if apart else settings)
    y = node.result
    if out is not None and beta:
        y = operations.ufunc(np.add, y, operations.ufunc(np.multiply, out, beta if beta.imag else beta.real))
    others = [each and Value(node, position) for position, each in enumerate(node.types)][1:] if op.bundle else []
    return [activated(y, activation) if activation and apart else y, *others]
