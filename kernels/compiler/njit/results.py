"""Values on their way to and from `@njit` code, which gets arrays in C order, 0-d ones as numbers, and no lists."""

import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core.errors import TypingError
from numba.np.numpy_support import as_dtype

_dtype_of = functools.cache(as_dtype)


def scalar_types(kind: Any) -> Any:
    """NumPy's type for a number that Python has none for, which boxing would lose; a tuple of such; or None."""
    if isinstance(kind, types.BaseTuple):
        found = tuple(map(scalar_types, kind))
        return found if any(found) else None
    kind = types.unliteral(kind.type if isinstance(kind, types.Optional) else kind)
    is_own = isinstance(kind, types.Number) and kind not in (types.int64, types.float64, types.complex128)
    return as_dtype(kind).type if is_own else None


def with_scalars(value: Any, scalars: Any) -> Any:
    if scalars is None or value is None:
        return value
    if isinstance(scalars, tuple):
        return getattr(value, "_make", tuple)(map(with_scalars, value, scalars))
    return scalars(value)


def type_for(example: Any) -> Any:
    """Anything with a shape and a dtype stands for an array."""
    if isinstance(example, tuple | list) and not hasattr(example, "shape"):
        named = type(example) if hasattr(example, "_fields") else None
        return types.BaseTuple.from_types(list(map(type_for, example)), named)
    if hasattr(example, "shape") and example.dtype != np.float16:
        dtype = numba.from_dtype(example.dtype)
        return types.Array(dtype, len(example.shape), "C") if example.shape else dtype
    if example is None or isinstance(example, int | float | complex):
        return numba.typeof(example)
    what = "a float16 array" if hasattr(example, "shape") else f"a {type(example).__name__}"
    raise TypingError(f"numkern cannot give {what} to @njit code; return arrays of other dtypes and numbers, in tuples")


def conformed(result: Any, kind: Any, function: Callable[..., Any]) -> Any:
    """Compiled code would read a result of another type without noticing."""
    if isinstance(kind, types.Array):
        if isinstance(result, np.ndarray) and result.ndim == kind.ndim and result.dtype == _dtype_of(kind.dtype):
            return np.asarray(result, order="C") if kind.layout == "C" else result
    elif isinstance(kind, types.BaseTuple):
        if isinstance(result, tuple | list) and len(result) == len(kind):
            return tuple([conformed(each, part, function) for each, part in zip(result, kind, strict=True)])
    elif type_for(result) == kind:
        return result[()] if isinstance(result, np.ndarray) else result
    raise TypeError(
        f"{getattr(function, '__name__', 'a fused function')} gave {type_for(result)}, but its @njit caller was "
        f"compiled for {kind}. Write what decides that type as a constant; or, if the arrays' sizes do, call the "
        "function once from Python before the @njit function compiles"
    )
