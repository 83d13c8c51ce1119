"""The `direct` kernels, for too few channels or filters to fill a matrix product. Lanes are groups or pixels."""

import functools

from numkern.kernels.conv.cpu import depthwise, gemm_grad, planar, planar_grad, stencil
from numkern.kernels.conv.problem import Conv, WeightGrad
from numkern.kernels.core.sizes import smaller
from numkern.kernels.core.specs import Prepared

MOST_WEIGHTS = planar.MOST_WEIGHTS
_FORWARD = (stencil, depthwise, planar)


def estimated_cycles(conv: Conv) -> float:
    return functools.reduce(smaller, [kernel.estimated_cycles(conv) for kernel in _FORWARD])


def prepare(conv: Conv, threads: int) -> Prepared:
    return min(_FORWARD, key=lambda kernel: kernel.estimated_cycles(conv)).prepare(conv, threads)


def estimated_grad_cycles(problem: WeightGrad) -> float:
    return min(depthwise.estimated_cycles(problem.forward), planar_grad.estimated_cycles(problem))


def prepare_grad(problem: WeightGrad, threads: int) -> Prepared:
    in_lanes = depthwise.estimated_cycles(problem.forward) < planar_grad.estimated_cycles(problem)
    return (gemm_grad.prepare_depthwise if in_lanes else planar_grad.prepare)(problem, threads)
