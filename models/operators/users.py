"""The operators that a user gives to `load`."""

import contextvars
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx

from numkern.fusion.tracing.filled import Filled
from numkern.fusion.tracing.tracer import Tracer
from numkern.kernels.core.sizes.size import in_users_code
from numkern.onnx.operators.table import DTYPES, Array, Operator

UsersOperators = Mapping[tuple[str, str], Callable[..., Any]]


def checked_operators(given: Any) -> UsersOperators:
    """Returns a copy, in which ONNX's own domain has its short name."""
    form = 'operators must be a dict such as {("my.domain", "Name"): function}'
    if not isinstance(given, Mapping):
        raise TypeError(f"{form}, but is a {type(given).__name__}")
    for key, function in given.items():
        is_named = isinstance(key, tuple) and len(key) == 2 and all(isinstance(each, str) for each in key)
        if not (is_named and callable(function)):
            raise TypeError(f"{form}, but has {key!r}: {function!r}")
    return {("" if domain == "ai.onnx" else domain, name): function for (domain, name), function in given.items()}


def _check_call(function: Callable[..., Any], inputs: int, attributes: Mapping[str, Any]) -> None:
    if any(isinstance(each, onnx.GraphProto) for each in attributes.values()):
        raise TypeError("it has a subgraph, which a function of your own cannot run")
    try:
        signature = inspect.signature(function)
    except ValueError:  # Many compiled functions have none.
        return
    try:
        signature.bind(*[None] * inputs, **attributes)
    except TypeError as error:
        raise TypeError(f"your function cannot take its inputs and attributes: {error}") from None


def _as_declared(result: Any, kind: Any) -> Array:
    """`kind` is the output's type, which is empty unless the file gives it. A float64 table easily widens a result."""
    result = result.values() if isinstance(result, Filled) else result
    if not isinstance(result, Tracer | np.ndarray | np.generic):
        raise TypeError(f"your function returned a {type(result).__name__}, but must return arrays")
    tensor = kind.tensor_type
    if tensor.HasField("shape") and result.ndim != len(tensor.shape.dim):
        raise ValueError(f"your function returned the shape {result.shape}, but must give {len(tensor.shape.dim)} axes")
    dtype: Any = DTYPES.get(tensor.elem_type, result.dtype)
    if not np.can_cast(result.dtype, dtype, "same_kind"):
        raise TypeError(f"your function returned {result.dtype}, but must give {dtype}")
    return result.astype(dtype, copy=False) if isinstance(result, Tracer) else np.array(result, dtype)


def operator_of_user(
    function: Callable[..., Any], node: Any, inputs: int, attributes: Mapping[str, Any], types: Mapping[str, Any]
) -> Operator:
    """It serves one node, and holds its attributes."""
    _check_call(function, inputs, attributes)
    kinds = [types.get(name, onnx.TypeProto()) for name in node.output]

    def called(arrays: list[Array]) -> Any:
        in_users_code.set(True)
        return function(*arrays, **attributes)

    def run(*arrays: Array) -> tuple[Array, ...]:
        # Other nodes may read the same values, so the function gets copies to write into. Tracing makes those free.
        copies = [None if each is None else each.copy() for each in arrays]
        results = contextvars.copy_context().run(called, copies)
        return tuple(map(_as_declared, results if isinstance(results, tuple | list) else [results], kinds))

    return Operator(run, name=f"{node.domain}.{node.op_type}", domain=node.domain, is_always_traced=True)
