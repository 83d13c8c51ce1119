"""The operators with which models work out shapes, for arrays that hold sizes. They leave no step in a program."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numkern.kernels.core.sizes import in_single, larger, smaller, square_root
from numkern.onnx.operators.sized import Sized, items_of, sized
from numkern.onnx.operators.table import DTYPES
from numkern.onnx.reading.graph import Node

_MOST_ITEMS = 64
_MOVING = frozenset(
    {"Concat", "Expand", "Flatten", "Gather", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"}
)
_BOOL = np.dtype(bool)


def _quotient(a: Any, b: Any) -> Any:
    """Integers round towards zero."""
    if isinstance(a, float):
        return a / b
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Abs": abs,
    "Add": operator.add,
    "Ceil": math.ceil,
    "Div": _quotient,
    "Floor": math.floor,
    "Max": lambda *numbers: functools.reduce(larger, numbers),
    "Min": lambda *numbers: functools.reduce(smaller, numbers),
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Reciprocal": lambda number: 1 / number,
    "Sqrt": square_root,
    "Sub": operator.sub,
}
_COMPARISONS = {
    "Equal": operator.eq,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
}
_FOLDS = {"ReduceMax": larger, "ReduceMin": smaller, "ReduceProd": operator.mul, "ReduceSum": operator.add}


def _stored(number: Any, dtype: np.dtype) -> Any:
    """Returns what an array of that dtype would hold."""
    if dtype.kind == "b":
        return bool(number)
    if dtype.kind == "f":
        return in_single(number) if dtype.itemsize == 4 else 1.0 * number
    number, info = math.trunc(number), np.iinfo(dtype)
    if not info.min <= number <= info.max:
        raise OverflowError("NumPy would wrap it around")
    return number


def _mapped(function: Callable[..., Any], inputs: Sequence[Any], dtype: np.dtype) -> Any:
    places = np.broadcast_arrays(*(np.arange(each.size).reshape(each.shape) for each in inputs))
    columns = ([items_of(each)[i] for i in own.flat] for each, own in zip(inputs, places, strict=True))
    return sized([_stored(function(*row), dtype) for row in zip(*columns, strict=True)], dtype, places[0].shape)


def _moved(node: Node, inputs: Sequence[Any]) -> Any:
    """The operator moves the items' numbers, which then say where each item has gone."""
    items, arguments = list[Any](), list(inputs)
    for place in range(len(inputs) if node.operator.name == "Concat" else 1):
        arguments[place] = np.arange(len(items), len(items) + inputs[place].size).reshape(inputs[place].shape)
        items += items_of(inputs[place])
    if Sized in map(type, arguments):
        return None
    results = node.operator.function(*arguments, **node.attributes)
    results = results if type(results) is tuple else (results,)
    if any(each.size > _MOST_ITEMS for each in results):
        return None
    return tuple(sized([items[i] for i in each.flat], inputs[0].dtype, each.shape) for each in results)


def _folded(node: Node, x: Sized, axes: Any = None) -> Any:
    shape = node.operator.function(np.zeros(x.shape, x.dtype), *[axes] * (axes is not None), **node.attributes).shape
    if math.prod(shape) != 1 or x.dtype.kind == "f":
        return None
    return sized([_stored(functools.reduce(_FOLDS[node.operator.name], x.items), x.dtype)], x.dtype, shape)


def _is_supported(dtype: np.dtype | None) -> bool:
    return dtype is not None and (dtype.kind in "biu" or dtype in (np.float32, np.float64))


def computed(node: Node, inputs: Sequence[Any]) -> Any:
    """Returns the node's results for plain arrays and ones that hold sizes, or None if it is no such arithmetic."""
    name, given = node.operator.name, [each for each in inputs if each is not None]
    if node.operator.is_reference or not all(hasattr(each, "dtype") and _is_supported(each.dtype) for each in given):
        return None
    if math.prod(max(each.size, 1) for each in given) > _MOST_ITEMS**2 or max(x.size for x in given) > _MOST_ITEMS:
        return None
    if name in _MOVING:
        return _moved(node, inputs)
    if name in _FOLDS and type(inputs[0]) is Sized:
        return _folded(node, *inputs)
    if name == "Where":
        return _mapped(lambda condition, a, b: a if condition else b, inputs, inputs[1].dtype)
    if name in ("Cast", "CastLike"):
        dtype = DTYPES.get(node.attributes["to"]) if name == "Cast" else inputs[1].dtype
        return _mapped(lambda number: number, inputs[:1], dtype) if dtype is not None and _is_supported(dtype) else None
    if len({each.dtype for each in given}) > 1:
        return None
    if name == "Mod" and not node.attributes["fmod"]:
        return _mapped(operator.mod, inputs, inputs[0].dtype)
    if name in _COMPARISONS:
        return _mapped(_COMPARISONS[name], inputs, _BOOL)
    return _mapped(_ARITHMETIC[name], inputs, inputs[0].dtype) if name in _ARITHMETIC else None
