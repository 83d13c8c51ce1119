"""Operations that look at the same memory in another way."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from numkern.fusion.graph.guessing import is_guessing
from numkern.fusion.graph.nodes import Node, Shape, Type, Value
from numkern.kernels.core.specs import Spec
from numkern.kernels.index import assembly


@dataclass(frozen=True, eq=False)
class View:
    name: str
    of_array: Callable[[np.ndarray, Any], np.ndarray]  # takes the node's settings too
    of_spec: Callable[[Spec, Any], Spec | None]  # None if the memory would have to be copied
    start: Callable[[Spec, Any], int] = lambda x, settings: 0  # in bytes from x's first element


def reshaped(x: Spec, shape: Shape) -> Spec | None:
    if x.size == 0:
        return Spec.dense(shape, x.dtype)
    axes = [(size, stride) for size, stride in zip(x.shape, x.strides, strict=True) if size > 1]
    strides, left, step = [], 1, x.dtype.itemsize  # `left` elements, `step` apart, await the next axes
    for size in reversed(shape):
        while left % size:
            length, stride = axes.pop()
            if left > 1 and stride != left * step:
                return None
            left, step = left * length, step if left > 1 else stride
        strides.append(step)
        left, step = left // size, step * size
    return Spec(shape, tuple(reversed(strides)), x.dtype)


def _reshaped_array(x: np.ndarray, shape: Shape) -> np.ndarray:
    """The plans count on a view wherever NumPy would make one."""
    spec = None if isinstance(x, np.ndarray) else reshaped(Spec.of(x), shape)
    return x.reshape(shape) if spec is None else spec.view(x)


def _start_of_slice(x: Spec, ranges: Sequence[range]) -> int:
    return sum(stride * each.start for stride, each in zip(x.strides, ranges, strict=True)) if all(ranges) else 0


RESHAPE = View("reshape", _reshaped_array, reshaped)
TRANSPOSE = View("transpose", lambda x, axes: x.transpose(axes), Spec.pick)
BROADCAST = View("broadcast_to", np.broadcast_to, Spec.broadcast)
SLICE = View(
    "slice",
    lambda x, ranges: x[tuple(map(assembly.slice_of, ranges))] if ranges else x,
    assembly.sliced,
    _start_of_slice,
)
# It sets a value apart as an argument to differentiate for, or says in its settings which memory order a result has.
IDENTITY = View("identity", lambda x, _: x, lambda x, _: x)
STOP_GRADIENT = View("stop_gradient", lambda x, _: x, lambda x, _: x)


def _view(view: View, x: Value, settings: Any, shape: Shape) -> Value:
    return Node(view, (x,), settings, (Type(shape, x.dtype),)).result


def _phantom(shape: Shape) -> np.ndarray:
    """An array without memory, on which NumPy checks arguments and works out shapes."""
    return np.ndarray(shape, bool, b"\0", 0, (0,) * len(shape))


def identity(x: Value, order: tuple[int, ...] | None = None) -> Value:
    return Node(IDENTITY, (x,), order, (x.type,)).result


def stop_gradient(x: Value) -> Value:
    return _view(STOP_GRADIENT, x, None, x.shape)


def reshape(x: Value, shape: Any) -> Value:
    if shape is x.shape:
        return x
    try:
        shape = _phantom(x.shape).reshape(shape).shape
    except ValueError:
        if not is_guessing.get():
            raise
        shape = tuple(np.maximum(np.ravel(shape), 1).tolist())
    return x if shape == x.shape else _view(RESHAPE, x, shape, shape)


def reshape_as(function: Callable[..., np.ndarray], x: Value, *args: Any, **kwargs: Any) -> Value:
    """For a NumPy function that only adds or removes axes."""
    return reshape(x, function(_phantom(x.shape), *args, **kwargs).shape)


def transpose_as(function: Callable[..., np.ndarray], x: Value, *args: Any, **kwargs: Any) -> Value:
    """For a NumPy function that only moves axes."""
    rank = len(x.shape)
    axes = function(np.ndarray((0,) * rank, bool, b"\0", 0, range(rank)), *args, **kwargs).strides
    return x if axes == tuple(range(rank)) else _view(TRANSPOSE, x, axes, tuple(x.shape[axis] for axis in axes))


def broadcast_to(x: Value, shape: Any) -> Value:
    shape = np.broadcast_to(_phantom(x.shape), shape).shape
    return x if shape == x.shape else _view(BROADCAST, x, shape, shape)


def sliced(x: Value, ranges: Sequence[range]) -> Value:
    whole = all(each == range(size) for each, size in zip(ranges, x.shape, strict=True))
    return x if whole else _view(SLICE, x, tuple(ranges), tuple(map(len, ranges)))


def items_of(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def is_basic(item: Any) -> bool:
    """Whether indexing by it gives a view."""
    return item is None or item is ... or (isinstance(item, slice | int | np.integer) and not isinstance(item, bool))


def part_at(shape: Shape, key: Any) -> tuple[tuple[range, ...], Shape]:
    """What a basic index takes along each axis, and the shape that it gives."""
    items = items_of(key)
    taken = np.shape(_phantom(shape)[items])
    taking = [item for item in items if item is not None]
    gap = taking.index(...) if ... in taking else len(taking)
    taking[gap : gap + 1] = [slice(None)] * (len(shape) - len(taking) + (gap < len(taking)))
    ranges = (
        range(size)[item] if isinstance(item, slice) else range(first := operator.index(item) % size, first + 1)
        for item, size in zip(taking, shape, strict=True)
    )
    return tuple(ranges), taken


def index(x: Value, key: Any) -> Value:
    ranges, shape = part_at(x.shape, key)
    return reshape(sliced(x, ranges), shape)


def keeps_axes(node: Node) -> bool:
    """Whether a reshape only adds or removes axes of length 1. That is a view in any memory order."""
    before, after = ([size for size in each.shape if size != 1] for each in (node.input(0), node.result))
    return before == after
