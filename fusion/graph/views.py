"""Operations that look at the same memory in another way."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from numkern.dispatch.ops.rules import broadcasts_to
from numkern.fusion.graph.guessing import is_guessing
from numkern.fusion.graph.nodes import Node, Shape, Type, Value
from numkern.kernels.core.sizes import Size, Sizeless, example, length, part_of, whole
from numkern.kernels.core.specs import Spec
from numkern.kernels.index import assembly


@dataclass(frozen=True, eq=False)
class View(Sizeless):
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


def _listed(shape: Any) -> Sequence[Any]:
    return shape if isinstance(shape, tuple | list) else (shape,)


def _has_sizes(*shapes: Any) -> bool:
    return any(Size in map(type, _listed(shape)) for shape in shapes)


def _in_example(shape: Any) -> tuple[int, ...]:
    return tuple(map(example, _listed(shape)))


def _new_shape(old: Shape, new: Any) -> Shape:
    if not _has_sizes(old, new) or isinstance(new, np.ndarray):
        return _phantom(old).reshape(new).shape
    new = [size if type(size) is Size else operator.index(size) for size in _listed(new)]
    total, known = math.prod(old), math.prod(size for size in new if size >= 0)
    shape = tuple([size if size >= 0 else total // known for size in new])
    if math.prod(shape) != total or sum(size < 0 for size in new) > 1:
        raise ValueError(f"cannot reshape {old} to {new}")
    return shape


def identity(x: Value, order: tuple[int, ...] | None = None) -> Value:
    return Node(IDENTITY, (x,), order, (x.type,)).result


def stop_gradient(x: Value) -> Value:
    return _view(STOP_GRADIENT, x, None, x.shape)


def reshape(x: Value, shape: Any) -> Value:
    if shape is x.shape:
        return x
    try:
        shape = _new_shape(x.shape, shape)
    except ValueError:
        if not is_guessing.get():
            raise
        shape = tuple(np.maximum(np.ravel(shape), 1).tolist())
    return x if shape == x.shape else _view(RESHAPE, x, shape, shape)


def reshape_as(function: Callable[..., np.ndarray], x: Value, *args: Any, **kwargs: Any) -> Value:
    """For a NumPy function that only adds or removes axes."""
    if not _has_sizes(x.shape):
        return reshape(x, function(_phantom(x.shape), *args, **kwargs).shape)
    long = iter([size for size in x.shape if size != 1])
    pattern = function(_phantom(tuple([1 if size == 1 else 2 for size in x.shape])), *args, **kwargs).shape
    return reshape(x, [1 if size == 1 else next(long) for size in pattern])


def transpose_as(function: Callable[..., np.ndarray], x: Value, *args: Any, **kwargs: Any) -> Value:
    """For a NumPy function that only moves axes."""
    rank = len(x.shape)
    axes = function(np.ndarray((0,) * rank, bool, b"\0", 0, range(rank)), *args, **kwargs).strides
    return x if axes == tuple(range(rank)) else _view(TRANSPOSE, x, axes, tuple(x.shape[axis] for axis in axes))


def broadcast_to(x: Value, shape: Any) -> Value:
    if not _has_sizes(x.shape, shape):
        shape = np.broadcast_to(_phantom(x.shape), shape).shape
    elif not broadcasts_to(x.shape, shape := tuple(_listed(shape))) or any(size < 0 for size in shape):
        raise ValueError(f"cannot broadcast {x.shape} to {shape}")
    return x if shape == x.shape else _view(BROADCAST, x, shape, shape)


def sliced(x: Value, ranges: Sequence[range]) -> Value:
    is_whole = all(each == whole(size) for each, size in zip(ranges, x.shape, strict=True))
    return x if is_whole else _view(SLICE, x, tuple(ranges), tuple(map(length, ranges)))


def items_of(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def is_basic(item: Any) -> bool:
    """Whether indexing by it gives a view."""
    return item is None or item is ... or (isinstance(item, slice | int | np.integer) and not isinstance(item, bool))


def part_at(shape: Shape, key: Any) -> tuple[tuple[range, ...], Shape]:
    """What a basic index takes along each axis, and the shape that it gives."""
    items = items_of(key)
    _phantom(_in_example(shape))[tuple(map(_item_in_example, items))]  # for NumPy's checks
    given = [*items] if any(item is ... for item in items) else [*items, ...]
    gap = next(place for place, item in enumerate(given) if item is ...)
    given[gap : gap + 1] = [slice(None)] * (len(shape) - sum(item is not None for item in given) + 1)

    ranges, taken, sizes = list[range](), list[int](), iter(shape)
    for item in given:
        if item is None:
            taken.append(1)
        elif isinstance(item, slice):
            ranges.append(part_of(next(sizes), item))
            taken.append(length(ranges[-1]))
        else:
            ranges.append(part_of(size := next(sizes), slice(first := _position(item, size), first + 1)))
    return tuple(ranges), tuple(taken)


def _position(index: Any, size: int) -> int:
    index = index if type(index) is Size else operator.index(index)
    if not -size <= index < size:
        raise IndexError(f"index {index} is out of bounds for an axis of size {size}")
    return index + size if index < 0 else index


def _item_in_example(item: Any) -> Any:
    return slice(example(item.start), example(item.stop), item.step) if isinstance(item, slice) else example(item)


def index(x: Value, key: Any) -> Value:
    ranges, shape = part_at(x.shape, key)
    return reshape(sliced(x, ranges), shape)


def keeps_axes(node: Node) -> bool:
    """Whether a reshape only adds or removes axes of length 1. That is a view in any memory order."""
    before, after = ([size for size in each.shape if size != 1] for each in (node.input(0), node.result))
    return before == after
