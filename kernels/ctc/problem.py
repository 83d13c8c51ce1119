"""What the CTC kernels are asked to compute."""

from typing import NamedTuple

from numkern.kernels.core.specs import Spec


class CtcSettings(NamedTuple):
    blank: int
    reduction: str
    zero_infinity: bool


class Ctc(NamedTuple):
    log_probs: Spec  # (steps, batch, classes)
    longest: int  # of the targets
    settings: CtcSettings
    gradient: Spec | None = None
