"""What the attention kernels are asked to compute."""

import math
from typing import NamedTuple

from numkern.kernels.core.specs import Spec


class Attention(NamedTuple):
    """All arrays are broadcast to (*batch, heads of k, heads of q for each, rows, columns)."""

    q: Spec
    k: Spec
    v: Spec
    mask: Spec | None
    y: Spec
    causal: bool
    scale: float
    statistics: Spec | None = None  # of both the rows' largest scores, and 1 over their sums of exponentials
    gradients: tuple[Spec, ...] = ()  # dy, dq, dk and dv
    # The rest is for the forward pass alone, where it stands for a formula that a user has spelt out.
    hidden: float = -math.inf  # the score of a key that a boolean mask hides
    added: Spec | None = None  # to the scores, after the mask has chosen
    empty_row: float = 0.0  # the weights of a row whose scores are all minus infinity: 0 or NaN
    invalid_row: float = math.nan  # and those of a row that holds a NaN or plus infinity
