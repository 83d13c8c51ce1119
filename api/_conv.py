"""Convolution."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from numkern import _arguments as check
from numkern.dispatch.call import dispatch
from numkern.dispatch.ops.conv import CONV, ConvSettings


def conv(
    x: ArrayLike,
    w: ArrayLike,
    b: ArrayLike | None = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | str | Sequence[int | Sequence[int]] = 0,
    padding_mode: str = "zeros",
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    flip: bool = False,
    layout: str | None = None,
    activation: str | tuple[str, float] | None = None,
    alpha: complex = 1,
    beta: complex = 0,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Convolve in 1, 2 or 3 dimensions: `activation(alpha * conv(x, w) + b + beta * out)`.

    Args:
        x: The input, with the axes that `layout` names.
        w: `(out, in / groups, *kernel)` in every layout. If the layout has no C, the bare kernel.
        b: One value for each filter.
        stride: An int, or one for each spatial axis.
        padding: An int, an int or a `(before, after)` pair for each axis, or "valid", "same", "half" or "full".
        padding_mode: "zeros", "reflect", "symmetric", "replicate" or "circular".
        dilation: The distance between the kernel's taps.
        groups: The number of separate convolutions that the channels and filters are divided among.
        flip: False is cross-correlation, as in most networks. True is true convolution.
        layout: x's axes as letters, such as "NHWC" or "HW". The default is "NCW", "NCHW" or "NCDHW".
        activation: The name of one of numkern's activations, or `("relu", slope)`.
        alpha: Scales the convolution.
        beta: Scales the old values of `out`. With 0 they are not read.
        out: Takes the result. It may overlap the inputs.

    Returns:
        An array with x's layout.
    """
    settings = ConvSettings(
        check.per_axis("stride", stride),
        check.padding(padding),
        check.word("padding_mode", padding_mode),
        check.per_axis("dilation", dilation),
        check.integer("groups", groups),
        check.flag("flip", flip),
        check.layout(layout),
        check.activation(activation),
        check.number("alpha", alpha),
        check.number("beta", beta),
    )
    arrays = check.arrays(CONV.arrays, (x, w, b), out, optional=1)
    return dispatch(CONV, arrays, settings, out, reads_out=settings.beta != 0)
