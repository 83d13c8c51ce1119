"""Turns what callers pass into plain arrays and hashable settings. The ops' rules then check how they fit together."""

import functools
import numbers
import operator
import reprlib
from typing import Any

import numpy as np

from numkern._dask import Lazy
from numkern.dispatch import operands
from numkern.dispatch.arrays import (
    StandIn,
    refuse_lazy,
)
from numkern.dispatch.ops.epilogue import Activation
from numkern.dispatch.ops.windows import Padding, PerAxis
from numkern.fusion.graph.operations import Varying
from numkern.fusion.tracing.context import active
from numkern.fusion.tracing.tracer import Tracer
from numkern.kernels.core.sizes import Size

_MOST_AXES = 64  # as in NumPy
_brief = reprlib.Repr()
_brief.maxlevel, _brief.maxstring, _brief.maxother = 3, 80, 80
_shown = _brief.repr  # a wrong argument may be of any size and depth


arrays = functools.partial(operands.arrays, Lazy())


def integer(name: str, value: Any, fits: str = "an int") -> int:
    if type(value) is int or type(value) is Size:
        return value
    refuse_lazy(name, value)
    try:
        if not isinstance(value, bool | np.bool_):
            return operator.index(value)
    except TypeError:
        pass
    raise TypeError(f"{name} has the value {_shown(value)}, but must be {fits}")


def whole_numbers(value: Any) -> Any:
    """For an array argument of integers. A Python int would otherwise take the dtype of the floats beside it."""
    if isinstance(value, Varying) and (trace := active.get()):
        return Tracer(trace, value.as_value())
    return np.asarray(value)[()] if type(value) is int else value


def _is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _entries(name: str, value: Any, most: int = _MOST_AXES) -> Any:
    if len(value) > most:
        raise ValueError(f"{name} has {len(value)} entries, but may have at most {most}")
    return value


def per_axis(name: str, value: Any, fits: str = "an int or a tuple of ints", most: int = _MOST_AXES) -> PerAxis:
    if type(value) is int:
        return value
    if _is_sequence(value):
        return tuple([integer(name, each, fits) for each in _entries(name, value, most)])
    return integer(name, value, fits)


def shape(name: str, value: Any) -> tuple[int, ...]:
    sizes = per_axis(name, value, "a tuple of ints")
    if isinstance(sizes, int):
        raise TypeError(f"{name} is {_shown(value)}, but must be a tuple of ints")
    if any(size < 0 for size in sizes):
        raise ValueError(f"{name} is {sizes}, but no size may be negative")
    return sizes


def padding(value: Any) -> Padding:
    if type(value) is int or isinstance(value, str):
        return value
    fits = "an int, a word, or a tuple of ints or of (before, after) pairs"
    if _is_sequence(value):
        return tuple([per_axis("padding", each, fits) for each in _entries("padding", value)])
    return integer("padding", value, fits)


def number(name: str, value: Any) -> complex:
    if type(value) is float or (type(value) is int and -(2**63) < value < 2**63):
        return value
    if isinstance(value, StandIn) and not getattr(value, "shape", ()):
        return float(value)  # type: ignore[arg-type]
    scalar = value.item() if isinstance(value, np.ndarray | np.generic) and value.ndim == 0 else value
    if not isinstance(scalar, numbers.Complex):
        raise TypeError(f"{name} is {_shown(value)}, but must be a number")
    try:
        return float(scalar) if isinstance(scalar, numbers.Real) else complex(scalar)
    except OverflowError:
        raise ValueError(f"{name} is too large for a float") from None


def real(name: str, value: Any) -> float:
    scalar = number(name, value)
    if isinstance(scalar, complex):
        raise TypeError(f"{name} is {_shown(value)}, but must be a real number")
    return float(scalar)


def reals(name: str, value: Any) -> float | tuple[float, ...]:
    return tuple([real(name, each) for each in _entries(name, value)]) if _is_sequence(value) else real(name, value)


def flag(name: str, value: Any) -> bool:
    if value is True or value is False:
        return value
    if isinstance(value, np.bool_ | numbers.Integral) and value in (0, 1):
        return bool(value)
    raise TypeError(f"{name} is {_shown(value)}, but must be True or False")


def word(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} is {_shown(value)}, but must be a string")
    return value


def layout(value: Any) -> str | None:
    return None if value is None else word("layout", value)


def activation(value: Any) -> Activation:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, tuple | list) and len(value) == 2 and isinstance(value[0], str):
        return value[0], real("the activation's slope", value[1])
    raise TypeError(f"activation is {_shown(value)}, but must be None, an activation's name or ('relu', slope)")
