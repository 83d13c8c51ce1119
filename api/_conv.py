"""Convolution, its gradients and its transpose."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from numkern import _arguments as check
from numkern.dispatch.call import dispatch
from numkern.dispatch.ops.conv import (
    CONV,
    CONV_BACKWARD,
    CONV_GRAD_INPUT,
    CONV_GRAD_WEIGHT,
    CONV_TRANSPOSE,
    ConvGradients,
    ConvSettings,
    InputGradSettings,
    TransposeSettings,
    WeightGradSettings,
)
from numkern.dispatch.ops.conv_geometry import GeometrySettings

Ints = int | Sequence[int]
Padding = int | str | Sequence[Ints]


def _geometry(
    stride: Ints, padding: Padding, padding_mode: str, dilation: Ints, groups: int, flip: bool, layout: str | None
) -> GeometrySettings:
    return GeometrySettings(
        check.per_axis("stride", stride),
        check.padding(padding),
        check.word("padding_mode", padding_mode),
        check.per_axis("dilation", dilation),
        check.integer("groups", groups),
        check.flag("flip", flip),
        check.layout(layout),
    )


def conv(
    x: ArrayLike,
    w: ArrayLike,
    b: ArrayLike | None = None,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    padding_mode: str = "zeros",
    dilation: Ints = 1,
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
    geometry = _geometry(stride, padding, padding_mode, dilation, groups, flip, layout)
    settings = ConvSettings(
        geometry, check.activation(activation), check.number("alpha", alpha), check.number("beta", beta)
    )
    arrays = check.arrays(CONV.arrays, (x, w, b), out, optional=1)
    return dispatch(CONV, arrays, settings, out, reads_out=settings.beta != 0)


def conv_grad_input(
    dy: ArrayLike,
    w: ArrayLike,
    x_shape: Sequence[int],
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    padding_mode: str = "zeros",
    dilation: Ints = 1,
    groups: int = 1,
    flip: bool = False,
    layout: str | None = None,
    alpha: complex = 1,
    beta: complex = 0,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """`alpha * dx + beta * out`, where dx is the gradient for x of a `conv` with these settings. It conjugates w."""
    geometry = _geometry(stride, padding, padding_mode, dilation, groups, flip, layout)
    shape = check.shape("x_shape", x_shape)
    settings = InputGradSettings(geometry, shape, check.number("alpha", alpha), check.number("beta", beta))
    arrays = check.arrays(CONV_GRAD_INPUT.arrays, (dy, w), out)
    return dispatch(CONV_GRAD_INPUT, arrays, settings, out, reads_out=settings.beta != 0)


def conv_grad_weight(
    dy: ArrayLike,
    x: ArrayLike,
    w_shape: Sequence[int],
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    padding_mode: str = "zeros",
    dilation: Ints = 1,
    groups: int = 1,
    flip: bool = False,
    layout: str | None = None,
    alpha: complex = 1,
    beta: complex = 0,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """`alpha * dw + beta * out`, where dw is the gradient for w of a `conv` with these settings. It conjugates x."""
    geometry = _geometry(stride, padding, padding_mode, dilation, groups, flip, layout)
    shape = check.shape("w_shape", w_shape)
    settings = WeightGradSettings(geometry, shape, check.number("alpha", alpha), check.number("beta", beta))
    arrays = check.arrays(CONV_GRAD_WEIGHT.arrays, (dy, x), out)
    return dispatch(CONV_GRAD_WEIGHT, arrays, settings, out, reads_out=settings.beta != 0)


def conv_backward(
    dy: ArrayLike,
    x: ArrayLike,
    w: ArrayLike,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    padding_mode: str = "zeros",
    dilation: Ints = 1,
    groups: int = 1,
    flip: bool = False,
    layout: str | None = None,
) -> ConvGradients:
    """The gradients `(dx, dw, db)` of a `conv` with these settings, given the gradient of its result."""
    geometry = _geometry(stride, padding, padding_mode, dilation, groups, flip, layout)
    return dispatch(CONV_BACKWARD, check.arrays(CONV_BACKWARD.arrays, (dy, x, w)), geometry)


def conv_transpose(
    x: ArrayLike,
    w: ArrayLike,
    b: ArrayLike | None = None,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    padding_mode: str = "zeros",
    dilation: Ints = 1,
    groups: int = 1,
    flip: bool = False,
    layout: str | None = None,
    output_padding: Ints = 0,
    output_size: Ints | None = None,
    activation: str | tuple[str, float] | None = None,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """The transpose of a `conv` with the same settings, plus a bias. w is `(in, out / groups, *kernel)`.

    The result's natural size is `(size - 1) * stride + dilation * (k - 1) + 1`, less the padding; for "same" it is
    `size * stride`. `output_padding` adds to that, or else `output_size` gives any spatial size from the natural one
    up. Positions that no input reaches hold the bias.
    """
    settings = TransposeSettings(
        _geometry(stride, padding, padding_mode, dilation, groups, flip, layout),
        check.per_axis("output_padding", output_padding),
        None if output_size is None else check.per_axis("output_size", output_size),
        check.activation(activation),
    )
    return dispatch(CONV_TRANSPOSE, check.arrays(CONV_TRANSPOSE.arrays, (x, w, b), out, optional=1), settings, out)
