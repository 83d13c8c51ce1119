"""Functions of each element that are no ufuncs of NumPy's, and new arrays."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from numkern.dispatch.ops.pointwise import ACTIVATION, NoSettings
from numkern.dispatch.ops.rules import resized
from numkern.fusion.graph import operations
from numkern.fusion.graph.nodes import refusal
from numkern.fusion.tracing.advice import instead_of
from numkern.fusion.tracing.context import active
from numkern.fusion.tracing.filled import Filled
from numkern.fusion.tracing.functions.table import Array, traces
from numkern.fusion.tracing.tracer import (
    FUNCTIONS,
    Tracer,
    computed,
    operand_of,
    overwritten,
    trace_among,
    traced,
    value_of,
    writable,
)


@traces(np.where)
def _where(condition: Any, a: Any = None, b: Any = None) -> Tracer:
    if a is None and b is None:
        raise refusal(f"np.where of a condition alone cannot be traced; {instead_of('nonzero')}")
    trace = trace_among(condition, a, b)
    return Tracer(trace, operations.where(*(operand_of(trace, each) for each in (condition, a, b))))


@traces(np.clip, method="clip")
def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Tracer:
    bounds = min if a_min is None else a_min, max if a_max is None else a_max
    trace = trace_among(a, *bounds)
    low, high = (None if bound is None else operand_of(trace, bound) for bound in bounds)
    return computed(trace, operations.clip(value_of(trace, np.asarray(a) if type(a) is int else a), low, high))


@traces(np.round, np.around, method="round")
def _round(a: Array, decimals: int = 0) -> Array:
    if a.dtype.kind in "iu":
        return a.copy() if decimals >= 0 else _round(a.astype(float), decimals).astype(a.dtype)
    if a.dtype.kind == "c":
        return _round(a.real, decimals) + 1j * _round(a.imag, decimals)
    unit = 10.0 ** abs(decimals)
    if a.dtype == np.float16 and decimals:  # NumPy rounds to it after each step, where a chain would not
        return (
            np.rint((a * unit if decimals > 0 else a / unit).astype(a.dtype)) / unit ** np.sign(decimals).item()
        ).astype(a.dtype)
    return np.rint(a * unit) / unit if decimals > 0 else np.rint(a / unit) * unit if decimals else np.rint(a)


@traces(np.nan_to_num)
def _nan_to_num(x: Array, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Array:
    if x.dtype.kind == "c":
        y = _nan_to_num(x.real, True, nan, posinf, neginf) + 1j * _nan_to_num(x.imag, True, nan, posinf, neginf)
    elif x.dtype.kind == "f":
        most = float(np.finfo(x.dtype).max)
        y = np.where(x == math.inf, most if posinf is None else posinf, np.where(x != x, nan, x))
        y = np.where(x == -math.inf, -most if neginf is None else neginf, y).astype(x.dtype, copy=False)
    else:
        y = x.copy()
    return y if copy else overwritten(writable(x.tracing, x), y.value)


@traces(np.diff)
def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Array:
    if n < 0:
        raise ValueError(f"order must be non-negative but got {n}")
    if n == 0:
        return a
    axis, given = normalize_axis_index(axis, np.ndim(a)), [each for each in (prepend, a, append) if each is not None]
    if len(given) > 1:
        edge = resized(np.shape(a), axis, 1)
        a = np.concatenate([each if each.ndim else np.broadcast_to(each, edge) for each in traced(*given)], axis)
    if n >= a.shape[axis]:  # nothing will be left
        a, n = a[(*[slice(None)] * axis, slice(0))], 1
    for _ in range(n):
        later, earlier = (a[(*[slice(None)] * axis, part)] for part in (slice(1, None), slice(-1)))
        a = later != earlier if a.dtype == bool else later - earlier
    return a


@traces(method="ufunc.erf")
def _erf(function: np.ufunc, x: Array) -> Tracer:
    """SciPy's."""
    dtype = _real_dtype(function, x)
    return Tracer(x.tracing, operations.pointwise("erf", [x.value], (dtype, dtype)))


@traces(method="ufunc.expit")
def _expit(function: np.ufunc, x: Array) -> Tracer:
    return x.take_over(ACTIVATION["sigmoid"], [x.astype(_real_dtype(function, x), copy=False)], NoSettings(), None)


def _real_dtype(function: np.ufunc, x: Array) -> np.dtype:
    if x.dtype.kind == "c":
        raise refusal(f"{function.__name__} of complex values cannot be traced; make it a step with nk.define_op")
    return function(np.ones((), x.dtype)).dtype


def _filled(trace: Any, shape: Any, value: Any, dtype: Any) -> Any:
    if isinstance(value, Tracer):
        return value.astype(dtype or value.dtype)._broadcast(shape).copy()
    with trace.device.selected():
        return Filled(trace, trace.device.xp.full(shape, value, dtype))


@traces(np.full_like)
def _full_like(a: Array, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Any:
    return _filled(a.tracing, a.shape if shape is None else shape, fill_value, dtype or a.dtype)


@traces(np.full)
def _full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C", device: Any = None) -> Any:
    """With `like=` a traced array, as for the next few."""
    return _filled(active.get(), shape, fill_value, dtype)


def _define_filled(value: int, plain: Any, like: Any) -> None:
    FUNCTIONS[plain] = lambda shape, dtype=None, order="C", device=None: _full(shape, value, dtype or float)
    FUNCTIONS[like] = lambda a, dtype=None, *, shape=None: _full_like(a, value, dtype, shape=shape)


_define_filled(0, np.zeros, np.zeros_like)
_define_filled(0, np.empty, np.empty_like)
_define_filled(1, np.ones, np.ones_like)
