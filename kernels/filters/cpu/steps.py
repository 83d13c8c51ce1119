"""The steps that a filter's stages are made of. Each is a small program that maps rows of a tile to rows.

A step may write over its source, since it reads only what lies ahead. Its vectors run past a row's end, into slack.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from numkern.kernels.compiler.simd import (
    Floats,
    Table,
    Vector,
    cast,
    floor,
    inline,
    lanes,
    maximum,
    minimum,
    rint,
    trunc,
    where,
)
from numkern.kernels.compiler.simd.last_bits import integer_sum, rounded_to_single
from numkern.kernels.compiler.simd.order import selection
from numkern.kernels.compiler.simd.wide import load_wide, store_whole, wide_lanes
from numkern.kernels.filters.cpu.moves import LANES
from numkern.kernels.filters.precision import Rounding
from numkern.kernels.runtime.cpu.interrupts import is_interrupted
from numkern.kernels.runtime.cpu.routines import REALS, Routine
from numkern.kernels.runtime.cpu.scratch import Region

NOTHING = np.zeros(0, np.int64)
IN_PLACE = -1
_STRIP = 8  # rows
_COMMON_RANKS = (9, 4), (25, 12), (27, 13)

Fold = Callable[[Vector, Vector], Vector]
Finish = Callable[[Vector, Rounding], Vector]


class Ranking(NamedTuple):
    """For the running rank filter."""

    rank: int = 0
    changes: int = 0  # the taps that leave the window as it moves on by one, and those that enter it
    leaving: Table = NOTHING
    entering: Table = NOTHING
    values: int = 0  # in a full tile
    room: Region = Region(0, 0)
    counts: Table = NOTHING  # for a folded window: how often each tap counts
    gains: Table = NOTHING  # and how much more often each that is `entering` does after a move
    tallies: Region = Region(0, 0)


class Step(NamedTuple):
    cell: int
    taps: int
    offsets: Table = NOTHING
    in_row: int = 0  # so many offsets count from the row, and the others from the start of the tile
    numbers: Table = NOTHING  # in the lanes' dtype
    runs: Table = NOTHING  # for a sum whose offsets are those of runs of taps: how many have 4, 3, 2 and 1
    pitch: int = 0  # of its rows. A step along one row has a pitch only if it cuts that row into such
    extra: int = 0  # the further results that later steps read
    target: int = IN_PLACE  # or a spare row
    shift: int = 0  # from the tile to a second one, if it works there
    symmetry: float = 0.0  # of a sum's weights
    may_overflow: bool = False
    rounding: Rounding = Rounding()
    ranking: Ranking = Ranking()


class Rows(NamedTuple):
    source: Floats
    target: Floats
    tile: Floats
    height: int
    length: int
    has_slack: bool  # in the target. Without it, a row is at least a wide vector long


@inline
def wrapped(rounding: Rounding, values: Vector) -> Vector:
    if rounding.period:
        return values - rounding.period * floor((values - rounding.least) * (1 / rounding.period))
    return values


@inline
def rounded(total: Vector, rounding: Rounding) -> Vector:
    if rounding.divisor != 1:
        total = total / rounding.divisor
    if rounding.to_single:
        return rounded_to_single(total)
    if rounding.tolerance:
        total = where(abs(total - rint(total)) <= abs(total) * rounding.tolerance, rint(total), total)
    return wrapped(rounding, trunc(total)) if rounding.truncates else total


@inline
def _unrounded(total: Vector, rounding: Rounding) -> Vector:
    return total


def mapping(
    name: str,
    value: Callable[..., Vector],
    dtypes: Sequence[np.dtype],
    width: Callable[[Floats], int] = wide_lanes,
    module: str | None = None,
) -> Routine:
    """A step whose results are `value(step, places, x)`, which is defined in `module`."""

    def apply(step: Step, places: Table, rows: Rows, scratch: Floats) -> None:
        """It goes down a strip of a few rows at a time, whose taps are then mostly in the first-level cache."""
        for first in range(0, rows.height, _STRIP):
            for start in range(0, rows.length, width(scratch)):
                if is_interrupted(scratch):
                    return
                at = first * step.pitch + (start if rows.has_slack else min(start, rows.length - width(scratch)))
                for _ in range(min(rows.height - first, _STRIP)):
                    store_whole(rows.target + at, value(step, places, rows.source + at))
                    at += step.pitch

    apply.__name__ = name
    return Routine(apply, module, rare=True, dtypes=dtypes)


def _folding(name: str, fold: Fold, finish: Finish, dtypes: Sequence[np.dtype]) -> Routine:
    @inline
    def value(step: Step, places: Table, x: Floats) -> Vector:
        total = load_wide(x + places[0])
        for tap in range(1, step.taps):
            total = fold(load_wide(x + places[tap]), total)
        return finish(total, step.rounding)

    return mapping(name, value, dtypes)


@inline
def _lifted_real(values: Vector, height: float, wrapping: Rounding) -> Vector:
    """An infinite `cval` does not wrap."""
    if wrapping.period:
        return where(abs(values) < math.inf, wrapped(wrapping, values + height), values)
    return values + height


def _lifted_extreme(name: str, fold: Fold) -> Routine:
    @inline
    def value(step: Step, places: Table, x: Floats) -> Vector:
        heights = cast(step.numbers, x)
        best = load_wide(x + places[0]) + heights[0]
        for tap in range(1, step.taps):
            best = fold(_lifted_real(load_wide(x + places[tap]), heights[tap], step.rounding), best)
        return best

    return mapping(f"lifted_{name}", value, REALS)


def _lifted_integer_extreme(name: str, fold: Fold) -> Routine:
    @inline
    def value(step: Step, places: Table, x: Floats) -> Vector:
        heights = cast(step.numbers, x)
        best = integer_sum(load_wide(x + places[0]), heights[0])
        for tap in range(1, step.taps):
            best = fold(integer_sum(load_wide(x + places[tap]), heights[tap]), best)
        return best

    return mapping(f"lifted_integer_{name}", value, ())


def _running(name: str, fold: Fold, finish: Finish, dtypes: Sequence[np.dtype]) -> Routine:
    def apply(step: Step, places: Table, rows: Rows, scratch: Floats) -> None:
        """Van Herk's method, in place: a window is the end of one stretch of `taps` rows, and the start of the next."""
        taps, pitch = step.taps, step.pitch
        for column in range(0, rows.length, wide_lanes(scratch)):
            for first in range(0, rows.height, taps):
                x = rows.target + (column + first * pitch)
                total = load_wide(x + (taps - 1) * pitch)
                for row in range(taps - 1, 0, -1):
                    store_whole(x + row * pitch, total)
                    total = fold(load_wide(x + (row - 1) * pitch), total)
                store_whole(x, finish(total, step.rounding))
                for row in range(1, min(taps, rows.height - first)):
                    entering = load_wide(x + (row + taps - 1) * pitch)
                    total = fold(entering, total) if row > 1 else entering
                    store_whole(x + row * pitch, finish(fold(load_wide(x + row * pitch), total), step.rounding))

    apply.__name__ = f"running_{name}"
    return Routine(apply, rare=True, dtypes=dtypes)


@functools.cache
def network(count: int, rank: int) -> Routine:
    select, ahead = selection(count, rank), LANES if (count, rank) in _COMMON_RANKS else ()
    return mapping(f"rank_{rank}_of_{count}", inline(lambda step, places, x: select(x, places)), ahead, lanes)


_EXTREMES = {"max": maximum, "min": minimum}
_add = inline(lambda a, b: a + b)
FOLD = {name: _folding(name, fold, _unrounded, LANES) for name, fold in _EXTREMES.items()}
RUN = {name: _running(name, fold, _unrounded, LANES) for name, fold in _EXTREMES.items()}
LIFT = {name: _lifted_extreme(name, fold) for name, fold in _EXTREMES.items()}
LIFT_INTEGERS = {name: _lifted_integer_extreme(name, fold) for name, fold in _EXTREMES.items()}
FOLD["mean"] = _folding("sum", _add, rounded, REALS)
RUN["mean"] = _running("sum", _add, rounded, REALS)
for _common in _COMMON_RANKS:  # so that `warm` and the wheel know of them
    network(*_common)
