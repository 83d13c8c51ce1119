"""Cuts a map-reduce into tiles and tasks for the CPU's kernel, and writes its schedule down as tables."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from numkern.kernels.blocks.cpu.folding import FOLDS
from numkern.kernels.blocks.cpu.grid import CELL_VALUES, Grid, elementwise_grid, grid_of
from numkern.kernels.blocks.cpu.walk import ceil_div, round_up
from numkern.kernels.compiler.simd import POINTER_WORDS
from numkern.kernels.core.loops import Loop, loops_over
from numkern.kernels.core.sizes import Size, chosen, is_less, larger, smaller, words_of
from numkern.kernels.core.specs import Prepared, Spec
from numkern.kernels.mapreduce import passes
from numkern.kernels.mapreduce.cpu.chain import Plan, Tiles, evaluate
from numkern.kernels.mapreduce.cpu.families import cell_and_number, cycles_of
from numkern.kernels.mapreduce.lowering import Lowered, refusal
from numkern.kernels.mapreduce.problem import Formula, Instruction, MapReduce
from numkern.kernels.mapreduce.schedule import APPLY, Step, scheduled
from numkern.kernels.runtime.cpu.job import Job
from numkern.kernels.runtime.cpu.scratch import Layout

_STRIP, _TILE, _LONGEST_ROW = 256, 2048, 4096  # in values
_WHOLE = 16  # so many values are whole vectors on any processor
_ENOUGH_TASKS, _MOST_PARTS = 8, 64  # fixed, so that any number of threads adds in the same order


def _loops(specs: Sequence[Spec], axes: Sequence[int]) -> tuple[list[Loop], list[Loop], bool]:
    """The kept loops, the reduced ones, and whether the innermost of all is reduced."""
    kept = loops_over(specs, [axis for axis in range(len(specs[0].shape)) if axis not in axes], at_least=1)
    reduced = loops_over(specs, axes, at_least=1)
    is_inside = reduced[-1].size > 1 and abs(reduced[-1].strides[0]) < abs(kept[-1].strides[0])
    return kept, reduced, kept[-1].size == 1 or is_inside


def _tile(kept: int, reduced: int, along: bool) -> tuple[int, int]:
    """Its rows and columns. Where it can, it holds all that is reduced."""
    if along:
        columns = reduced if reduced <= _LONGEST_ROW else _TILE
    elif reduced * 2 * _WHOLE <= _LONGEST_ROW:
        return reduced, smaller(kept, larger(_TILE // reduced // _WHOLE, 2) * _WHOLE)
    else:
        columns = kept if kept <= _TILE // 2 else _TILE // 4
    return larger(_TILE // columns, 1), columns


def _parts_for(leader: Spec, axes: Sequence[int]) -> int:
    (*outer, kept), reduced, along = _loops([leader], axes)
    rows, columns = _tile(kept.size, reduced[-1].size, along)
    blocks = math.prod(loop.size for loop in outer) * ceil_div(kept.size, rows if along else columns)
    parts = larger(1, smaller(_MOST_PARTS, leader.size // CELL_VALUES // 4) // blocks)
    return chosen(is_less(blocks, _ENOUGH_TASKS), parts, 1)


def _rows_in_whole_vectors(columns: int) -> int:
    rows = _WHOLE
    for factor in (2, 4, 8, _WHOLE):
        rows = chosen(is_less(0, columns % factor), rows, _WHOLE // factor)
    return rows


def _tiled(problem: Lowered, specs: Sequence[Spec]) -> tuple[Grid, bool, Tiles, Tiles]:
    if problem.axes:
        (*outer, kept), (*inner, reduced), along = _loops(specs, problem.axes)
        last = (kept, reduced) if along else (reduced, kept)
        grid = grid_of(specs, [*outer, *inner, *last], *_tile(kept.size, reduced.size, along), problem.lanes)
    else:
        grid = elementwise_grid(specs, problem.lanes)
    unit, rows = _rows_in_whole_vectors(grid.cell_columns), grid.cell_rows
    grid = grid._replace(cell_rows=chosen(is_less(unit, rows) * is_less(rows, grid.rows), round_up(rows, unit), rows))
    down, across = ceil_div(grid.rows, grid.cell_rows), ceil_div(grid.columns, grid.cell_columns)
    if not problem.axes:
        return grid, False, Tiles(grid.outer.steps, down, across), Tiles(1, 1, 1)
    steps = (math.prod(loop.size for loop in loops) for loops in (outer, inner))
    shapes = ((down, 1), (1, across)) if along else ((1, across), (down, 1))
    blocks, tiles = (Tiles(count, *shape) for count, shape in zip(steps, shapes, strict=True))
    return grid, along, blocks, tiles


def _words(steps: Sequence[Step], constants: int, dtype: np.dtype) -> Iterator[list[int]]:
    in_array: dict[int, bool] = {}
    for step in steps:
        how = cell_and_number(step.function, dtype) if step.kind == APPLY else (0, FOLDS.get(step.function, 0))
        result, *operands = (constants + i if i >= 0 else ~i for i in (step.result, *((step.operands or (0,)) * 3)[:3]))
        masks = [-(step.array >= 0), *(-in_array.get(slot, False) for slot in operands)]
        yield [step.kind, *how, result, *operands, step.array, *masks]
        in_array[result] = step.array >= 0


def _prepare(problem: Lowered, threads: int) -> Prepared:
    dtype, arrays, leader = problem.lanes, problem.arrays, problem.leader
    # Integers as wide as a lane are there as they are needed. A truth value is written as an integer.
    as_they_are = [a.is_integer and a.spec.dtype.isnative and a.spec.dtype.itemsize == dtype.itemsize for a in arrays]
    specs = [a.spec._replace(dtype=dtype) if same else a.spec for a, same in zip(arrays, as_they_are, strict=True)]
    is_integer = [
        spec.dtype.kind != "f" and (each.is_integer or i < len(problem.results))
        for i, (each, spec) in enumerate(zip(arrays, specs, strict=True))
    ]
    grid, along, kept, reduced = _tiled(problem, [leader, *specs])
    stages, constants, slots = scheduled(problem, spreads=True, runs_once=reduced.total == 1)
    steps = [step for stage in stages for step in stage.steps]
    ends = list(itertools.accumulate((len(stage.steps) for stage in stages), initial=0))
    lost = round_up(grid.cell_rows if along else grid.cell_columns, _WHOLE) if problem.axes else 0
    room = round_up(larger(grid.cell_values, 2 * lost), 2 * _WHOLE) + _WHOLE  # so that slots differ in the cache's sets
    slots, layout = slots + len(constants), Layout(dtype)
    count_slot, count = next(((i, each) for i, each in enumerate(constants) if type(each) is Size), (-1, 0.0))
    constants = [0 if type(each) is Size else each for each in constants]
    plan = Plan(
        grid,
        along,
        kept,
        reduced,
        blocks=kept.total,
        blocks_in_task=ceil_div(CELL_VALUES * problem.parts, grid.cell_values * reduced.total),
        parts=problem.parts,
        arrays=len(arrays),
        part_bytes=words_of([each.part_bytes for each in arrays]),
        is_integer=np.array(is_integer),
        stages=len(stages),
        stage_table=np.array([(stage.loops, *ends[i : i + 2]) for i, stage in enumerate(stages)]),
        steps=np.array(list(_words(steps, len(constants), dtype))),
        constants=len(constants),
        constant_values=np.array(constants + constants[: len(constants) % 2], dtype).view(np.int64),
        count_slot=count_slot,
        count_value=count,
        slots=slots,
        strip=smaller(room, _STRIP) if len(problem.results) == 1 and not problem.axes else room,
        room=room,
        lost=lost,
        values=layout.floats((slots + len(arrays) + 1) * room),
        pointers=layout.table((slots + len(arrays)) * POINTER_WORDS),
        calls=layout.table(4 * len(steps) * POINTER_WORDS),
        copied=layout.table(2 * len(arrays)),
    )
    looped = (step for stage in stages if stage.loops for step in stage.steps)
    cycles = leader.size * sum(cycles_of(step.function) if step.kind == APPLY else 0.1 for step in looped)
    tasks = ceil_div(plan.blocks, plan.blocks_in_task) * plan.parts
    job = Job(evaluate, dtype, plan, tasks=tasks, cycles=cycles, threads=threads, scratch=layout.size)
    return Prepared(job, job.nbytes)


def prepare_copy(source: Spec, target: Spec, threads: int) -> Prepared:
    """It is for any real dtypes that `copies` accepts. Its run takes the target and then the source."""
    return prepare(_copying(source, target), threads)


def copies(source: Spec, target: Spec) -> bool:
    return target.size > 0 and refusal(_copying(source, target)) is None


def _copying(source: Spec, target: Spec) -> MapReduce:
    dtype = target.dtype.newbyteorder("=")
    return MapReduce((source,), (target,), (), Formula((), (Instruction("astype", (0,), (dtype, dtype)),)))


def prepare(problem: MapReduce, threads: int) -> Prepared:
    return passes.prepare(passes.Machine(functools.partial(_prepare, threads=threads), _parts_for), problem)
