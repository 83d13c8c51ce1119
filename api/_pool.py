"""Pooling."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from numkern import _arguments as check
from numkern.dispatch.call import dispatch
from numkern.dispatch.ops.pool import GLOBAL_POOL, POOL, POOL_GRAD, GlobalPoolSettings, PoolGradSettings, PoolSettings


def _settings(
    window: Any,
    mode: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: Any,
    count_include_pad: Any,
    ties: Any,
    layout: Any,
) -> PoolSettings:
    return PoolSettings(
        check.per_axis("window", window),
        check.word("mode", mode),
        None if stride is None else check.per_axis("stride", stride),
        check.padding(padding),
        check.per_axis("dilation", dilation),
        check.flag("ceil_mode", ceil_mode),
        check.flag("count_include_pad", count_include_pad),
        check.word("ties", ties),
        check.layout(layout),
    )


def pool(
    x: ArrayLike,
    window: int | Sequence[int],
    *,
    mode: str = "max",
    stride: int | Sequence[int] | None = None,
    padding: int | str | Sequence[int | Sequence[int]] = 0,
    dilation: int | Sequence[int] = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    ties: str = "first",
    layout: str | None = None,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """The maximum, minimum, sum or mean of each window.

    Args:
        x: The input.
        window: Without a layout, a tuple pools that many last axes, and an int needs NCHW or NCDHW.
        mode: "max", "min", "sum" or "mean". The first two keep x's dtype.
        stride: The default is the window.
        padding: As for `conv`, but less than the window. It never wins a max or a min.
        dilation: The distance between a window's elements.
        ceil_mode: Keep a last window that hangs past the padded input. A mean never counts the overhang.
        count_include_pad: Whether a mean counts the padding.
        ties: "first" or "all": which of equal extremes a gradient belongs to. The result does not depend on it.
        layout: x's axes as letters, such as "NHWC".
        out: Takes the result.
    """
    settings = _settings(window, mode, stride, padding, dilation, ceil_mode, count_include_pad, ties, layout)
    return dispatch(POOL, check.arrays(POOL.arrays, (x,), out), settings, out)


def pool_grad(
    dy: ArrayLike,
    x: ArrayLike,
    window: int | Sequence[int],
    *,
    mode: str = "max",
    stride: int | Sequence[int] | None = None,
    padding: int | str | Sequence[int | Sequence[int]] = 0,
    dilation: int | Sequence[int] = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    ties: str = "first",
    layout: str | None = None,
    out: np.ndarray | None = None,
    beta: float = 0,
) -> np.ndarray:
    """`dx + beta * out`, where dx is the gradient for x of a `pool` with these settings.

    `ties="first"` sends a window's gradient to its first extreme, and `"all"` in full to each equal one.
    """
    forward = _settings(window, mode, stride, padding, dilation, ceil_mode, count_include_pad, ties, layout)
    settings = PoolGradSettings(forward, check.real("beta", beta))
    arrays = check.arrays(POOL_GRAD.arrays, (dy, x), out)
    return dispatch(POOL_GRAD, arrays, settings, out, reads_out=settings.beta != 0)


def global_pool(x: ArrayLike, *, mode: str = "mean", layout: str | None = None) -> np.ndarray:
    """The "mean", "sum", "max" or "min" over all spatial axes, as an `(N, C)` array."""
    settings = GlobalPoolSettings(check.word("mode", mode), check.layout(layout))
    return dispatch(GLOBAL_POOL, check.arrays(GLOBAL_POOL.arrays, (x,)), settings)
