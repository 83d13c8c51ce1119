"""Shapes, views, and arrays that are made from sizes."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from numkern.dispatch.ops.rules import broadcast_shapes, check_choice
from numkern.kernels.core.sizes import Size, larger, smaller
from numkern.onnx.limits import checked_shape
from numkern.onnx.operators.sized import Sized, counting, sized, traced_number
from numkern.onnx.operators.table import Array, Known, along, dtype_of, ints, like, number, operator, positions


@operator("Identity", only_hands_on=True)
def _identity(x: Array) -> Array:
    return x


@operator("Shape", reads_only_shapes=True)
def _shape(x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return sized(x.shape[start:end], np.int64)


@operator("Size", reads_only_shapes=True)
def _size(x: Array) -> Array:
    return sized([x.size], np.int64, ())


@operator("Reshape")
def _reshape(x: Array, shape: Known, *, allowzero: int = 0) -> Array:
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in enumerate(ints(shape))])


@operator("Flatten")
def _flatten(x: Array, *, axis: int) -> Array:
    normalize_axis_index(axis - (axis == x.ndim), max(x.ndim, 1))
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze")
def _squeeze(x: Array, axes: Known = None) -> Array:
    return np.squeeze(x, None if axes is None or not np.size(axes) else tuple(ints(axes)))


@operator("Unsqueeze")
def _unsqueeze(x: Array, axes: Known) -> Array:
    return np.expand_dims(x, tuple(ints(axes)))


@operator("Transpose")
def _transpose(x: Array, *, perm: list[int] | None = None) -> Array:
    return x.transpose(perm) if perm else x.T


@operator("Expand")
def _expand(x: Array, shape: Known) -> Array:
    return np.broadcast_to(x, checked_shape(broadcast_shapes(x.shape, checked_shape(ints(shape), bool)), x.dtype))


@operator("Tile")
def _tile(x: Array, repeats: Known) -> Array:
    if np.size(repeats) != x.ndim:
        raise ValueError(f"repeats is {ints(repeats)}, but needs a count for each axis of the shape {x.shape}")
    checked_shape(map(math.prod, zip(x.shape, ints(repeats), strict=True)), x.dtype)
    return np.tile(x, ints(repeats))


@operator("Concat")
def concatenated(*arrays: Array, axis: int) -> Array:
    """Exporters write an empty tensor with any shape."""
    arrays = tuple(each for each in arrays if each.size) or arrays
    checked_shape([sum(each.size for each in arrays)], arrays[0].dtype)
    return np.concatenate(arrays, axis)


def pieces(x: Array, sizes: Sequence[int], axis: int) -> list[Array]:
    if any(size < 0 for size in sizes) or sum(sizes) != x.shape[axis]:
        raise ValueError(f"the sizes {list(sizes)} must add up to {x.shape[axis]}, for axis {axis} of {x.shape}")
    return [x[along(axis, slice(*pair))] for pair in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


@operator("Split")
def _split(
    x: Array, split: Known = None, *, axis: int, outputs: int, num_outputs: int | None = None
) -> tuple[Array, ...]:
    axis = normalize_axis_index(axis, x.ndim)
    most = -(-x.shape[axis] // outputs)
    even = [max(min(most, x.shape[axis] - i * most), 0) for i in range(outputs)]
    return tuple(pieces(x, even if split is None or not np.size(split) else ints(split), axis))


@operator("Slice")
def _slice(x: Array, starts: Known, ends: Known, axes: Known = None, steps: Known = None) -> Array:
    starts, key = ints(starts), [slice(None)] * x.ndim
    axes = normalize_axis_tuple(range(len(starts)) if axes is None else ints(axes), x.ndim)
    for axis, start, end, step in zip(
        axes, starts, ints(ends), [1] * len(starts) if steps is None else ints(steps), strict=True
    ):
        key[axis] = slice(max(start, -x.shape[axis]), end, step)  # going backwards, Python would find nothing before 0
    return x[(*key, ...)]


@operator("Pad")
def _pad(x: Array, pads: Known, value: Known = None, axes: Known = None, *, mode: str) -> Array:
    check_choice("mode", mode, ("constant", "reflect", "edge", "wrap"))
    axes, pads = normalize_axis_tuple(range(x.ndim) if axes is None else ints(axes), x.ndim), ints(pads)
    if len(pads) != 2 * len(axes):
        raise ValueError(f"pads is {pads}, but needs two for each of {len(axes)} axes")
    widths = [(0, 0)] * x.ndim
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        widths[axis] = before, after
    checked_shape((size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)), x.dtype)
    kept = (*(slice(-before if before < 0 else 0, after if after < 0 else None) for before, after in widths), ...)
    if all(type(each) is not Size and each <= 0 for each in pads):
        return x[kept]
    added = [(max(before, 0), max(after, 0)) for before, after in widths]
    pad: Any = np.pad
    if mode != "constant":  # what is cut off is not copied
        return pad(x[kept], added, mode)
    filling = 0 if value is None or not np.size(value) else np.ravel(value)[0]
    return pad(x, added, constant_values=filling)[kept]


@operator("ConstantOfShape")
def _constant_of_shape(shape: Known, *, value: np.ndarray | None = None) -> Array:
    value = np.zeros((), np.float32) if value is None else value.reshape(())
    return np.broadcast_to(
        traced_number(value, value.dtype) if type(shape) is Sized else value, checked_shape(ints(shape), value.dtype)
    )


@operator("Range")
def _range(start: Known, limit: Known, delta: Known, *, stash_type: int = 1) -> Array:
    first, end, step = map(number, (start, limit, delta))
    if not step:
        raise ValueError("delta is 0")
    (count,) = checked_shape(
        [max(-((first - end) // step) if isinstance(step, int) else math.ceil((end - first) / step), 0)]
    )
    if Size not in map(type, (first, count, step)):
        return (first + np.arange(count) * step).astype(start.dtype)
    wide = np.int64 if isinstance(step, int) else np.float64
    distances = counting(count) if type(step) is int and step == 1 else counting(count) * traced_number(step, wide)
    return like(distances if type(first) is int and not first else traced_number(first, wide) + distances, start)


@operator("EyeLike", reads_only_shapes=True)
def _eye_like(x: Array, *, k: int, dtype: int | None = None) -> Array:
    rows, columns = checked_shape(x.shape)
    return np.eye(rows, columns, k, x.dtype if dtype is None else dtype_of(dtype))


@operator("Trilu")
def _trilu(x: Array, k: Known = None, *, upper: int) -> Array:
    rows, columns = x.shape[-2:]
    last = positions(x, rows, 1) + (0 if k is None else smaller(larger(number(k), -rows), columns))
    is_kept = positions(x, columns) >= last if upper else positions(x, columns) <= last
    return np.where(is_kept, x, np.zeros((), x.dtype))


@operator("DepthToSpace")
def _depth_to_space(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    (n, c, h, w), b = x.shape, blocksize
    shape, order = {"DCR": ((b, b, c // b**2), (0, 3, 4, 1, 5, 2)), "CRD": ((c // b**2, b, b), (0, 1, 4, 2, 5, 3))}[
        mode
    ]
    return x.reshape(n, *shape, h, w).transpose(order).reshape(n, c // b**2, h * b, w * b)


@operator("SpaceToDepth")
def _space_to_depth(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    (n, c, h, w), b, order = x.shape, blocksize, {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}[mode]
    return x.reshape(n, c, h // b, b, w // b, b).transpose(order).reshape(n, c * b**2, h // b, w // b)
