"""Softmax."""

import numpy as np
from numpy.typing import ArrayLike

from numkern import _arguments as check
from numkern.dispatch.call import dispatch
from numkern.dispatch.ops.softmax import LOG_SOFTMAX, SOFTMAX, SoftmaxSettings


def softmax(x: ArrayLike, axis: int = -1) -> np.ndarray:
    """`exp(x) / sum(exp(x))` along an axis, without overflow. A logit of -inf gets probability 0."""
    return dispatch(SOFTMAX, check.arrays(SOFTMAX.arrays, (x,)), SoftmaxSettings(check.integer("axis", axis)))


def log_softmax(x: ArrayLike, axis: int = -1) -> np.ndarray:
    """The logarithm of `softmax`, accurate also where that underflows."""
    return dispatch(LOG_SOFTMAX, check.arrays(LOG_SOFTMAX.arrays, (x,)), SoftmaxSettings(check.integer("axis", axis)))
