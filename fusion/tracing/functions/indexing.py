"""Indexing by arrays, assignment to parts, and sorting."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from numkern.dispatch.fused.library import ARGSORT, LAST_POSITIONS, LibrarySettings
from numkern.dispatch.ops.rules import broadcast_shapes, check_choice
from numkern.fusion.graph import indexing, operations, views
from numkern.fusion.graph.nodes import Shape, refusal
from numkern.fusion.graph.operations import Varying
from numkern.fusion.tracing.advice import instead_of
from numkern.fusion.tracing.filled import Filled
from numkern.fusion.tracing.functions.table import Array, positions, traces
from numkern.fusion.tracing.tracer import (
    Tracer,
    computed,
    indices_of,
    overwritten,
    trace_among,
    traced,
    value_of,
    writable,
)


@traces(np.take, method="take")
def take(a: Any, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Tracer:
    trace = trace_among(a, indices)
    x, chosen = traced(a, Tracer(trace, indices_of(trace, indices)))
    check_choice("mode", mode, ("raise", "wrap", "clip"))
    if mode != "raise" and chosen.dtype.kind in "iu":
        size, chosen = x.size if axis is None else x.shape[axis], chosen.astype(np.int64)
        chosen = chosen % size if mode == "wrap" else np.clip(chosen, 0, size - 1)
    return computed(trace, indexing.take(x.value, chosen.value, axis))


@traces(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Tracer:
    trace = trace_among(arr, indices)
    return Tracer(trace, indexing.take_along_axis(value_of(trace, arr), indices_of(trace, indices), axis))


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tracer) and item.dtype == bool


def _with_arrays(x: Array, items: Sequence[Any]) -> list[Any]:
    """Each item that is no slice, None or ellipsis becomes traced integers. A known mask gives some for each axis."""
    items = [each.values() if isinstance(each, Filled) else each for each in items]
    masks = {i: np.asarray(each) for i, each in enumerate(items) if _is_known_mask(each)}
    if any(map(_is_mask, items)):
        raise refusal(f"indexing by a traced mask cannot be traced; {instead_of('mask')}")
    stand_ins = (masks.get(i, each if _is_whole(each) else slice(0)) for i, each in enumerate(items))
    np.broadcast_to(False, x.shape)[tuple(stand_ins)]  # for NumPy's checks of their number and of the masks' shapes
    found: list[Any] = []
    for i, item in enumerate(items):
        if i in masks and not masks[i].ndim:
            raise refusal("indexing by True or False cannot be traced; use None, or a slice")
        arrays = masks[i].nonzero() if i in masks else [item]
        found += [each if _is_whole(each) else Tracer(x.tracing, indices_of(x.tracing, each)) for each in arrays]
    return found


def _is_whole(item: Any) -> bool:
    return item is None or item is ... or isinstance(item, slice)


def _is_known_mask(item: Any) -> bool:
    is_plain = isinstance(item, bool | np.bool_ | np.ndarray) or (
        isinstance(item, list) and not any(isinstance(each, Tracer) for each in item)
    )
    return is_plain and np.asarray(item).dtype == bool


@traces(method="__getitem__")
def _indexed(x: Array, key: Sequence[Any]) -> Array:
    """NumPy's advanced indexing, as one look-up in the indexed axes joined together."""
    items = _with_arrays(x, key)
    places = [place for place, item in enumerate(items) if isinstance(item, Tracer)]
    x = x[tuple(slice(None) if isinstance(item, Tracer) else item for item in items)]
    gap = next((place for place, item in enumerate(items) if item is ...), len(items))
    axes, arrays = (
        [place + (x.ndim - len(items)) * (place > gap) for place in places],
        [items[place] for place in places],
    )
    first = axes[0] if places[-1] - places[0] < len(places) else 0  # indices that stand apart give the first axes
    sizes, x = [x.shape[axis] for axis in axes], np.moveaxis(x, axes, range(first, first + len(axes)))
    if len(arrays) == 1:
        return take(x, arrays[0], first)
    try:
        broadcast_shapes(*(array.shape for array in arrays))
    except ValueError as error:
        raise IndexError(f"as indices, {error}") from None
    flat: Array = 0
    for size, array in zip(sizes, arrays, strict=True):
        flat = flat * size + take(positions(x, size), array)  # which checks each against its own axis
    return take(x.reshape(*x.shape[:first], math.prod(sizes), *x.shape[first + len(axes) :]), flat, first)


def _fitted(values: Any, x: Array, shape: Shape) -> Array:
    """Converted and broadcast as an assignment would."""
    if isinstance(values, list | tuple) and values:
        values = np.stack([_fitted(each, x, np.shape(each)) for each in values])
    elif type(values) in (bool, int, float, complex):
        (converted := np.empty((), x.dtype))[...] = values
        values = converted
    elif values.__class__ in (int, float) and isinstance(values, Varying):  # one that does not fit is refused too
        values = Tracer(x.tracing, values.as_value(x.dtype))
    values = traced(x, values)[1].astype(x.dtype, copy=False)
    extra = max(values.ndim - len(shape), 0)
    has_spare_axes = extra and all(size == 1 for size in values.shape[:extra])
    return np.broadcast_to(values.reshape(values.shape[extra:]) if has_spare_axes else values, shape)


@traces(method="__setitem__")
def _assign(x: Array, key: Sequence[Any], values: Any) -> None:
    if all(map(views.is_basic, key)):
        part = x[(*key, ...) if ... not in key else tuple(key)]
        if not (isinstance(values, Tracer) and values.is_view_like(part)):  # as after `x[key] += …`
            overwritten(part, _fitted(values, x, part.shape).value)
    elif len(key) == 1 and _is_mask(mask := key[0]):
        if mask.shape != x.shape[: mask.ndim]:
            raise IndexError(f"a mask of shape {mask.shape} does not match an array of shape {x.shape}")
        rest = x.shape[mask.ndim :]
        if np.ndim(values) > len(rest) and np.shape(values)[-len(rest) - 1] != 1:
            raise refusal("through a traced mask, only one value can be assigned; use np.where(mask, values, x)")
        chosen: Array = np.where(mask.reshape(mask.shape + (1,) * len(rest)), _fitted(values, x, rest), x)
        overwritten(x, chosen.value)
    elif (places := _indexed(positions(x, x.size).reshape(x.shape), key)).size:
        # Of repeated indices the last counts, so each element looks up the value that ends in it.
        settings = LibrarySettings((x.size,), np.dtype(np.int32 if places.size < 2**31 else np.int64))
        sources = Tracer(x.tracing, operations.call(LAST_POSITIONS, [places.ravel().value], settings).result).reshape(
            x.shape
        )
        chosen = np.where(sources >= 0, take(_fitted(values, x, places.shape), sources), x)
        overwritten(x, chosen.value)


@traces(np.argsort, method="argsort")
def _argsort(a: Array, axis: int | None = -1, kind: Any = None, order: None = None, *, stable: Any = None) -> Tracer:
    """It is always stable."""
    a, axis = (a.ravel(), 0) if axis is None or not a.ndim else (a, normalize_axis_index(axis, a.ndim))
    return Tracer(
        a.tracing, operations.call(ARGSORT, [a.value], LibrarySettings(a.shape, np.dtype(np.intp), axis)).result
    )


@traces(np.sort)
def _sort(a: Array, axis: int | None = -1, kind: Any = None, order: None = None, *, stable: Any = None) -> Tracer:
    return Tracer(a.tracing, indexing.take_along_axis(a.value, _argsort(a, axis).value, axis, checked=False))


@traces(method="sort")
def _sort_in_place(a: Array, axis: int = -1, kind: Any = None, order: None = None, *, stable: Any = None) -> None:
    overwritten(writable(a.tracing, a), _sort(a, axis).value)


@traces(method="fill")
def _fill(a: Array, value: Any) -> None:
    a[...] = value
