"""Matrix products."""

import numpy as np
from numpy.typing import ArrayLike

from numkern import _arguments as check
from numkern.dispatch.call import dispatch
from numkern.dispatch.ops.gemm import GEMM, LINEAR, GemmSettings, LinearSettings


def gemm(
    a: ArrayLike,
    b: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: str | tuple[str, float] | None = None,
    alpha: complex = 1,
    beta: complex = 0,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """`activation(alpha * (a @ b) + bias + beta * out)`.

    Stacks broadcast and vectors are promoted as in `numpy.matmul`. `bias` broadcasts to the result, so a 1-D one has a
    value for each column. With `beta=0`, `out` is not read.
    """
    settings = GemmSettings(check.activation(activation), check.number("alpha", alpha), check.number("beta", beta))
    arrays = check.arrays(GEMM.arrays, (a, b, bias), out, optional=1)
    return dispatch(GEMM, arrays, settings, out, reads_out=settings.beta != 0)


def linear(
    x: ArrayLike, w: ArrayLike, b: ArrayLike | None = None, *, activation: str | tuple[str, float] | None = None
) -> np.ndarray:
    """`activation(x @ w.T + b)`, for x of shape `(..., in)` and w of shape `(out, in)`."""
    arrays = check.arrays(LINEAR.arrays, (x, w, b), optional=1)
    return dispatch(LINEAR, arrays, LinearSettings(check.activation(activation)))
