"""Batch, layer, RMS, group and instance norm, and local response normalisation."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from numkern import _arguments as check
from numkern.dispatch.call import dispatch
from numkern.dispatch.ops.norm import (
    BATCH_NORM,
    BATCH_NORM_GRAD,
    BATCH_NORM_TRAIN,
    LRN,
    LRN_GRAD,
    BatchNormGradients,
    BatchNormSettings,
    LrnSettings,
    Normalised,
    TrainSettings,
)
from numkern.dispatch.ops.sample_norm import (
    GROUP_NORM,
    INSTANCE_NORM,
    LAYER_NORM,
    RMS_NORM,
    AxisSettings,
    GroupSettings,
)


def _batch_norm_settings(eps: float, mode: str, layout: str | None) -> BatchNormSettings:
    return BatchNormSettings(check.real("eps", eps), check.word("mode", mode), check.layout(layout))


def batch_norm(
    x: ArrayLike,
    scale: ArrayLike,
    shift: ArrayLike,
    mean: ArrayLike,
    var: ArrayLike,
    *,
    eps: float = 1e-5,
    mode: str = "spatial",
    layout: str | None = None,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """`(x - mean) / sqrt(var + eps) * scale + shift`, in x's dtype if that is a floating one.

    With `mode="spatial"` the four statistics have one value for each channel, which is axis 1 unless `layout` says
    otherwise. With `"per-activation"` they have the shape of one sample.
    """
    settings = _batch_norm_settings(eps, mode, layout)
    return dispatch(BATCH_NORM, check.arrays(BATCH_NORM.arrays, (x, scale, shift, mean, var), out), settings, out)


def batch_norm_train(
    x: ArrayLike,
    scale: ArrayLike,
    shift: ArrayLike,
    running_mean: ArrayLike | None = None,
    running_var: ArrayLike | None = None,
    *,
    momentum: float = 0.1,
    eps: float = 1e-5,
    mode: str = "spatial",
    layout: str | None = None,
) -> Normalised:
    """`batch_norm` with the batch's own mean and biased variance: `(y, mean, var, running_mean, running_var)`.

    The running values come back as new arrays, `(1 - momentum) * old + momentum * new` with the unbiased variance,
    or as None if they were not given.
    """
    settings = TrainSettings(_batch_norm_settings(eps, mode, layout), check.real("momentum", momentum))
    arrays = check.arrays(BATCH_NORM_TRAIN.arrays, (x, scale, shift, running_mean, running_var), optional=2)
    return dispatch(BATCH_NORM_TRAIN, arrays, settings)


def batch_norm_grad(
    dy: ArrayLike,
    x: ArrayLike,
    scale: ArrayLike,
    mean: ArrayLike,
    var: ArrayLike,
    *,
    eps: float = 1e-5,
    mode: str = "spatial",
    layout: str | None = None,
) -> BatchNormGradients:
    """The gradients `(dx, dscale, dshift)` of `batch_norm_train`, given the `mean` and `var` that it returned."""
    arrays = check.arrays(BATCH_NORM_GRAD.arrays, (dy, x, scale, mean, var))
    return dispatch(BATCH_NORM_GRAD, arrays, _batch_norm_settings(eps, mode, layout))


def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    shift: ArrayLike | None = None,
    *,
    axis: int | Sequence[int] = -1,
    eps: float = 1e-5,
) -> np.ndarray:
    """`(x - mean) / sqrt(var + eps) * scale + shift`, with x's mean and biased variance over one or several axes.

    `scale` and `shift` have the shape of those axes, in x's order.
    """
    settings = AxisSettings(check.per_axis("axis", axis), check.real("eps", eps))
    return dispatch(LAYER_NORM, check.arrays(LAYER_NORM.arrays, (x, scale, shift), optional=2), settings)


def rms_norm(
    x: ArrayLike, scale: ArrayLike | None = None, *, axis: int | Sequence[int] = -1, eps: float = 1e-6
) -> np.ndarray:
    """`x / sqrt(mean(x²) + eps) * scale`, with the mean over one or several axes, whose shape `scale` has."""
    settings = AxisSettings(check.per_axis("axis", axis), check.real("eps", eps))
    return dispatch(RMS_NORM, check.arrays(RMS_NORM.arrays, (x, scale), optional=1), settings)


def group_norm(
    x: ArrayLike,
    groups: int,
    scale: ArrayLike | None = None,
    shift: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
    layout: str | None = None,
) -> np.ndarray:
    """Normalises each sample over each of `groups` equal runs of channels, and then scales and shifts each channel."""
    settings = GroupSettings(check.integer("groups", groups), check.real("eps", eps), check.layout(layout))
    return dispatch(GROUP_NORM, check.arrays(GROUP_NORM.arrays, (x, scale, shift), optional=2), settings)


def instance_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    shift: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
    layout: str | None = None,
) -> np.ndarray:
    """`group_norm` with a group for each channel."""
    settings = GroupSettings(None, check.real("eps", eps), check.layout(layout))
    return dispatch(INSTANCE_NORM, check.arrays(INSTANCE_NORM.arrays, (x, scale, shift), optional=2), settings)


def _lrn_settings(size: int, alpha: float, beta: float, k: float, layout: str | None) -> LrnSettings:
    numbers = check.real("alpha", alpha), check.real("beta", beta), check.real("k", k)
    return LrnSettings(check.integer("size", size), *numbers, check.layout(layout))


def lrn(
    x: ArrayLike, size: int = 5, *, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0, layout: str | None = None
) -> np.ndarray:
    """`x / (k + alpha / size * s) ** beta`, where s sums the squares over `size` neighbouring channels.

    An even window has its extra channel before the centre.
    """
    return dispatch(LRN, check.arrays(LRN.arrays, (x,)), _lrn_settings(size, alpha, beta, k, layout))


def lrn_grad(
    dy: ArrayLike,
    x: ArrayLike,
    size: int = 5,
    *,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    layout: str | None = None,
) -> np.ndarray:
    """The gradient for x of an `lrn` with these settings."""
    return dispatch(LRN_GRAD, check.arrays(LRN_GRAD.arrays, (dy, x)), _lrn_settings(size, alpha, beta, k, layout))
