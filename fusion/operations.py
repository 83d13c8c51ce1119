"""Makes the nodes that compute something, with the shapes and dtypes that NumPy and the ops' rules give."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from numkern.dispatch.call import outcome_of
from numkern.dispatch.fused.numpy_ops import MEAN, PAD, PAD_MODES, SUM, PadSettings, ReduceSettings
from numkern.dispatch.ops.gemm import GEMM, GemmSettings
from numkern.dispatch.ops.rules import broadcast_shapes
from numkern.dispatch.registry import Op
from numkern.fusion import views
from numkern.fusion.nodes import Node, Type, Value, constant, refusal
from numkern.kernels.problems import Spec

_REMEMBERED = 4096


@dataclass(frozen=True, eq=False)
class Function:
    """A pointwise function. Its node's settings are the dtypes of `Instruction`."""

    name: str


function_named = functools.cache(Function)


@dataclass(frozen=True)
class Weak:
    """A traced Python number, which takes the precision of the arrays beside it."""

    value: Value


Operand = Value | Weak | complex


@functools.lru_cache(_REMEMBERED)
def _result_types(op: Op, types: tuple[Type | None, ...], settings: Any) -> tuple[Type | None, ...]:
    specs = [each and Spec.dense(*each) for each in types]
    return tuple(spec and Type(spec.shape, spec.dtype) for spec in outcome_of(op, [*specs, None], settings).results)


def call(op: Op, inputs: Sequence[Value | None], settings: Any) -> Node:
    return Node(op, inputs, settings, _result_types(op, tuple([value and value.type for value in inputs]), settings))


_broadcast = functools.lru_cache(_REMEMBERED)(broadcast_shapes)


def pointwise(name: str, operands: Sequence[Operand], dtypes: Sequence[np.dtype]) -> Value:
    """The last of the dtypes is the result's."""
    inputs = [_as_value(operand, dtype) for operand, dtype in zip(operands, dtypes, strict=False)]
    shape = _broadcast(*[value.shape for value in inputs])
    return Node(function_named(name), inputs, tuple(dtypes), (Type(shape, dtypes[-1]),)).result


def _as_value(operand: Operand, dtype: np.dtype) -> Value:
    if isinstance(operand, Value):
        return operand
    if isinstance(operand, Weak):
        return operand.value
    with np.errstate(over="ignore"):
        return constant(np.asarray(operand, dtype))


def _kind_of(operand: Operand) -> Any:
    """A dtype, or the type of a Python number."""
    if isinstance(operand, Value):
        return operand.dtype
    if isinstance(operand, Weak):
        return complex if operand.value.dtype.kind == "c" else float
    return np.dtype(bool) if type(operand) is bool else type(operand)


def common_dtype(*operands: Operand) -> np.dtype:
    kinds = map(_kind_of, operands)
    return np.result_type(*(kind if isinstance(kind, np.dtype) else kind() for kind in kinds)).newbyteorder("=")


def ufunc(function: np.ufunc, *operands: Operand) -> Value:
    if function is np.matmul:
        return matmul(*(_as_value(operand, common_dtype(operand)) for operand in operands))
    if function.nout != 1 or function.signature or getattr(np, function.__name__, None) is not function:
        raise refusal(f"the ufunc {function.__name__} cannot be traced")
    return pointwise(function.__name__, operands, function.resolve_dtypes((*map(_kind_of, operands), None)))


def where(condition: Operand, a: Operand, b: Operand) -> Value:
    dtype = common_dtype(a, b)
    return pointwise("where", (condition, a, b), (np.dtype(bool), dtype, dtype, dtype))


def astype(x: Value, dtype: Any) -> Value:
    dtype = np.dtype(dtype)
    if dtype.kind not in "biufc":
        raise refusal(f"a traced array holds numbers, so it cannot become {dtype}")
    dtype = dtype.newbyteorder("=")
    return x if dtype == x.dtype else pointwise("astype", [x], (dtype, dtype))


def matmul(a: Value, b: Value) -> Value:
    if a.dtype.kind not in "fc" and b.dtype.kind not in "fc":
        raise refusal(f"@ of {a.dtype} and {b.dtype} cannot be traced; convert one of them to a floating dtype")
    return call(GEMM, (a, b, None), GemmSettings(None, 1, 0)).result


@functools.cache
def _reduced_dtype(op: Op, dtype: np.dtype) -> np.dtype:
    return getattr(np.ones(1, dtype), op.name)().dtype


def reduced(op: Op, x: Value, axis: Any = None, dtype: Any = None, out: None = None, keepdims: bool = False) -> Value:
    """`sum` or `mean`, with NumPy's arguments."""
    if out is not None:
        raise refusal(f"a traced {op.name} takes no out")
    rank = len(x.shape)
    axes = tuple(range(rank) if axis is None else sorted(np.lib.array_utils.normalize_axis_tuple(axis, rank)))
    x, dtype = (x, _reduced_dtype(op, x.dtype)) if dtype is None else (astype(x, dtype), np.dtype(dtype))
    y = call(op, [x], ReduceSettings(axes, dtype)).result if axes else astype(x, dtype)
    return views.reshape(y, [1 if axis in axes else size for axis, size in enumerate(x.shape)]) if keepdims else y


total, mean = functools.partial(reduced, SUM), functools.partial(reduced, MEAN)


def pad(x: Value, pad_width: Any, mode: Any = "constant", **more: Any) -> Value:
    values = more.pop("constant_values", 0) if mode == "constant" else 0
    if mode not in PAD_MODES or more:
        raise refusal(f"a traced np.pad takes the modes {', '.join(PAD_MODES)}, and no option but constant_values")
    widths = np.broadcast_to(pad_width, (len(x.shape), 2))
    if widths.dtype.kind not in "iu" or (widths < 0).any():
        raise ValueError(f"pad_width is {pad_width!r}, but must hold whole numbers from 0 up")
    if mode != "constant" and any(size == 0 and any(pair) for size, pair in zip(x.shape, widths, strict=True)):
        raise ValueError(f"mode is {mode!r}, but an empty axis has nothing to pad with")
    shape = tuple(map(int, x.shape + widths.sum(1)))
    pairs = [tuple(map(tuple, each.tolist())) for each in (widths, np.broadcast_to(values, widths.shape))]
    return call(PAD, [x], PadSettings(shape, pairs[0], mode, pairs[1])).result
