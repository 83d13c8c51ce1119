"""Gathers, scatters, sorting, and what finds elements by their values."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from numkern.dispatch.fused.indexing import SCATTER_ADD, ScatterSettings
from numkern.dispatch.fused.library import LAST_POSITIONS, LibrarySettings
from numkern.dispatch.ops.rules import resized
from numkern.fusion.gradients.rules import apply
from numkern.fusion.tracing.tracer import Tracer
from numkern.kernels.core.devices import CPU
from numkern.onnx.limits import checked_shape
from numkern.onnx.operators.table import Array, Indices, Known, along, beside, like, number, operator, positions, wide


def checked_indices(indices: Array, size: int) -> Array:
    """From 0 up. One out of range raises."""
    return positions(indices, size).take(indices)


def _columns(indices: Array) -> tuple[list[Array], Array]:
    """Returns the indices for each axis, and zeros of their shape."""
    zeros = np.broadcast_to(beside(indices, 0), indices.shape[:-1])
    return [indices[..., i] for i in range(indices.shape[-1])], zeros


def _flat(indices: Sequence[Array], sizes: Sequence[int], flat: Array = 0) -> Array:
    for each, size in zip(indices, sizes, strict=True):
        flat = flat * size + checked_indices(each, size)
    return flat


def _grid(indices: Array, count: int) -> list[Array]:
    """The positions along its first axes."""
    return [positions(indices, size, indices.ndim - 1 - axis) for axis, size in enumerate(indices.shape[:count])]


@operator("Gather")
def _gather(x: Array, indices: Indices, *, axis: int) -> Array:
    axis = normalize_axis_index(axis, x.ndim)
    checked_shape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)
    if isinstance(indices, Tracer) and not indices.ndim and (index := indices.constant) is not None:
        return x[(*along(axis, index), ...)]
    return x.take(indices, axis)


@operator("GatherElements")
def _gather_elements(x: Array, indices: Indices, *, axis: int) -> Array:
    axis = normalize_axis_index(axis, x.ndim)
    if indices.ndim != x.ndim or any(a > b for a, b in zip(resized(indices.shape, axis, 0), x.shape, strict=True)):
        raise ValueError(f"indices has shape {indices.shape}, which does not fit in {x.shape}")
    return np.take_along_axis(
        x[tuple(slice(None if i == axis else n) for i, n in enumerate(indices.shape))], indices, axis
    )


@operator("GatherND")
def _gather_nd(x: Array, indices: Indices, *, batch_dims: int = 0) -> Array:
    (columns, zeros), depth = _columns(indices), batch_dims + indices.shape[-1]
    flat = _flat([*_grid(zeros, batch_dims), *columns], x.shape[:depth], 0 if columns else zeros)
    return x.reshape(math.prod(x.shape[:depth]), *x.shape[depth:]).take(flat, 0)


def scattered(rows: Array, flat: Array, updates: Array, reduction: str = "none") -> Array:
    """`rows[flat] = updates`, of which the last counts; or their sum."""
    updates, flat = updates.reshape(flat.size, *rows.shape[1:]), flat.ravel()
    if not flat.size:
        return rows
    if not isinstance(rows, Tracer):
        rows = rows.copy()
        if reduction == "add":
            np.add.at(rows, flat, updates)
        else:
            rows[flat] = updates
        return rows
    column = (-1, *[1] * (rows.ndim - 1))
    if reduction == "add":
        terms = updates if updates.dtype.kind in "iu" else wide(updates)
        return like(rows + apply(SCATTER_ADD, (terms, flat.reshape(column)), ScatterSettings(0, rows.shape[0])), rows)
    # A GPU has atomic maxima of int32, and the CPU's kernel takes int64.
    dtype = np.dtype(np.int64 if rows.tracing.device is CPU else np.int32)
    sources = apply(LAST_POSITIONS, [flat], LibrarySettings((rows.shape[0],), dtype))
    return np.where(sources.reshape(column) >= 0, updates.take(sources, 0), rows)


def _is_rare(attributes: Mapping[str, Any]) -> bool:
    return attributes.get("reduction", "none") not in ("none", "add")


@operator("Scatter", "ScatterElements", declines=_is_rare)
def _scatter_elements(x: Array, indices: Indices, updates: Array, *, axis: int, reduction: str = "none") -> Array:
    places = _grid(indices, indices.ndim)
    places[normalize_axis_index(axis, x.ndim)] = indices
    return scattered(x.ravel(), _flat(places, x.shape), updates, reduction).reshape(x.shape)


@operator("ScatterND", declines=_is_rare)
def _scatter_nd(x: Array, indices: Indices, updates: Array, *, reduction: str = "none") -> Array:
    depth = indices.shape[-1]
    columns, zeros = _columns(indices)
    flat = _flat(columns, x.shape[:depth], 0 if columns else zeros)
    return scattered(x.reshape(math.prod(x.shape[:depth]), *x.shape[depth:]), flat, updates, reduction).reshape(x.shape)


@operator("TensorScatter")
def _tensor_scatter(cache: Array, update: Array, starts: Indices = None, *, axis: int, mode: str) -> Array:
    rows, update = (np.moveaxis(each, axis, 1) for each in (cache, update))
    batch, room = rows.shape[:2]
    places = positions(rows, update.shape[1]) + (0 if starts is None else starts[:, None])
    flat = _flat([positions(rows, batch, 1), places % room if mode == "circular" else places], (batch, room))
    return np.moveaxis(
        scattered(rows.reshape(batch * room, *rows.shape[2:]), flat, update).reshape(rows.shape), 1, axis
    )


@operator("OneHot")
def _one_hot(indices: Array, depth: Known, values: Array, *, axis: int) -> Array:
    depth, axis = int(number(depth)), normalize_axis_index(axis, indices.ndim + 1)
    checked_shape((*indices.shape, depth))
    chosen = np.expand_dims(indices.astype(np.int64), axis)
    is_on = np.where(chosen < 0, chosen + depth, chosen) == positions(indices, depth, indices.ndim - axis)
    return np.where(is_on, values[1], values[0])


@operator("ReverseSequence")
def _reverse_sequence(x: Array, lengths: Indices, *, batch_axis: int, time_axis: int) -> Array:
    steps = positions(x, x.shape[time_axis], x.ndim - 1 - time_axis)
    lengths = lengths.reshape(-1, *[1] * (x.ndim - 1 - batch_axis))
    sources = np.where(steps < lengths, lengths - 1 - steps, steps)
    return np.take_along_axis(x, sources.reshape((1,) * (x.ndim - sources.ndim) + sources.shape), time_axis)


@operator("TopK")
def _top_k(x: Array, k: Known, *, axis: int, largest: int = 1, sorted: int = 1) -> tuple[Array, Array]:
    """Of equal values the first comes first."""
    axis, k = normalize_axis_index(axis, x.ndim), number(k)
    if not 0 <= k <= x.shape[axis]:
        raise ValueError(f"k is {k}, but axis {axis} has {x.shape[axis]} elements")
    order = np.argsort(np.flip(x, axis) if largest else x, axis, kind="stable")
    order = (np.flip(order, axis) if largest else order)[along(axis, slice(k))]
    order = x.shape[axis] - 1 - order if largest else order
    return np.take_along_axis(x, order, axis), order


@operator("NonZero", is_eager=True)
def _non_zero(x: Known) -> Array:
    return np.argwhere(np.atleast_1d(x)).T


@operator("Compress", is_eager=True)
def _compress(x: Array, condition: Known, *, axis: int | None = None) -> Array:
    return x.take(beside(x, np.flatnonzero(condition)), axis)


@operator("Unique", is_eager=True)
def _unique(x: Known, *, sorted: int, axis: int | None = None) -> tuple[Array, ...]:
    values, firsts, inverse, counts = np.unique(x, True, True, True, axis)
    order = np.arange(len(firsts)) if sorted else np.argsort(firsts)
    return values.take(order, axis), firsts[order], np.argsort(order)[inverse.ravel()], counts[order]
