"""The step that makes weighted sums of short integers, whose order cannot change the result.

It keeps eight vectors of results in registers: eight rows of a strip, or a stretch of one row. Taps that lie as
far apart as those vectors form *runs*, which share their loads.
"""

from collections.abc import Callable

import numpy as np

from numkern.kernels.compiler.simd import Floats, Table, cast, inline, lanes, trunc, zero_tile
from numkern.kernels.compiler.simd.tile import sliding_products, storing
from numkern.kernels.compiler.simd.wide import REGISTERS, wide_lanes
from numkern.kernels.filters.cpu.steps import Rows, Step, wrapped
from numkern.kernels.runtime.cpu.interrupts import is_interrupted
from numkern.kernels.runtime.cpu.routines import Routine

_BLOCK, _LONGEST_RUN = 8, 4

_four, _three, _two, _one = map(sliding_products, range(_LONGEST_RUN, 0, -1))
_store_scaled = storing(inline(lambda total, scale: total * scale))
_store_whole = storing(inline(lambda total, scale, rounding: wrapped(rounding, trunc(total * scale))))


def _summing(rows: int, vectors: int) -> Callable[..., None]:
    zeros = zero_tile(rows, vectors)

    @inline
    def block(step: Step, places: Table, x: Floats, y: Floats, pitch: int) -> None:
        sums, weights, runs = zeros(x), cast(step.numbers, x), step.runs
        for _ in range(runs[0]):
            sums, places, weights = _four(sums, x + places[0], pitch, weights), places + 1, weights + 4
        for _ in range(runs[1]):
            sums, places, weights = _three(sums, x + places[0], pitch, weights), places + 1, weights + 3
        for _ in range(runs[2]):
            sums, places, weights = _two(sums, x + places[0], pitch, weights), places + 1, weights + 2
        for i in range(runs[3]):
            sums = _one(sums, x + places[i], pitch, weights + i)
        scale = 1 + step.rounding.tolerance  # for such small sums, that does as much as rounding to a whole number
        if step.rounding.truncates:
            _store_whole(sums, y, pitch, scale, step.rounding)
        else:
            _store_scaled(sums, y, pitch, scale)

    return block


_block, _wide_vector = _summing(_BLOCK, 1), _summing(1, REGISTERS)


def _along_row(step: Step, places: Table, rows: Rows, scratch: Floats) -> None:
    side, wide = lanes(scratch), wide_lanes(scratch)
    whole = rows.length - rows.length % (_BLOCK * side)
    for i in range(0, whole, _BLOCK * side):
        if is_interrupted(scratch):
            return
        _block(step, places, rows.source + i, rows.target + i, side)
    for start in range(whole, rows.length, wide):
        i = start if rows.has_slack else min(start, rows.length - wide)
        _wide_vector(step, places, rows.source + i, rows.target + i, side)


def _down_rows(step: Step, places: Table, rows: Rows, scratch: Floats) -> None:
    pitch, whole = step.pitch, rows.height - rows.height % _BLOCK
    for row in range(0, whole, _BLOCK):
        if is_interrupted(scratch):
            return
        for i in range(row * pitch, row * pitch + rows.length, lanes(scratch)):
            _block(step, places, rows.source + i, rows.target + i, pitch)
    for row in range(whole, rows.height):
        for i in range(row * pitch, row * pitch + rows.length, wide_lanes(scratch)):
            _wide_vector(step, places, rows.source + i, rows.target + i, pitch)


ALONG_ROW, DOWN_ROWS = (Routine(each, rare=True) for each in (_along_row, _down_rows))


def in_runs(offsets: np.ndarray, pitch: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The taps in their new order, the first tap of each run, and how many runs there are of each length."""
    order = np.lexsort((offsets, offsets % pitch))
    lines = np.split(order, np.flatnonzero(np.diff(offsets[order]) != pitch) + 1)
    runs = [line[i : i + _LONGEST_RUN] for line in lines for i in range(0, len(line), _LONGEST_RUN)]
    runs.sort(key=len, reverse=True)
    counts = np.bincount([_LONGEST_RUN - len(run) for run in runs], minlength=_LONGEST_RUN)
    return np.concatenate([order[:0], *runs]), np.array([run[0] for run in runs], np.int64), counts
