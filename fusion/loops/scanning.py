"""Traces a function of one step as a loop."""

from collections.abc import Callable, Sequence
from typing import Any

from numkern.dispatch.registry import Op
from numkern.fusion.graph.nodes import Type, placeholder
from numkern.fusion.loops.gradient import looped
from numkern.fusion.loops.scan import Carry, Loop
from numkern.fusion.tracing.tracer import Tracer


def scanned(
    op: Op, step: Callable[..., Sequence[Any]], start: Sequence[Any], sequences: Sequence[Any], *, reverse: bool
) -> list[Any]:
    """`step(*carries, *a step of each sequence)` gives the new carries, and then further values.

    The results are the last carries, and then those values for all steps.
    """
    trace = sequences[0].tracing
    old = [Tracer(trace, placeholder(each.value.type)) for each in start]
    frame = [Tracer(trace, placeholder(Type(each.shape[1:], each.dtype))) for each in sequences]
    new = [each.value for each in step(*old, *frame)]
    carries = [Carry(before.value, after, first.value) for before, after, first in zip(old, new, start, strict=False)]
    stepped = {each.value: whole.value for each, whole in zip(frame, sequences, strict=True)}
    loop = Loop(carries, stepped, {}, new[len(old) :], len(sequences[0]), reverse)
    return [Tracer(trace, value) for value in looped(trace, op, loop)]
