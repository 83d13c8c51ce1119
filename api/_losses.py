"""The losses, and CTC's decoding."""

import numpy as np
from numpy.typing import ArrayLike

from numkern import _arguments as check
from numkern.dispatch.call import dispatch
from numkern.dispatch.ops.ctc import CTC_DECODE, CTC_LOSS, Decoded, DecodeSettings
from numkern.dispatch.ops.softmax import CROSS_ENTROPY, CrossEntropySettings
from numkern.fusion.composites import losses
from numkern.kernels.ctc.problem import CtcSettings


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


def binary_cross_entropy(
    logits: ArrayLike, targets: ArrayLike, *, pos_weight: ArrayLike | None = None, reduction: str = "mean"
) -> np.ndarray:
    """`-pos_weight * targets * log(p) - (1 - targets) * log(1 - p)`, where p is `sigmoid(logits)`.

    `targets` has the logits' shape, and `pos_weight` broadcasts to it. `reduction` is "mean", "sum" or "none".
    """
    op, settings = losses.binary_cross_entropy, losses.BinarySettings(check.word("reduction", reduction))
    return dispatch(op, check.arrays(op.arrays, (logits, targets, pos_weight), optional=1), settings)


def ctc_loss(
    log_probs: ArrayLike,
    targets: ArrayLike,
    input_lengths: ArrayLike,
    target_lengths: ArrayLike,
    *,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> np.ndarray:
    """The negative logarithm of each target's probability, summed over all the ways to align it with its sequence.

    Args:
        log_probs: (steps, batch, classes), as from `log_softmax`.
        targets: (batch, longest) class numbers, none of them the blank. What follows a target's end is ignored.
        input_lengths: The steps of each sequence.
        target_lengths: The labels of each target.
        blank: The class that stands for no label.
        reduction: "mean" divides each loss by its target's length and averages those; "sum"; or "none".
        zero_infinity: A target that is too long for its sequence gets the loss 0, not infinity, and no gradient.
    """
    reduction, zero_infinity = check.word("reduction", reduction), check.flag("zero_infinity", zero_infinity)
    arrays = check.arrays(CTC_LOSS.arrays, (log_probs, targets, input_lengths, target_lengths))
    return dispatch(CTC_LOSS, arrays, CtcSettings(check.integer("blank", blank), reduction, zero_infinity))


def ctc_decode(log_probs: ArrayLike, lengths: ArrayLike | None = None, *, blank: int = 0) -> Decoded:
    """`(labels, lengths)` of the likeliest class at each step, without repeats and then without blanks.

    `log_probs` is (steps, batch, classes), and may as well be logits. The labels are (batch, steps), padded with -1.
    """
    arrays = check.arrays(CTC_DECODE.arrays, (log_probs, lengths), optional=1)
    return dispatch(CTC_DECODE, arrays, DecodeSettings(check.integer("blank", blank)))
