"""Nearest pixels in any dtype, with NumPy or CuPy."""

import numpy as np

from numkern.kernels.core.specs import Prepared, xp_of
from numkern.kernels.resize.problem import Resize


def prepare_nearest(problem: Resize) -> Prepared:
    def run(y: np.ndarray, x: np.ndarray) -> None:
        for stretch in problem.stretches:
            x = x.take(xp_of(x).asarray(problem.taps(stretch).sources), stretch.axis)
        y[...] = x

    return Prepared(run)
