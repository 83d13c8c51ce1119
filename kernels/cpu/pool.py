"""Max, min, sum and mean over sliding windows. Vectors run along the channels if they are last, or else along rows."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from numkern.kernels.cpu.blocks import Blocks, Box, Span, Strides, box_at, corner, cut_into
from numkern.kernels.cpu.folding import FOLDS, MAX, MIN, SUM, fold, neutral
from numkern.kernels.cpu.matrix import Matrix, copy, has_rows, matrix_of, row_of
from numkern.kernels.cpu.patch import Patch, is_planar, plan_patch, stage, windows_in
from numkern.kernels.cpu.runtime.job import Job, Kernel
from numkern.kernels.cpu.runtime.scratch import Layout, Region, floats_at
from numkern.kernels.cpu.runtime.tasks import Tasks
from numkern.kernels.cpu.simd import (
    VECTOR_BYTES,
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
    storage_of,
    store,
)
from numkern.kernels.cpu.walk import Walk, ceil_div, even_part, loops_over, offset, round_up, walk_of
from numkern.kernels.problems import Axis, Pool, Prepared, Spec, working_dtype

_X, _Y = range(2)
_PATCH_VALUES = 8192
_MOST_CHANNELS = 512


class Counted(NamedTuple):
    """What a mean needs to count a window's taps along one axis: those from `first` to `end` count."""

    taps: int
    stride: int
    dilation: int
    first: int
    end: int
    counts: Region


class Plan(NamedTuple):
    images: Walk
    blocks: Blocks
    channels: int
    channels_at_once: int
    patch: Patch
    in_place: bool
    planar: bool
    variant: int  # of `_fold_lines`
    windows: Strides  # in elements, like the next three
    window_rows: Table
    rows: int
    tap_gap: int
    storage: int
    y: Strides
    mean: bool
    d: Counted
    h: Counted
    w: Counted
    patch_room: Region
    result_room: Region


@Kernel
def _pool(tasks: Tasks, scratch: Floats, plan: Plan, y: Bytes, x: Bytes) -> None:
    boxes = plan.blocks.d.parts * plan.blocks.h.parts * plan.blocks.w.parts
    channel_parts, patch = ceil_div(plan.channels, plan.channels_at_once), floats_at(scratch, plan.patch_room)
    for task in tasks:
        box, image = box_at(plan.blocks, task % boxes), task // boxes // channel_parts
        first = task // boxes % channel_parts * plan.channels_at_once
        channels = min(plan.channels_at_once, plan.channels - first)
        source = x + (offset(plan.images, image, _X) + first * plan.patch.source.c)
        if not plan.in_place:
            stage(plan.patch, source, box, channels, patch, scratch)
        if plan.mean:
            _count_taps(plan.d, box.d, scratch)
            _count_taps(plan.h, box.h, scratch)
            _count_taps(plan.w, box.w, scratch)
        values = cast(source, patch) + corner(plan.windows, box) if plan.in_place else patch
        _pool_box(
            plan,
            values,
            box,
            channels,
            y + (offset(plan.images, image, _Y) + first * plan.y.c + corner(plan.y, box)),
            scratch,
        )


@routine
def _count_taps(axis: Counted, outputs: Span, scratch: Floats) -> None:
    counts = floats_at(scratch, axis.counts)
    for i in range(outputs.length):
        start = (outputs.first + i) * axis.stride
        first, end = ceil_div(axis.first - start, axis.dilation), ceil_div(axis.end - start, axis.dilation)
        counts[i] = max(0, min(end, axis.taps) - max(first, 0))


@inline
def _pool_box(plan: Plan, x: Floats, box: Box, channels: int, y: Bytes, scratch: Floats) -> None:
    """A box is a stack of matrices: (h, w) for each channel if it is planar, or else (w, channel) for each row."""
    at, to = plan.windows, plan.y
    layers, lines, length = (
        (channels, box.h.length, box.w.length) if plan.planar else (box.h.length, box.w.length, channels)
    )
    x_layer, x_line, y_layer, y_line, y_step = (
        (at.c, at.h, to.c, to.h, to.w) if plan.planar else (at.h, at.w, to.h, to.w, to.c)
    )
    for d in range(box.d.length):
        for layer in range(layers):
            target = Matrix(y + (d * to.d + layer * y_layer), plan.storage, y_line, y_step)
            result = target if has_rows(target, x) else matrix_of(floats_at(scratch, plan.result_room), length)
            _fold_lines(plan.variant, plan, x + (d * at.d + layer * x_layer), x_line, result, lines, length)
            if plan.mean:
                _divide(plan, result, d, layer, lines, length, scratch)
            if not has_rows(target, x):
                copy(result, target, lines, length, x)


@inline
def _divide(plan: Plan, sums: Matrix, d: int, layer: int, lines: int, length: int, scratch: Floats) -> None:
    deep, high, wide = (
        floats_at(scratch, plan.d.counts),
        floats_at(scratch, plan.h.counts),
        floats_at(scratch, plan.w.counts),
    )
    for line in range(lines):
        values, count = row_of(sums, line, scratch), deep[d] * high[line if plan.planar else layer]
        for i in range(0, length, lanes(values)):
            counts = count * (load(wide + i, length - i) if plan.planar else splat(wide[line], wide))
            store(values + i, load(values + i, length - i) / counts, length - i)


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
            for tap in range(1, plan.w.taps):
                part = fold(how, read(taps + tap * plan.tap_gap, count), part)
            total = fold(how, part, total)
        return total

    @routine
    def fold_lines(plan: Plan, x: Floats, pitch: int, result: Matrix, lines: int, length: int) -> None:
        for line in range(lines):
            for i in range(0, length, lanes(x)):
                store(
                    row_of(result, line, x) + i,
                    fold_window(plan, x + (line * pitch + i * step), length - i),
                    length - i,
                )

    return fold_lines


_fold_lines = one_of([_line_folder(how, step) for how in (MAX, MIN, SUM) for step in (1, 2)])


def prepare(pool: Pool, threads: int) -> Prepared:
    dtype, how = working_dtype(pool.y.dtype), FOLDS[pool.mode]
    vector = VECTOR_BYTES // dtype.itemsize
    order = sorted((-3, -2, -1), key=lambda i: (pool.axes[i] != Axis(), -abs(pool.x.strides[i])))
    images, (x, y), axes = as_images([pool.x, pool.y], pool.axes, order)
    all_channels = x.shape[1]
    planar = is_planar(x) or all_channels < vector // 2

    # What one output reads that its neighbour did not decides how many outputs a task takes.
    inputs = math.prod(min(axis.stride, axis.reach) for axis in axes)
    window = math.prod(axis.taps for axis in axes)
    fewest = (
        1 if planar else round_up(even_part(all_channels, min(_MOST_CHANNELS, 16 * _PATCH_VALUES // window)), vector)
    )
    blocks = cut_into((1, *y.shape[-3:]), max(_PATCH_VALUES * (1 if planar else 4) // (inputs * fewest), 1))
    box, layout = blocks.shape, Layout(dtype)
    one_channel = max(math.prod(box) * inputs, window)
    channels = min(all_channels, even_part(all_channels, _PATCH_VALUES // one_channel) if planar else fewest)
    patch = plan_patch(x, axes, box, channels, dtype, layout, planar=planar, constant=neutral(how), longest_step=2)

    direct = windows_in(x, axes, dtype)
    if direct is not None and (direct[0].w not in (1, 2) or direct[1].w < 1 if planar else direct[0].c != 1):
        direct = None
    windows, taps = direct or (patch.windows, patch.taps)
    window_rows = np.add.outer(np.arange(axes[0].taps) * taps.d, np.arange(axes[1].taps) * taps.h)
    d, h, w = (
        _counted(axis, pool.count_include_pad, layout.floats(size)) for axis, size in zip(axes, box[1:], strict=True)
    )
    plan = Plan(
        images,
        blocks,
        all_channels,
        channels,
        patch,
        in_place=direct is not None,
        planar=planar,
        variant=2 * how + (planar and windows.w == 2),
        windows=windows,
        window_rows=window_rows,
        rows=window_rows.size,
        tap_gap=taps.w,
        storage=storage_of(y.dtype, dtype),
        y=Strides(*y.strides),
        mean=pool.mode == "mean",
        d=d,
        h=h,
        w=w,
        patch_room=layout.floats(0 if direct else patch.size),
        result_room=layout.floats(box[3] * (box[2] if planar else channels)),
    )
    tasks = plan.images.steps * ceil_div(all_channels, channels) * blocks.total
    cycles = pool.y.size * (window + 4) / 4
    job = Job(_pool, dtype, plan, tasks=tasks, cycles=cycles, threads=threads, scratch=layout.size)
    return Prepared(job, job.nbytes)


def as_images(arrays: list[Spec], axes: tuple[Axis, ...], order: Sequence[int]) -> tuple[Walk, list[Spec], list[Axis]]:
    """Each array as (1, C, D, H, W), with the pooled axes in that order. C is the innermost axis that is not pooled."""
    *images, channel = loops_over(arrays, range(len(arrays[0].shape) - 3), at_least=1)
    specs = [
        Spec((1, channel.size, *spatial.shape), (0, stride, *spatial.strides), spatial.dtype)
        for spatial, stride in zip((array.pick(order) for array in arrays), channel.strides, strict=True)
    ]
    return walk_of(images), specs, [_without_idle_taps(axes[i]) for i in order]


def _without_idle_taps(axis: Axis) -> Axis:
    """With `ceil_mode` a window may be far larger than the padded input."""
    return axis._replace(taps=min(axis.taps, ceil_div(axis.before + axis.size + axis.after, axis.dilation)))


def _counted(axis: Axis, with_padding: bool, counts: Region) -> Counted:
    end = axis.before + axis.size
    first, end = (0, end + axis.after) if with_padding else (axis.before, end)
    return Counted(axis.taps, axis.stride, axis.dilation, first, end, counts)
