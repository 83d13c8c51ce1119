"""Calls a node's operator: with NumPy if all its inputs are plain arrays, and otherwise in the trace."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from numkern.fusion.graph import views
from numkern.fusion.graph.nodes import constant, on_behalf_of
from numkern.fusion.tracing.context import Trace
from numkern.fusion.tracing.tracer import Tracer
from numkern.kernels.core.devices import CPU, Device
from numkern.kernels.core.specs import compact
from numkern.onnx.limits import as_text, checked_shape
from numkern.onnx.operators.sized import Sized, SizedTrace
from numkern.onnx.operators.table import SEQUENCES, Operator
from numkern.onnx.reading.graph import Node
from numkern.onnx.running import size_arithmetic
from numkern.onnx.running.float16 import narrowed, runs_in_float32, widened

Upload = Callable[[np.ndarray, Device], Any]
IS_TAKEN = ""  # no value has this name. Under it a branch keeps its condition, if that is traced
_FAULTS = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    MemoryError,
    RuntimeError,
    TypeError,
    ValueError,
)


def each_array(function: Callable[[Any], Any], value: Any) -> Any:
    """A value is an array, a sequence of them, or None for an empty optional."""
    if isinstance(value, SEQUENCES):
        return [each_array(function, each) for each in value]
    return function(value) if hasattr(value, "dtype") else value


def is_traced(value: Any) -> bool:
    return any(map(is_traced, value)) if isinstance(value, SEQUENCES) else isinstance(value, Tracer)


def lifted(trace: Trace, upload: Upload, array: Any) -> Tracer:
    """The model's own arrays never change, so they need no copy. One number stays one, which rewrites can look at."""
    if isinstance(array, Tracer):
        return array
    if type(array) is Sized and isinstance(trace, SizedTrace):
        return trace.lifted(array)
    if array.dtype.kind not in "biufc":
        raise TypeError(f"an input has dtype {array.dtype}, which numkern cannot compute with")
    if isinstance(array, np.ndarray) and compact(array).size == 1:
        return Tracer(trace, views.broadcast_to(constant(np.array(array.flat[0])), array.shape))
    return Tracer(trace, constant(array if trace.device is CPU else upload(array, trace.device)))


def _checked(result: Any) -> Any:
    """A sequence's items were checked when they were made, and an array that has its memory evidently fits."""
    if not hasattr(result, "dtype") or (type(result) is np.ndarray and result.size and result.base is None):
        return result
    checked_shape(result.shape, result.dtype)
    return np.asarray(result) if isinstance(result, np.generic) else result


def named_error(source: object, error: Exception) -> Exception:
    kind = next((each for each in (IndexError, TypeError) if isinstance(error, each)), ValueError)
    message = "its values are too large for the memory" if isinstance(error, MemoryError) else str(error)
    message = repr(error) if isinstance(error, KeyError) else message  # Its own text is only the key.
    return kind(message if message.startswith("node ") else f"{source}: {as_text(message)}")


def _in_trace(operator: Operator, inputs: list[Any], trace: Trace, upload: Upload, is_taken: Any) -> list[Any]:
    """Returns the inputs as the operator takes them: if one of its arrays is traced, all are."""
    if not operator.may_trace_known and any(
        is_traced(inputs[place]) for place in operator.known if place < len(inputs)
    ):
        raise TypeError(
            "a size or a choice here depends on traced values, so the model cannot be fused or "
            "differentiated through it; load it with outputs= that come before this node"
        )
    has_sizes = Sized in map(type, inputs) and not operator.reads_only_shapes
    if operator.only_hands_on or not (operator.is_always_traced or has_sizes or any(map(is_traced, inputs))):
        return inputs
    entered = []
    for place, value in enumerate(inputs):
        if place not in operator.known and (place not in operator.as_given or type(value) is Sized):
            value = each_array(lambda array: lifted(trace, upload, array), value)
        if place in operator.indices and is_taken is not None and value is not None:
            value = np.where(is_taken, value, value.dtype.type(0))  # a branch that runs in vain must not fail
        entered.append(value)
    return entered


def _results_of(
    node: Node,
    inputs: list[Any],
    values: dict[str, Any],
    trace: Trace | None,
    upload: Upload,
    bodies: Mapping[str, Any],
) -> Any:
    is_wide = runs_in_float32(node, values)
    if is_wide:
        inputs = widened(node, inputs, values)
    if trace:
        inputs = _in_trace(node.operator, inputs, trace, upload, values.get(IS_TAKEN))
    results = node.operator.function(*inputs, **node.attributes | dict(bodies))
    return narrowed(node, results, values) if is_wide else results


def evaluate(
    node: Node,
    values: dict[str, Any],
    trace: Trace | None,
    upload: Upload,
    bodies: Mapping[str, Any],
    *,
    is_needed: bool = False,
) -> None:
    """Adds its results to the values. Without a trace, it runs on arrays. Results that are needed stay out of it."""
    operator, inputs = node.operator, [values[name] if name else None for name in node.inputs]
    try:
        with on_behalf_of(node.source), np.errstate(all="ignore"):
            results = None
            if Sized in map(type, inputs) and not (operator.reads_only_shapes or operator.only_hands_on):
                results = None if any(map(is_traced, inputs)) else size_arithmetic.computed(node, inputs)
                if results is None and is_needed:
                    inputs = [np.asarray(each) if type(each) is Sized else each for each in inputs]
            if results is None:
                results = _results_of(node, inputs, values, trace, upload, bodies)
        _store(node, results, values)
    except _FAULTS as error:
        raise named_error(node.source, error) from error


def evaluate_plainly(node: Node, inputs: Sequence[Any], values: dict[str, Any]) -> None:
    """It is `evaluate` for a node without subgraphs outside any trace, which a call of a model does again and again."""
    try:
        _store(node, _quietly(node, inputs), values)
    except _FAULTS as error:
        raise named_error(node.source, error) from error


@np.errstate(all="ignore")
def _quietly(node: Node, inputs: Sequence[Any]) -> Any:
    return node.operator.function(*inputs, **node.attributes)


def _store(node: Node, results: Any, values: dict[str, Any]) -> None:
    results = results if type(results) is tuple else (results,)
    if any(node.outputs[len(results) :]):
        raise ValueError(f"it has {len(node.outputs)} outputs, but gives only {len(results)}")
    for name, result in zip(node.outputs, results, strict=False):
        if name:
            values[name] = _checked(result)
