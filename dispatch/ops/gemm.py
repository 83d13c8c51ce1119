"""Matrix products: `gemm` and `linear`."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from numkern.dispatch.ops.epilogue import Activation, epilogue_of
from numkern.dispatch.ops.gpu import add_matrix_products
from numkern.dispatch.ops.rules import broadcast_shapes, broadcasts_to, has_elements, promote, real_result, result_spec
from numkern.dispatch.registry import SPECIAL, Call, Op, Outcome
from numkern.kernels.conv.cpu import subnormals
from numkern.kernels.core.specs import Prepared, Spec
from numkern.kernels.matmul import reference
from numkern.kernels.matmul.cpu import few_rows, matmul, matvec, small_products
from numkern.kernels.matmul.problem import Gemm

_OUTER_ROWS, _OUTER_DEPTH = 64, 32
_DOT_DEPTH, _LONG_SIDE = 32, 128
_SMALL_SIDE, _SMALL_PRODUCT, _SMALL_STACK = 32, 16**3, 32


class GemmSettings(NamedTuple):
    activation: Activation
    alpha: complex
    beta: complex


class LinearSettings(NamedTuple):
    activation: Activation


def _product(
    a: Spec, b: Spec, bias: Spec | None, out: Spec | None, dtype: np.dtype, settings: GemmSettings, bias_name: str
) -> Outcome:
    try:
        batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ValueError(f"a has shape {a.shape} and b {b.shape}, but their batch axes must broadcast") from None
    has_rows, has_columns = len(a.shape) > 1, len(b.shape) > 1
    shape = (*batch, *a.shape[-2:-1], *(b.shape[-1:] if has_columns else ()))
    if bias is not None and not broadcasts_to(bias.shape, shape):
        raise ValueError(f"{bias_name} has shape {bias.shape}, but must broadcast to the result's, {shape}")
    epilogue = epilogue_of(*settings, dtype, out)
    y = result_spec(shape, dtype, out)

    a, b = a if has_rows else a.pick((None, 0)), b if has_columns else b.pick((0, None))
    matrices = (*range(len(batch)), len(batch) if has_rows else None, -1 if has_columns else None)
    a, b = a.broadcast(batch + a.shape[-2:]), b.broadcast(batch + b.shape[-2:])
    return Outcome(y, Gemm(a, b, bias and bias.broadcast(shape).pick(matrices), y.pick(matrices), epilogue))


def _gemm_rule(a: Spec, b: Spec, bias: Spec | None, out: Spec | None, settings: GemmSettings) -> Outcome:
    dtype = promote(a=a, b=b, bias=bias, allow_complex=True)
    if not a.shape or not b.shape:
        raise ValueError(f"a has shape {a.shape} and b {b.shape}, but each needs at least one axis")
    if a.shape[-1] != b.shape[-2:][0]:
        raise ValueError(f"a has shape {a.shape}, so b needs {a.shape[-1]} rows, but b has shape {b.shape}")
    return _product(a, b, bias, out, dtype, settings, "bias")


def _linear_rule(x: Spec, w: Spec, b: Spec | None, out: Spec | None, settings: LinearSettings) -> Outcome:
    dtype = promote(x=x, w=w, b=b, allow_complex=True)
    if not x.shape:
        raise ValueError("x has shape (), but needs at least one axis")
    if len(w.shape) not in (1, 2) or w.shape[-1] != x.shape[-1]:
        raise ValueError(f"w has shape {w.shape}, but must be (out, {x.shape[-1]}) for x of shape {x.shape}")
    return _product(
        x, w.pick(reversed(range(len(w.shape)))), b, out, dtype, GemmSettings(settings.activation, 1, 0), "b"
    )


def _no_bias(call: Call) -> str | None:
    return "takes no bias" if call.problem.bias else None


def _long_outer_sum(call: Call) -> str | None:
    """As in the gradient of a layer's weights."""
    a, b = call.problem.a, call.problem.b
    (rows, depth), columns = a.shape[-2:], b.shape[-1]
    is_outer = abs(a.strides[-2]) < abs(a.strides[-1]) and abs(b.strides[-1]) < abs(b.strides[-2])
    if is_outer and rows >= _OUTER_ROWS and depth >= _OUTER_DEPTH * max(columns, _OUTER_ROWS):
        return None
    return f"is for a.T @ b with {_OUTER_ROWS} rows or more, and a sum {_OUTER_DEPTH} times as long as a row"


def _long_sum(call: Call) -> str | None:
    (rows, columns), depth = call.problem.y.shape[-2:], call.problem.a.shape[-1]
    if depth >= _DOT_DEPTH or min(rows, columns) == 1 or max(rows, columns) < _LONG_SIDE:
        return None
    return f"is for sums of {_DOT_DEPTH} terms or more, got {depth}"


def _large_and_unpacked(call: Call) -> str | None:
    (rows, columns), depth = call.problem.y.shape[-2:], call.problem.a.shape[-1]
    is_large = depth >= _DOT_DEPTH and max(rows, columns) >= _LONG_SIDE
    if call.problem.frozen and rows <= columns:
        return "frozen weights are quicker to read once they are packed"
    return None if is_large else f"is for a matrix of at least {_DOT_DEPTH}x{_LONG_SIDE}"


def _small_matrices(call: Call) -> str | None:
    side = max(*call.problem.a.shape[-2:], call.problem.b.shape[-1])
    return None if side <= _SMALL_SIDE else f"needs sides of up to {_SMALL_SIDE}, got {side}"


def _many_small_products(call: Call) -> str | None:
    """Where b repeats, `gemm` takes a's stack as more rows."""
    a, b = call.problem.a, call.problem.b
    count = math.prod(size for size, stride in zip(b.shape[:-2], b.strides, strict=False) if stride)
    rows = a.size // max(a.shape[-1] * count, 1)
    if count >= _SMALL_STACK and rows * math.prod(b.shape[-2:]) <= _SMALL_PRODUCT:
        return None
    return f"is for stacks of {_SMALL_STACK} or more b, each in up to {_SMALL_PRODUCT} multiplications"


def _of_weights(prepare: Callable[[Gemm, int], Prepared], problem: Gemm, threads: int) -> Prepared:
    cycles = problem.y.size * problem.a.shape[-1] / 8
    return subnormals.without_subnormals(prepare(problem, threads), problem, problem.b, cycles, threads)


GEMM = Op("gemm", ("a", "b", "bias"), _gemm_rule, contracts=True, accumulates=True)
LINEAR = Op("linear", ("x", "w", "b"), _linear_rule, contracts=True)
GEMM.add_tuned(
    "lanes",
    small_products.prepare,
    SPECIAL - 10,
    tags=frozenset({"gemm"}),
    requires=(has_elements, _small_matrices, lambda call: small_products.unfit(call.problem)),
    pays_off=(_many_small_products,),
)
for _op in (GEMM, LINEAR):
    # gemm's b may be any matrix, so its subnormal values stay.
    _dot, _stream, _tiled = (
        functools.partial(_of_weights, kernel.prepare) if _op is LINEAR else kernel.prepare
        for kernel in (matvec, few_rows, matmul)
    )
    _op.add_tuned(
        "dot",
        _dot,
        SPECIAL,
        tags=frozenset({"gemm"}),
        requires=(lambda call: matvec.unfit(call.problem),),
        pays_off=(_long_sum,),
    )
    _op.add_tuned(
        "stream",
        _stream,
        SPECIAL + 10,
        tags=frozenset({"gemm"}),
        requires=(has_elements, lambda call: few_rows.unfit(call.problem)),
        pays_off=(_large_and_unpacked,),
    )
    _op.add_tuned(
        "outer",
        matmul.prepare_outer,
        SPECIAL + 50,
        tags=frozenset({"gemm"}),
        requires=(has_elements, real_result, _no_bias),
        pays_off=(_long_outer_sum,),
    )
    _op.add_tuned("gemm", _tiled)
    add_matrix_products(_op)
    _op.add_reference(reference.prepare_gemm)
