"""Softmax and cross entropy. Released pickles name them here."""

import numpy as np
from numpy.typing import ArrayLike

from numkern import _arguments as check
from numkern.dispatch.call import dispatch
from numkern.dispatch.ops.softmax import CROSS_ENTROPY, LOG_SOFTMAX, SOFTMAX, CrossEntropySettings, SoftmaxSettings
from numkern.fusion.composites import losses


def softmax(x: ArrayLike, axis: int = -1) -> np.ndarray:
    """`exp(x) / sum(exp(x))` along an axis, without overflow. A logit of -inf gets probability 0."""
    return dispatch(SOFTMAX, check.arrays(SOFTMAX.arrays, (x,)), SoftmaxSettings(check.integer("axis", axis)))


def log_softmax(x: ArrayLike, axis: int = -1) -> np.ndarray:
    """The logarithm of `softmax`, accurate also where that underflows."""
    return dispatch(LOG_SOFTMAX, check.arrays(LOG_SOFTMAX.arrays, (x,)), SoftmaxSettings(check.integer("axis", axis)))


def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    axis: int = -1,
    ignore_index: int = -100,
    reduction: str = "mean",
    weight: ArrayLike | None = None,
    label_smoothing: float = 0.0,
) -> np.ndarray:
    """The negative log-softmax of each label's logit.

    Args:
        logits: The classes lie along `axis`.
        labels: Class numbers, with the shape of `logits` less that axis; or probabilities, with the shape of `logits`.
        axis: The axis of the classes. PyTorch's is 1.
        ignore_index: A class number that adds nothing to the loss and is not counted by the mean.
        reduction: "mean", "sum", or "none" for each label's own loss.
        weight: A factor for each class. With class numbers, the mean divides by the sum of their weights.
        label_smoothing: The share of each label that is spread evenly over all classes.
    """
    axis, ignore_index = check.integer("axis", axis), check.integer("ignore_index", ignore_index)
    settings = CrossEntropySettings(axis, ignore_index, check.word("reduction", reduction))
    smoothing, labels = check.real("label_smoothing", label_smoothing), check.whole_numbers(labels)
    if weight is None and not smoothing:
        arrays = check.arrays(CROSS_ENTROPY.arrays, (logits, labels))
        if arrays[0].shape != arrays[1].shape:
            return dispatch(CROSS_ENTROPY, arrays, settings)
    arrays = check.arrays(losses.WEIGHTED.arrays, (logits, labels, weight), optional=1)
    return dispatch(losses.WEIGHTED, arrays, losses.WeightedSettings(settings, smoothing))
