"""The gradient of pooling. Vectors run along channels, or along planes.

A task owns a box of dx and goes through every window that touches it, so no two threads add to one element.
"""

import math
from typing import NamedTuple

from numkern.kernels.blocks.cpu.boxes import (
    Blocks,
    Box,
    Cut,
    Span,
    Stored,
    Strides,
    corner,
    dense_pitch,
    list_offsets,
    stored,
    volume,
)
from numkern.kernels.blocks.cpu.folding import FOLDS, MAX, MIN, SUM, fold, neutral
from numkern.kernels.blocks.cpu.matrix import fill
from numkern.kernels.blocks.cpu.patch import is_planar, read_box
from numkern.kernels.blocks.cpu.walk import ceil_div, round_up
from numkern.kernels.compiler.simd import (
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
    store,
    where,
)
from numkern.kernels.core.specs import Prepared, working_dtype
from numkern.kernels.core.windows import Axis
from numkern.kernels.pointwise.cpu.output import Output, plan_output, write_box
from numkern.kernels.pointwise.problem import Epilogue
from numkern.kernels.pool.cpu import wide_gradient
from numkern.kernels.pool.cpu.windows import (
    Division,
    Windows,
    as_images,
    count_in,
    inputs_in,
    inputs_under,
    part_at,
    start_of,
    tap_steps,
    windows_of,
)
from numkern.kernels.pool.problem import PoolGrad
from numkern.kernels.runtime.cpu.interrupts import is_interrupted
from numkern.kernels.runtime.cpu.job import Job, Kernel
from numkern.kernels.runtime.cpu.scratch import Layout, Region, floats_at, table_at
from numkern.kernels.runtime.cpu.tasks import Tasks

MOST_PIXELS = 1 << 18  # in a task: x and dx must fit in scratch, with a vector for each
_DX, _X, _DY = range(3)
_BOX_VALUES = 32768
_WIDE = 16  # taps in a row


class Plan(NamedTuple):
    division: Division
    windows: Windows
    all_ties: bool
    x: Stored
    dy: Stored
    output: Output
    x_room: Region
    dy_room: Region
    dx_room: Region
    taps_room: Region


@Kernel
def _spread(tasks: Tasks, scratch: Floats, plan: Plan, dx: Bytes, dy: Bytes, x: Bytes) -> None:
    division, d, h, w = plan.division, plan.windows.d, plan.windows.h, plan.windows.w
    values, gradients = floats_at(scratch, plan.x_room), floats_at(scratch, plan.dy_room)
    sums = floats_at(scratch, plan.dx_room)
    for task in tasks:
        part = part_at(division, task)
        own, channels = part.box, part.channels
        outputs = Box(own.n, _touching(d, own.d), _touching(h, own.h), _touching(w, own.w))
        seen = Box(own.n, _seen(d, outputs.d, own.d), _seen(h, outputs.h, own.h), _seen(w, outputs.w, own.w))
        pitch = dense_pitch(seen, division.width)
        fill(sums, volume(seen) * division.width, 0.0)
        if volume(outputs):
            source = dy + start_of(division, part, _DY, plan.dy.strides.c)
            read_box(source, plan.dy, outputs, channels, gradients, dense_pitch(outputs, division.width))
            if plan.windows.how != SUM:
                read_box(x + start_of(division, part, _X, plan.x.strides.c), plan.x, seen, channels, values, pitch)
            _spread_windows(plan, outputs, seen, pitch, channels, scratch)
        target = dx + start_of(division, part, _DX, plan.output.y.c)
        own_sums = sums + (corner(pitch, own) - corner(pitch, seen))
        write_box(plan.output, own_sums, pitch, own, channels, target, target, scratch)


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
def _spread_windows(plan: Plan, outputs: Box, seen: Box, pitch: Strides, channels: int, scratch: Floats) -> None:
    x, dx = floats_at(scratch, plan.x_room), floats_at(scratch, plan.dx_room)
    windows = plan.windows
    dy = floats_at(scratch, plan.dy_room)
    taps = table_at(scratch, plan.taps_room)
    listed = (-1, -1, -1)
    for i in range(outputs.d.first, outputs.d.first + outputs.d.length):
        for j in range(outputs.h.first, outputs.h.first + outputs.h.length):
            if is_interrupted(scratch):
                return
            for k in range(outputs.w.first, outputs.w.first + outputs.w.length):
                inputs = inputs_in(windows, i, j, k)
                if listed != (inputs.d.length, inputs.h.length, inputs.w.length):
                    list_offsets(tap_steps(windows, pitch), inputs, taps)
                    listed = (inputs.d.length, inputs.h.length, inputs.w.length)
                start, count = corner(pitch, inputs) - corner(pitch, seen), volume(inputs)
                share = 1 / count_in(windows, i, j, k) if windows.mean else 1.0
                for c in range(0, channels, lanes(dy)):
                    gradient, at = load(dy + c, channels - c), start + c
                    if windows.how == SUM:
                        _add_to_all(gradient * share, dx + at, taps, count)
                    elif windows.how == MAX:
                        _add_to_extremes(MAX, plan.all_ties, gradient, x + at, dx + at, taps, count)
                    else:
                        _add_to_extremes(MIN, plan.all_ties, gradient, x + at, dx + at, taps, count)
                dy += plan.division.width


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
    is_wide = is_planar(dx) and pool.axes[2].taps >= _WIDE
    if wide_gradient.takes(problem) and (is_wide or pixels_in_task(problem) > MOST_PIXELS):
        return wide_gradient.prepare(problem, threads)
    vector, channels, layout = VECTOR_BYTES // dtype.itemsize, dx.shape[1], Layout(dtype)
    width = vector if is_planar(dx) or _window_span(problem) > 256 else min(round_up(channels, vector), 4 * vector)
    blocks = _boxes(axes, max(_BOX_VALUES // width, _window_span(problem)))
    box = blocks.shape[1:]
    seen = math.prod(min(axis.size, own + 2 * (axis.reach - 1)) for axis, own in zip(axes, box, strict=True))
    windows = math.prod(
        min(axis.outputs, (own + axis.reach - 2) // axis.stride + 1) for axis, own in zip(axes, box, strict=True)
    )
    plan = Plan(
        Division(images, blocks, channels, width),
        windows_of(pool, axes),
        all_ties=problem.all_ties,
        x=stored(x, dtype),
        dy=stored(dy, dtype),
        output=plan_output(dx, None, Epilogue(beta=problem.beta), box[1] * box[2] * width, dtype, layout),
        x_room=layout.floats(0 if FOLDS[pool.mode] == SUM else seen * width),
        dy_room=layout.floats(windows * width),
        dx_room=layout.floats(seen * width),
        taps_room=layout.table(_window_span(problem)),
    )
    cycles = dx.size + dy.size * _window_span(problem) / 2
    job = Job(_spread, dtype, plan, tasks=plan.division.tasks, cycles=cycles, threads=threads, scratch=layout.size)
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
