"""Writes a filter's stages down as steps on its tiles."""

import math

import numpy as np

from numkern.kernels.blocks.cpu.patch import CONSTANT
from numkern.kernels.blocks.cpu.walk import round_up
from numkern.kernels.compiler.simd import VECTOR_BYTES
from numkern.kernels.compiler.simd.wide import WIDE_BYTES
from numkern.kernels.filters.cpu import moves, running_rank, sums
from numkern.kernels.filters.cpu.steps import DIFFERENCES, FOLD, LIFT, RUN, Ranking, Step, network
from numkern.kernels.filters.cpu.tiles import FILTER, Plan, Visit
from numkern.kernels.filters.cpu.tiling import Tiling
from numkern.kernels.filters.precision import Rounding, lifts_of, rounding_of, share_of
from numkern.kernels.filters.problem import Filter, Stage
from numkern.kernels.runtime.cpu.job import Job
from numkern.kernels.runtime.cpu.routines import Routine
from numkern.kernels.runtime.cpu.scratch import Layout

FEW_TAPS = 5  # of a box, which are quicker to read one by one
_FEW_WEIGHTS = 9  # for which a row at a time is quicker than going down the rows and then writing them
_GROUP, _MOST_LEFT_OVER = 4, 32


def _packed(numbers: np.ndarray | list[float], lanes: np.dtype) -> np.ndarray:
    with np.errstate(over="ignore"):
        values = np.array(numbers).astype(lanes).tobytes()
    return np.frombuffer(values + bytes(-len(values) % 8), np.int64)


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

    def _step(self, routine: Routine, offsets: np.ndarray | list[int]) -> Step:
        return Step(routine.cell(self._lanes), len(offsets), np.asarray(offsets), len(offsets))

    def _fold(self, stage: Stage, offsets: np.ndarray | list[int], side: int, in_row: int) -> Step:
        """The first `in_row` taps are inputs, and the others the results of earlier steps."""
        if stage.kind == "mean":
            return self._singles(offsets, [share_of(stage)] * in_row + [1.0] * (len(offsets) - in_row), side)._replace(
                in_row=in_row
            )
        return self._step(FOLD[stage.kind], offsets)._replace(in_row=in_row)

    def _singles(self, offsets: np.ndarray | list[int], weights: list[float], side: int) -> Step:
        step = self._step(sums.ALONG_ROW if side == self._last else sums.DOWN_ROWS, offsets)
        return step._replace(numbers=_packed(weights, self._lanes), runs=np.array([0, 0, 0, len(offsets)]))

    def _running(self, stage: Stage, taps: int, share: float) -> Step:
        return Step(RUN[stage.kind].cell(self._lanes), taps, numbers=_packed([share], self._lanes))

    def _sum(self, offsets: np.ndarray, weights: np.ndarray, side: int) -> Step:
        if len(weights) % 2 and np.array_equal(weights, -weights[::-1]):
            return self._step(DIFFERENCES, offsets)._replace(numbers=_packed(weights, self._lanes))
        is_row = side == self._last
        pitch = VECTOR_BYTES // self._lanes.itemsize if is_row else self._tiling.sides[side].pitch
        order, firsts, runs = sums.in_runs(offsets, pitch)
        step = self._step(sums.ALONG_ROW if is_row else sums.DOWN_ROWS, offsets[firsts])
        return step._replace(numbers=_packed(weights[order], self._lanes), runs=runs)

    def _box_in_row(self, stage: Stage) -> list[Step]:
        """Groups of four taps become one, until those lie whole vectors apart. Then a running fold will do."""
        steps, left_over, taps, pitch, start = list[Step](), list[int](), stage.terms, self._tiling.members, 0
        while taps > FEW_TAPS and (not steps or pitch % self._wide):
            left_over += [start + tap * pitch for tap in range(taps - taps % _GROUP, taps)]
            step = self._fold(stage, [start + tap * pitch for tap in range(_GROUP)], self._last, 0 if steps else _GROUP)
            taps, pitch, start = taps // _GROUP, pitch * _GROUP, self._spare_row()
            steps.append(step._replace(extra=(taps - 1) * pitch, target=start))
        if taps > FEW_TAPS:
            steps.append(self._running(stage, taps, 1)._replace(pitch=pitch, target=start))
            taps = 1
        offsets = left_over + [start + tap * pitch for tap in range(taps)]
        return [*steps, self._fold(stage, offsets, self._last, stage.terms % _GROUP)]

    def _sliding(self, stage: Stage, offsets: np.ndarray, pitches: np.ndarray) -> tuple[Step, Step]:
        along, values = [side.axis for side in stage.sides].index(self._tiling.axes[-1] or 0), self._tiling.values
        leaving, entering = (taps @ pitches for taps in running_rank.changes(stage.mask(), along))
        room = self._layout.table(running_rank.words_for(values))
        ranking = Ranking(stage.rank, len(leaving), leaving, entering, values, room)
        slide = self._step(running_rank.SLIDE, offsets)._replace(target=self._spare_row(), ranking=ranking)
        return Step(running_rank.SORT.cell(self._lanes), 0, ranking=ranking), slide

    def _steps(self, stage: Stage, side: int, pitches: np.ndarray) -> list[Step]:
        if stage.is_box and stage.terms > FEW_TAPS:
            if side == self._last:
                return self._box_in_row(stage)
            return [self._running(stage, stage.terms, share_of(stage))]
        offsets = np.argwhere(stage.mask()) @ pitches
        if stage.kind == "rank":
            if self._tiling.is_sorted:
                return list(self._sliding(stage, offsets, pitches))
            return [self._step(network(stage.terms, stage.rank), offsets)]
        if stage.kind == "sum":
            return [self._sum(offsets, stage.values(), side)]
        if stage.numbers is None:
            return [self._fold(stage, offsets, side, len(offsets))]
        heights, wrapping = lifts_of(self._problem, stage)
        return [
            self._step(LIFT[stage.kind], offsets)._replace(numbers=_packed(heights, self._lanes), rounding=wrapping)
        ]

    def _side_for(self, stage: Stage, own: list[int]) -> int:
        if len(own) == 1 and stage.kind != "rank":
            return own[0]
        outer = [side for side in own if side != self._last and stage.kind == "sum" and stage.terms > _FEW_WEIGHTS]
        return max(outer, default=self._last)

    def _visit(self, stage: Stage) -> Visit:
        own, sides = [self._tiling.axes.index(side.axis) for side in stage.sides], self._tiling.sides
        side, rounding = self._side_for(stage, own), rounding_of(self._problem, stage, self._lanes)
        steps = self._steps(stage, side, np.array([sides[i].pitch for i in own], np.int64))
        if rounding != Rounding():
            total = steps.pop() if stage.kind in ("sum", "mean") else self._singles([0], [1.0], side)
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
