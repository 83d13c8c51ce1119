"""A convolution or matrix product with all that follows it: a factor, a bias, batch norm, a residual, an activation."""

import functools
from typing import Any, NamedTuple

import numpy as np

from numkern.dispatch.fused.copies import prepare_copy
from numkern.dispatch.fused.derived import Surrounded, with_kernels_of
from numkern.dispatch.ops.conv import CONV, CONV_GRAD_INPUT, CONV_GRAD_WEIGHT, CONV_TRANSPOSE
from numkern.dispatch.ops.epilogue import Activation, epilogue_of
from numkern.dispatch.ops.gemm import GEMM, LINEAR
from numkern.dispatch.planning import outcome_of
from numkern.dispatch.registry import Call, Op, Outcome
from numkern.kernels.core.specs import Prepared, Spec, quietly, read_only, working_dtype

ARRAYS = ("a", "b", "bias", "residual", "scale", "shift", "mean", "var")
BIAS, RESIDUAL, NORM = 2, 3, 4


class ProductSettings(NamedTuple):
    """activation(batch_norm(alpha * product + bias) + beta * residual)"""

    product: Any  # the settings of the public op, with no factor and no activation
    alpha: complex = 1
    beta: complex = 0
    activation: Activation = None
    eps: float = 0.0
    frozen: bool = False  # b is a constant


@quietly
def affine_of(alpha: float, bias: np.ndarray | None, norm: Any, eps: float) -> tuple[np.ndarray, np.ndarray]:
    """(offset, gain) in float64, such that batch_norm(alpha * product + bias) = offset + gain * product."""
    scale, shift, mean, var = norm
    factor = scale / np.sqrt(np.add(var, eps, dtype=np.float64))
    return shift + np.subtract(0 if bias is None else bias, mean, dtype=np.float64) * factor, alpha * factor


def _rule(public: Op, *arguments: Any) -> Outcome:
    a, b, bias, residual, scale, _, _, _, out, settings = arguments
    takes_bias = len(public.arrays) > BIAS
    y = outcome_of(public, (a, b, *[bias] * takes_bias, out), settings.product).result
    epilogue = epilogue_of(settings.activation, settings.alpha, settings.beta, y.dtype, residual)
    if scale is not None:  # its offsets take the bias's place, with the gains behind them
        affine = Spec.dense((2, *scale.shape), working_dtype(y.dtype))
        bias, epilogue = affine.pick([1])._replace(dtype=y.dtype), epilogue._replace(alpha=1, gains=affine.strides[0])
    outcome = outcome_of(public, (a, b, *[bias] * takes_bias, out), settings.product)
    core = outcome.problem._replace(epilogue=epilogue)
    if scale is not None:
        core = core._replace(bias=core.bias._replace(dtype=affine.dtype))
    if settings.frozen:
        core = core._replace(frozen=True)
    return Outcome(y, Surrounded(core, functools.partial(_surround, takes_bias, residual, y, settings)), outcome.layout)


def _surround(
    takes_bias: bool, residual: Spec | None, y: Spec, settings: ProductSettings, product: Prepared, call: Call
) -> Prepared:
    copy, dtype = residual and prepare_copy(residual, y, call), working_dtype(y.dtype)

    def run(y: np.ndarray, a: np.ndarray, b: np.ndarray, bias: Any, residual: Any, *norm: Any) -> None:
        if copy and residual is not y:
            copy.run(y, residual)
        if norm[0] is not None:
            with np.errstate(over="ignore"):
                bias = read_only(np.stack(affine_of(settings.alpha.real, bias, norm, settings.eps)).astype(dtype))
        product.run(y, a, b, *[bias] * takes_bias)

    return Prepared(run, product.nbytes)


def _fused(public: Op) -> Op:
    rule = functools.partial(_rule, public)
    return with_kernels_of(public, public.fused(ARRAYS, rule, overwrites=((0, RESIDUAL),)))


PRODUCTS = {op: _fused(op) for op in (CONV, CONV_TRANSPOSE, CONV_GRAD_INPUT, CONV_GRAD_WEIGHT, GEMM, LINEAR)}
