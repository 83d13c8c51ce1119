"""The kernels of convolution and its gradients, with their preconditions. Each family serves all of those ops."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numkern.dispatch.ops.rules import has_elements, real_result
from numkern.dispatch.registry import GENERAL, SPECIAL, Call, Op, Precondition
from numkern.kernels.conv import transposed
from numkern.kernels.conv.backward import all_gradients
from numkern.kernels.conv.complex_parts import also_complex
from numkern.kernels.conv.cpu import direct, fft, gemm, gemm_grad, subnormals
from numkern.kernels.conv.cpu.schedule import simplified
from numkern.kernels.conv.cpu.winograd import forward as winograd
from numkern.kernels.conv.cpu.winograd import weight_grad as winograd_grad
from numkern.kernels.conv.problem import Backward, Conv, Transposed, WeightGrad
from numkern.kernels.core.sizes import smaller
from numkern.kernels.core.specs import Prepared, working_dtype
from numkern.kernels.mapreduce.cpu import reduce
from numkern.kernels.pointwise.cpu import pointwise

_FEW = 8  # channels or filters in a group
_LARGE_FILTER = 121  # taps


class Family(NamedTuple):
    """An algorithm for the convolution and one for its weight gradient, each with its estimate of processor cycles."""

    forward: Callable[[Conv, int], Prepared]
    forward_cycles: Callable[[Conv], float]
    weight_grad: Callable[[WeightGrad, int], Prepared]
    weight_grad_cycles: Callable[[WeightGrad], float]

    def prepare(self, problem: Any, threads: int) -> Prepared:
        if isinstance(problem, Backward):
            return all_gradients(lambda p: self.prepare(p, threads), lambda p: reduce.prepare(p, threads), problem)
        if isinstance(problem, WeightGrad):
            return also_complex(lambda real: self.weight_grad(real, threads), problem)
        using = transposed.Kernels(
            lambda conv: self.forward(conv, threads), lambda p: pointwise.prepare(p, threads), joins=True
        )
        if isinstance(problem, Transposed):
            product = also_complex(functools.partial(transposed.prepare, using), problem)
        else:
            product = also_complex(using.forward, problem)
        return subnormals.without_subnormals(product, problem, problem.w, self.cycles(problem), threads)

    def cycles(self, problem: Any) -> float:
        parts = _parts(problem)
        return sum(self.forward_cycles(p) if isinstance(p, Conv) else self.weight_grad_cycles(p) for p in parts)


_DIRECT = Family(direct.prepare, direct.estimated_cycles, direct.prepare_grad, direct.estimated_grad_cycles)
_GEMM = Family(gemm.prepare, gemm.estimated_cycles, gemm_grad.prepare, gemm_grad.estimated_cycles)
_TILED = Family(winograd.prepare, winograd.estimated_cycles, winograd_grad.prepare, winograd_grad.estimated_cycles)


def _or_gemm(family: Family, takes: Callable[[float, float], bool]) -> Family:
    """A gradient has several parts. The family gets those that it `takes`, given its cycles and gemm's."""

    def of(part: Conv | WeightGrad) -> Family:
        return family if takes(family.cycles(part), _GEMM.cycles(part)) else _GEMM

    return Family(
        lambda conv, threads: of(conv).forward(conv, threads),
        lambda conv: of(conv).forward_cycles(conv),
        lambda problem, threads: of(problem).weight_grad(problem, threads),
        lambda problem: of(problem).weight_grad_cycles(problem),
    )


_WINOGRAD, _ONLY_WINOGRAD = _or_gemm(_TILED, operator.lt), _or_gemm(_TILED, lambda own, _: own < math.inf)


def _parts(problem: Any) -> list[Conv | WeightGrad]:
    if isinstance(problem, Backward):
        return _parts(problem.dx) + _parts(problem.dw)
    return (
        [phase.conv for phase in transposed.phases_of(problem, True)] if isinstance(problem, Transposed) else [problem]
    )


def _convs(call: Call) -> list[Conv]:
    return [simplified(part.forward if isinstance(part, WeightGrad) else part) for part in _parts(call.problem)]


def _has_tiles(call: Call) -> str | None:
    reasons = list(map(winograd.unfit, _convs(call)))
    return reasons[0] if reasons and all(reasons) else None


def _prepare_winograd(problem: Any, threads: int) -> Prepared:
    """Where it gains on no part of the problem, it was asked for, and takes every part that it can."""
    gains = _WINOGRAD.cycles(problem) < _GEMM.cycles(problem)
    return (_WINOGRAD if gains else _ONLY_WINOGRAD).prepare(problem, threads)


def _filter_fits(call: Call) -> str | None:
    weights = max((math.prod(conv.w.shape[-4:]) for conv in _convs(call)), default=0)
    return (
        None
        if weights <= direct.MOST_WEIGHTS
        else f"needs at most {direct.MOST_WEIGHTS} weights in a filter, got {weights}"
    )


def _single_precision(call: Call) -> str | None:
    exact = working_dtype(call.dtype).itemsize > 4
    return "float64 keeps the plain sum, which is exact on whole numbers" if exact else None


def _few_channels(call: Call) -> str | None:
    fewest = min((min(conv.w.shape[-5:-3]) for conv in _convs(call)), default=0)
    return None if fewest <= _FEW else f"is for up to {_FEW} channels or filters in a group, got {fewest}"


def _quicker_than(family: Family, *others: Family) -> Precondition:
    def pays_off(call: Call) -> str | None:
        quicker = family.cycles(call.problem) < functools.reduce(
            smaller, [each.cycles(call.problem) for each in others]
        )
        return None if quicker else "is estimated to be slower for these shapes"

    return pays_off


def add_kernels(op: Op, needs: tuple[Precondition, ...]) -> None:
    op.add_tuned(
        "winograd",
        _prepare_winograd,
        SPECIAL,
        requires=(has_elements, _has_tiles, real_result),
        pays_off=(_single_precision, _quicker_than(_WINOGRAD, _GEMM, _DIRECT)),
    )
    op.add_tuned(
        "direct",
        _DIRECT.prepare,
        SPECIAL + 50,
        requires=(has_elements, _filter_fits),
        pays_off=(_few_channels, _quicker_than(_DIRECT, _GEMM)),
    )
    op.add_tuned("gemm", _GEMM.prepare, GENERAL, requires=needs)


def _large_filter(call: Call) -> str | None:
    taps = math.prod(axis.taps for axis in call.problem.axes)
    return None if taps >= _LARGE_FILTER else f"is for filters of {_LARGE_FILTER} taps or more, got {taps}"


def _finite(call: Call, x: np.ndarray, w: np.ndarray, b: np.ndarray | None) -> str | None:
    """A transform spreads a NaN, an infinity or an overflow over its whole block."""
    inputs, weights = fft.largest_magnitude(x), fft.largest_magnitude(w)
    if not math.isfinite(inputs) or not math.isfinite(weights):
        return "needs finite values, but x or w holds NaN or infinity"
    fits = max(inputs * x.size, 1) * max(weights * w.size, 1) < float(np.finfo(working_dtype(call.dtype)).max)
    return None if fits else "the values are so large that a transform could overflow"


def add_fft(op: Op) -> None:
    op.add_tuned(
        "fft", fft.prepare, SPECIAL, opt_in=True, requires=(has_elements,), pays_off=(_large_filter,), inspects=_finite
    )
