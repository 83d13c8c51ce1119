"""Sums, means, maxima and minima over some axes."""

from typing import NamedTuple

import numpy as np

from numkern.dispatch.ops.gpu import add_cuda
from numkern.dispatch.ops.rules import has_elements, result_spec
from numkern.dispatch.registry import Call, Op, Outcome
from numkern.kernels.core.specs import Spec
from numkern.kernels.mapreduce.cpu import reduce
from numkern.kernels.mapreduce.problem import FOLDS, Reduce
from numkern.kernels.mapreduce.reference import prepare_reduce


class ReduceSettings(NamedTuple):
    axes: tuple[int, ...]
    dtype: np.dtype


def _floating(call: Call) -> str | None:
    x, y, _ = call.problem
    fits = x.dtype.kind in "biuf" and y.dtype.kind == "f" and max(x.dtype.itemsize, y.dtype.itemsize) <= 8
    return None if fits else f"needs a floating result, got {y.dtype}"


def _reduction(mode: str) -> Op:
    def rule(x: Spec, out: Spec | None, settings: ReduceSettings) -> Outcome:
        kept = [axis for axis in range(len(x.shape)) if axis not in settings.axes]
        y = result_spec(x.pick(kept).shape, settings.dtype, out)
        return Outcome(y, Reduce(x.pick([*kept, *settings.axes]), y, mode))

    op = Op(mode, ("x",), rule, public=False)
    op.add_tuned("simd", reduce.prepare, requires=(has_elements, _floating))
    add_cuda(op, "mapreduce.cuda.reduce.prepare", requires=(has_elements, _floating))
    op.add_reference(prepare_reduce)
    return op


MAX, MIN, SUM, MEAN = REDUCTIONS = tuple(map(_reduction, FOLDS))
