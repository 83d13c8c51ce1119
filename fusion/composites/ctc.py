"""CTC's loss and its gradient as traced loops, in the tuned kernel's terms, and the decoding of the best path."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numkern.dispatch.fused.indexing import SCATTER_ADD, ScatterSettings
from numkern.dispatch.ops.ctc import CTC_DECODE, CTC_LOSS, DecodeSettings
from numkern.dispatch.registry import SAVING
from numkern.fusion.composites.composite import Array, AsGiven, body_of, picked
from numkern.fusion.gradients.rules import Forward, apply, gradient_of, wide, with_saved
from numkern.fusion.loops.running import loop_op
from numkern.fusion.loops.scanning import scanned
from numkern.fusion.tracing.functions.table import positions
from numkern.kernels.ctc.problem import CtcSettings

_LOOP = loop_op("ctc")


class _Lattice(NamedTuple):
    """Each target has one more label, which no path can reach, so that there is a blank after its last."""

    classes: Array  # (batch, labels)
    counts: Array  # (batch, 1)
    differs: Array  # from the label before
    silences: Array  # (steps, batch, 1)
    emissions: Array  # (steps, batch, labels)
    is_running: Array  # (steps, batch, 1)

    def only(self, label: Array) -> Array:
        """A row in which all of the probability is at that place."""
        places = np.broadcast_to(positions(self.classes, self.classes.shape[1]), self.classes.shape)
        return np.where(places == label, 0.0, -np.inf)


def _lattice(log_probs: Array, targets: Array, input_lengths: Array, target_lengths: Array, blank: int) -> _Lattice:
    counts, log_probs = target_lengths.astype(np.int64)[:, None], log_probs.astype(np.float64)
    is_real = positions(log_probs, targets.shape[1] + 1) < counts
    classes: Array = np.where(is_real, np.pad(targets.astype(np.int64), ((0, 0), (0, 1))), blank)
    emissions = np.where(is_real, picked(log_probs, classes[None], 2), -np.inf)
    is_running = positions(log_probs, len(log_probs), 2) < input_lengths.astype(np.int64)[:, None]
    return _Lattice(
        classes, counts, classes != _moved(classes, 1, -1), log_probs[..., blank, None], emissions, is_running
    )


def _moved(row: Array, places: int, rest: Any = -np.inf) -> Array:
    """One place to the right, or with -1 to the left."""
    kept, widths = (row[:, :-1], (1, 0)) if places > 0 else (row[:, 1:], (0, 1))
    return np.pad(kept, ((0, 0), widths), constant_values=rest)


def _recursion(
    step: Callable[..., Sequence[Array]], start: Sequence[Array], lattice: _Lattice, *, reverse: bool
) -> list[Array]:
    """The last blanks and labels, and then all of them: after each step, or in reverse before it."""

    def if_running(blanks: Array, labels: Array, silence: Array, emitted: Array, is_running: Array) -> list[Array]:
        old = blanks, labels
        new = [np.where(is_running, a, b) for a, b in zip(step(*old, silence, emitted), old, strict=True)]
        return [*new, *(old if reverse else new)]

    return scanned(_LOOP, if_running, start, lattice[3:], reverse=reverse)


def _forward(lattice: _Lattice) -> tuple[Array, Array, Array]:
    """The logarithms of each target's probability, and of the paths that have reached each blank and each label."""

    def step(blanks: Array, labels: Array, silence: Array, emitted: Array) -> tuple[Array, Array]:
        arrived = np.logaddexp(blanks, _moved(labels, 1))
        return arrived + silence, np.logaddexp(labels, np.where(lattice.differs, arrived, blanks)) + emitted

    blanks, labels, *history = _recursion(step, (lattice.only(0), lattice.only(-1)), lattice, reverse=False)
    return picked(np.logaddexp(blanks, _moved(labels, 1)), lattice.counts, 1), history[0], history[1]


def _backward(lattice: _Lattice) -> list[Array]:
    """The logarithms of the probability of the rest, from each blank and each label."""

    def step(blanks: Array, labels: Array, silence: Array, emitted: Array) -> tuple[Array, Array]:
        staying, labels = blanks + silence, labels + emitted
        blanks = np.logaddexp(staying, labels)
        return blanks, np.logaddexp(labels, _moved(np.where(lattice.differs, blanks, staying), -1))

    return _recursion(step, (lattice.only(lattice.counts), lattice.only(lattice.counts - 1)), lattice, reverse=True)[2:]


@body_of(SAVING[CTC_LOSS])
def _with_gradient(
    log_probs: Array, targets: AsGiven, input_lengths: AsGiven, target_lengths: AsGiven, settings: CtcSettings
) -> tuple[Array, Array]:
    lattice, classes = _lattice(log_probs, targets, input_lengths, target_lengths, settings.blank), log_probs.shape[2]
    total, *so_far = _forward(lattice)
    silent, spoken = (np.exp(a + b - total) for a, b in zip(so_far, _backward(lattice), strict=True))
    shares = apply(SCATTER_ADD, (spoken, lattice.classes[None]), ScatterSettings(2, classes))
    shares = np.where(positions(shares, classes) == settings.blank, silent.sum(2, keepdims=True), shares)
    is_dropped = (total == -np.inf) & settings.zero_infinity
    gradient = np.where(lattice.is_running & ~is_dropped, np.where(np.isfinite(total), -shares, np.nan), 0)
    losses: Array = np.where(is_dropped, 0, 0 - total)
    if settings.reduction == "mean":
        return (losses / np.maximum(lattice.counts, 1)).mean(), gradient
    return losses.sum() if settings.reduction == "sum" else losses[:, 0], gradient


@body_of(CTC_LOSS)
def _ctc_loss(
    log_probs: Array, targets: AsGiven, input_lengths: AsGiven, target_lengths: AsGiven, settings: CtcSettings
) -> Array:
    return _with_gradient(log_probs, targets, input_lengths, target_lengths, settings)[0]


@gradient_of(CTC_LOSS, SAVING[CTC_LOSS])
def _ctc_gradient(f: Forward) -> list[Any]:
    _, gradient = with_saved(f)
    counts, weights = f.inputs[3], wide(f.dy)
    if f.settings.reduction == "mean":
        weights = weights / (np.maximum(counts.astype(weights.dtype), 1) * len(counts))
    return [gradient * weights[..., None], None, None, None]


@body_of(CTC_DECODE)
def _ctc_decode(log_probs: AsGiven, lengths: AsGiven, settings: DecodeSettings) -> tuple[Array, Array]:
    best, steps = log_probs.argmax(2).T, positions(log_probs, len(log_probs))
    is_new = (best != settings.blank) & (best != _moved(best, 1, -1))
    is_new = is_new if lengths is None else is_new & (steps < lengths.astype(np.int64)[:, None])
    counts = is_new.sum(1)
    return np.where(steps < counts[:, None], picked(best, np.argsort((~is_new).astype(np.int32), 1), 1), -1), counts
