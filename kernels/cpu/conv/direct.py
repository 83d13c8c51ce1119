"""The `direct` kernels, for too few channels or filters to fill a matrix product. Lanes are groups or pixels."""

import math

from numkern.kernels.cpu.conv import depthwise, gemm_grad, planar, planar_grad
from numkern.kernels.problems import Conv, Prepared, WeightGrad

MOST_WEIGHTS = planar.MOST_WEIGHTS


def _depthwise_cycles(conv: Conv) -> float:
    return depthwise.estimated_cycles(conv) if math.prod(conv.w.shape[-3:]) <= depthwise.MOST_TAPS else math.inf


def estimated_cycles(conv: Conv) -> float:
    return min(_depthwise_cycles(conv), planar.estimated_cycles(conv))


def prepare(conv: Conv, threads: int) -> Prepared:
    return (depthwise if _depthwise_cycles(conv) < planar.estimated_cycles(conv) else planar).prepare(conv, threads)


def estimated_grad_cycles(problem: WeightGrad) -> float:
    return min(_depthwise_cycles(problem.forward), planar_grad.estimated_cycles(problem))


def prepare_grad(problem: WeightGrad, threads: int) -> Prepared:
    in_lanes = _depthwise_cycles(problem.forward) < planar_grad.estimated_cycles(problem)
    return (gemm_grad.prepare_depthwise if in_lanes else planar_grad.prepare)(problem, threads)
