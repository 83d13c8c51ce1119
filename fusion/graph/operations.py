"""Makes the nodes that compute something, with the shapes and dtypes that NumPy and the ops' rules give."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from numkern.dispatch.fused.reductions import MAX, MEAN, MIN, SUM, ReduceSettings
from numkern.dispatch.ops.gemm import GEMM, GemmSettings
from numkern.dispatch.ops.rules import broadcast_shapes
from numkern.dispatch.planning import outcome_of
from numkern.dispatch.registry import Op
from numkern.fusion.graph import views
from numkern.fusion.graph.guessing import guessed_types, is_guessing
from numkern.fusion.graph.nodes import Node, Type, Value, constant, refusal
from numkern.kernels.core.specs import Spec, working_dtype

_REMEMBERED = 4096
_FITS_ANY_FLOAT = 60_000
_COMPARISONS = (np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal)


@dataclass(frozen=True, eq=False)
class Function:
    """A pointwise function. Its node's settings are the dtypes of `Instruction`."""

    name: str


function_named = functools.cache(Function)


@dataclass(frozen=True)
class Weak:
    """A traced Python number, which takes the precision of the arrays beside it."""

    value: Value


class Varying:
    """A number of the type `__class__` that is new in each call."""

    def as_value(self, dtype: np.dtype | None = None) -> Value:
        raise NotImplementedError


Operand = Value | Weak | Varying | complex


@functools.lru_cache(_REMEMBERED)
def _result_types(op: Op, types: tuple[Type | None, ...], settings: Any) -> tuple[Type | None, ...]:
    specs = [each and Spec.dense(*each) for each in types]
    return tuple(spec and Type(spec.shape, spec.dtype) for spec in outcome_of(op, [*specs, None], settings).results)


def call(op: Op, inputs: Sequence[Value | None], settings: Any) -> Node:
    given = tuple([value and value.type for value in inputs])
    try:
        types = _result_types(op, given, settings)
    except ValueError:
        if not is_guessing.get():
            raise
        types = guessed_types(lambda others: _result_types(op, others, settings), given, settings)
    return Node(op, inputs, settings, types)


_broadcast = functools.lru_cache(_REMEMBERED)(broadcast_shapes)


def pointwise(name: str, operands: Sequence[Operand], dtypes: Sequence[np.dtype]) -> Value:
    """The last of the dtypes is the result's."""
    inputs = [_as_value(operand, dtype) for operand, dtype in zip(operands, dtypes, strict=False)]
    shapes = [value.shape for value in inputs]
    try:
        shape = _broadcast(*shapes)
    except ValueError:
        if not is_guessing.get():
            raise
        shape = max(reversed(shapes), key=len)
    return Node(function_named(name), inputs, tuple(dtypes), (Type(shape, dtypes[-1]),)).result


def _as_value(operand: Operand, dtype: np.dtype) -> Value:
    if isinstance(operand, Value):
        return operand
    if isinstance(operand, Weak):
        return operand.value
    if isinstance(operand, Varying):
        return operand.as_value(dtype)
    if not isinstance(operand, complex) and abs(operand) < _FITS_ANY_FLOAT:  # which saves setting NumPy's error state
        return constant(np.asarray(operand, dtype))
    with np.errstate(over="ignore"):
        return constant(np.asarray(operand, dtype))


def _kind_of(operand: Operand) -> Any:
    """A dtype, or the type of a Python number."""
    if isinstance(operand, Value):
        return operand.dtype
    if isinstance(operand, Weak):
        return complex if operand.value.dtype.kind == "c" else float
    return np.dtype(bool) if operand.__class__ is bool else operand.__class__


def common_dtype(*operands: Operand) -> np.dtype:
    kinds = map(_kind_of, operands)
    return np.result_type(*(kind if isinstance(kind, np.dtype) else kind() for kind in kinds)).newbyteorder("=")


def ufunc(function: np.ufunc, *operands: Operand) -> Value:
    if function is np.matmul:
        return matmul(*(_as_value(operand, common_dtype(operand)) for operand in operands))
    if function.nout != 1 or function.signature or getattr(np, function.__name__, None) is not function:
        raise refusal(f"the ufunc {function.__name__} cannot be traced; write it with others, or use nk.define_op")
    if function in _COMPARISONS:
        operands = (_comparable(*operands), _comparable(*operands[::-1]))
    return pointwise(function.__name__, operands, function.resolve_dtypes((*map(_kind_of, operands), None)))


def power_shortcut(dtype: np.dtype, exponent: Any) -> np.ufunc | None:
    """For real arrays `small_powers` gives the same values, after a user's rewrites have seen the power."""
    if type(exponent) not in (int, float) or dtype.kind not in "bc":
        return None
    shortcuts = {(int, 2): np.square} | ({(int, -1): np.reciprocal, (float, 0.5): np.sqrt} if dtype.kind == "c" else {})
    return shortcuts.get((type(exponent), exponent))


def _comparable(operand: Operand, other: Operand) -> Operand:
    """An int beyond the range of an integer array compares as an infinity does."""
    if type(operand) is int and isinstance(other, Value) and other.dtype.kind in "iu":
        info = np.iinfo(other.dtype)
        return math.inf if operand > info.max else -math.inf if operand < info.min else operand
    return operand


def where(condition: Operand, a: Operand, b: Operand) -> Value:
    dtype = common_dtype(a, b)
    with np.errstate(over="ignore"):  # an int that does not fit wraps or raises, as this version of NumPy sees fit
        a, b = (constant(np.where(True, x, np.zeros((), dtype))) if type(x) is int else x for x in (a, b))
    return pointwise("where", (condition, a, b), (np.dtype(bool), dtype, dtype, dtype))


def clip(x: Value, low: Operand | None, high: Operand | None) -> Value:
    """By `where`, so that the whole gradient passes at a bound."""
    if x.dtype.kind in "iu":  # a bound beyond the dtype's range does nothing
        low = None if low is not None and type(low) is int and low <= np.iinfo(x.dtype).min else low
        high = None if high is not None and type(high) is int and high >= np.iinfo(x.dtype).max else high
    x = astype(x, common_dtype(x, *(bound for bound in (low, high) if bound is not None)))
    for given, beyond in ((low, np.less), (high, np.greater)):
        if given is not None:
            bound = astype(_as_value(given, x.dtype), x.dtype)
            number = given if isinstance(given, Varying) else bound.number
            replaces = ufunc(beyond, x, bound)
            if x.dtype.kind in "fc" and (number is None or number != number):
                replaces = ufunc(np.logical_or, replaces, ufunc(np.not_equal, bound, bound))
            x = where(replaces, bound, x)
    return x


def astype(x: Value, dtype: Any) -> Value:
    dtype = np.dtype(dtype)
    if dtype.kind not in "biufc":
        raise refusal(f"a traced array holds numbers, so it cannot become {dtype}")
    dtype = dtype.newbyteorder("=")
    return x if dtype == x.dtype else pointwise("astype", [x], (dtype, dtype))


def cast(x: Value, dtype: Any) -> Value:
    """The user's own `astype`. It rounds float16 too, which a chain would otherwise hold in float32."""
    y = astype(x, dtype)
    return pointwise("astype", [x], (y.dtype, y.dtype)) if y == x and y.dtype == np.float16 else y


def matmul(a: Value, b: Value) -> Value:
    if a.dtype.kind not in "fc" and b.dtype.kind not in "fc":
        raise refusal(f"@ of {a.dtype} and {b.dtype} cannot be traced; convert one of them to a floating dtype")
    return call(GEMM, (a, b, None), GemmSettings(None, 1, 0)).result


@functools.cache
def _reduced_dtype(op: Op, dtype: np.dtype) -> np.dtype:
    return getattr(np.ones(1, dtype), op.name)().dtype


def reduced(op: Op, x: Value, axis: Any = None, dtype: Any = None, out: None = None, keepdims: bool = False) -> Value:
    """`sum`, `mean`, `max` or `min`, with NumPy's arguments."""
    if out is not None:
        raise refusal(f"a traced {op.name} takes no out; use what it returns")
    rank = len(x.shape)
    axes = tuple(range(rank) if axis is None else sorted(np.lib.array_utils.normalize_axis_tuple(axis, rank)))
    x, dtype = (x, _reduced_dtype(op, x.dtype)) if dtype is None else (astype(x, dtype), np.dtype(dtype))
    if op in (MAX, MIN) and 0 in (x.shape[axis] for axis in axes):
        raise ValueError(f"the {op.name} of an array of shape {x.shape} over the axes {axes} has no value")
    if op is MEAN and dtype.kind in "biu":  # the sum wraps before it is divided
        y = astype(ufunc(np.divide, total(x, axes, dtype), math.prod(x.shape[axis] for axis in axes)), dtype)
    else:
        y = call(op, [x], ReduceSettings(axes, dtype)).result if axes else astype(x, dtype)
    return views.reshape(y, [1 if axis in axes else size for axis, size in enumerate(x.shape)]) if keepdims else y


total, mean = functools.partial(reduced, SUM), functools.partial(reduced, MEAN)


def variance(
    x: Value, axis: Any = None, dtype: Any = None, out: None = None, ddof: float = 0, keepdims: bool = False
) -> Value:
    """About the mean, as NumPy takes it."""
    dtype = np.ones(1, x.dtype).var(dtype=dtype).dtype
    x = astype(x, np.promote_types(working_dtype(dtype), x.dtype if x.dtype.kind == "c" else dtype))
    centred = ufunc(np.subtract, x, mean(x, axis, keepdims=True))
    squares = ufunc(np.square, ufunc(np.absolute, centred) if x.dtype.kind == "c" else centred)
    if not ddof:
        return astype(mean(squares, axis, None, out, keepdims), dtype)
    summed = total(squares, axis, None, out, keepdims)
    count = math.prod(x.shape) // max(math.prod(summed.shape), 1)
    return astype(ufunc(np.divide, summed, max(count - float(ddof), 0)), dtype)
