"""Which inputs each output of a resize reads, and with which weights. The modes are PyTorch's."""

from typing import Any, NamedTuple

import numpy as np

from numkern.kernels.core.specs import Spec

_SHARPNESS = -0.75  # of the cubic in Keys (1981)
_EXACT_FLOATS = 1 << 24


class Taps(NamedTuple):
    """A sparse matrix: y[j] is the sum of `weights[i] * x[sources[i]]` for i from `starts[j]` to `starts[j + 1]`."""

    starts: np.ndarray
    sources: np.ndarray
    weights: np.ndarray


def taps_from(targets: np.ndarray, sources: np.ndarray, weights: np.ndarray, outputs: int) -> Taps:
    """Those of weight 0 are left out, so that an infinity spoils only the outputs that depend on it."""
    targets, sources, weights = (each[weights != 0] for each in np.broadcast_arrays(targets, sources, weights))
    order = np.argsort(targets, kind="stable")
    return Taps(np.searchsorted(targets[order], np.arange(outputs + 1)), sources[order], weights[order])


class Stretch(NamedTuple):
    """What happens to one axis."""

    axis: int
    before: int
    after: int
    step: float  # between outputs, in inputs
    table: tuple[bytes, bytes] | None = None  # in place of the mode: each output's sources and weights, in float64


class Resize(NamedTuple):
    x: Spec
    y: Spec
    stretches: tuple[Stretch, ...]
    mode: str
    align_corners: bool
    transposed: bool = False  # for the gradient, which goes from `after` to `before`

    def taps(self, stretch: Stretch) -> Taps:
        sources, weights = _neighbours(stretch, self.mode, self.align_corners, len(self.stretches))
        sources, targets = np.clip(sources, 0, stretch.before - 1).astype(np.int64), np.arange(stretch.after)[:, None]
        weights = np.broadcast_to(weights, sources.shape)
        if self.transposed:
            return taps_from(sources, targets, weights, stretch.before)
        return taps_from(targets, sources, weights, stretch.after)


def _neighbours(stretch: Stretch, mode: str, align_corners: bool, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """A row for each output."""
    _, before, after, step, table = stretch
    if table:
        return np.frombuffer(table[0]).reshape(after, -1), np.frombuffer(table[1]).reshape(after, -1)
    outputs = np.arange(after)[:, None]
    if mode == "nearest" and rank == 2 and after in (before, 2 * before):  # whatever the scale was
        return outputs * before // after, np.ones(1)
    if mode == "nearest":  # float32's rounding decides some ties
        real: Any = np.float32 if max(before, after) < _EXACT_FLOATS else np.float64
        return np.floor(outputs.astype(real) * real(step)), np.ones(1)
    if mode == "linear" and after == before:
        return outputs, np.ones(1)
    places = outputs * ((before - 1) / max(after - 1, 1)) if align_corners else (outputs + 0.5) * step - 0.5
    places = np.maximum(places, 0) if mode == "linear" else places
    sources = np.floor(places) + (np.arange(2) if mode == "linear" else np.arange(-1, 3))
    d, a = abs(sources - places), _SHARPNESS
    if mode == "linear":
        return sources, 1 - d
    return sources, np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, ((a * d - 5 * a) * d + 8 * a) * d - 4 * a)
