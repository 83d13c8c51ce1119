"""Pooling with vectors along the rows of each plane."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from numkern.kernels.blocks.cpu.boxes import Box, Strides, corner, cut_into
from numkern.kernels.blocks.cpu.folding import FOLDS, MAX, MIN, SUM, fold, neutral
from numkern.kernels.blocks.cpu.matrix import Matrix, finish_writing, row_of, storage_of, writable
from numkern.kernels.blocks.cpu.patch import Patch, plan_patch, stage, windows_in
from numkern.kernels.blocks.cpu.walk import Walk, even_part
from numkern.kernels.compiler.simd import (
    Bytes,
    Floats,
    Table,
    Vector,
    cast,
    even_lanes,
    inline,
    lanes,
    load,
    one_of,
    routine,
    splat,
    store,
)
from numkern.kernels.core.sizes import offsets_of
from numkern.kernels.core.specs import Prepared, Spec
from numkern.kernels.core.windows import Axis
from numkern.kernels.pool.cpu.windows import Division, Windows, part_at, start_of, taps_counted, windows_of
from numkern.kernels.pool.problem import Pool
from numkern.kernels.runtime.cpu.interrupts import is_interrupted
from numkern.kernels.runtime.cpu.job import Job, Kernel
from numkern.kernels.runtime.cpu.scratch import Layout, Region, floats_at
from numkern.kernels.runtime.cpu.tasks import Tasks

_X, _Y = range(2)
_PATCH_VALUES = 8192


class Plan(NamedTuple):
    division: Division
    windows: Windows
    patch: Patch
    in_place: bool
    variant: int  # of `_fold_lines`
    starts: Strides  # of the windows; in elements, like the next three
    window_rows: Table
    rows: int
    tap_gap: int
    storage: int
    y: Strides
    patch_room: Region
    result_room: Region
    counts_room: Region


@Kernel
def _pool(tasks: Tasks, scratch: Floats, plan: Plan, y: Bytes, x: Bytes) -> None:
    patch = floats_at(scratch, plan.patch_room)
    for task in tasks:
        part = part_at(plan.division, task)
        source = x + start_of(plan.division, part, _X, plan.patch.source.c)
        target = y + (start_of(plan.division, part, _Y, plan.y.c) + corner(plan.y, part.box))
        if not plan.in_place:
            stage(plan.patch, source, part.box, part.channels, patch, scratch)
        values = cast(source, patch) + corner(plan.starts, part.box) if plan.in_place else patch
        _pool_box(plan, values, part.box, part.channels, target, scratch)


@inline
def _pool_box(plan: Plan, x: Floats, box: Box, channels: int, y: Bytes, scratch: Floats) -> None:
    at, to, height, width = plan.starts, plan.y, box.h.length, box.w.length
    counts = floats_at(scratch, plan.counts_room)
    for i in range(width if plan.windows.mean else 0):
        counts[i] = taps_counted(plan.windows.w, box.w.first + i, plan.windows.counts_padding)
    for c in range(channels):
        for d in range(box.d.length):
            target = Matrix(y + (c * to.c + d * to.d), plan.storage, to.h, to.w)
            result = writable(target, width, floats_at(scratch, plan.result_room))
            _fold_lines(plan.variant, plan, x + (c * at.c + d * at.d), at.h, result, height, width, scratch)
            if plan.windows.mean:
                _divide(plan.windows, result, box, d, counts)
            finish_writing(result, target, height, width, x)


@inline
def _divide(windows: Windows, sums: Matrix, box: Box, d: int, wide: Floats) -> None:
    deep = taps_counted(windows.d, box.d.first + d, windows.counts_padding)
    for h in range(box.h.length):
        values, rows = row_of(sums, h, wide), deep * taps_counted(windows.h, box.h.first + h, windows.counts_padding)
        for i in range(0, box.w.length, lanes(values)):
            count = box.w.length - i
            store(values + i, load(values + i, count) / (rows * load(wide + i, count)), count)


def _line_folder(how: int, step: int) -> Callable[..., None]:
    @inline
    def read(x: Floats, count: int) -> Vector:
        if step == 1:
            return load(x, count)
        return even_lanes(load(x, 2 * count - 1), load(x + lanes(x), max(2 * count - 1 - lanes(x), 0)))

    @inline
    def fold_window(plan: Plan, x: Floats, count: int) -> Vector:
        total = splat(neutral(how), x)
        for row in range(plan.rows):
            taps = x + plan.window_rows[row]
            part = read(taps, count)
            for tap in range(1, plan.windows.w.taps):
                part = fold(how, read(taps + tap * plan.tap_gap, count), part)
            total = fold(how, part, total)
        return total

    @routine
    def fold_lines(plan: Plan, x: Floats, pitch: int, result: Matrix, lines: int, length: int, scratch: Floats) -> None:
        for line in range(lines):
            if is_interrupted(scratch):
                return
            for i in range(0, length, lanes(x)):
                store(
                    row_of(result, line, x) + i,
                    fold_window(plan, x + (line * pitch + i * step), length - i),
                    length - i,
                )

    return fold_lines


_fold_lines = one_of([_line_folder(how, step) for how in (MAX, MIN, SUM) for step in (1, 2)])


def prepare(
    pool: Pool, images: Walk, x: Spec, y: Spec, axes: Sequence[Axis], dtype: np.dtype, threads: int
) -> Prepared:
    # What one output reads that its neighbour did not decides how many outputs a task takes.
    fresh, window = math.prod(min(axis.stride, axis.reach) for axis in axes), math.prod(axis.taps for axis in axes)
    blocks = cut_into((1, *y.shape[2:]), _PATCH_VALUES // fresh)
    how = FOLDS[pool.mode]
    layout = Layout(dtype)
    channels = even_part(x.shape[1], _PATCH_VALUES // max(math.prod(blocks.shape) * fresh, window))
    patch = plan_patch(
        x, axes, blocks.shape, channels, dtype, layout, planar=True, constant=neutral(how), longest_step=2
    )
    direct = windows_in(x, axes, dtype)
    direct = direct if direct and direct[0].w in (1, 2) else None
    starts, taps = direct or (patch.windows, patch.taps)
    window_rows = offsets_of(np.ix_(np.arange(axes[0].taps), np.arange(axes[1].taps)), (taps.d, taps.h))
    plan = Plan(
        Division(images, blocks, x.shape[1], channels),
        windows_of(pool, axes),
        patch,
        in_place=direct is not None,
        variant=2 * how + starts.w - 1,
        starts=starts,
        window_rows=window_rows,
        rows=window_rows.size,
        tap_gap=taps.w,
        storage=storage_of(y.dtype, dtype),
        y=Strides(*y.strides),
        patch_room=layout.floats(0 if direct else patch.size),
        result_room=layout.floats(math.prod(blocks.shape[2:])),
        counts_room=layout.floats(blocks.shape[3]),
    )
    cycles = pool.y.size * (window + 4) / 4
    job = Job(_pool, dtype, plan, tasks=plan.division.tasks, cycles=cycles, threads=threads, scratch=layout.size)
    return Prepared(job, job.nbytes)
