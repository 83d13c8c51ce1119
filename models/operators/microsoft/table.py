"""The table of ONNX Runtime's contributed operators.

A function's signature is its schema. What has no default, or `...`, is required. An attribute must fit its annotation.
So a `Literal` lists the values that are honoured, and an input that is annotated `None` must be absent.
"""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from numkern.onnx.operators.table import Function, Operator

MICROSOFT = "com.microsoft"
CONTRIBUTED: dict[str, Operator] = {}

Count = Annotated[int, "it is above 0"]
Flag = Literal[0, 1]


def contributed(*names: str, **traits: Any) -> Callable[[Function], Function]:
    """An operator's own name has the domain before it, since some have namesakes in ONNX's."""

    def enter(function: Function) -> Function:
        for name in names:
            CONTRIBUTED[name] = Operator(function, name=f"{MICROSOFT}.{name}", domain=MICROSOFT, **traits)
        return function

    return enter
