"""The running rank filter for a folded window, whose taps each count several times.

In the place of a bit, each of the sorted values has a tally. Each group of them has one too, to find a rank quickly.
"""

import numpy as np

from numkern.kernels.compiler.simd import Floats, Table, address, inline, itemsize
from numkern.kernels.filters.cpu.running_rank import sorted_in
from numkern.kernels.filters.cpu.steps import Rows, Step
from numkern.kernels.filters.problem import Stage
from numkern.kernels.runtime.cpu.interrupts import is_interrupted
from numkern.kernels.runtime.cpu.routines import Routine
from numkern.kernels.runtime.cpu.scratch import table_at

_GROUP_BITS = 8


def changes(stage: Stage, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """The taps whose counts change as the window moves on along an axis, and what each gains."""
    counts = np.zeros(stage.shape, np.int64)
    counts[stage.mask()] = stage.values()
    gains = -np.diff(counts, axis=axis, prepend=0, append=0)
    return np.argwhere(gains), gains[gains != 0]


def words_for(values: int) -> int:
    return values + (values >> _GROUP_BITS) + 1


@inline
def _add(step: Step, tallies: Table, place: int, count: int) -> None:
    tallies[place] += count
    tallies[step.ranking.values + (place >> _GROUP_BITS)] += count


@inline
def _place_of(step: Step, tallies: Table, rank: int) -> int:
    groups, group = tallies + step.ranking.values, 0
    while groups[group] <= rank:
        rank -= groups[group]
        group += 1
    place = group << _GROUP_BITS
    while tallies[place] <= rank:
        rank -= tallies[place]
        place += 1
    return place


def _slide(step: Step, _: Table, rows: Rows, scratch: Floats) -> None:
    room, ranking, total = sorted_in(step, scratch), step.ranking, 0
    tallies = table_at(scratch, ranking.tallies)
    places = room.places + (address(rows.source) - address(rows.tile)) // itemsize(scratch)
    for i in range(ranking.values + (ranking.values >> _GROUP_BITS) + 1):
        tallies[i] = 0
    for tap in range(step.taps):
        _add(step, tallies, places[step.offsets[tap]], ranking.counts[tap])
        total += ranking.counts[tap]
    for i in range(rows.length):
        if is_interrupted(scratch):
            return
        for tap in range(ranking.changes if i else 0):
            _add(step, tallies, places[i - 1 + ranking.entering[tap]], ranking.gains[tap])
        largest = rows.tile[room.order[_place_of(step, tallies, total - 1)]]  # any NaN is sorted last
        ranked = rows.tile[room.order[_place_of(step, tallies, ranking.rank)]]
        rows.target[i] = largest if largest != largest else ranked


SLIDE = Routine(_slide, rare=True, dtypes=())
