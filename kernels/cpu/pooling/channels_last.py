"""Pooling with vectors along the channels. Windows are clipped to the image, so the input is read where it lies."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from numkern.kernels.cpu.blocks import (
    Blocks,
    Box,
    Span,
    Strides,
    box_at,
    by_value,
    corner,
    cut_into,
    dense_pitch,
    in_elements,
)
from numkern.kernels.cpu.folding import FOLDS, MAX, MIN, SUM, fold, neutral
from numkern.kernels.cpu.output import Output, plan_output, write_box
from numkern.kernels.cpu.patch import read_box
from numkern.kernels.cpu.pooling.windows import inputs_under, taps_counted, taps_inside
from numkern.kernels.cpu.runtime.job import Job, Kernel
from numkern.kernels.cpu.runtime.scratch import Layout, Region, floats_at
from numkern.kernels.cpu.runtime.tasks import Tasks
from numkern.kernels.cpu.simd import (
    Bytes,
    Floats,
    Vector,
    cast,
    inline,
    lanes,
    load,
    one_of,
    routine,
    splat,
    storage_of,
    store,
)
from numkern.kernels.cpu.walk import Walk, ceil_div, even_part, offset
from numkern.kernels.problems import Axis, Epilogue, Pool, Prepared, Spec

_X, _Y = range(2)
_BOX_VALUES = 32768  # of the input
_MOST_CHANNELS = 512


class Plan(NamedTuple):
    images: Walk
    blocks: Blocks
    channels: int
    width: int  # the channels in a task
    d: Axis
    h: Axis
    w: Axis
    how: int
    mean: bool
    counts_padding: bool
    storage: int
    x: Strides
    output: Output
    in_place: bool  # for x and y alike; the next two are then their strides in elements
    x_pitch: Strides
    y_pitch: Strides
    x_room: Region
    y_room: Region


@Kernel
def _pool(tasks: Tasks, scratch: Floats, plan: Plan, y: Bytes, x: Bytes) -> None:
    boxes, parts = plan.blocks.d.parts * plan.blocks.h.parts * plan.blocks.w.parts, ceil_div(plan.channels, plan.width)
    for task in tasks:
        box, image, first = (
            box_at(plan.blocks, task % boxes),
            task // boxes // parts,
            task // boxes % parts * plan.width,
        )
        channels = min(plan.width, plan.channels - first)
        source = x + (offset(plan.images, image, _X) + first * plan.x.c)
        target = y + (offset(plan.images, image, _Y) + first * plan.output.y.c)
        if plan.in_place:
            results = cast(target, scratch) + corner(plan.y_pitch, box)
            _fold_box(
                plan.how,
                plan,
                cast(source, scratch),
                by_value(plan.x_pitch),
                box,
                channels,
                results,
                by_value(plan.y_pitch),
            )
        else:
            values, results = floats_at(scratch, plan.x_room), floats_at(scratch, plan.y_room)
            seen = Box(box.n, inputs_under(plan.d, box.d), inputs_under(plan.h, box.h), inputs_under(plan.w, box.w))
            x_pitch, y_pitch = dense_pitch(seen, channels), dense_pitch(box, channels)
            read_box(source, plan.storage, plan.x, seen, channels, values, x_pitch)
            _fold_box(plan.how, plan, values + -corner(x_pitch, seen), x_pitch, box, channels, results, y_pitch)
            write_box(plan.output, results, y_pitch, box, channels, target, target, scratch)


def _box_folder(how: int) -> Callable[..., None]:
    @inline
    def fold_window(x: Floats, steps: Strides, d: Span, h: Span, w: Span, count: int) -> Vector:
        total = splat(neutral(how), x)
        for i in range(d.length):
            for j in range(h.length):
                taps, part = x + (i * steps.d + j * steps.h), splat(neutral(how), x)
                for k in range(w.length):
                    part = fold(how, load(taps + k * steps.w, count), part)
                total = fold(how, part, total)
        return total

    @routine
    def fold_box(plan: Plan, x: Floats, at: Strides, box: Box, channels: int, y: Floats, to: Strides) -> None:
        steps = Strides(0, 1, plan.d.dilation * at.d, plan.h.dilation * at.h, plan.w.dilation * at.w)
        for i in range(box.d.length):
            d, deep = taps_inside(plan.d, box.d.first + i), taps_counted(plan.d, box.d.first + i, plan.counts_padding)
            for j in range(box.h.length):
                h, high = (
                    taps_inside(plan.h, box.h.first + j),
                    taps_counted(plan.h, box.h.first + j, plan.counts_padding),
                )
                for k in range(box.w.length):
                    w, wide = (
                        taps_inside(plan.w, box.w.first + k),
                        taps_counted(plan.w, box.w.first + k, plan.counts_padding),
                    )
                    window, result = (
                        x + (d.first * at.d + h.first * at.h + w.first * at.w),
                        y + (i * to.d + j * to.h + k * to.w),
                    )
                    for c in range(0, channels, lanes(x)):
                        total = fold_window(window + c, steps, d, h, w, channels - c)
                        store(
                            result + c,
                            total / (deep * high * wide) if how == SUM and plan.mean else total,
                            channels - c,
                        )

    return fold_box


_fold_box = one_of([_box_folder(how) for how in (MAX, MIN, SUM)])


def prepare(
    pool: Pool, images: Walk, x: Spec, y: Spec, axes: Sequence[Axis], dtype: np.dtype, threads: int
) -> Prepared:
    x_pitch, y_pitch, layout = in_elements(x, dtype), in_elements(y, dtype), Layout(dtype)
    in_place = x_pitch is not None and y_pitch is not None and x_pitch.c == y_pitch.c == 1
    spanned, stepped = (
        math.prod(min(each, axis.size) for each, axis in zip(sizes, axes, strict=True))
        for sizes in ([a.reach for a in axes], [a.stride for a in axes])
    )
    width = even_part(x.shape[1], _MOST_CHANNELS if in_place else min(_MOST_CHANNELS, 8 * _BOX_VALUES // spanned))
    blocks = cut_into((1, *y.shape[2:]), _BOX_VALUES // (width * (stepped if in_place else max(stepped, spanned))))
    seen = math.prod(
        min(axis.size, (count - 1) * axis.stride + axis.reach)
        for axis, count in zip(axes, blocks.shape[1:], strict=True)
    )
    results, unused = math.prod(blocks.shape) * width, Strides(0, 0, 0, 0, 0)
    plan = Plan(
        images,
        blocks,
        x.shape[1],
        width,
        axes[0],
        axes[1],
        axes[2],
        how=FOLDS[pool.mode],
        mean=pool.mode == "mean",
        counts_padding=pool.count_include_pad,
        storage=storage_of(x.dtype, dtype),
        x=Strides(*x.strides),
        output=plan_output(y, None, Epilogue(), 0, dtype, layout),
        in_place=in_place,
        x_pitch=x_pitch or unused,
        y_pitch=y_pitch or unused,
        x_room=layout.floats(0 if in_place else seen * width),
        y_room=layout.floats(0 if in_place else results),
    )
    tasks, cycles = (
        images.steps * ceil_div(x.shape[1], width) * blocks.total,
        pool.y.size * (math.prod(axis.taps for axis in axes) + 4) / 4,
    )
    job = Job(_pool, dtype, plan, tasks=tasks, cycles=cycles, threads=threads, scratch=layout.size)
    return Prepared(job, job.nbytes)
