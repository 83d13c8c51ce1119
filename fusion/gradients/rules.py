"""The table of gradient rules, and what a rule is given."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numkern.dispatch.planning import outcome_of
from numkern.dispatch.registry import SAVING, Op
from numkern.fusion.graph import operations, views
from numkern.fusion.graph.nodes import Node, Type, Value, constant, refusal
from numkern.fusion.tracing.tracer import Tracer, trace_among
from numkern.kernels.core.specs import Spec, working_dtype


class Forward(NamedTuple):
    """A node in the backward pass. Each list holds traced arrays, and None for those that are absent or zero."""

    node: Node
    inputs: list[Any]
    results: list[Any]
    cotangents: list[Any]

    @property
    def settings(self) -> Any:
        return self.node.settings

    @property
    def y(self) -> Tracer:
        return self.results[0]

    @property
    def dy(self) -> Tracer:
        return self.cotangents[0]

    @property
    def problem(self) -> Any:
        specs = [value and Spec.dense(*value.type) for value in self.node.inputs]
        return outcome_of(self.node.op, [*specs, None], self.settings).problem


class Partial(NamedTuple):
    """A gradient that is zero outside a part. Those of one value are added into one array."""

    part: tuple[range, ...]
    values: Value


# It gives a gradient, a `Partial` or None for each input. A gradient may be broadcast, or of another dtype.
Rule = Callable[[Forward], Sequence[Any]]
RULES: dict[Any, Rule] = {}  # of functions and views. An op holds its own


def gradient_of(*ops: Any) -> Callable[[Rule], Rule]:
    def enter(rule: Rule) -> Rule:
        for op in ops:
            if isinstance(op, Op):
                op.gradient = rule
            else:
                RULES[op] = rule
        return rule

    return enter


def apply(op: Op, arrays: Sequence[Any], settings: Any) -> Any:
    """Call an op on tracers, with None for an array that is left out."""
    trace = trace_among(*arrays)
    node = operations.call(op, [None if array is None else array.value for array in arrays], settings)
    results = [Tracer(trace, value) for value in node.results]
    return results if op.bundle and (len(results) > 1 or op.bundle is tuple) else results[0]


def with_saved(f: Forward) -> list[Any]:
    """The results of an op's `SAVING` form. If a user's kernel may have run in its place, it runs now."""
    if any(each is not None for each in f.cotangents[1:]):
        raise refusal(f"{f.node.name} has no second derivative; gradients are first order")
    return apply(SAVING[f.node.op], f.inputs, f.settings) if f.node.op in SAVING else f.results


def wide(array: Tracer) -> Tracer:
    """In float32 if it is float16, which sums and counts would overflow."""
    return array.astype(working_dtype(array.dtype), copy=False)


def zeros(type: Type) -> Value:
    return views.broadcast_to(constant(np.zeros((), type.dtype)), type.shape)
