"""Block-sparse products. `w` is a matrix of blocks, of which each sample uses a few."""

import numpy as np
from numpy.typing import ArrayLike

from numkern import _arguments as check
from numkern.dispatch.call import dispatch
from numkern.dispatch.ops.pointwise import NoSettings
from numkern.dispatch.ops.sparse import BLOCK_GEMV, BLOCK_GER, GerSettings


def block_gemv(
    o: ArrayLike, w: ArrayLike, h: ArrayLike, in_idx: ArrayLike, out_idx: ArrayLike, *, out: np.ndarray | None = None
) -> np.ndarray:
    """`o[b, j] + sum(h[b, i] @ w[in_idx[b, i], out_idx[b, j]] for each i)`.

    Args:
        o: `(batch, outputs, out_size)`.
        w: `(in_blocks, out_blocks, in_size, out_size)`.
        h: `(batch, inputs, in_size)`.
        in_idx: `(batch, inputs)`. Indices may repeat, and none may be negative.
        out_idx: `(batch, outputs)`.
        out: Takes the result. If it is `o`, the call works in place.
    """
    return dispatch(BLOCK_GEMV, check.arrays(BLOCK_GEMV.arrays, (o, w, h, in_idx, out_idx), out), NoSettings(), out)


def block_ger(
    w: ArrayLike,
    x: ArrayLike,
    y: ArrayLike,
    x_idx: ArrayLike,
    y_idx: ArrayLike,
    *,
    alpha: float = 1,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """w with `alpha * outer(x[b, i], y[b, j])` added to its block `[x_idx[b, i], y_idx[b, j]]`, for each b, i and j.

    Args:
        w: `(in_blocks, out_blocks, in_size, out_size)`.
        x: `(batch, inputs, in_size)`.
        y: `(batch, outputs, out_size)`.
        x_idx: `(batch, inputs)`. Repeated indices add up, and none may be negative.
        y_idx: `(batch, outputs)`.
        alpha: The factor of every term.
        out: Takes the result. If it is `w`, the call works in place.
    """
    settings = GerSettings(check.real("alpha", alpha))
    return dispatch(BLOCK_GER, check.arrays(BLOCK_GER.arrays, (w, x, y, x_idx, y_idx), out), settings, out)
