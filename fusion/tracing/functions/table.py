"""Enters functions in the tracer's tables."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from numkern.fusion.tracing.tracer import FUNCTIONS, METHODS, Tracer, on_device

Array = Any  # a traced one, which NumPy's functions take
Function = TypeVar("Function", bound=Callable[..., Any])


def traces(*functions: Any, method: str | None = None) -> Callable[[Function], Function]:
    """It stands for those functions of NumPy's, and perhaps for a method with the same arguments."""

    def enter(function: Function) -> Function:
        FUNCTIONS.update(dict.fromkeys(functions, function))
        METHODS.update({method: function} if method else {})
        return function

    return enter


def positions(beside: Tracer, size: int, after: int = 0, dtype: Any = np.int64) -> Array:
    """`np.arange(size)`, with so many axes of length 1 after it."""
    return on_device(beside.tracing, np.arange(size, dtype=dtype).reshape(size, *[1] * after))
