"""Writes a filter's stages down as steps on its tiles."""

import functools
import math
from typing import Any

import numpy as np

from numkern.kernels.blocks.cpu.patch import CONSTANT
from numkern.kernels.blocks.cpu.walk import round_up
from numkern.kernels.compiler.simd import VECTOR_BYTES
from numkern.kernels.compiler.simd.wide import WIDE_BYTES
from numkern.kernels.core.sizes import offsets_of, pinned
from numkern.kernels.filters.cpu import counted_rank, moves, running_rank, runs, sums
from numkern.kernels.filters.cpu.steps import FOLD, LIFT, LIFT_INTEGERS, RUN, Ranking, Step, network
from numkern.kernels.filters.cpu.tiles import FILTER, Plan, Visit
from numkern.kernels.filters.cpu.tiling import Tiling
from numkern.kernels.filters.precision import (
    Rounding,
    allows_any_order,
    has_long_values,
    lifts_of,
    rounding_of,
    share_of,
    terms_of,
)
from numkern.kernels.filters.problem import Filter, Stage
from numkern.kernels.runtime.cpu.job import Job
from numkern.kernels.runtime.cpu.routines import Routine
from numkern.kernels.runtime.cpu.scratch import Layout

FEW_TAPS = 5  # of a box, which are quicker to read one by one
_FEW_WEIGHTS = 9  # for which a row at a time is quicker than going down the rows and then writing them
_GROUP, _MOST_LEFT_OVER = 4, 32
_Offsets = Any  # a list, an array, or words that hold sizes


def _packed(numbers: np.ndarray | list[float], lanes: np.dtype) -> np.ndarray:
    with np.errstate(over="ignore"):
        values = np.array(numbers).astype(lanes).tobytes()
    return np.frombuffer(values + bytes(-len(values) % 8), np.int64)


def _offsets(taps: np.ndarray, pitches: list[int]) -> _Offsets:
    """The taps have a column for each pitch."""
    return offsets_of([np.zeros(len(taps), np.int64), *taps.T], [0, *pitches])


class Planner:
    """It lays out the scratch as it goes."""

    def __init__(self, problem: Filter, lanes: np.dtype, tiling: Tiling) -> None:
        self._problem, self._lanes, self._tiling = problem, lanes, tiling
        self._wide, self._last, row = WIDE_BYTES // lanes.itemsize, len(tiling.sides) - 1, tiling.sides[-1]
        self._spare_size = round_up((row.tile + 2 * row.halo) * tiling.members, self._wide) + 2 * self._wide
        self._values, self._layout = round_up(tiling.values, self._wide) + 2 * self._wide, Layout(lanes)

    def _spare_row(self) -> int:
        self._values += self._spare_size
        return self._values - self._spare_size

    def _step(self, routine: Routine, offsets: _Offsets) -> Step:
        return Step(routine.cell(self._lanes), len(offsets), offsets, len(offsets))

    @functools.cached_property
    def _second_tile(self) -> int:
        start = self._values
        self._values += round_up(self._tiling.values, self._wide) + 2 * self._wide
        return start

    def _fold(self, kind: str, offsets: _Offsets, in_row: int) -> Step:
        """The first `in_row` taps are inputs, and the others the results of earlier steps."""
        return self._step(FOLD[kind], offsets)._replace(in_row=in_row)

    def _running(self, stage: Stage, taps: int) -> Step:
        return Step(RUN[stage.kind].cell(self._lanes), taps)

    def _sum_in_runs(self, stage: Stage, taps: np.ndarray, pitches: list[int], side: int) -> Step:
        """Which taps form runs does not depend on the pitches, so stand-ins for them that lie far apart will do."""
        own, is_row = [self._tiling.axes.index(each.axis) for each in stage.sides], side == self._last
        pitch = VECTOR_BYTES // self._lanes.itemsize
        apart, step = [0] * len(own), pinned(self._tiling.members)
        for place in sorted(range(len(own)), key=own.__getitem__, reverse=True):
            step = step if own[place] == self._last else step * pitch + 1
            apart[place], step = step, step * (stage.sides[place].taps + 2 * pitch)
        pitch = pitch if is_row else apart[own.index(side)]
        order, firsts, counts = runs.in_runs(taps @ np.array(apart, np.int64), pitch)
        summing = self._step(runs.ALONG_ROW if is_row else runs.DOWN_ROWS, _offsets(taps[firsts], pitches))
        return summing._replace(numbers=_packed(stage.values()[order], self._lanes), runs=counts)

    def _sum(self, stage: Stage, taps: np.ndarray, pitches: list[int], side: int) -> Step:
        if allows_any_order(self._problem, stage):
            return self._sum_in_runs(stage, taps, pitches, side)
        symmetry, order = terms_of(stage)
        return self._step(sums.IN_PAIRS if symmetry else sums.ONE_BY_ONE, _offsets(taps[order], pitches))._replace(
            numbers=_packed(stage.values()[order], self._lanes),
            symmetry=float(symmetry),
            may_overflow=has_long_values(self._problem),
        )

    def _in_halves(self, stage: Stage, side: int, adding: list[Step]) -> list[Step]:
        """A mean that takes those steps for each half of the values' digits, so that its sums are exact."""
        second, share = self._second_tile, share_of(stage)
        count, halo = stage.terms * share, (stage.terms - 1) * (self._tiling.members if side == self._last else 1)
        split = self._step(sums.SPLIT, [second])._replace(numbers=_packed([share], self._lanes), extra=halo)
        join = self._step(sums.JOIN, [second])._replace(numbers=_packed([count, 1 / count], self._lanes))
        return [split, *adding, *(step._replace(shift=second) for step in adding), join]

    def _box_in_row(self, stage: Stage) -> list[Step]:
        """Groups of four taps become one, until those lie whole vectors apart. Then a running fold will do."""
        steps, left_over, taps, pitch, start = list[Step](), list[int](), stage.terms, self._tiling.members, 0
        while taps > FEW_TAPS and (not steps or pitch % self._wide):
            left_over += [start + tap * pitch for tap in range(taps - taps % _GROUP, taps)]
            step = self._fold(stage.kind, [start + tap * pitch for tap in range(_GROUP)], 0 if steps else _GROUP)
            taps, pitch, start = taps // _GROUP, pitch * _GROUP, self._spare_row()
            steps.append(step._replace(extra=(taps - 1) * pitch, target=start))
        if taps > FEW_TAPS:
            steps.append(self._running(stage, taps)._replace(pitch=pitch, target=start))
            taps = 1
        offsets = left_over + [start + tap * pitch for tap in range(taps)]
        return [*steps, self._fold(stage.kind, offsets, stage.terms % _GROUP)]

    def _sliding(self, stage: Stage, offsets: _Offsets, pitches: list[int]) -> tuple[Step, Step]:
        along, values = [side.axis for side in stage.sides].index(self._tiling.axes[-1] or 0), self._tiling.values
        room = self._layout.table(running_rank.words_for(values))
        if stage.numbers is None:
            leaving, entering = (_offsets(taps, pitches) for taps in running_rank.changes(stage.mask(), along))
            ranking, routine = Ranking(stage.rank, len(leaving), leaving, entering, values, room), running_rank.SLIDE
        else:
            taps, gains = counted_rank.changes(stage, along)
            tallies = self._layout.table(counted_rank.words_for(values))
            ranking = Ranking(stage.rank, len(taps), entering=_offsets(taps, pitches), values=values, room=room)
            ranking = ranking._replace(counts=stage.values().astype(np.int64), gains=gains, tallies=tallies)
            routine = counted_rank.SLIDE
        slide = self._step(routine, offsets)._replace(target=self._spare_row(), ranking=ranking)
        return Step(running_rank.SORT.cell(self._lanes), 0, ranking=ranking), slide

    def _steps(self, stage: Stage, side: int, pitches: list[int]) -> list[Step]:
        if stage.is_box and stage.terms > FEW_TAPS:
            if side == self._last:
                return self._box_in_row(stage)
            return [self._running(stage, stage.terms)]
        taps = np.argwhere(stage.mask())
        offsets = _offsets(taps, pitches)
        if stage.kind == "rank":
            if self._tiling.is_sorted:
                return list(self._sliding(stage, offsets, pitches))
            return [self._step(network(stage.terms, stage.rank), offsets)]
        if stage.kind == "sum":
            return [self._sum(stage, taps, pitches, side)]
        if stage.numbers is None:
            return [self._fold(stage.kind, offsets, len(offsets))]
        heights, wrapping = lifts_of(self._problem, stage, self._lanes)
        step = self._step((LIFT if self._lanes.kind == "f" else LIFT_INTEGERS)[stage.kind], offsets)
        return [step._replace(numbers=_packed(heights, self._lanes), rounding=wrapping)]

    def _side_for(self, stage: Stage, own: list[int]) -> int:
        if len(own) == 1 and stage.kind != "rank":
            return own[0]
        if stage.kind == "sum" and stage.terms > _FEW_WEIGHTS and allows_any_order(self._problem, stage):
            return max((side for side in own if side != self._last), default=self._last)
        return self._last

    def _visit(self, stage: Stage) -> Visit:
        own, sides = [self._tiling.axes.index(side.axis) for side in stage.sides], self._tiling.sides
        side = self._side_for(stage, own)
        steps = self._steps(stage, side, [sides[i].pitch for i in own])
        rounding = rounding_of(self._problem, stage, self._lanes)
        if stage.kind == "mean" and has_long_values(self._problem):
            steps, rounding = self._in_halves(stage, side, steps), rounding._replace(divisor=1.0)
        if rounding != Rounding():
            total = steps.pop() if stage.is_sum else self._fold("mean", [0], 1)
            steps.append(total._replace(rounding=rounding))
        if side != self._last:
            steps = [step._replace(pitch=sides[side].pitch) for step in steps]
        halos = np.array([each.halo * (i in own) for i, each in enumerate(sides)])
        restores, on_tile = (
            stage is not self._problem.stages[0] and sides[side].mode == CONSTANT,
            int(self._tiling.is_sorted),
        )
        return Visit(side, restores, halos, steps[:on_tile], steps[on_tile:], False)

    def job(self, cycles: float, threads: int) -> Job:
        (x, y, stages, cval), (sides, _, members, x_step, y_step, _), lanes = self._problem, self._tiling, self._lanes
        visits, layout = list(map(self._visit, stages)), self._layout
        if visits[-1].side != self._last:
            visits.append(Visit(self._last, False, np.zeros(len(sides), np.int64), [], [], False))
        plan = Plan(
            sides,
            members,
            x_step,
            y_step,
            x_is_dense=x_step == x.dtype.itemsize,
            y_is_direct=y.dtype == lanes and y_step == lanes.itemsize,
            reader=moves.reader_of(x.dtype, lanes),
            writer=moves.writer_of(y.dtype, lanes),
            cval=_packed([cval], lanes),
            visits=[*visits[:-1], visits[-1]._replace(writes=True)],
            values=layout.floats(self._values),
            counters=layout.table(3 * len(sides)),
            columns=layout.table((sides[-1].tile + sides[-1].halo) * members),
            places=layout.table(_MOST_LEFT_OVER),
        )
        tasks = math.prod(side.tiles for side in sides)
        return Job(FILTER, lanes, plan, tasks=tasks, cycles=cycles, threads=threads, scratch=layout.size)
