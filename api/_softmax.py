"""Softmax and cross entropy."""

import numpy as np
from numpy.typing import ArrayLike

from numkern import _arguments as check
from numkern.dispatch.call import dispatch
from numkern.dispatch.ops.softmax import CROSS_ENTROPY, LOG_SOFTMAX, SOFTMAX, CrossEntropySettings, SoftmaxSettings


def softmax(x: ArrayLike, axis: int = -1) -> np.ndarray:
    """`exp(x) / sum(exp(x))` along an axis, without overflow. A logit of -inf gets probability 0."""
    return dispatch(SOFTMAX, check.arrays(SOFTMAX.arrays, (x,)), SoftmaxSettings(check.integer("axis", axis)))


def log_softmax(x: ArrayLike, axis: int = -1) -> np.ndarray:
    """The logarithm of `softmax`, accurate also where that underflows."""
    return dispatch(LOG_SOFTMAX, check.arrays(LOG_SOFTMAX.arrays, (x,)), SoftmaxSettings(check.integer("axis", axis)))


def cross_entropy(
    logits: ArrayLike, labels: ArrayLike, *, axis: int = -1, ignore_index: int = -100, reduction: str = "mean"
) -> np.ndarray:
    """The negative log-softmax of each label's logit.

    Args:
        logits: The classes lie along `axis`.
        labels: Class numbers, with the shape of `logits` less that axis.
        axis: The axis of the classes.
        ignore_index: A label that adds nothing to the loss and is not counted by the mean.
        reduction: "mean", "sum", or "none" for each label's own loss.
    """
    axis, ignore_index = check.integer("axis", axis), check.integer("ignore_index", ignore_index)
    settings = CrossEntropySettings(axis, ignore_index, check.word("reduction", reduction))
    arrays = check.arrays(CROSS_ENTROPY.arrays, (logits, np.asarray(labels)[()] if type(labels) is int else labels))
    return dispatch(CROSS_ENTROPY, arrays, settings)
