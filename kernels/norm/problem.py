"""What the tuned norms and softmax are asked to compute."""

from typing import NamedTuple

import numpy as np

from numkern.kernels.core.specs import Spec


class BatchNorm(NamedTuple):
    x: Spec
    y: Spec  # or dx, for the gradient
    axes: tuple[int, ...]  # those that scale, shift, mean and var have
    eps: float
    momentum: float = 0.0
    dy: Spec | None = None
    residual: Spec | None = None  # added to y
    relu: bool = False  # after that

    @property
    def statistics_shape(self) -> tuple[int, ...]:
        """The shape in which they broadcast against x."""
        return tuple(size if axis in self.axes else 1 for axis, size in enumerate(self.x.shape))

    @property
    def other_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.x.shape)) if axis not in self.axes)

    @property
    def samples(self) -> int:
        """The number of values behind one statistic."""
        return self.x.pick(self.other_axes).size


class Lrn(NamedTuple):
    x: Spec  # (*others, channels)
    dy: Spec | None  # if it is given, the result is the gradient
    result: Spec
    size: int
    alpha: float
    beta: float
    k: float


class CrossEntropy(NamedTuple):
    logits: Spec  # (*the labels' axes, classes)
    dtype: np.dtype  # of the loss
    ignore_index: int
    reduction: str


class Softmax(NamedTuple):
    x: Spec  # (*others, the axis that sums to 1)
    y: Spec
    log: bool


class Sets(NamedTuple):
    """The sets of x's values that are each normalised on their own."""

    along: tuple[int, ...]  # the axes that scale and shift have. Without groups, a set spans just these
    eps: float
    centred: bool = True  # otherwise the mean is taken to be 0
    groups: int | None = None  # of the channels. A set is one of them in one sample
    batch: int | None = None


class SampleNorm(NamedTuple):
    """Layer, RMS, group or instance norm. With a dy, its gradients."""

    sets: Sets
    x: Spec
    y: Spec  # or dx
    scale: Spec | None
    shift: Spec | None = None
    dy: Spec | None = None
