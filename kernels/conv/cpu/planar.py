"""Convolution with few channels or filters, such as a plain image's. Vectors run along the rows of the image.

Where little lies between them, the rows of a patch are taken as one long line, so that narrow images fill their
vectors too. The sums that fall between rows are dropped.
"""

import math
from typing import NamedTuple

import numpy as np

from numkern.kernels.blocks.cpu.boxes import Strides, box_at
from numkern.kernels.blocks.cpu.lookahead import QUEUE_LENGTH, clear, expect_box
from numkern.kernels.blocks.cpu.microkernel import (
    ROW_VECTORS,
    Gathered,
    Panel,
    multiply_row_of_windows,
    multiply_windows,
)
from numkern.kernels.blocks.cpu.patch import Patch, odd_lines, plan_patch, stage, tap_offsets
from numkern.kernels.blocks.cpu.walk import even_part, offset, round_up
from numkern.kernels.compiler.simd import (
    TILE_ROWS,
    TILE_VECTORS,
    VECTOR_BYTES,
    Bytes,
    Floats,
    Table,
    cast,
    inline,
    lanes,
)
from numkern.kernels.conv.cpu.schedule import BIAS, Schedule, W, X, Y, fitting_pixels, quickest, simplified, task_at
from numkern.kernels.conv.problem import Conv
from numkern.kernels.core.sizes import offsets_of, smaller
from numkern.kernels.core.specs import Prepared, Spec, read_only, working_dtype
from numkern.kernels.pointwise.cpu import pointwise
from numkern.kernels.pointwise.cpu.output import Output, plan_output, write_planes
from numkern.kernels.runtime.cpu.interrupts import is_interrupted
from numkern.kernels.runtime.cpu.job import Job, Kernel, useful_threads
from numkern.kernels.runtime.cpu.scratch import Layout, Region, floats_at, table_at
from numkern.kernels.runtime.cpu.tasks import Tasks

MOST_WEIGHTS = 1 << 18  # in one filter
_BOX_PIXELS = 8192
_PIECE_DEPTH = 512  # summed before it is added to the total


class Plan(NamedTuple):
    schedule: Schedule
    patch: Patch
    output: Output
    windows: Strides
    columns: Table
    channels: int
    depth: int
    filter_rows: Table
    sums_pitch: int
    sums_rows: Table
    patch_room: Region
    sums_room: Region
    ahead: Region


@Kernel
def _convolve(tasks: Tasks, scratch: Floats, plan: Plan, x: Bytes, w: Bytes, bias: Bytes, y: Bytes) -> None:
    schedule, output, at = plan.schedule, plan.output, plan.windows
    patch = floats_at(scratch, plan.patch_room)
    sums = floats_at(scratch, plan.sums_room)
    ahead = table_at(scratch, plan.ahead)
    pitch = Strides(at.n, plan.sums_pitch, at.d, at.h, 1)
    for index in tasks:
        task = task_at(schedule, index)
        box = box_at(schedule.blocks, task.box)
        stage(plan.patch, x + offset(schedule.groups, task.group, X), box, plan.channels, patch, scratch)
        for first in range(task.first_panel * schedule.width, task.end_panel * schedule.width, schedule.width):
            if is_interrupted(scratch):
                return
            filters = min(schedule.width, schedule.filters - first)
            weights = cast(w + offset(schedule.groups, task.group, W), sums) + first * plan.depth
            panel_y = y + (offset(schedule.groups, task.group, Y) + first * output.y.c)
            panel_bias = bias + (offset(schedule.groups, task.group, BIAS) + first * output.bias.c)
            clear(ahead)
            expect_box(ahead, panel_y, output.y, box, filters)
            rows_at_once = box.h.length if 2 * at.h <= 3 * round_up(box.w.length, lanes(sums)) else 1
            for n in range(box.n.length):
                for d in range(box.d.length):
                    for h in range(0, box.h.length, rows_at_once):
                        start, length = n * at.n + d * at.d + h * at.h, (rows_at_once - 1) * at.h + box.w.length
                        _sum_line(plan, weights, filters, patch + start, length, sums + start, ahead)
            write_planes(output, sums, pitch, box, filters, panel_bias, panel_y, scratch)


@inline
def _sum_line(plan: Plan, weights: Floats, filters: int, x: Floats, length: int, sums: Floats, ahead: Table) -> None:
    i, long = 0, ROW_VECTORS * lanes(sums)
    while i < length:
        width = long if filters == 1 and i + long <= length else TILE_VECTORS * lanes(sums)
        for k in range(0, plan.depth, _PIECE_DEPTH):
            a = Gathered(weights + k, plan.filter_rows, plan.columns + k)
            b = Panel(x + i, 0, min(_PIECE_DEPTH, plan.depth - k), min(width, length - i))
            if width == long:
                multiply_row_of_windows(a, b, sums + i, plan.sums_rows, k > 0, ahead)
            else:
                multiply_windows(a, filters, b, sums + i, plan.sums_rows, k > 0, ahead)
        i += width


def _row_patch(conv: Conv, box: tuple[int, ...], dtype: np.dtype, layout: Layout) -> Patch:
    """A planar patch in which the windows of neighbouring outputs are neighbours."""
    channels, mode = conv.x.shape[-4], conv.padding_mode
    return plan_patch(conv.x, conv.axes, box, channels, dtype, layout, planar=True, mode=mode, longest_step=1)


def estimated_cycles(conv: Conv) -> float:
    conv = simplified(conv)
    filters, channels = conv.w.shape[-5:-3]
    taps = math.prod(conv.w.shape[-3:])
    row = conv.axes[2]
    vectors = conv.y.size / filters * working_dtype(conv.y.dtype).itemsize / VECTOR_BYTES
    copies = (2 * row.taps if row.stride > 1 else 1) * math.prod(min(axis.stride, axis.taps) for axis in conv.axes[:2])
    staging = channels * (copies * 6 if abs(conv.x.strides[-1]) == conv.x.dtype.itemsize else copies * 24)
    writing = filters * (6 if conv.y.strides[-1] == conv.y.dtype.itemsize else 24)
    wasted = (
        smaller(1.5, 1 + (row.reach - 1) / smaller(row.outputs, 1024)) if row.stride == 1 and row.dilation <= 4 else 1.2
    )
    return vectors * (wasted * channels * taps * (filters + 1) + staging + writing) + 1500 * math.prod(
        conv.y.shape[:-5]
    )


def prepare(conv: Conv, threads: int) -> Prepared:
    cycles, conv, dtype = estimated_cycles(conv), simplified(conv), working_dtype(conv.y.dtype)
    given, threads, layout = conv.w, useful_threads(threads, cycles), Layout(dtype)
    conv = conv._replace(w=Spec.dense(given.shape, dtype))
    width, (channels, *taps) = even_part(given.shape[-5], TILE_ROWS), given.shape[-4:]
    most = fitting_pixels(
        conv, _BOX_PIXELS // width, lambda box: _row_patch(conv, box, dtype, Layout(dtype)).size * dtype.itemsize
    )
    schedule = quickest(conv, most, (1, 1, 1, 1), width, threads, box_overhead=200)
    patch = _row_patch(conv, schedule.blocks.shape, dtype, layout)
    slack = VECTOR_BYTES // dtype.itemsize
    depth, sums_pitch = channels * math.prod(taps), odd_lines(patch.pitch.c + slack, dtype)
    plan = Plan(
        schedule,
        patch,
        plan_output(conv.y, conv.bias, conv.epilogue, math.prod(schedule.blocks.shape) * width, dtype, layout),
        patch.windows,
        columns=tap_offsets(conv.axes, patch.taps, channels, conv.flip),
        channels=channels,
        depth=depth,
        filter_rows=np.arange(width) * depth,
        sums_pitch=sums_pitch,
        sums_rows=offsets_of([np.arange(width)], [sums_pitch]),
        patch_room=layout.floats(patch.size + slack),
        sums_room=layout.floats(width * sums_pitch),
        ahead=layout.table(QUEUE_LENGTH),
    )
    job = Job(_convolve, dtype, plan, tasks=schedule.tasks, cycles=cycles, threads=threads, scratch=layout.size)

    copy = None if given.lies_like(conv.w) or conv.frozen else pointwise.prepare_copy(given, conv.w, 1)

    def run(y: np.ndarray, x: np.ndarray, w: np.ndarray, bias: np.ndarray | None = None) -> None:
        if copy:
            copy.run(dense := conv.w.empty(), w)
            w = dense
        elif conv.frozen:  # A tape keeps this copy.
            w = read_only(np.ascontiguousarray(given.view(w), dtype))
        job(x, w, bias, y)

    return Prepared(run, job.nbytes)
