"""Reductions, running sums and products, and softmax."""

import functools
import math
from collections.abc import Callable

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

import numkern as nk
from numkern.fusion.tracing.tracer import Tracer
from numkern.onnx.operators.table import (
    Array,
    Known,
    along,
    beside,
    define,
    ints,
    like,
    number,
    positions,
    wide,
)


def _extreme(x: Array, axes: tuple[int, ...], largest: bool) -> Array:
    if x.size:
        return (x.max if largest else x.min)(axes, keepdims=True)
    info = np.iinfo(x.dtype) if x.dtype.kind in "iu" else None
    lowest, highest = (info.min, info.max) if info else (False, True) if x.dtype == bool else (-np.inf, np.inf)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return beside(x, np.full(shape, lowest if largest else highest, x.dtype))


def _log_sum_exp(x: Array, axes: tuple[int, ...]) -> Array:
    peak = nk.stop_gradient(_extreme(x := wide(x), axes, True))
    peak = np.where(np.isfinite(peak), peak, 0)
    return np.log(np.exp(x - peak).sum(axes, keepdims=True)) + peak


def _sum(x: Array, axes: tuple[int, ...]) -> Array:
    return (x if isinstance(x, Tracer) or x.dtype.kind != "f" else wide(x)).sum(axes, keepdims=True)


def _mean(x: Array, axes: tuple[int, ...]) -> Array:
    if x.dtype.kind == "f":
        return x.mean(axes, keepdims=True) if x.size else _sum(x, axes) * np.nan
    # Quotients and remainders are summed apart, so that integers neither overflow nor lose digits.
    count = max(math.prod(x.shape[axis] for axis in axes), 1)
    x = x.astype(np.int64 if x.dtype.kind == "i" else np.uint64)
    remainders = _sum(x % count, axes)
    below = _sum(x // count, axes) + remainders // count
    return below + like((below < 0) & (remainders % count != 0), below)


def _square(x: Array) -> Array:
    return np.square(wide(x) if x.dtype.kind == "f" else x)


REDUCTIONS: dict[str, Callable[[Array, tuple[int, ...]], Array]] = {
    "ReduceSum": _sum,
    "ReduceMean": _mean,
    "ReduceProd": lambda x, axes: x.prod(axes, keepdims=True),
    "ReduceMax": lambda x, axes: _extreme(x, axes, True),
    "ReduceMin": lambda x, axes: _extreme(x, axes, False),
    "ReduceL1": lambda x, axes: _sum(abs(x), axes),
    "ReduceL2": lambda x, axes: root(_sum(np.square(wide(x)), axes)),
    "ReduceSumSquare": lambda x, axes: _sum(_square(x), axes),
    "ReduceLogSum": lambda x, axes: np.log(_sum(wide(x), axes)),
    "ReduceLogSumExp": _log_sum_exp,
}


def root(squares: Array) -> Array:
    """With a gradient of 0 at 0."""
    return np.sqrt(np.where(squares == 0, 0, squares))


def reduced(
    reduce: Callable[..., Array], x: Array, axes: Known = None, *, keepdims: int, noop_with_empty_axes: int = 0
) -> Array:
    given = [] if axes is None else ints(axes)
    chosen = tuple(
        {normalize_axis_index(axis, x.ndim) for axis in given or range(0 if noop_with_empty_axes else x.ndim)}
    )
    y = like(reduce(x, chosen), x)
    return y if keepdims else y.squeeze(chosen)


def _located(method: str, x: Array, *, axis: int, keepdims: int, select_last_index: int = 0) -> Array:
    found = getattr(np.flip(x, axis) if select_last_index else x, method)(axis, keepdims=bool(keepdims))
    return x.shape[axis] - 1 - found if select_last_index else found


def _running_products(x: Array, axis: int) -> Array:
    """Each round doubles the stretch that an element covers."""
    for distance in (2**i for i in range(max(x.shape[axis] - 1, 0).bit_length())):
        x = x * _delayed(x, axis, distance, 1)
    return x


def _delayed(x: Array, axis: int, distance: int, first: int) -> Array:
    widths = [(distance * (each == axis), 0) for each in range(x.ndim)]
    return np.pad(x, widths, constant_values=first)[along(axis, slice(x.shape[axis]))]


def _running(identity: int, x: Array, axis: Known, *, exclusive: int, reverse: int) -> Array:
    axis = normalize_axis_index(number(axis), x.ndim)
    y = np.flip(x, axis) if reverse else x
    y = _delayed(y, axis, 1, identity) if exclusive else y
    y = _running_products(y, axis) if identity else y.cumsum(axis)
    return like(np.flip(y, axis) if reverse else y, x)


def _hardmax(x: Array, axis: int) -> Array:
    axis = normalize_axis_index(axis, x.ndim)
    if not x.size:
        return x
    return like(x.argmax(axis, keepdims=True) == positions(x, x.shape[axis], x.ndim - 1 - axis), x)


def normalised(function: Callable[[Array, int], Array], x: Array, *, axis: int, opset: int) -> Array:
    """Before opset 13, over all the axes from that one on."""
    axis = normalize_axis_index(axis, x.ndim)
    if opset >= 13 or axis == x.ndim - 1:
        return function(x, axis)
    return function(x.reshape(*x.shape[:axis], math.prod(x.shape[axis:])), axis).reshape(x.shape)


define(**{name: functools.partial(reduced, each) for name, each in REDUCTIONS.items()})
define(
    ArgMax=functools.partial(_located, "argmax"),
    ArgMin=functools.partial(_located, "argmin"),
    CumSum=functools.partial(_running, 0),
    CumProd=functools.partial(_running, 1),
    Softmax=functools.partial(normalised, nk.softmax),
    LogSoftmax=functools.partial(normalised, nk.log_softmax),
    Hardmax=functools.partial(normalised, _hardmax),
)
