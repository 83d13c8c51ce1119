"""Activations and sums of arrays."""

import numpy as np

from numkern.kernels.core.conversions import converted, unflushed
from numkern.kernels.core.specs import Prepared, quietly, working_dtype
from numkern.kernels.pointwise.epilogue import finish
from numkern.kernels.pointwise.problem import Pointwise


def _of_integers(y: np.ndarray, x: np.ndarray, addend: np.ndarray | None = None) -> None:
    """Only sums and relu have such results."""
    if addend is None:
        np.maximum(x, 0, out=y)
    else:
        np.add(x, addend, out=y)


def prepare(problem: Pointwise) -> Prepared:
    if problem.y.dtype.kind in "biu":
        return Prepared(_of_integers)

    @quietly
    def run(y: np.ndarray, x: np.ndarray, addend: np.ndarray | None = None) -> None:
        finish(unflushed(converted(problem.x.view(x), working_dtype(y.dtype))), problem.epilogue, addend, y)

    return Prepared(run)
