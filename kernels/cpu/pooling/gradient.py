"""The gradient of pooling. Vectors run along channels, or along planes.

A task owns a box of dx and goes through every window that touches it, so no two threads add to one element.
"""

import math
from typing import NamedTuple

from numkern.kernels.cpu.blocks import Blocks, Box, Cut, Span, Strides, box_at, dense_pitch, list_offsets, volume
from numkern.kernels.cpu.folding import FOLDS, MAX, MIN, SUM, fold, neutral
from numkern.kernels.cpu.matrix import fill
from numkern.kernels.cpu.output import Output, plan_output, write_box
from numkern.kernels.cpu.patch import is_planar, read_box
from numkern.kernels.cpu.pooling.windows import as_images, inputs_under, taps_counted, taps_inside
from numkern.kernels.cpu.runtime.job import Job, Kernel
from numkern.kernels.cpu.runtime.scratch import Layout, Region, floats_at, table_at
from numkern.kernels.cpu.runtime.tasks import Tasks
from numkern.kernels.cpu.simd import (
    VECTOR_BYTES,
    Bytes,
    Floats,
    Table,
    Vector,
    inline,
    lanes,
    load,
    routine,
    splat,
    storage_of,
    store,
    where,
)
from numkern.kernels.cpu.walk import Walk, ceil_div, offset, round_up
from numkern.kernels.problems import Axis, Epilogue, PoolGrad, Prepared, working_dtype

MOST_PIXELS = 1 << 18  # in a task: x and dx must fit in scratch, with a vector for each
_DX, _X, _DY = range(3)
_BOX_VALUES = 32768


class Plan(NamedTuple):
    images: Walk
    blocks: Blocks
    channels: int
    width: int  # the channels in a task
    d: Axis
    h: Axis
    w: Axis
    how: int
    all_ties: bool
    mean: bool
    counts_padding: bool
    x_storage: int
    x: Strides
    dy_storage: int
    dy: Strides
    output: Output
    x_room: Region
    dy_room: Region
    dx_room: Region
    taps_room: Region


@Kernel
def _spread(tasks: Tasks, scratch: Floats, plan: Plan, dx: Bytes, dy: Bytes, x: Bytes) -> None:
    values, gradients, sums = (
        floats_at(scratch, plan.x_room),
        floats_at(scratch, plan.dy_room),
        floats_at(scratch, plan.dx_room),
    )
    boxes, parts = plan.blocks.d.parts * plan.blocks.h.parts * plan.blocks.w.parts, ceil_div(plan.channels, plan.width)
    for task in tasks:
        own, image, first = (
            box_at(plan.blocks, task % boxes),
            task // boxes // parts,
            task // boxes % parts * plan.width,
        )
        channels = min(plan.width, plan.channels - first)
        windows = Box(own.n, _touching(plan.d, own.d), _touching(plan.h, own.h), _touching(plan.w, own.w))
        seen = Box(
            own.n, _seen(plan.d, windows.d, own.d), _seen(plan.h, windows.h, own.h), _seen(plan.w, windows.w, own.w)
        )
        pitch = dense_pitch(seen, plan.width)
        fill(sums, volume(seen) * plan.width, 0.0)
        if volume(windows):
            source = dy + (offset(plan.images, image, _DY) + first * plan.dy.c)
            read_box(source, plan.dy_storage, plan.dy, windows, channels, gradients, dense_pitch(windows, plan.width))
            if plan.how != SUM:
                read_box(
                    x + (offset(plan.images, image, _X) + first * plan.x.c),
                    plan.x_storage,
                    plan.x,
                    seen,
                    channels,
                    values,
                    pitch,
                )
            _spread_windows(plan, windows, seen, pitch, channels, scratch)
        inset = (
            (own.d.first - seen.d.first) * pitch.d
            + (own.h.first - seen.h.first) * pitch.h
            + (own.w.first - seen.w.first) * pitch.w
        )
        target = dx + (offset(plan.images, image, _DX) + first * plan.output.y.c)
        write_box(plan.output, sums + inset, pitch, own, channels, target, target, scratch)


@inline
def _touching(axis: Axis, inputs: Span) -> Span:
    first = max(0, ceil_div(inputs.first + axis.before - (axis.taps - 1) * axis.dilation, axis.stride))
    end = min(axis.outputs, (inputs.first + inputs.length - 1 + axis.before) // axis.stride + 1)
    return Span(first, max(end - first, 0))


@inline
def _seen(axis: Axis, windows: Span, own: Span) -> Span:
    """The inputs under the windows, and the task's own."""
    under = inputs_under(axis, windows) if windows.length else own
    first = min(own.first, under.first)
    return Span(first, max(own.first + own.length, under.first + under.length) - first)


@routine
def _spread_windows(plan: Plan, windows: Box, seen: Box, pitch: Strides, channels: int, scratch: Floats) -> None:
    values, dy, sums = (
        floats_at(scratch, plan.x_room),
        floats_at(scratch, plan.dy_room),
        floats_at(scratch, plan.dx_room),
    )
    taps, listed = table_at(scratch, plan.taps_room), (-1, -1, -1)
    steps = Strides(0, 0, plan.d.dilation * pitch.d, plan.h.dilation * pitch.h, plan.w.dilation * pitch.w)
    for i in range(windows.d.first, windows.d.first + windows.d.length):
        d = taps_inside(plan.d, i)
        for j in range(windows.h.first, windows.h.first + windows.h.length):
            h = taps_inside(plan.h, j)
            rows = taps_counted(plan.d, i, plan.counts_padding) * taps_counted(plan.h, j, plan.counts_padding)
            for k in range(windows.w.first, windows.w.first + windows.w.length):
                w = taps_inside(plan.w, k)
                if listed != (d.length, h.length, w.length):
                    list_offsets(steps, Box(Span(0, 1), d, h, w), taps)
                    listed = (d.length, h.length, w.length)
                start = (
                    (d.first - seen.d.first) * pitch.d
                    + (h.first - seen.h.first) * pitch.h
                    + (w.first - seen.w.first) * pitch.w
                )
                count, share = (
                    d.length * h.length * w.length,
                    1 / (rows * taps_counted(plan.w, k, plan.counts_padding)) if plan.mean else 1.0,
                )
                for c in range(0, channels, lanes(dy)):
                    gradient = load(dy + c, channels - c)
                    if plan.how == SUM:
                        _add_to_all(gradient * share, sums + (start + c), taps, count)
                    elif plan.how == MAX:
                        _add_to_extremes(
                            MAX, plan.all_ties, gradient, values + (start + c), sums + (start + c), taps, count
                        )
                    else:
                        _add_to_extremes(
                            MIN, plan.all_ties, gradient, values + (start + c), sums + (start + c), taps, count
                        )
                dy += plan.width


@inline
def _add_to_all(gradient: Vector, dx: Floats, taps: Table, count: int) -> None:
    for tap in range(count):
        store(dx + taps[tap], load(dx + taps[tap]) + gradient)


@inline
def _add_to_extremes(
    how: int, all_ties: bool, gradient: Vector, x: Floats, dx: Floats, taps: Table, count: int
) -> None:
    extreme = splat(neutral(how), x)
    for tap in range(count):
        extreme = fold(how, load(x + taps[tap]), extreme)
    for tap in range(count):
        value = load(x + taps[tap])
        wins = (value == extreme) | (value != value)  # if there is a NaN, the extreme equals nothing
        store(dx + taps[tap], load(dx + taps[tap]) + where(wins, gradient, 0.0))
        gradient = gradient if all_ties else where(wins, 0.0, gradient)


def _window_span(problem: PoolGrad) -> int:
    return math.prod(min(axis.reach, axis.size) for axis in problem.pool.axes)


def pixels_in_task(problem: PoolGrad) -> int:
    """For large windows: those of a box that is a window wide, and of the windows that touch it."""
    return math.prod(min(3 * axis.reach - 2, axis.size) for axis in problem.pool.axes)


def prepare(problem: PoolGrad, threads: int) -> Prepared:
    pool, dtype = problem.pool, working_dtype(problem.dx.dtype)
    # The axes keep their order, which says what the first of tied extremes is.
    images, (dx, x, dy), axes = as_images([problem.dx, pool.x, pool.y], pool.axes, (-3, -2, -1))
    vector, channels, layout = VECTOR_BYTES // dtype.itemsize, dx.shape[1], Layout(dtype)
    width = vector if is_planar(dx) or _window_span(problem) > 256 else min(round_up(channels, vector), 4 * vector)
    blocks = _boxes(axes, max(_BOX_VALUES // width, _window_span(problem)))
    box = blocks.shape[1:]
    seen = math.prod(min(axis.size, own + 2 * (axis.reach - 1)) for axis, own in zip(axes, box, strict=True))
    windows = math.prod(
        min(axis.outputs, (own + axis.reach - 2) // axis.stride + 1) for axis, own in zip(axes, box, strict=True)
    )
    plan = Plan(
        images,
        blocks,
        channels,
        width,
        axes[0],
        axes[1],
        axes[2],
        how=FOLDS[pool.mode],
        all_ties=problem.all_ties,
        mean=pool.mode == "mean",
        counts_padding=pool.count_include_pad,
        x_storage=storage_of(x.dtype, dtype),
        x=Strides(*x.strides),
        dy_storage=storage_of(dy.dtype, dtype),
        dy=Strides(*dy.strides),
        output=plan_output(dx, None, Epilogue(beta=problem.beta), box[1] * box[2] * width, dtype, layout),
        x_room=layout.floats(0 if FOLDS[pool.mode] == SUM else seen * width),
        dy_room=layout.floats(windows * width),
        dx_room=layout.floats(seen * width),
        taps_room=layout.table(_window_span(problem)),
    )
    tasks, cycles = (
        images.steps * ceil_div(channels, width) * blocks.total,
        dx.size + dy.size * _window_span(problem) / 2,
    )
    job = Job(_spread, dtype, plan, tasks=tasks, cycles=cycles, threads=threads, scratch=layout.size)
    return Prepared(job, job.nbytes)


def _boxes(axes: list[Axis], pixels: int) -> Blocks:
    """Several windows long on each axis if that fits, since the windows on a box's faces are gone through twice."""
    d, h, w = (axis.size for axis in axes)
    deep, high = min(d, 4 * axes[0].reach - 3), min(h, 4 * axes[1].reach - 3)
    wide = min(w, max(pixels // (deep * high), axes[2].reach))
    high = min(h, max(pixels // (deep * wide), axes[1].reach))
    deep = min(d, max(pixels // (high * wide), axes[0].reach))
    return Blocks(
        Cut(1, 1, 1),
        *(Cut(size, ceil_div(size, most), 1) for size, most in zip((d, h, w), (deep, high, wide), strict=True)),
    )
