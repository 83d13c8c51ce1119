"""The activations, relu's gradient and `add`."""

import functools
from typing import NamedTuple

import numpy as np

from numkern.dispatch.ops.gpu import add_cuda
from numkern.dispatch.ops.rules import (
    broadcast_shapes,
    check_same_shape,
    exact_dtype,
    floating,
    promote,
    result_spec,
)
from numkern.dispatch.registry import Op, Outcome
from numkern.kernels.core.specs import Spec, working_dtype
from numkern.kernels.mapreduce import reference as chain_reference
from numkern.kernels.mapreduce.cpu import tiling
from numkern.kernels.mapreduce.problem import Formula, Instruction, MapReduce
from numkern.kernels.pointwise import reference
from numkern.kernels.pointwise.cpu import pointwise
from numkern.kernels.pointwise.problem import ACTIVATIONS, Epilogue, Pointwise


class NoSettings(NamedTuple):
    pass


class ReluSettings(NamedTuple):
    slope: float


def _dtype_for(settings: ReluSettings | NoSettings, **arrays: Spec) -> np.dtype:
    """Without a slope, a relu only picks values."""
    only_picks = isinstance(settings, ReluSettings) and not settings.slope
    return (exact_dtype if only_picks else promote)(allow_complex=False, **arrays)


def _activation_rule(name: str, x: Spec, out: Spec | None, settings: ReluSettings | NoSettings) -> Outcome:
    y = result_spec(x.shape, _dtype_for(settings, x=x), out, like=x)
    return Outcome(y, Pointwise(x, None, y, Epilogue(1, 0, name, *settings)))


def _add_rule(a: Spec, b: Spec, out: Spec | None, settings: NoSettings) -> Outcome:
    dtype = exact_dtype(a=a, b=b)
    try:
        shape = broadcast_shapes(a.shape, b.shape)
    except ValueError:
        raise ValueError(f"a has shape {a.shape} and b {b.shape}, but they must broadcast") from None
    y = result_spec(shape, dtype, out, like=next((each for each in (a, b) if each.shape == shape), None))
    return Outcome(y, Pointwise(a.broadcast(shape), b.broadcast(shape), y, Epilogue()))


def _relu_grad_rule(dy: Spec, x: Spec, out: Spec | None, settings: ReluSettings) -> Outcome:
    dtype = _dtype_for(settings, dy=dy, x=x)
    check_same_shape(dy, x)
    dx = result_spec(x.shape, dtype, out, like=x)
    wide = working_dtype(dtype) if dtype.kind == "f" else dtype
    name, slopes = ("leaky_relu_grad", (wide.type(settings.slope),)) if settings.slope else ("relu_grad", ())
    operands = tuple(range(2 + len(slopes)))
    formula = Formula(slopes, (Instruction(name, operands, (wide,) * (len(operands) + 1)),))
    return Outcome(dx, MapReduce((dy, x), (dx,), (), formula))


RELU_GRAD = Op("relu_grad", ("dy", "x"), _relu_grad_rule, elementwise=True)
RELU_GRAD.add_tuned("simd", tiling.prepare, requires=(floating,))
add_cuda(RELU_GRAD, "mapreduce.cuda.chain.prepare", requires=(floating,))
RELU_GRAD.add_reference(chain_reference.prepare)

ACTIVATION = {
    name: Op(name, ("x",), functools.partial(_activation_rule, name), elementwise=True) for name in ACTIVATIONS
}
ADD = Op("add", ("a", "b"), _add_rule, elementwise=True)
for _op in (*ACTIVATION.values(), ADD):
    _op.add_tuned("simd", pointwise.prepare, requires=(floating,))
    add_cuda(_op, "pointwise.cuda.pointwise.prepare", requires=(floating,))
    _op.add_reference(reference.prepare)
