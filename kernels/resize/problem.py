"""Which inputs each output of a resize reads, and with which weights. The modes are PyTorch's."""

import bisect
from typing import Any, NamedTuple

import numpy as np

from numkern.kernels.core.specs import Spec

_SHARPNESS = -0.75  # of the cubic in Keys (1981)
_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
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
    x_start: int = 0  # if the arrays are only a part of the whole
    y_start: int = 0


class Resize(NamedTuple):
    x: Spec
    y: Spec
    stretches: tuple[Stretch, ...]
    mode: str
    align_corners: bool
    transposed: bool = False  # for the gradient, which goes from `after` to `before`

    def taps(self, stretch: Stretch) -> Taps:
        count = self.y.shape[stretch.axis]
        outputs = range(stretch.y_start, stretch.y_start + count)
        rows = self.inputs_of(stretch, outputs) if self.transposed else outputs
        sources, weights = self._matrix(stretch, rows)
        targets = np.arange(rows.start, rows.stop)[:, None]
        if self.transposed:
            sources, targets = targets, sources
            weights = np.where((targets >= outputs.start) & (targets < outputs.stop), weights, 0)
        return taps_from(targets - stretch.y_start, sources - stretch.x_start, weights, count)

    def most_taps(self, stretch: Stretch) -> int:
        """For each output of the forward pass."""
        return len(stretch.table[0]) // (8 * stretch.after) if stretch.table else _TAPS[self.mode]

    def inputs_of(self, stretch: Stretch, outputs: range) -> range:
        """It holds all those that these outputs read, and at least one. Both count from the start of the whole."""
        if not self.transposed:
            # Only a table's sources need not ascend.
            sources = self._matrix(stretch, outputs if stretch.table else [outputs[0], outputs[-1]])[0]
            return range(int(sources.min()), int(sources.max()) + 1)
        given = range(stretch.x_start, stretch.x_start + self.x.shape[stretch.axis])
        if len(outputs) == stretch.before:
            return given
        if stretch.table:
            sources = self._matrix(stretch, given)[0]
            found = np.flatnonzero(((sources >= outputs.start) & (sources < outputs.stop)).any(1))
            return given[found[0] : found[-1] + 1] if found.size else given[:1]
        first = bisect.bisect_left(given, outputs.start, key=lambda row: self._matrix(stretch, [row])[0].max())
        end = bisect.bisect_left(given, outputs.stop, key=lambda row: self._matrix(stretch, [row])[0].min())
        first = min(first, len(given) - 1)
        return given[first : max(end, first + 1)]

    def _matrix(self, stretch: Stretch, rows: range | list[int]) -> tuple[np.ndarray, np.ndarray]:
        """The sources and weights of these outputs of the forward pass."""
        outputs = np.arange(rows.start, rows.stop) if isinstance(rows, range) else np.array(rows)
        sources, weights = _neighbours(stretch, outputs, self.mode, self.align_corners, len(self.stretches))
        return np.clip(sources, 0, stretch.before - 1).astype(np.int64), np.broadcast_to(weights, sources.shape)


def _neighbours(
    stretch: Stretch, outputs: np.ndarray, mode: str, align_corners: bool, rank: int
) -> tuple[np.ndarray, np.ndarray]:
    """A row for each output."""
    _, before, after, step, table, *_ = stretch
    if table:
        return np.frombuffer(table[0]).reshape(after, -1)[outputs], np.frombuffer(table[1]).reshape(after, -1)[outputs]
    outputs = outputs[:, None]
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
