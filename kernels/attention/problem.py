"""What the attention kernels are asked to compute."""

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
