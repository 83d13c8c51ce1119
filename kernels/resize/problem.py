"""Which inputs each output of a resize reads, and with which weights. The modes are PyTorch's."""

import bisect
from typing import Any, NamedTuple, Protocol

import numpy as np

from numkern.kernels.core.sizes import room_for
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


class Sampling(Protocol):
    """It is a rule of the caller's for an axis's sources and weights. It must be a named tuple, like all settings."""

    @property
    def taps(self) -> int:
        """That is how many each output has."""

    @property
    def repeats(self) -> int | None:
        """That is how often each input stands in the result, if it does nothing else."""

    def matrix(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns a row of sources and one of weights for each output."""


class Stretch(NamedTuple):
    """What happens to one axis."""

    axis: int
    before: int
    after: int
    step: float  # between outputs, in inputs
    table: Sampling | None = None  # in place of the mode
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
        """For a size, it may have more outputs than are used."""
        count = self.y.shape[stretch.axis]
        is_whole = not (self.transposed or stretch.x_start or stretch.y_start)
        if is_whole and stretch.table and (repeats := stretch.table.repeats):
            room = room_for(count)
            return Taps(np.arange(room + 1), np.arange(room) // repeats, np.ones(room))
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
        return stretch.table.taps if stretch.table else _TAPS[self.mode]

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
        return table.matrix(outputs)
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
