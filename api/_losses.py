"""Binary cross entropy, and CTC's loss and decoding."""

import numpy as np
from numpy.typing import ArrayLike

from numkern import _arguments as check
from numkern.dispatch.call import dispatch
from numkern.dispatch.ops.ctc import CTC_DECODE, CTC_LOSS, Decoded, DecodeSettings
from numkern.fusion.composites import losses
from numkern.kernels.ctc.problem import CtcSettings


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
