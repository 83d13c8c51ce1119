"""Calls a node's operator: with NumPy if all its inputs are plain arrays, and otherwise in the trace."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from numkern.fusion.graph import views
from numkern.fusion.graph.nodes import constant, on_behalf_of
from numkern.fusion.tracing.context import Trace
from numkern.fusion.tracing.tracer import Tracer
from numkern.kernels.core.devices import CPU, Device
from numkern.kernels.core.specs import compact
from numkern.onnx._graph import Node
from numkern.onnx._limits import as_text, checked_shape

Upload = Callable[[np.ndarray, Device], Any]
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
    if isinstance(value, list):
        return [each_array(function, each) for each in value]
    return function(value) if hasattr(value, "dtype") else value


def is_traced(value: Any) -> bool:
    return any(map(is_traced, value)) if isinstance(value, list) else isinstance(value, Tracer)


def lifted(trace: Trace, upload: Upload, array: Any) -> Tracer:
    """The model's own arrays never change, so they need no copy. One number stays one, which rewrites can look at."""
    if isinstance(array, Tracer):
        return array
    if array.dtype.kind not in "biufc":
        raise TypeError(f"an input has dtype {array.dtype}, which numkern cannot compute with")
    if isinstance(array, np.ndarray) and compact(array).size == 1:
        return Tracer(trace, views.broadcast_to(constant(np.array(array.flat[0])), array.shape))
    return Tracer(trace, constant(array if trace.device is CPU else upload(array, trace.device)))


def _checked(array: Any) -> Any:
    checked_shape(array.shape, array.dtype)
    return np.asarray(array) if isinstance(array, np.generic) else array


def named_error(source: object, error: Exception) -> Exception:
    kind = next((each for each in (IndexError, TypeError) if isinstance(error, each)), ValueError)
    message = "its values are too large for the memory" if isinstance(error, MemoryError) else str(error)
    return kind(message if message.startswith("node ") else f"{source}: {as_text(message)}")


def evaluate(
    node: Node, values: dict[str, Any], trace: Trace | None, upload: Upload, bodies: Mapping[str, Any]
) -> None:
    """Adds its results to the values. Without a trace, it runs on arrays."""
    operator, inputs = node.operator, [values[name] if name else None for name in node.inputs]
    try:
        if trace and (operator.is_always_traced or any(map(is_traced, inputs))):
            for place, value in enumerate(inputs):
                if place in operator.known and is_traced(value) and not operator.may_trace_known:
                    raise TypeError(
                        "a size or a choice here depends on traced values, so the model cannot be fused or "
                        "differentiated through it; load it with outputs= that come before this node"
                    )
                if place not in operator.known and place not in operator.as_given and not node.subgraphs:
                    inputs[place] = each_array(lambda array: lifted(trace, upload, array), value)
        with on_behalf_of(node.source), np.errstate(all="ignore"):
            results = operator.function(*inputs, **node.attributes | dict(bodies))
        results = results if type(results) is tuple else (results,)
        if any(node.outputs[len(results) :]):
            raise ValueError(f"it has {len(node.outputs)} outputs, but gives only {len(results)}")
        values.update(
            (name, each_array(_checked, result)) for name, result in zip(node.outputs, results, strict=False) if name
        )
    except _FAULTS as error:
        raise named_error(node.source, error) from error
