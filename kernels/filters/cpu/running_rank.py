"""Rank filters with large windows, in any dtype.

The tile is sorted once, so that each value has a place of its own in that order. A window is then a set of places, kept
as bits. Moving it flips the bits of the taps that leave and enter, and the wanted rank is found near the last one.
"""

from typing import NamedTuple

import numpy as np

from numkern.kernels.compiler.simd import Floats, Table, address, inline, itemsize
from numkern.kernels.compiler.simd.order import count_ones, sort_key
from numkern.kernels.filters.cpu.moves import LANES
from numkern.kernels.filters.cpu.steps import Rows, Step
from numkern.kernels.runtime.cpu.interrupts import is_interrupted
from numkern.kernels.runtime.cpu.routines import Routine
from numkern.kernels.runtime.cpu.scratch import table_at

_DIGITS = 256
_PIVOT, _NUMBERS, _COUNTS = range(3)  # a word of the set, the first NaN's place or -1, and the radix sort's counts
_HEAD = _COUNTS + _DIGITS


def changes(mask: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """The taps that leave a window as it moves on along an axis, and those that enter it."""
    edges = np.diff(mask.astype(np.int8), axis=axis, prepend=0, append=0)
    return np.argwhere(edges > 0), np.argwhere(edges < 0)


def words_for(values: int) -> int:
    return _HEAD + 2 * values + values // 64 + 1


class Sorted(NamedTuple):
    head: Table
    order: Table  # the index in the tile, for each place
    places: Table  # the reverse
    bits: Table


@inline
def sorted_in(step: Step, scratch: Floats) -> Sorted:
    head, size = table_at(scratch, step.ranking.room), step.ranking.values
    return Sorted(head, head + _HEAD, head + (_HEAD + size), head + (_HEAD + 2 * size))


def _sort(step: Step, places: Table, rows: Rows, scratch: Floats) -> None:
    """By the values' bytes, the lowest first."""
    room, values, count = sorted_in(step, scratch), rows.tile, rows.length
    counts, old, new = room.head + _COUNTS, room.order, room.places
    if itemsize(values) == 1:  # so that the last pass fills `order`
        old, new = new, old
    for i in range(count):
        old[i] = i
    for shift in range(0, 8 * itemsize(values), 8):
        for digit in range(_DIGITS):
            counts[digit] = 0
        for i in range(count):
            counts[sort_key(values[i]) >> shift & _DIGITS - 1] += 1
        total = 0
        for digit in range(_DIGITS):
            counts[digit], total = total, total + counts[digit]
        for i in range(count):
            index = old[i]
            digit = sort_key(values[index]) >> shift & _DIGITS - 1
            new[counts[digit]] = index
            counts[digit] += 1
        old, new = new, old
    for place in range(count):
        room.places[room.order[place]] = place
    for word in range(count // 64 + 1):
        room.bits[word] = 0
    while count and values[room.order[count - 1]] != values[room.order[count - 1]]:
        count -= 1
    room.head[_PIVOT], room.head[_NUMBERS] = 0, count if count < rows.length else -1


@inline
def _flip(bits: Table, places: Table, offsets: Table, taps: int, limit: int) -> int:
    """Gives how many of those places are under the limit."""
    under = 0
    for tap in range(taps):
        place = places[offsets[tap]]
        bits[place >> 6] ^= 1 << (place & 63)
        under += place < limit
    return under


@inline
def _from(limit: int, places: Table, offsets: Table, taps: int) -> int:
    count = 0
    for tap in range(taps):
        count += places[offsets[tap]] >= limit
    return count


@inline
def _nth_one(word: int, n: int) -> int:
    """By halving, without a branch that could be mispredicted."""
    at, width = 0, 32
    while width:
        lower = count_ones(word >> at & (1 << width) - 1)
        is_above = -(lower <= n)
        at, n, width = at + (width & is_above), n - (lower & is_above), width >> 1
    return at


def _slide(step: Step, _: Table, rows: Rows, scratch: Floats) -> None:
    room, rank, flips = sorted_in(step, scratch), step.ranking.rank, step.ranking.changes
    bits, pivot, numbers = room.bits, room.head[_PIVOT], room.head[_NUMBERS]
    places = room.places + (address(rows.source) - address(rows.tile)) // itemsize(scratch)
    under = _flip(bits, places, step.offsets, step.taps, 64 * pivot)
    nans = _from(numbers, places, step.offsets, step.taps) if numbers >= 0 else 0
    for i in range(rows.length):
        if i:
            if is_interrupted(scratch):
                return
            under -= _flip(bits, places, step.ranking.leaving, flips, 64 * pivot)
            under += _flip(bits, places, step.ranking.entering, flips, 64 * pivot)
            if numbers >= 0:
                nans += _from(numbers, places, step.ranking.entering, flips)
                nans -= _from(numbers, places, step.ranking.leaving, flips)
            places += 1
        while under > rank:
            pivot -= 1
            under -= count_ones(bits[pivot])
        while under + count_ones(bits[pivot]) <= rank:
            under += count_ones(bits[pivot])
            pivot += 1
        rows.target[i] = rows.tile[room.order[numbers if nans else 64 * pivot + _nth_one(bits[pivot], rank - under)]]
    _flip(bits, places, step.offsets, step.taps, 0)
    room.head[_PIVOT] = pivot


SORT, SLIDE = (Routine(each, rare=True, dtypes=LANES) for each in (_sort, _slide))
