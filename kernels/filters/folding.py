"""Shortens a window that is far longer than the array. Taps that always meet the same value become one."""

import functools
import math

import numpy as np

from numkern.kernels.filters.problem import Side, Stage

_MOST_UNFOLDED = 4096  # taps. Folding changes the order of a sum, so it is done only where it saves much
_MOST_UNFOLDED_IN_BOX = 256


def period_of(side: Side, size: int) -> int | None:
    """After so many places the padded axis repeats itself. Padding that is the same all along has no period."""
    return {"symmetric": 2 * size, "reflect": max(2 * size - 2, 1), "circular": size}.get(side.mode)


def may_be_too_long(stage: Stage) -> bool:
    """Whether what is done with it depends on the array's shape."""
    return stage.is_folded or math.prod(stage.shape) > (_MOST_UNFOLDED_IN_BOX if stage.is_box else _MOST_UNFOLDED)


def is_too_long(stage: Stage, shape: tuple[int, ...]) -> bool:
    if not may_be_too_long(stage) or 0 in shape:
        return False
    return any(max(side.before, side.after) > 2 * shape[side.axis] for side in stage.sides)


def clipped(side: Side, size: int) -> Side:
    """It reaches every value that the whole side does."""
    reach = period_of(side, size) or size
    before, after = min(side.before, reach), min(side.after, reach)
    return side._replace(taps=side.taps - (side.before - before) - (side.after - after), before=before, after=after)


def _folded_outwards(taps: np.ndarray, reach: int, is_periodic: bool, fold: np.ufunc) -> np.ndarray:
    """For the taps on one side of the centre, along the last axis."""
    if taps.shape[-1] <= reach:
        return taps
    folded = taps[..., :reach].copy()
    if not is_periodic:
        folded[..., -1] = fold.reduce(taps[..., reach - 1 :], axis=-1)
    elif reach * reach < taps.shape[-1]:  # with many periods this loop is the shorter one, and NumPy sums in pairs
        for start in range(reach):
            folded[..., start] = fold.reduce(taps[..., start::reach], axis=-1)
    else:
        for period in np.split(taps, range(reach, taps.shape[-1], reach), axis=-1)[1:]:
            fold(folded[..., : period.shape[-1]], period, out=folded[..., : period.shape[-1]])
    return folded


def _folded_along(taps: np.ndarray, position: int, side: Side, size: int, fold: np.ufunc) -> np.ndarray:
    """Both halves are folded alike, so symmetric weights stay symmetric."""
    period, taps = period_of(side, size), np.moveaxis(taps, position, -1)
    earlier, centre, later = np.split(taps, [side.before, side.before + 1], axis=-1)
    earlier = _folded_outwards(np.flip(earlier, -1), period or size, period is not None, fold)
    later = _folded_outwards(later, period or size, period is not None, fold)
    return np.moveaxis(np.concatenate([np.flip(earlier, -1), centre, later], axis=-1), -1, position)


def _folded_array(taps: np.ndarray, stage: Stage, shape: tuple[int, ...], fold: np.ufunc) -> np.ndarray:
    for position, side in enumerate(stage.sides):
        taps = _folded_along(taps, position, side, shape[side.axis], fold)
    return taps


def _numbers(stage: Stage, shape: tuple[int, ...]) -> np.ndarray:
    """The folded window's weights or heights, or how many of a rank's taps each of its own stands for."""
    if stage.kind == "rank" and stage.footprint is None:
        lines = (
            _folded_along(np.broadcast_to(1.0, side.taps), 0, side, shape[side.axis], np.add) for side in stage.sides
        )
        return functools.reduce(np.multiply.outer, lines)
    fold, absent = {"max": (np.maximum, -np.inf), "min": (np.minimum, np.inf)}.get(stage.kind, (np.add, 0.0))
    if stage.footprint is None:
        return _folded_array(stage.values().reshape(stage.shape), stage, shape, fold)
    numbers = np.full(stage.shape, absent)
    numbers[stage.mask()] = 1 if stage.kind == "rank" else stage.values()
    return _folded_array(numbers, stage, shape, fold)


def folded_line(side: Side, weights: np.ndarray, shape: tuple[int, ...]) -> Stage:
    """A sum along one axis. Weights that are too many are not even copied."""
    if not is_too_long(Stage("sum", (side,)), shape):
        return Stage("sum", (side,), numbers=weights.tobytes(), is_line=True)
    size = shape[side.axis]
    weights = _folded_along(weights, 0, side, size, np.add)
    return Stage("sum", (clipped(side, size),), numbers=weights.tobytes(), is_line=True, is_folded=True)


def folded(stage: Stage, shape: tuple[int, ...]) -> Stage:
    """For any stage but a mean. One that is not too long, or whose weights are not known, comes back as it is."""
    if not is_too_long(stage, shape) or (stage.kind == "sum" and stage.numbers is None):
        return stage
    short = stage._replace(sides=tuple(clipped(side, shape[side.axis]) for side in stage.sides))
    if stage.footprint is not None:
        short = short._replace(footprint=_folded_array(stage.mask(), stage, shape, np.logical_or).tobytes())
    if stage.numbers is not None or stage.kind == "rank":
        short = short._replace(numbers=_numbers(stage, shape)[short.mask()].tobytes())
    return short
