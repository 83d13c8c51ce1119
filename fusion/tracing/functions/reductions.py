"""Reductions, and the methods of ufuncs."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from numkern.dispatch.fused.library import ARGMAX, ARGMIN, PROD, LibrarySettings
from numkern.dispatch.fused.reductions import MAX, MIN
from numkern.dispatch.ops.linalg import SVD, SvdSettings
from numkern.dispatch.registry import Op
from numkern.fusion.graph import indexing, operations, views
from numkern.fusion.graph.nodes import Shape, constant, refusal
from numkern.fusion.tracing.advice import instead_of
from numkern.fusion.tracing.functions.table import Array, traces
from numkern.fusion.tracing.tracer import (
    Tracer,
    computed,
    traced,
)

# Any order of their operands gives the same result, so a reduction may pair them.
_PAIRING = (
    np.fmax,
    np.fmin,
    np.hypot,
    np.logaddexp,
    np.logaddexp2,
    np.logical_xor,
    np.bitwise_and,
    np.bitwise_or,
    np.bitwise_xor,
)
_SCANNING = (np.maximum, np.minimum, np.logical_and, np.logical_or, *_PAIRING)
_MOST_UNPAIRED = 256  # rows that an accumulation takes one by one, although it could pair them
_MOST_ROWS = 1 << 20  # that are taken one by one


def _unless_scalar(a: Array, axis: Any) -> Any:
    """NumPy's ufuncs reduce an array without axes along axis 0 or -1."""
    return None if not a.ndim and isinstance(axis, int | np.integer) and axis in (0, -1) else axis


def _axes(a: Array, axis: Any) -> tuple[int, ...]:
    return tuple(range(a.ndim) if axis is None else sorted(normalize_axis_tuple(axis, a.ndim)))


def _reduced_shape(a: Array, axes: Sequence[int], keepdims: bool) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(a.shape) if keepdims or axis not in axes)


def _no_out(out: None) -> None:
    if out is not None:
        raise refusal(f"a traced reduction takes no out; {instead_of('out')}")


@traces(np.sum, method="sum")
def _sum(a: Array, axis: Any = None, dtype: Any = None, out: None = None, keepdims: bool = False) -> Array:
    return computed(a.tracing, operations.total(a.value, _unless_scalar(a, axis), dtype, out, keepdims))


@traces(np.mean, method="mean")
def _mean(a: Array, axis: Any = None, dtype: Any = None, out: None = None, keepdims: bool = False) -> Array:
    return computed(a.tracing, operations.mean(a.value, axis, dtype, out, keepdims))


@traces(np.max, np.amax, method="max")
def _max(a: Array, axis: Any = None, out: None = None, keepdims: bool = False) -> Array:
    return computed(a.tracing, operations.reduced(MAX, a.value, _unless_scalar(a, axis), None, out, keepdims))


@traces(np.min, np.amin, method="min")
def _min(a: Array, axis: Any = None, out: None = None, keepdims: bool = False) -> Array:
    return computed(a.tracing, operations.reduced(MIN, a.value, _unless_scalar(a, axis), None, out, keepdims))


@traces(np.var, method="var")
def _var(
    a: Array, axis: Any = None, dtype: Any = None, out: None = None, ddof: float = 0, keepdims: bool = False
) -> Array:
    return computed(a.tracing, operations.variance(a.value, axis, dtype, out, ddof, keepdims))


def _root(squares: Array, degree: float = 2) -> Array:
    """Its infinite slope at 0 is kept from what comes before, whose gradient is then 0."""
    squares = np.where(squares == 0, 0, squares)
    return np.sqrt(squares) if degree == 2 else np.power(squares, 1 / degree)


@traces(np.std, method="std")
def _std(
    a: Array, axis: Any = None, dtype: Any = None, out: None = None, ddof: float = 0, keepdims: bool = False
) -> Array:
    return _root(_var(a, axis, dtype, out, ddof, keepdims))


@traces(np.prod, method="prod")
def _prod(a: Array, axis: Any = None, dtype: Any = None, out: None = None, keepdims: bool = False) -> Array:
    _no_out(out)
    axes, dtype = _axes(a, _unless_scalar(a, axis)), np.ones(1, a.dtype).prod(dtype=dtype).dtype
    settings = LibrarySettings(_reduced_shape(a, axes, False), dtype, axes)
    product = operations.call(PROD, [operations.astype(a.value, dtype)], settings).result
    return computed(a.tracing, views.reshape(product, _reduced_shape(a, axes, keepdims)))


@traces(np.any, method="any")
def _any(a: Array, axis: Any = None, out: None = None, keepdims: bool = False) -> Array:
    """Counted in floats, which have vector code."""
    return _sum(a.astype(bool, copy=False), axis, np.float32, out, keepdims) > 0


@traces(np.all, method="all")
def _all(a: Array, axis: Any = None, out: None = None, keepdims: bool = False) -> Array:
    return _sum(np.logical_not(a), axis, np.float32, out, keepdims) == 0


@traces(np.count_nonzero)
def _count_nonzero(a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    return _sum(a.astype(bool, copy=False), axis, keepdims=keepdims)


def _locating(op: Op) -> None:
    @traces(getattr(np, op.name), method=op.name)
    def locate(a: Array, axis: int | None = None, out: None = None, *, keepdims: bool = False) -> Array:
        _no_out(out)
        axis = None if _unless_scalar(a, axis) is None else normalize_axis_index(axis or 0, a.ndim)
        if 0 in (a.shape[each] for each in _axes(a, axis)):
            raise ValueError(f"attempt to get {op.name} of an empty sequence")
        settings = LibrarySettings(_reduced_shape(a, _axes(a, axis), False), np.dtype(np.intp), axis)
        found = operations.call(op, [a.value], settings).result
        return computed(a.tracing, views.reshape(found, _reduced_shape(a, _axes(a, axis), keepdims)))


_locating(ARGMAX)
_locating(ARGMIN)


@traces(np.cumsum, method="cumsum")
def _cumsum(a: Array, axis: int | None = None, dtype: Any = None) -> Array:
    return Tracer(a.tracing, indexing.cumsum(a.value, axis, dtype))


def _vector_norm(sizes: Array, order: float, axes: tuple[int, ...]) -> Array:
    if order == math.inf:
        return sizes.max(axes, keepdims=True) if sizes.size else sizes.sum(axes, keepdims=True)
    if order == -math.inf:
        return sizes.min(axes, keepdims=True)
    if order in (0, 1):
        return (sizes if order else sizes != 0).sum(axes, sizes.dtype, keepdims=True)
    return _root((sizes * sizes if order == 2 else sizes**order).sum(axes, keepdims=True), order)


@traces(np.linalg.norm)
def _norm(x: Array, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Array:
    x, axes = (
        x if x.dtype.kind in "fc" else x.astype(float),
        normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim),
    )
    if len(axes) not in (1, 2) and (ord, axis) != (None, None):
        raise ValueError("Improper number of dimensions to norm.")
    if ord is None or (len(axes) == 2 and ord in ("f", "fro")):
        norm = _vector_norm(abs(x) if x.dtype.kind == "c" else x, 2, axes)
    elif len(axes) == 1 and not isinstance(ord, str):
        norm = _vector_norm(abs(x), ord, axes)
    elif len(axes) == 2 and ord in (1, -1, math.inf, -math.inf):
        summed, compared = axes if abs(ord) == 1 else axes[::-1]
        norm = _vector_norm(abs(x).sum(summed, keepdims=True), math.copysign(math.inf, ord), (compared,))
    elif len(axes) == 2 and ord in (2, -2, "nuc"):
        values = x.take_over(SVD, [np.moveaxis(x, axes, (-2, -1))], SvdSettings(False, False, False, "raise"), None)
        norm = _vector_norm(values, 1 if ord == "nuc" else math.copysign(math.inf, ord), (-1,))
    else:
        raise ValueError(f"Invalid norm order {ord!r} for {'vectors' if len(axes) == 1 else 'matrices'}")
    return computed(x.tracing, views.reshape(norm.value, _reduced_shape(x, axes, keepdims)))


_REDUCING: dict[np.ufunc, Callable[..., Array]] = {
    np.add: _sum,
    np.multiply: _prod,
    np.maximum: _max,
    np.minimum: _min,
    np.logical_and: _all,
    np.logical_or: _any,
}


def _one_by_one(function: np.ufunc, rows: Array) -> list[Array]:
    """Returns the result after each row. Each takes a step of its own."""
    if len(rows) > _MOST_ROWS:
        raise ValueError(f"a traced np.{function.__name__} goes along at most {_MOST_ROWS} elements, not {len(rows)}")
    return list(itertools.accumulate(rows, function))


def _folded(function: np.ufunc, rows: Array) -> Array:
    if function not in _PAIRING:
        return _one_by_one(function, rows)[-1]
    while len(rows) > 1:
        half = len(rows) // 2
        pairs = function(rows[:half], rows[half : 2 * half])
        rows = np.concatenate([pairs, rows[-1:]]) if len(rows) % 2 else pairs
    return rows[0]


@traces(method="ufunc.reduce")
def _reduce(function: np.ufunc, array: Array, axis: Any = 0, dtype: Any = None, keepdims: bool = False) -> Array:
    axes = _axes(array, _unless_scalar(array, axis))
    empty = 0 in (array.shape[each] for each in axes)
    # NumPy refuses here what it would refuse for the whole array, and gives the dtype or the identity.
    sample = function.reduce(np.ones([0 if empty else 1] * len(axes), array.dtype), None, dtype)
    if function in (np.add, np.multiply):
        return _REDUCING[function](array, axes, sample.dtype, keepdims=keepdims)
    array, shape = array.astype(sample.dtype, copy=False), _reduced_shape(array, axes, keepdims)
    if function in _REDUCING:
        return _REDUCING[function](array, axes, keepdims=keepdims)
    if empty:
        return computed(array.tracing, views.broadcast_to(constant(np.asarray(sample)), shape))
    rows = np.moveaxis(array, axes, range(len(axes)))
    rows = rows.reshape(math.prod(rows.shape[: len(axes)]), *shape)
    return computed(array.tracing, _folded(function, rows).value)


@traces(method="ufunc.accumulate")
def _accumulate(function: np.ufunc, array: Array, axis: int = 0, dtype: Any = None) -> Array:
    if function is np.add:
        return _cumsum(array, axis, dtype)
    array = array.astype(function.accumulate(np.ones(1, array.dtype), dtype=dtype).dtype)
    rows = np.moveaxis(array, axis, 0)
    if not array.size:
        return array
    if len(rows) <= _MOST_UNPAIRED or function not in _SCANNING:
        return np.stack(_one_by_one(function, rows), axis)
    done = 1  # each row has taken in this many
    while done < len(rows):
        rows = np.concatenate([rows[:done], function(rows[:-done], rows[done:])])
        done *= 2
    return np.moveaxis(rows, 0, axis).copy()


@traces(method="ufunc.outer")
def _outer(function: np.ufunc, a: Any, b: Any) -> Array:
    a, b = traced(a, b)
    return function(a.reshape(a.shape + (1,) * b.ndim), b)
