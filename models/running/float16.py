"""Holds the squares of float16 values in float32 until their root is taken, as ONNX Runtime and OpenVINO do.

A square passes float16's range from 256 on. Exporters spell a norm out with one, which an outlier would then collapse.
"""

from typing import Any

import numpy as np

from numkern.fusion.tracing.tracer import Tracer
from numkern.onnx.reading.graph import Node

# The operators that can lie between a square and its root.
_HANDING_ON = frozenset(
    {
        "Abs",
        "Add",
        "Clip",
        "Div",
        "Max",
        "Mean",
        "Min",
        "Mul",
        "Neg",
        "Pow",
        "Reciprocal",
        "Relu",
        "Sub",
        "Sum",
        "Where",
    }
    | {"AveragePool", "CumSum", "GlobalAveragePool", "ReduceMax", "ReduceMean", "ReduceSum", "ReduceSumSquare"}
    | {"Concat", "Expand", "Flatten", "Identity", "Pad", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
)
_ROOTS = frozenset({"Log", "Sqrt"})


def _held_name(name: str) -> str:
    """The float32 form lies among the values too, under a name that no file has."""
    return f"\0{name}"


def _is_traced_half(value: Any) -> bool:
    return isinstance(value, Tracer) and value.dtype == np.float16


def runs_in_float32(node: Node, values: dict[str, Any]) -> bool:
    name = node.operator.name
    if name not in _HANDING_ON and name not in _ROOTS:
        return False
    if name in ("Pow", "ReduceSumSquare") or (name == "Mul" and node.inputs[0] == node.inputs[1]):
        return _is_traced_half(values[node.inputs[0]])
    return any(_held_name(each) in values for each in node.inputs)


def widened(node: Node, inputs: list[Any], values: dict[str, Any]) -> list[Any]:
    def wide(name: str, value: Any) -> Any:
        if _held_name(name) in values:
            return values[_held_name(name)]
        return value.astype(np.float32) if getattr(value, "dtype", None) == np.float16 else value

    return list(map(wide, node.inputs, inputs))


def narrowed(node: Node, result: Any, values: dict[str, Any]) -> Any:
    """Returns the result in float16, which is left out of the program if only wider operators read it."""
    if node.operator.name not in _ROOTS:
        values[_held_name(node.outputs[0])] = result
    return result.astype(np.float16)
