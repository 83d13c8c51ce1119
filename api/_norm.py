"""Batch norm and softmax."""

import numpy as np
from numpy.typing import ArrayLike

from numkern import _arguments as check
from numkern.dispatch.call import dispatch
from numkern.dispatch.ops.norm import BATCH_NORM, LOG_SOFTMAX, SOFTMAX, BatchNormSettings, SoftmaxSettings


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
    settings = BatchNormSettings(check.real("eps", eps), check.word("mode", mode), check.layout(layout))
    return dispatch(BATCH_NORM, check.arrays(BATCH_NORM.arrays, (x, scale, shift, mean, var), out), settings, out)


def softmax(x: ArrayLike, axis: int = -1) -> np.ndarray:
    """`exp(x) / sum(exp(x))` along an axis, without overflow. A logit of -inf gets probability 0."""
    return dispatch(SOFTMAX, check.arrays(SOFTMAX.arrays, (x,)), SoftmaxSettings(check.integer("axis", axis)))


def log_softmax(x: ArrayLike, axis: int = -1) -> np.ndarray:
    """The logarithm of `softmax`, accurate also where that underflows."""
    return dispatch(LOG_SOFTMAX, check.arrays(LOG_SOFTMAX.arrays, (x,)), SoftmaxSettings(check.integer("axis", axis)))
