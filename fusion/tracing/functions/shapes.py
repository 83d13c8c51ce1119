"""Functions that move, repeat, join and split elements."""

import functools
import itertools
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from numkern.dispatch.ops.rules import resized
from numkern.fusion.graph import assembly, views
from numkern.fusion.graph.nodes import Value, refusal
from numkern.fusion.tracing.advice import instead_of
from numkern.fusion.tracing.functions.table import Array, positions, traces
from numkern.fusion.tracing.tracer import (
    FUNCTIONS,
    Tracer,
    on_device,
    traced,
)
from numkern.fusion.tracing.trees import MOST_ITEMS
from numkern.kernels.core.sizes import Size


def _viewing(kind: Callable[..., Value], function: Callable[..., Any]) -> Callable[..., Tracer]:
    return lambda a, *args, **kwargs: a._view(functools.partial(kind, function), *args, **kwargs)


FUNCTIONS.update(
    {
        **{
            each: _viewing(views.reshape_as, each)
            for each in (np.squeeze, np.expand_dims, np.atleast_1d, np.atleast_2d)
        },
        **{each: _viewing(views.transpose_as, each) for each in (np.transpose, np.swapaxes, np.moveaxis)},
        **{getattr(np, name): getattr(Tracer, name).fget for name in ("shape", "ndim", "real", "imag")},
        np.ravel: Tracer.ravel,
        np.astype: Tracer.astype,
        np.size: lambda a, axis=None: a.size if axis is None else a.shape[axis],
        np.copy: lambda a: Tracer(a.tracing, a.value),
        np.broadcast_to: lambda array, shape: array._broadcast(shape),
        np.matrix_transpose: lambda x: x.mT,
        np.reshape: lambda a, shape, order="C": a.reshape(shape, order=order),
        np.pad: lambda array, *args, **kwargs: array._new(assembly.pad, *args, **kwargs),
        np.fliplr: lambda m: m[:, ::-1],
        np.flipud: lambda m: m[::-1],
    }
)


def along(axis: int, index: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * axis, index)


@traces(np.concatenate)
def _concatenate(arrays: Sequence[Any], axis: int | None = 0, *, dtype: Any = None) -> Tracer:
    arrays = traced(*arrays)
    for each in arrays:
        if dtype is not None and not np.can_cast(each.dtype, dtype, "same_kind"):
            raise refusal(f"{each.dtype} cannot be joined as {np.dtype(dtype)}; {instead_of('dtype')}")
    values = [(each.ravel() if axis is None else each).astype(dtype or each.dtype, copy=False).value for each in arrays]
    return Tracer(arrays[0].tracing, assembly.concatenate(values, axis or 0))


@traces(np.stack)
def _stack(arrays: Sequence[Any], axis: int = 0, *, dtype: Any = None) -> Tracer:
    arrays = traced(*arrays)
    if any(each.shape != arrays[0].shape for each in arrays):
        shapes = dict.fromkeys(each.shape for each in arrays)
        raise ValueError(f"all arrays to stack must have one shape, but they have {' and '.join(map(str, shapes))}")
    return _concatenate([np.expand_dims(each, axis) for each in arrays], axis, dtype=dtype)


@traces(np.hstack)
def _hstack(tup: Sequence[Any], *, dtype: Any = None) -> Tracer:
    arrays = [np.atleast_1d(each) for each in traced(*tup)]
    return _concatenate(arrays, min(arrays[0].ndim - 1, 1), dtype=dtype)


@traces(np.vstack)
def _vstack(tup: Sequence[Any], *, dtype: Any = None) -> Tracer:
    return _concatenate([np.atleast_2d(each) for each in traced(*tup)], dtype=dtype)


@traces(np.array_split)
def _array_split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Tracer]:
    axis = normalize_axis_index(axis, ary.ndim)
    size = ary.shape[axis]
    count = len(indices_or_sections) + 1 if np.ndim(indices_or_sections) else int(indices_or_sections)
    if not 0 < count <= MOST_ITEMS:
        raise ValueError(f"the number of pieces is {count}, but must be from 1 to {MOST_ITEMS}")
    if np.ndim(indices_or_sections):
        ends = [0, *map(operator.index, indices_or_sections), size]
    else:
        length, longer = divmod(size, count)
        ends = [piece * length + min(piece, longer) for piece in range(count + 1)]
    return [ary[along(axis, slice(start, end))] for start, end in itertools.pairwise(ends)]


@traces(np.split)
def _split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Tracer]:
    if not np.ndim(indices_or_sections) and ary.shape[normalize_axis_index(axis, ary.ndim)] % indices_or_sections:
        raise ValueError("array split does not result in an equal division")
    return _array_split(ary, indices_or_sections, axis)


@traces(np.flip)
def _flip(m: Array, axis: Any = None) -> Tracer:
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if each in axes else 1) for each in range(m.ndim))]


@traces(np.roll)
def _roll(a: Array, shift: Any, axis: Any = None) -> Tracer:
    if axis is None:
        return _roll(a.ravel(), shift, 0).reshape(a.shape)
    distances: Counter[int] = Counter()
    for distance, each in np.broadcast(shift, axis):
        distances[normalize_axis_index(int(each), a.ndim)] += int(distance)
    for each, distance in distances.items():
        cut = -distance % max(a.shape[each], 1)
        a = _concatenate([a[along(each, slice(cut, None))], a[along(each, slice(cut))]], each)
    return a.copy()


@traces(np.repeat, method="repeat")
def _repeat(a: Array, repeats: Any, axis: int | None = None) -> Tracer:
    if isinstance(repeats, Tracer):
        raise refusal(f"np.repeat cannot be traced with traced counts; {instead_of('mask')}")
    a = a.ravel() if axis is None or not a.ndim else a
    axis = normalize_axis_index(axis or 0, a.ndim)
    if np.size(repeats) != 1:
        return a.take(np.arange(a.shape[axis]).repeat(repeats), axis)
    np.empty(0).repeat(repeats)  # for NumPy's check of its type
    count = int(np.ravel(repeats)[0])
    spread = np.expand_dims(a, axis + 1)
    copies = np.broadcast_to(spread, resized(spread.shape, axis + 1, count))
    return copies.flatten().reshape(resized(a.shape, axis, a.shape[axis] * count)).copy()  # type: ignore[return-value]


@traces(np.tile)
def _tile(A: Array, reps: Any) -> Tracer:
    if type(reps) is list and Size in map(type, reps):
        counts = reps
    else:
        counts = np.ravel(reps).astype(int, casting="same_kind").tolist() if np.size(reps) else []
    pairs = list(itertools.zip_longest(counts[::-1], A.shape[::-1], fillvalue=1))[::-1]
    copies: Array = np.broadcast_to(
        A.reshape([n for _, size in pairs for n in (1, size)]), tuple(itertools.chain(*pairs))
    )
    return copies.reshape([count * size for count, size in pairs]).copy()


def _triangle(keeps: np.ufunc) -> Callable[..., Tracer]:
    def triangle(m: Array, k: int = 0) -> Any:
        rows, columns = m.shape[-2:] if m.ndim > 1 else m.shape * 2
        last = on_device(m.tracing, np.clip(np.arange(rows) + k, -1, columns).astype(np.int32)[:, None])
        return np.where(keeps(positions(m, columns, dtype=np.int32), last), m, np.zeros((), m.dtype))

    return triangle


FUNCTIONS.update({np.tril: _triangle(np.less_equal), np.triu: _triangle(np.greater_equal)})


@traces(np.diagonal, method="diagonal")
def _diagonal(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tracer:
    matrices = np.moveaxis(a, (axis1, axis2), (-2, -1))
    *stack, rows, columns = matrices.shape
    row, column = max(-offset, 0), max(offset, 0)
    first, length = row * columns + column, max(min(rows - row, columns - column), 0)
    diagonal: Array = matrices.reshape(*stack, rows * columns)[..., first :: columns + 1][..., :length]
    diagonal.is_read_only = True
    return diagonal


@traces(np.diag)
def _diag(v: Array, k: int = 0) -> Any:
    if v.ndim not in (1, 2):
        raise ValueError(f"np.diag takes a vector or a matrix, but v has shape {v.shape}")
    if v.ndim == 2:
        return _diagonal(v, k)
    square = np.where(positions(v, len(v), 1) == positions(v, len(v)), v, np.zeros((), v.dtype))
    return np.pad(square, [(max(-k, 0), max(k, 0)), (max(k, 0), max(-k, 0))]) if k else square
