"""Writes a filter's stages down as steps on its tiles."""

import math

import numpy as np

from numkern.kernels.blocks.cpu.patch import CONSTANT
from numkern.kernels.blocks.cpu.walk import round_up
from numkern.kernels.compiler.simd import VECTOR_BYTES
from numkern.kernels.compiler.simd.wide import WIDE_BYTES
from numkern.kernels.core.specs import Prepared, Spec
from numkern.kernels.filters.cpu import moves, running_rank
from numkern.kernels.filters.cpu.steps import FOLD, LIFT, NOTHING, RUN, WEIGH, Ranking, Step, network, network_cycles
from numkern.kernels.filters.cpu.tiles import FILTER, Plan, Visit
from numkern.kernels.filters.cpu.tiling import MOST_BYTES, Tiling, tiling_of
from numkern.kernels.filters.precision import Rounding, lanes_of, lifts_of, rounding_of
from numkern.kernels.filters.problem import Filter, Stage
from numkern.kernels.runtime.cpu.job import Job
from numkern.kernels.runtime.cpu.routines import Routine
from numkern.kernels.runtime.cpu.scratch import Layout

_FEW_TAPS, _GROUP = 5, 4
_MOST_OVERHEAD = 4  # beyond it, a further pass over memory costs less than the halos
_SMALL_NETWORK, _LARGEST_NETWORK = 27, 128


def _packed(numbers: np.ndarray | list[float], lanes: np.dtype) -> np.ndarray:
    with np.errstate(over="ignore"):
        values = np.array(numbers).astype(lanes).tobytes()
    return np.frombuffer(values + bytes(-len(values) % 8), np.int64)


def _changes(mask: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """The taps that leave a window as it moves on along an axis, and those that enter it."""
    edges = np.diff(mask.astype(np.int8), axis=axis, prepend=0, append=0)
    return np.argwhere(edges > 0), np.argwhere(edges < 0)


def _sliding_cycles(problem: Filter, lanes: np.dtype) -> dict[int, float]:
    """For each result of the running rank filter, by the axis that it could go along."""
    (stage,), mask = problem.stages, problem.stages[0].mask()
    changes = {
        side.axis: len(_changes(mask, i)[0]) + stage.terms / problem.y.shape[side.axis]
        for i, side in enumerate(stage.sides)
    }
    return {
        axis: 4 * changes[axis] + 40 + 16 * lanes.itemsize
        for axis in reversed(problem.y.memory_order())
        if axis in changes
    }


def _sliding_axis(problem: Filter, lanes: np.dtype) -> int | None:
    """None if a network is quicker. It has to be compiled first, which a small array does not repay."""
    cycles, count = _sliding_cycles(problem, lanes), problem.stages[0].terms
    axis = min(cycles, key=cycles.__getitem__)
    repays = count <= _LARGEST_NETWORK and problem.y.size >= (1 << 12 if count <= _SMALL_NETWORK else 1 << 18)
    return None if repays and network_cycles(count) * lanes.itemsize / VECTOR_BYTES < cycles[axis] else axis


class _Writer:
    """It lays out the scratch as it goes."""

    def __init__(self, problem: Filter, lanes: np.dtype, tiling: Tiling, slides: bool) -> None:
        self._problem, self._lanes, self._tiling, self._slides = problem, lanes, tiling, slides
        self._wide, self._last, row = WIDE_BYTES // lanes.itemsize, len(tiling.sides) - 1, tiling.sides[-1]
        self._spare_size = round_up((row.tile + 2 * row.halo) * tiling.members, self._wide) + 2 * self._wide
        self._values, self._layout = round_up(tiling.values, self._wide) + 2 * self._wide, Layout(lanes)
        self.cycles = lanes.itemsize / 4  # for each result

    def _spare_row(self) -> int:
        self._values += self._spare_size
        return self._values - self._spare_size

    def _step(self, routine: Routine, offsets: np.ndarray | list[int], numbers: np.ndarray | None = None) -> Step:
        count = len(offsets)
        self.cycles += count * self._lanes.itemsize / VECTOR_BYTES
        packed = (
            _packed(np.ones(count) if numbers is None else numbers, self._lanes)
            if routine in _WITH_NUMBERS
            else NOTHING
        )
        return Step(routine.cell(self._lanes), count, np.asarray(offsets), count, packed)

    def _running(self, kind: str, taps: int, pitch: int) -> Step:
        self.cycles += 4 * self._lanes.itemsize / VECTOR_BYTES
        return Step(RUN[kind].cell(self._lanes), taps, pitch=pitch)

    def _box_in_row(self, kind: str, taps: int) -> list[Step]:
        """Groups of four taps become one, until those lie whole vectors apart. Then a running fold will do."""
        steps, pitch, start, left_over, in_row = list[Step](), self._tiling.members, 0, list[int](), taps
        while taps > _FEW_TAPS:
            if steps and pitch % self._wide == 0:
                steps.append(self._running(kind, taps, pitch)._replace(target=start))
                taps = 1
                break
            left_over += [start + tap * pitch for tap in range(taps - taps % _GROUP, taps)]
            step = self._step(FOLD[kind], [start + tap * pitch for tap in range(_GROUP)])
            in_row = in_row if steps else len(left_over)
            taps, pitch, start = taps // _GROUP, pitch * _GROUP, self._spare_row()
            steps.append(step._replace(in_row=0 if steps else _GROUP, extra=(taps - 1) * pitch, target=start))
        return [
            *steps,
            self._step(FOLD[kind], left_over + [start + tap * pitch for tap in range(taps)])._replace(in_row=in_row),
        ]

    def _ranking(self, stage: Stage, offsets: np.ndarray, pitches: np.ndarray) -> tuple[list[Step], list[Step]]:
        if not self._slides:
            self.cycles += network_cycles(stage.terms) * self._lanes.itemsize / VECTOR_BYTES
            return [], [self._step(network(stage.terms, stage.rank), offsets)]
        along = [side.axis for side in stage.sides].index(self._tiling.axes[-1] or 0)
        leaving, entering = (taps @ pitches for taps in _changes(stage.mask(), along))
        values = self._tiling.values
        ranking = Ranking(
            stage.rank, len(leaving), leaving, entering, values, self._layout.table(running_rank.words_for(values))
        )
        self.cycles += 4 * len(leaving) + 100
        slide = self._step(running_rank.SLIDE, offsets)._replace(target=self._spare_row(), ranking=ranking)
        return [Step(running_rank.SORT.cell(self._lanes), 0, ranking=ranking)], [slide]

    def _steps(self, stage: Stage, side: int, pitches: np.ndarray) -> tuple[list[Step], list[Step]]:
        """Those on the whole tile, and those on its rows."""
        kind, rounding, pitch = (
            stage.kind,
            rounding_of(self._problem, stage, self._lanes),
            self._tiling.sides[side].pitch,
        )
        if stage.is_box and stage.terms > _FEW_TAPS:
            steps = (
                self._box_in_row(kind, stage.terms) if side == self._last else [self._running(kind, stage.terms, pitch)]
            )
        else:
            offsets = np.argwhere(stage.mask()) @ pitches
            if kind == "rank":
                return self._ranking(stage, offsets, pitches)
            if kind == "sum" or stage.numbers is None:
                steps = [
                    self._step(WEIGH, offsets, stage.values()) if kind == "sum" else self._step(FOLD[kind], offsets)
                ]
            else:
                heights, wrapping = lifts_of(self._problem, stage)
                steps = [self._step(LIFT[kind], offsets, heights)._replace(rounding=wrapping)]
        if rounding != Rounding():
            has_sum = steps[-1].cell == WEIGH.cell(self._lanes)
            steps.append((steps.pop() if has_sum else self._step(WEIGH, [0]))._replace(rounding=rounding))
        return [], steps if side == self._last else [step._replace(pitch=pitch) for step in steps]

    def _visit(self, stage: Stage) -> Visit:
        own, sides = [self._tiling.axes.index(side.axis) for side in stage.sides], self._tiling.sides
        side, is_first = own[0] if len(own) == 1 else self._last, stage is self._problem.stages[0]
        on_tile, steps = self._steps(stage, side, np.array([sides[i].pitch for i in own], np.int64))
        halos = np.array([each.halo * (i in own) for i, each in enumerate(sides)])
        side = self._last if stage.kind == "rank" else side
        return Visit(side, not is_first and sides[side].mode == CONSTANT, halos, on_tile, steps, False)

    def job(self, threads: int) -> Job:
        (x, y, stages, cval), (sides, _, members, x_step, y_step), lanes = self._problem, self._tiling, self._lanes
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
            places=layout.table(_GROUP * _GROUP * _FEW_TAPS),
        )
        tasks, cycles = math.prod(side.tiles for side in sides), self.cycles * y.size
        return Job(FILTER, lanes, plan, tasks=tasks, cycles=cycles, threads=threads, scratch=layout.size)


_WITH_NUMBERS = (WEIGH, *LIFT.values())


def _in_two_passes(problem: Filter, threads: int) -> Prepared:
    """If its tiles can span the last stage's axis, that stage works in y itself."""
    x, y, (*early, last), cval = problem
    dtype, shape = {"?": np.dtype(np.uint8), "e": np.dtype(np.float32)}.get(y.dtype.char, y.dtype), x.shape
    for stage in early:
        shape = stage.shape_from(shape)
    second, axis = Filter(y, y, (last,), cval), last.sides[0].axis
    tiling = tiling_of(second, lanes := lanes_of(second), whole_axis=axis)
    if (shape, dtype) == (y.shape, y.dtype) and tiling.values * lanes.itemsize <= 2 * MOST_BYTES:
        between, finish = y, _Writer(second, lanes, tiling, False).job(threads)
        rest = Prepared(finish, finish.nbytes)
    else:
        between = Spec.dense(shape, dtype, y.memory_order())
        rest = prepare(second._replace(x=between), threads)
    start = prepare(Filter(x, between, tuple(early), cval), threads)

    def run(result: np.ndarray, values: np.ndarray, weights: None = None) -> None:
        start.run(halfway := result if between is y else between.empty(), values)
        rest.run(result, halfway)

    return Prepared(run, start.nbytes + rest.nbytes)


def prepare(problem: Filter, threads: int) -> Prepared:
    lanes = lanes_of(problem)
    sliding = _sliding_axis(problem, lanes) if problem.stages[0].kind == "rank" else None
    tiling = tiling_of(problem, lanes, sorted_along=sliding)
    if len(problem.stages) > 1 and tiling.overhead > _MOST_OVERHEAD:
        return _in_two_passes(problem, threads)
    job = _Writer(problem, lanes, tiling, sliding is not None).job(threads)
    return Prepared(job, job.nbytes)
