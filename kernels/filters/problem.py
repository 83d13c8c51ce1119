"""What an image filter is asked to compute."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numkern.kernels.core.specs import Spec

CONSTANT = "zeros"  # the mode that pads with `cval`


class Side(NamedTuple):
    """A window along one axis, and the padding that it slides over."""

    axis: int
    taps: int
    before: int
    after: int
    mode: str  # one of `PADDING_MODES`


class Stage(NamedTuple):
    """One window. Its result is stored in the filter's dtype before the next stage pads and reads it, as in SciPy."""

    kind: str  # "sum", "mean", "max", "min" or "rank"
    sides: tuple[Side, ...]
    footprint: bytes | None = None  # a bool for each tap, if not all count
    numbers: bytes | None = None  # a float64 for each that counts: its weight, its height, or how often it is ranked
    rank: int = 0
    is_line: bool = False  # a sum as `correlate1d` makes it, which counts weights of 0 and pairs equal ones
    is_folded: bool = False  # It was longer, and suits only arrays of one size.

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(side.taps for side in self.sides)

    @property
    def terms(self) -> int:
        return math.prod(self.shape) if self.footprint is None else self.footprint.count(1)

    @property
    def is_sum(self) -> bool:
        return self.kind in ("sum", "mean")

    @property
    def is_box(self) -> bool:
        """Whether it folds consecutive values along one axis, all alike."""
        return len(self.sides) == 1 and self.kind in ("mean", "max", "min") and not (self.footprint or self.numbers)

    def mask(self) -> np.ndarray:
        if self.footprint is None:
            return np.ones(self.shape, bool)
        return np.frombuffer(self.footprint, bool).reshape(self.shape)

    def values(self) -> np.ndarray:
        return np.frombuffer(self.numbers or b"")

    def with_weights(self, weights: np.ndarray) -> "Stage":
        weights = weights.astype(np.float64, copy=False)
        if self.is_line or weights.all():
            return self._replace(numbers=weights.tobytes())
        return self._replace(footprint=(weights != 0).tobytes(), numbers=weights[weights != 0].tobytes())

    def shape_from(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        growth = {side.axis: side.before + side.after - side.taps + 1 for side in self.sides}
        return tuple(size + growth.get(axis, 0) for axis, size in enumerate(shape))


def shape_after(stages: Sequence[Stage], shape: tuple[int, ...]) -> tuple[int, ...]:
    for stage in stages:
        shape = stage.shape_from(shape)
    return shape


class Filter(NamedTuple):
    """Either it has one stage, or each has an axis of its own."""

    x: Spec
    y: Spec
    stages: tuple[Stage, ...]
    cval: float  # or an int, with digits that a float would lose
