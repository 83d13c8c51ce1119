"""What a traced function can say about its own tracing."""

from typing import Any

from numkern import _arguments as check
from numkern.dispatch.arrays import as_array
from numkern.dispatch.fused.library import PRINT, PrintSettings, show
from numkern.fusion.composites import composite
from numkern.fusion.graph import operations
from numkern.fusion.graph.nodes import refusal
from numkern.fusion.graph.operations import Varying
from numkern.fusion.tracing import trees
from numkern.fusion.tracing.recording import enclosing_trace, is_array
from numkern.fusion.tracing.tracer import Tracer, value_of


def stop_gradient(x: Any) -> Any:
    """A copy of x, through which no gradient passes. x is an array, or a container of arrays."""

    def stopped(leaf: Any) -> Any:
        if not isinstance(leaf, Tracer):
            return as_array("x", leaf).copy("K") if is_array(leaf) else leaf
        result = composite.stop_gradient(leaf)
        result.is_scalar, result.is_weak = leaf.is_scalar, leaf.is_weak
        return result

    return trees.mapped(stopped, x)


def _is_late(value: Any) -> bool:
    """Whether its values are known only when the function runs."""
    if isinstance(value, Tracer | Varying) or is_array(value):
        return True
    if any(isinstance(leaf, Tracer) for leaf in trees.flatten(value)[0]):
        raise refusal("debug_print takes arrays, not containers of them; pass each on its own")
    return isinstance(value, float | complex) or (type(value) is int and abs(value) < 2**63)


def debug_print(text: str, *arrays: Any) -> None:
    """Prints `text.format(*arrays)`. In a traced function that happens each time it runs, with the real values."""
    text, trace = check.word("text", text), enclosing_trace()
    if trace is None:
        show(text, arrays)
        return
    words = tuple(None if _is_late(each) else str(each) for each in arrays)
    values = [
        value_of(trace, check.whole_numbers(each)) for each, word in zip(arrays, words, strict=True) if word is None
    ]
    trace.effects.append(operations.call(PRINT, values, PrintSettings(text, words, len(trace.effects))).result)
