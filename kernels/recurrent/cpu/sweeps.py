"""Plans the loop: with its own products, or a step at a time between products that all threads share."""

import functools
import math
from collections.abc import Callable

import numpy as np

from numkern.kernels.blocks.cpu import lookahead
from numkern.kernels.blocks.cpu.matrix import storage_of
from numkern.kernels.blocks.cpu.walk import ceil_div, even_part, round_up
from numkern.kernels.compiler.simd import TILE_ROWS
from numkern.kernels.core.specs import Prepared, Spec
from numkern.kernels.matmul.cpu import matmul, matvec
from numkern.kernels.matmul.problem import Gemm
from numkern.kernels.recurrent import layers
from numkern.kernels.recurrent.cpu import loop
from numkern.kernels.recurrent.cpu.loop import Places, Plan, Strided, Work
from numkern.kernels.recurrent.cpu.rules import Shape
from numkern.kernels.recurrent.cpu.weights import Packed, packed_of, packing_job
from numkern.kernels.recurrent.problem import Recurrence
from numkern.kernels.recurrent.stepwise import Arrays, Projection, Rules, Stepwise, Sweep
from numkern.kernels.runtime.cpu.interrupts import LONG_CYCLES
from numkern.kernels.runtime.cpu.job import Job
from numkern.kernels.runtime.cpu.scratch import LINE, Layout, aligned_bytes, borrow, give_back

_CELLS_AT_ONCE = 8 * TILE_ROWS
_STRETCH_BYTES = 8 << 20  # of projected input, so that it is still in the cache when its steps come
_STRETCH_CELLS = 512  # at least, to pay for packing the weights of that product
_NOT_PACKED = Packed(0, 0, 0, 0, 0, False)


def _gemm(threads: int) -> Callable[[Gemm], Prepared]:
    def prepare(gemm: Gemm) -> Prepared:
        return (matmul if matvec.unfit(gemm) else matvec).prepare(gemm, threads)

    return prepare


def _cell_cycles(sweep: Sweep, multiplies: bool) -> float:
    units = sweep.problem.units
    products = sum(stage.depth * stage.sums for stage in sweep.stages) * units**2 if multiplies else 0
    return (products / 4 + 2 * units) * sweep.dtype.itemsize / 4 + 50


def _parts(sweep: Sweep, threads: int) -> int:
    """A task reads all the weights in each step, so it should have many cells, but each thread needs a task."""
    batch, diagonal = sweep.problem.batch, min(sweep.problem.height, sweep.problem.width)
    for_threads = threads // math.gcd(threads, len(sweep.flips))
    return min(batch, round_up(max(batch * diagonal // _CELLS_AT_ONCE, 1), for_threads))


def _longest(sweep: Sweep, threads: int) -> int:
    """The most cells that a task has in one step."""
    problem = sweep.problem
    return ceil_div(problem.batch, max(_parts(sweep, threads), 1)) * min(problem.height, problem.width)


def _strided(array: Spec | None, dtype: np.dtype) -> Strided:
    if array is None:
        return Strided(Places(0, 0, 0, 0), 0, 0)
    return Strided(Places(*array.strides[:4]), array.strides[4], storage_of(array.dtype, dtype))


def _job(
    sweep: Sweep, threads: int, steps: int, packed: tuple[Packed, ...], given: Spec, outer: Spec, x: Spec | None
) -> Job:
    """For that many steps in each call."""
    problem, dtype, (directions, _, banks, lines, pitch) = sweep.problem, sweep.dtype, sweep.state_shape
    height, width, batch, units = problem.height, problem.width, problem.batch, problem.units
    parts, layout = _parts(sweep, threads), Layout(dtype)
    longest = _longest(sweep, threads)
    at_once = even_part(longest, _CELLS_AT_ONCE)
    sums_pitch = max((each.size // each.depth for each in packed), default=0) + LINE // dtype.itemsize
    work = [
        Work(stage.rules.start, stage.rules.stop, stage.source * units, weights)
        for stage, weights in zip(sweep.stages, packed or [_NOT_PACKED] * 2, strict=False)
    ]
    plan = Plan(
        Shape(units, problem.saving, problem.backward, pitch, sweep.design.saved * units, sweep.design.kept * units),
        height,
        width,
        batch,
        parts,
        np.array(sweep.flips),
        banks,
        bank=lines * pitch,
        spare_at=sweep.spare_at,
        has_gaps=problem.has_gaps,
        multiplies=bool(packed),
        features=x.shape[-1] if x else 0,
        is_stretch=given.shape[2] < width,
        given=Places(*(stride // dtype.itemsize for stride in given.strides[:4])),
        saved=Places(height * width * batch, width * batch, batch, 1),
        outer=_strided(outer, dtype),
        x=_strided(x, dtype),
        first=work[0],
        second=work[-1],
        counting=np.arange(max(each.weights.depth for each in work)),
        at_once=at_once,
        sums_pitch=sums_pitch,
        longest=longest,
        lists=layout.table(4 * longest + at_once),
        sums=layout.floats(at_once * sums_pitch),
        row=layout.floats(units),
        queue=layout.table(lookahead.QUEUE_LENGTH),
    )
    cycles = directions * parts * longest * steps * _cell_cycles(sweep, bool(packed))
    return Job(loop.sweep, dtype, plan, tasks=directions * parts, cycles=cycles, threads=threads, scratch=layout.size)


class _Compiled(Sweep):
    """A sequence's input is projected a stretch of steps at a time. In a grid, x joins each step's product instead."""

    def __init__(self, problem: Recurrence, threads: int) -> None:
        super().__init__(problem, _gemm(threads), problem.features if problem.is_grid and not problem.backward else 0)
        cells = max(problem.batch * min(problem.height, problem.width), 1)
        stretch = LONG_CYCLES / (len(self.flips) * cells * _cell_cycles(self, True))  # Ctrl-C is noticed between them
        if not (problem.is_grid or problem.backward):
            step_bytes = len(self.flips) * cells * self.design.saved * max(problem.units, 1) * self.dtype.itemsize
            stretch = min(stretch, max(_STRETCH_BYTES // step_bytes, _STRETCH_CELLS // cells))
        self._stretch = even_part(max(self.steps, 0), int(stretch))
        self._job = functools.cache(functools.partial(_job, self, threads, self._stretch))
        self._packing = functools.cache(functools.partial(_packing, threads, _longest(self, threads) == 1))

    def new_state(self, beside: np.ndarray) -> np.ndarray:
        state = self._array_in(aligned_bytes(math.prod(self.state_shape) * self.dtype.itemsize), self.state_shape)
        state.fill(0)
        return state

    def _array_in(self, memory: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        return np.ndarray(shape, self.dtype, memory)

    def __call__(self, arrays: Arrays) -> None:
        given, weights, x, projection, room = arrays.given, arrays.weights, None, None, None
        if isinstance(given, Projection) and self.problem.is_grid:
            given, weights, x = self._joined(given, weights[0])
        elif isinstance(given, Projection) and arrays.written is not None:
            projection, given = given, arrays.written
        elif isinstance(given, Projection):
            shape = (len(self.flips), 1, self._stretch, self.problem.batch, self.design.saved * self.problem.units)
            projection, room = given, borrow(math.prod(shape) * self.dtype.itemsize)
            given = self._array_in(room, shape)

        packed, packers = self._packing(*map(Spec.of, weights))
        panels = borrow((packed[-1].start + len(self.flips) * packed[-1].size) * self.dtype.itemsize)
        for pack, each in zip(packers, weights, strict=True):
            pack(each, panels)
        job = self._job(packed, Spec.of(given), Spec.of(arrays.outer), None if x is None else Spec.of(x))
        for first in range(0, self.steps, self._stretch):
            end = min(first + self._stretch, self.steps)
            if projection:
                self._project(projection, given, first, end)
            bounds = np.array([first, end, 0, len(self.stages)])
            job(bounds, arrays.state, panels, arrays.real, x, given, arrays.written, arrays.kept, arrays.outer)
        give_back(panels)
        if room is not None:
            give_back(room)

    def _joined(self, given: Projection, weights: np.ndarray) -> tuple[np.ndarray, list[np.ndarray], np.ndarray]:
        """What is left of a grid's projection, its weights with those for x, and x."""
        assert given.w is not None
        bias = (
            np.zeros(weights.shape[::2], self.dtype) if given.bias is None else np.require(given.bias, None, ["C", "A"])
        )
        everywhere = np.broadcast_to(bias[:, None, None, None], (*given.x.shape[:-1], bias.shape[1]))
        return everywhere, [np.concatenate([weights, given.w], 1, dtype=self.dtype)], given.x

    def _project(self, projection: Projection, gates: np.ndarray, first: int, end: int) -> None:
        target, width = gates[..., : self.design.gates * self.problem.units], self.problem.width
        if end - first == width:
            projection.write(target, self.products)
            return
        for direction, (_, from_right) in enumerate(self.flips):
            own, columns = (
                slice(direction, direction + 1),
                slice(*((width - end, width - first) if from_right else (first, end))),
            )
            w, bias = (None if each is None else each[own] for each in projection[1:])
            part = target[own, :, columns if gates.shape[2] == width else slice(end - first)]
            Projection(projection.x[own, :, columns], w, bias).write(part, self.products)


def _packing(threads: int, for_one_row: bool, *weights: Spec) -> tuple[tuple[Packed, ...], list[Job]]:
    packed: list[Packed] = []
    for each in weights:
        packed.append(packed_of(each, sum(earlier.size * each.shape[0] for earlier in packed), for_one_row))
    return tuple(packed), [packing_job(*pair, threads) for pair in zip(weights, packed, strict=True)]


class _Stepwise(Stepwise):
    def __init__(self, problem: Recurrence, threads: int) -> None:
        super().__init__(problem, _gemm(threads))
        self._job = functools.cache(functools.partial(_job, self, threads, 1, ()))

    def rules_for(self, arrays: Arrays, given: np.ndarray) -> Rules:
        job = self._job(Spec.of(given), Spec.of(arrays.outer), None)
        rest = arrays.state, None, arrays.real, None, given, arrays.written, arrays.kept, arrays.outer
        return lambda step, stage: job(np.array([step, step + 1, stage, stage + 1]), *rest)


def prepare(problem: Recurrence, threads: int) -> Prepared:
    return layers.prepare(_Compiled(problem, threads))


def prepare_stepwise(problem: Recurrence, threads: int) -> Prepared:
    return layers.prepare(_Stepwise(problem, threads))
