"""Pooling with vectors along the channels. Windows are clipped to the image, so the input is read where it lies."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from numkern.kernels.blocks.cpu.boxes import (
    Box,
    Stored,
    Strides,
    by_value,
    corner,
    cut_into,
    dense_pitch,
    in_elements,
    stored,
)
from numkern.kernels.blocks.cpu.folding import MAX, MIN, SUM, fold, neutral
from numkern.kernels.blocks.cpu.patch import read_box
from numkern.kernels.blocks.cpu.walk import Walk, even_part
from numkern.kernels.compiler.simd import (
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
    store,
)
from numkern.kernels.core.sizes import smaller
from numkern.kernels.core.specs import Prepared, Spec
from numkern.kernels.core.windows import Axis
from numkern.kernels.pointwise.cpu.output import Output, plan_output, write_box
from numkern.kernels.pointwise.problem import Epilogue
from numkern.kernels.pool.cpu.windows import (
    Division,
    Windows,
    count_in,
    inputs_in,
    inputs_under,
    part_at,
    start_of,
    tap_steps,
    windows_of,
)
from numkern.kernels.pool.problem import Pool
from numkern.kernels.runtime.cpu.interrupts import is_interrupted
from numkern.kernels.runtime.cpu.job import Job, Kernel
from numkern.kernels.runtime.cpu.scratch import Layout, Region, floats_at
from numkern.kernels.runtime.cpu.tasks import Tasks

_X, _Y = range(2)
_BOX_VALUES = 32768  # of the input
_MOST_CHANNELS = 512


class Plan(NamedTuple):
    division: Division
    windows: Windows
    x: Stored
    output: Output
    in_place: bool  # for x and y alike; the next two are then their strides in elements
    x_pitch: Strides
    y_pitch: Strides
    x_room: Region
    y_room: Region


@Kernel
def _pool(tasks: Tasks, scratch: Floats, plan: Plan, y: Bytes, x: Bytes) -> None:
    windows = plan.windows
    for task in tasks:
        part = part_at(plan.division, task)
        box, channels = part.box, part.channels
        source = x + start_of(plan.division, part, _X, plan.x.strides.c)
        target = y + start_of(plan.division, part, _Y, plan.output.y.c)
        if plan.in_place:
            x_pitch, y_pitch = by_value(plan.x_pitch), by_value(plan.y_pitch)
            values, results = cast(source, scratch), cast(target, scratch) + corner(y_pitch, box)
        else:
            d, h, w = inputs_under(windows.d, box.d), inputs_under(windows.h, box.h), inputs_under(windows.w, box.w)
            seen, staged = Box(box.n, d, h, w), floats_at(scratch, plan.x_room)
            x_pitch, y_pitch = dense_pitch(seen, channels), dense_pitch(box, channels)
            read_box(source, plan.x, seen, channels, staged, x_pitch)
            values, results = staged + -corner(x_pitch, seen), floats_at(scratch, plan.y_room)
        _fold_box(windows.how, windows, values, x_pitch, box, channels, results, y_pitch, scratch)
        if not plan.in_place:
            write_box(plan.output, results, y_pitch, box, channels, target, target, scratch)


def _box_folder(how: int) -> Callable[..., None]:
    @inline
    def fold_window(x: Floats, steps: Strides, inputs: Box, count: int) -> Vector:
        total = splat(neutral(how), x)
        for i in range(inputs.d.length):
            for j in range(inputs.h.length):
                taps, part = x + (i * steps.d + j * steps.h), splat(neutral(how), x)
                for k in range(inputs.w.length):
                    part = fold(how, load(taps + k * steps.w, count), part)
                total = fold(how, part, total)
        return total

    @routine
    def fold_box(
        windows: Windows, x: Floats, at: Strides, box: Box, channels: int, y: Floats, to: Strides, scratch: Floats
    ) -> None:
        steps = tap_steps(windows, at)
        for i in range(box.d.first, box.d.first + box.d.length):
            for j in range(box.h.first, box.h.first + box.h.length):
                if is_interrupted(scratch):
                    return
                for k in range(box.w.first, box.w.first + box.w.length):
                    inputs = inputs_in(windows, i, j, k)
                    result = y + (i * to.d + j * to.h + k * to.w - corner(to, box))
                    divisor = count_in(windows, i, j, k) if how == SUM and windows.mean else 1
                    for c in range(0, channels, lanes(x)):
                        total = fold_window(x + (corner(at, inputs) + c), steps, inputs, channels - c)
                        store(result + c, total if divisor == 1 else total / divisor, channels - c)

    return fold_box


_fold_box = one_of([_box_folder(how) for how in (MAX, MIN, SUM)])


def prepare(
    pool: Pool, images: Walk, x: Spec, y: Spec, axes: Sequence[Axis], dtype: np.dtype, threads: int
) -> Prepared:
    x_pitch, y_pitch, layout = in_elements(x, dtype), in_elements(y, dtype), Layout(dtype)
    in_place = x_pitch is not None and y_pitch is not None and x_pitch.c == y_pitch.c == 1
    spanned = math.prod(min(axis.reach, axis.size) for axis in axes)
    stepped = math.prod(min(axis.stride, axis.size) for axis in axes)
    width = even_part(x.shape[1], _MOST_CHANNELS if in_place else min(_MOST_CHANNELS, 8 * _BOX_VALUES // spanned))
    blocks = cut_into((1, *y.shape[2:]), _BOX_VALUES // (width * (stepped if in_place else max(stepped, spanned))))
    seen = math.prod(
        smaller(axis.size, (count - 1) * axis.stride + axis.reach)
        for axis, count in zip(axes, blocks.shape[1:], strict=True)
    )
    results, unused = math.prod(blocks.shape) * width, Strides(0, 0, 0, 0, 0)
    plan = Plan(
        Division(images, blocks, x.shape[1], width),
        windows_of(pool, axes),
        x=stored(x, dtype),
        output=plan_output(y, None, Epilogue(), 0, dtype, layout),
        in_place=in_place,
        x_pitch=x_pitch or unused,
        y_pitch=y_pitch or unused,
        x_room=layout.floats(0 if in_place else seen * width),
        y_room=layout.floats(0 if in_place else results),
    )
    cycles = pool.y.size * (math.prod(axis.taps for axis in axes) + 4) / 4
    job = Job(_pool, dtype, plan, tasks=plan.division.tasks, cycles=cycles, threads=threads, scratch=layout.size)
    return Prepared(job, job.nbytes)
