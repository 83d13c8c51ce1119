"""Recurrent layers. Time comes first, and then the batch."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from numkern import _arguments as check
from numkern.dispatch.call import dispatch
from numkern.dispatch.ops.pointwise import NoSettings
from numkern.dispatch.ops.recurrent import (
    GRU,
    LSTM,
    LSTM_CELL,
    MDLSTM,
    GruResult,
    GruSettings,
    LstmResult,
    LstmSettings,
    LstmState,
)
from numkern.fusion.fused import Fused
from numkern.fusion.loops import lstm as custom
from numkern.fusion.running.workspace import SHARED_WORKSPACE_BYTES

_custom = Fused(custom.lstm_custom, SHARED_WORKSPACE_BYTES)


def lstm(
    x: ArrayLike,
    w_ih: ArrayLike | None,
    w_hh: ArrayLike,
    b: ArrayLike | None = None,
    *,
    h0: ArrayLike | None = None,
    c0: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    reverse: bool = False,
) -> LstmResult:
    """A layer of n long short-term memory units: `(y, h, c)`, with y `(T, B, n)` and the last states `(B, n)`.

    A leading axis of 2 on the weights and states makes it bidirectional, and y `(T, B, 2n)`.

    Args:
        x: `(T, B, d)`.
        w_ih: `(4n, d)`, for the gates i, f, g and o; or None if x is projected already.
        w_hh: `(4n, n)`.
        b: `(4n,)`.
        h0: `(B, n)`. The default is zeros.
        c0: The same.
        lengths: `(B,)`: each sequence's steps from there on are skipped. At a skipped step y is 0, the states carry
            over, and x does not matter.
        mask: `(T, B)`, in place of `lengths`: true at the real steps.
        reverse: Run from the last step to the first.
    """
    arrays = check.arrays(LSTM.arrays, (x, w_ih, w_hh, b, h0, c0, lengths, mask), optional=7)
    return dispatch(LSTM, arrays, LstmSettings(check.flag("reverse", reverse)))


def lstm_cell(
    x: ArrayLike, h: ArrayLike, c: ArrayLike, w_ih: ArrayLike | None, w_hh: ArrayLike, b: ArrayLike | None = None
) -> LstmState:
    """One step of `lstm`: the next `(h, c)`, for x of shape `(B, d)`."""
    return dispatch(LSTM_CELL, check.arrays(LSTM_CELL.arrays, (x, h, c, w_ih, w_hh, b), optional=3), NoSettings())


def lstm_custom(
    x: ArrayLike,
    w_ih: ArrayLike | None,
    w_hh: ArrayLike,
    b: ArrayLike | None,
    transform: custom.Transform,
    params: Any = (),
    state: Any = (),
    *,
    h0: ArrayLike | None = None,
    c0: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    reverse: bool = False,
) -> custom.CustomResult:
    """`lstm` with a term of your own in its gates, such as attention: `(y, h, c, state)`.

    `transform(h_previous, state, params)` returns `(extra, new_state)`, and `extra` `(B, 4n)` is added to the gates.
    It is traced once in each call, as by `fuse`, and gradients reach `params`, `state` and what it closes over.

    `params` and `state` may be nested dicts, lists and tuples. With two directions, the state's arrays start with an
    axis of 2, and `params` are shared. With `lengths` or `mask`, their next axis must be the batch.
    """
    if not callable(transform):
        raise TypeError(f"transform is {transform!r}, but must be a function")
    arrays = check.arrays(LSTM.arrays, (x, w_ih, w_hh, b, h0, c0, lengths, mask), optional=7)
    return _custom(tuple(arrays), transform, params, state, check.flag("reverse", reverse))


def gru(
    x: ArrayLike,
    w_ih: ArrayLike | None,
    w_hh: ArrayLike,
    b_ih: ArrayLike | None = None,
    b_hh: ArrayLike | None = None,
    *,
    h0: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    reverse: bool = False,
    reset_after: bool = True,
) -> GruResult:
    """A layer of gated recurrent units: `(y, h)`. Its arguments are as for `lstm`, with the three gates r, z and n.

    With `reset_after`, as in PyTorch, r scales `h @ w_hn.T + b_hn`. Without it, r scales h before that product.
    """
    settings = GruSettings(check.flag("reverse", reverse), check.flag("reset_after", reset_after))
    return dispatch(GRU, check.arrays(GRU.arrays, (x, w_ih, w_hh, b_ih, b_hh, h0, lengths, mask), optional=7), settings)


def mdlstm(
    x: ArrayLike, w_x: ArrayLike, w_h: ArrayLike, w_v: ArrayLike, b: ArrayLike | None, *, sizes: ArrayLike | None = None
) -> np.ndarray:
    """A two-dimensional LSTM, which gives `(dirs, H, W, B, n)`.

    With the sigmoid gates i, f, λ and o and the tanh g, `c = i * g + f * (λ * c_row + (1 - λ) * c_column)` and
    `y = o * tanh(c)`, from the previous row's and column's c. The state outside an image is zero.

    Args:
        x: `(H, W, B, d)`.
        w_x: `(dirs, 5n, d)`. Four directions start top left, bottom left, top right and bottom right; two start top
            left and top right; one starts top left.
        w_h: `(dirs, 5n, n)`, for the previous column's y.
        w_v: The same, for the previous row's.
        b: `(dirs, 5n)`, or None.
        sizes: `(B, 2)`: the height and width of each image, which lies in the top left corner. Outside it y is 0, and x
            does not matter.
    """
    return dispatch(MDLSTM, check.arrays(MDLSTM.arrays, (x, w_x, w_h, w_v, b, sizes), optional=2), NoSettings())
