"""Sums, means, maxima and minima over some axes."""

import math
from typing import NamedTuple

import numpy as np

from numkern.dispatch.ops.gpu import add_cuda
from numkern.dispatch.ops.rules import has_elements, result_spec
from numkern.dispatch.registry import GENERAL, Call, Kernel, Op, Outcome
from numkern.kernels.core.specs import Prepared, Spec
from numkern.kernels.mapreduce.cpu import reduce
from numkern.kernels.mapreduce.cpu.number import prepare_number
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


def _count_rule(x: Spec, out: Spec | None, settings: ReduceSettings) -> Outcome:
    return Outcome(result_spec((), settings.dtype, out), math.prod(x.shape[axis] for axis in settings.axes))


def _of_a_lane(call: Call) -> str | None:
    (y,) = call.results
    return None if y and y.dtype in (np.float32, np.float64) else "needs float32 or float64"


def _prepare_count(call: Call) -> Prepared:
    return prepare_number(call.problem, *call.results)


# It gives the number of elements along those axes. As a constant, that would need a new template for each shape.
COUNT = Op("count", ("x",), _count_rule, public=False)
COUNT.add(Kernel("simd", GENERAL, _prepare_count, requires=(_of_a_lane,), device="cpu"))
COUNT.add_reference(lambda count: Prepared(lambda y, x: y.fill(count)))
