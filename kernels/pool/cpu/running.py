"""Pooling in a time that does not grow with the window: one axis at a time, by van Herk's method.

The axis is cut into stretches as long as a window. So each window is the end of one stretch and the start of the next,
and two running folds give them all. Nothing is ever subtracted, so sums stay accurate and a NaN stays in its windows.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from numkern.kernels.blocks.cpu.folding import FOLDS, MAX, MIN, SUM, fold, neutral
from numkern.kernels.blocks.cpu.grid import Grid, cell_at, grid_of, matrix_in
from numkern.kernels.blocks.cpu.matrix import Matrix, copy, fill, matrix_of
from numkern.kernels.compiler.simd import (
    VECTOR_BYTES,
    Bytes,
    Floats,
    inline,
    lanes,
    load,
    one_of,
    routine,
    splat,
    store,
)
from numkern.kernels.core.loops import Loop, loops_over
from numkern.kernels.core.slabs import in_slabs
from numkern.kernels.core.specs import Prepared, Spec, working_dtype
from numkern.kernels.core.windows import Axis
from numkern.kernels.pool.cpu.halving import halves
from numkern.kernels.pool.cpu.windows import taps_counted
from numkern.kernels.pool.problem import Pool
from numkern.kernels.runtime.cpu.interrupts import is_interrupted
from numkern.kernels.runtime.cpu.job import Job, Kernel
from numkern.kernels.runtime.cpu.scratch import Layout, Region, floats_at
from numkern.kernels.runtime.cpu.tasks import Tasks

MOST_TAPS = 1 << 15
_Y, _X = range(2)
_CELL_INPUTS, _CELL_VECTORS = 1024, 4
_TERMS = 32  # folded before they join the total


class Plan(NamedTuple):
    grid: Grid  # its rows are the outputs along the axis, and its columns lie in the lanes
    axis: Axis
    x_step: int
    pitch: int
    how: int
    mean: bool
    counts_padding: bool
    starts_room: Region
    ends_room: Region


@Kernel
def _pool(tasks: Tasks, scratch: Floats, plan: Plan, y: Bytes, x: Bytes) -> None:
    axis, pitch, starts, ends = (
        plan.axis,
        plan.pitch,
        floats_at(scratch, plan.starts_room),
        floats_at(scratch, plan.ends_room),
    )
    for task in tasks:
        if is_interrupted(scratch):
            return
        cell = cell_at(plan.grid, task)
        first, length = cell.row * axis.stride - axis.before, (cell.rows - 1) * axis.stride + axis.taps
        low, high, lines = max(first, 0), min(first + length, axis.size), matrix_in(plan.grid, cell, _X, x)
        if high - low < length or cell.columns % lanes(starts):
            fill(starts, length * pitch, neutral(plan.how))
        source = Matrix(lines.data + low * plan.x_step, lines.storage, plan.x_step, lines.column)
        copy(source, matrix_of(starts + (low - first) * pitch, pitch), max(high - low, 0), cell.columns, starts)
        for c in range(0, cell.columns, lanes(starts)):
            _fold_windows(plan.how, plan, starts + c, ends + c, cell.row, cell.rows)
        copy(matrix_of(ends, pitch), matrix_in(plan.grid, cell, _Y, y), cell.rows, cell.columns, ends)


def _window_folder(how: int) -> Callable[..., None]:
    @inline
    def run_through(source: Floats, target: Floats, count: int, step: int) -> None:
        total = splat(neutral(how), source)
        for first in range(0, count, _TERMS):
            part = splat(neutral(how), source)
            if how != SUM:
                part = total
            for i in range(first, min(first + _TERMS, count)):
                part = fold(how, load(source + i * step), part)
                store(target + i * step, total + part if how == SUM else part)
            total = fold(how, part, total)

    @routine
    def fold_windows(plan: Plan, starts: Floats, ends: Floats, first: int, windows: int) -> None:
        """Takes the inputs in `starts`, and leaves the results in `ends`."""
        axis, pitch = plan.axis, plan.pitch
        taps, length = axis.taps, (windows - 1) * axis.stride + axis.taps
        for stretch in range(0, length, taps):
            count = min(taps, length - stretch)
            last = (stretch + count - 1) * pitch
            run_through(starts + last, ends + last, count, -pitch)
            if axis.stride % taps:
                run_through(starts + stretch * pitch, starts + stretch * pitch, count, pitch)
        into = 0  # its stretch
        for i in range(windows):
            total = load(ends + i * axis.stride * pitch)
            if into:
                total = fold(how, total, load(starts + (i * axis.stride + taps - 1) * pitch))
            store(ends + i * pitch, total / taps_counted(axis, first + i, plan.counts_padding) if plan.mean else total)
            into += axis.stride
            while into >= taps:
                into -= taps

    return fold_windows


_fold_windows = one_of([_window_folder(how) for how in (MAX, MIN, SUM)])


def _along(pool: Pool, x: Spec, y: Spec, place: int, threads: int) -> Job:
    axis, dtype, rank = pool.axes[place], working_dtype(pool.y.dtype), len(x.shape)
    others, vector = [i for i in range(rank) if i != rank - 3 + place], VECTOR_BYTES // dtype.itemsize
    *outer, columns = loops_over([y, x], others, at_least=1)
    if columns.size < vector and outer:
        outer.append(columns)
        columns = outer.pop(outer.index(max(outer, key=lambda loop: loop.size)))
    rows = max(1, max(_CELL_INPUTS, 3 * axis.taps) // axis.stride)
    width = vector * (_CELL_VECTORS if columns.strides[_X] == x.dtype.itemsize and axis.taps <= _CELL_INPUTS else 1)
    grid = grid_of([y, x], [*outer, Loop(axis.outputs, (y.strides[place - 3], 0)), columns], rows, width, dtype)
    layout, values = Layout(dtype), ((grid.cell_rows - 1) * axis.stride + axis.taps) * width
    how, rooms = (
        (FOLDS[pool.mode], pool.mode == "mean", pool.count_include_pad),
        (layout.floats(values), layout.floats(values)),
    )
    plan = Plan(grid, axis, x.strides[place - 3], width, *how, *rooms)
    return Job(_pool, dtype, plan, tasks=grid.cells, cycles=2 * x.size, threads=threads, scratch=layout.size)


def pays_off(pool: Pool, along_rows: bool) -> bool:
    """The other kernels read each window whole, and gather its taps one by one if the rows have a long stride."""
    if any(axis.taps > 1 and (axis.dilation > 1 or axis.taps > MOST_TAPS) for axis in pool.axes):
        return False
    reads, taps = math.prod(axis.taps / axis.stride for axis in pool.axes), [a.taps for a in pool.axes if a.taps > 1]
    if along_rows and any(min(axis.stride, axis.taps) > 2 for axis in pool.axes):
        return reads > 3 or (reads >= 1 and max(taps) >= 8)
    return reads > 24 * max(len(taps), 1)


def _passes(pool: Pool) -> list[tuple[int, Spec, Spec]]:
    """Each one's axis, input and result. The outermost goes first: it needs no transposing and may leave less to do."""
    places = [i for i, axis in enumerate(pool.axes) if (axis.taps, axis.stride, axis.outputs) != (1, 1, axis.size)]
    *early, last = sorted(places, key=lambda i: -abs(pool.x.strides[i - 3]))
    x, passes = pool.x, []
    for place in early:
        shape = list(x.shape)
        shape[place - 3] = pool.axes[place].outputs
        between = Spec.dense(tuple(shape), working_dtype(pool.y.dtype), pool.x.memory_order())
        passes.append((place, x, between))
        x = between
    return [*passes, (last, x, pool.y)]


def _bytes_between(pool: Pool) -> int:
    return sum(result.size * result.dtype.itemsize for *_, result in _passes(pool)[:-1])


def _prepare_whole(pool: Pool, threads: int) -> Prepared:
    *early, (final, _) = jobs = [(_along(pool, x, y, place, threads), y) for place, x, y in _passes(pool)]

    def run(y: np.ndarray, values: np.ndarray) -> None:
        for job, spec in early:
            job(results := spec.empty(), values)
            values = results
        final(y, values)

    return Prepared(run, final.nbytes * len(jobs))


def prepare(pool: Pool, threads: int) -> Prepared:
    return in_slabs(pool, functools.partial(_prepare_whole, threads=threads), _bytes_between, halves)
