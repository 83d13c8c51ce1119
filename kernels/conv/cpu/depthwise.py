"""Convolution with many small groups. Each lane of a vector is one group, whatever the arrays' layout."""

import math
from typing import NamedTuple

import numpy as np

from numkern.kernels.blocks.cpu.boxes import Strides, box_at, list_offsets, volume
from numkern.kernels.blocks.cpu.lookahead import QUEUE_LENGTH, clear, expect_box
from numkern.kernels.blocks.cpu.matrix import fill
from numkern.kernels.blocks.cpu.microkernel import Gathered, Panel, multiply_lanes_and_finish
from numkern.kernels.blocks.cpu.packing import Packing, after_packing
from numkern.kernels.blocks.cpu.patch import Patch, is_planar, plan_patch, stage_over, tap_offsets
from numkern.kernels.blocks.cpu.walk import ceil_div, offset
from numkern.kernels.compiler.simd import TILE_VECTORS, VECTOR_BYTES, Bytes, Floats, Table
from numkern.kernels.conv.cpu.registers import Sums, begin, end, ending_of, plan_sums
from numkern.kernels.conv.cpu.schedule import (
    BIAS,
    Schedule,
    Y,
    fitting_pixels,
    panel_width,
    quickest,
    simplified,
    task_at,
)
from numkern.kernels.conv.problem import Conv
from numkern.kernels.core.specs import Prepared, Spec, working_dtype
from numkern.kernels.pointwise.cpu import pointwise
from numkern.kernels.runtime.cpu.job import Job, Kernel, useful_threads
from numkern.kernels.runtime.cpu.scratch import Layout, Region, floats_at, table_at
from numkern.kernels.runtime.cpu.tasks import Tasks

_MOST_TAPS = 1024
_BOX_PIXELS = 256


class Plan(NamedTuple):
    schedule: Schedule
    patch: Patch
    sums: Sums
    windows: Strides
    columns: Table
    taps: int
    members: int  # the channels in a group
    member_stride: int
    patch_room: Region
    window_rows: Region
    ahead: Region


@Kernel
def _convolve(
    tasks: Tasks, scratch: Floats, plan: Plan, x: Bytes, w: Bytes, packed: Floats, bias: Bytes, y: Bytes
) -> None:
    schedule, output, patch = plan.schedule, plan.sums.output, floats_at(scratch, plan.patch_room)
    window_rows, ahead = table_at(scratch, plan.window_rows), table_at(scratch, plan.ahead)
    windows, pitch = Gathered(patch, window_rows, plan.columns), schedule.panels * schedule.width
    fill(floats_at(scratch, plan.sums.bias_room), schedule.width, 0.0)
    padded = -1  # the box whose padding the patch holds
    for index in tasks:
        task = task_at(schedule, index)
        box = box_at(schedule.blocks, task.box)
        list_offsets(plan.windows, box, window_rows)
        list_offsets(plan.sums.y, box, table_at(scratch, plan.sums.y_rows))
        for first in range(task.first_panel * schedule.width, task.end_panel * schedule.width, schedule.width):
            groups = min(schedule.width, schedule.filters - first)
            panel_y = y + (offset(schedule.groups, task.group, Y) + first * output.y.c)
            panel_bias = bias + (offset(schedule.groups, task.group, BIAS) + first * output.bias.c)
            c = begin(plan.sums, box, groups, panel_bias, panel_y, scratch)
            clear(ahead)
            expect_box(ahead, panel_y, output.y, box, groups)
            for member in range(plan.members):
                source = x + (first * plan.patch.source.c + member * plan.member_stride)
                stage_over(padded == task.box, plan.patch, source, box, groups, patch, scratch)
                padded = task.box
                weights = packed + ((task.group * plan.members + member) * plan.taps * pitch + first)
                b, ending = (
                    Panel(weights, pitch, plan.taps, groups),
                    ending_of(plan.sums, c, member == 0, member == plan.members - 1, scratch),
                )
                multiply_lanes_and_finish(windows, volume(box), b, c.data, c.rows, ending, ahead)
            end(plan.sums, c, box, groups, panel_bias, panel_y, scratch)


def across_groups(conv: Conv) -> Conv:
    """The groups take the place of the channels and filters, and a group's filters that of the groups.

    w keeps the channels of a group. x's are `conv.x.strides[-4]` apart.
    """
    x, swap = conv.x.pick((None, 1, 0, 3, 4, 5)), (2, 1, 0, 3, 4, 5)
    y = conv.y.pick(swap)
    x = x.broadcast((y.shape[0], *x.shape[1:]))
    return simplified(
        conv._replace(x=x, w=conv.w.pick((1, 0, 2, 3, 4, 5)), bias=conv.bias and conv.bias.pick(swap), y=y)
    )


def lane_width(conv: Conv, dtype: np.dtype) -> int:
    """One vector where the planes are transposed, so that few of them are read at a time."""
    return VECTOR_BYTES // dtype.itemsize if is_planar(conv.x) else panel_width(conv.y.shape[-4], dtype)


def estimated_cycles(conv: Conv) -> float:
    groups, taps = conv.y.shape[0], math.prod(conv.w.shape[-3:])
    if taps > _MOST_TAPS or len(conv.y.shape) != 6:
        return math.inf
    vectors = ceil_div(groups * working_dtype(conv.y.dtype).itemsize, VECTOR_BYTES)
    inputs = math.prod(min(axis.stride, axis.taps) for axis in conv.axes)
    return conv.y.size / groups * vectors * (conv.w.shape[-4] * (1.5 * taps + 8 * inputs) + 8)


def prepare(original: Conv, threads: int) -> Prepared:
    conv = across_groups(original)
    dtype = working_dtype(original.y.dtype)
    cycles = estimated_cycles(original)
    threads, width, layout = useful_threads(threads, cycles), lane_width(conv, dtype), Layout(dtype)

    def patch_for(box: tuple[int, ...], layout: Layout) -> Patch:
        return plan_patch(conv.x, conv.axes, box, width, dtype, layout, planar=False, mode=conv.padding_mode)

    most = _BOX_PIXELS * TILE_VECTORS * VECTOR_BYTES // (width * dtype.itemsize)
    most = fitting_pixels(conv, most, lambda box: patch_for(box, Layout(dtype)).size * dtype.itemsize)
    schedule = quickest(conv, most, (1, 1, 1, 1), width, threads, box_overhead=20)
    patch = patch_for(schedule.blocks.shape, layout)
    pixels = math.prod(schedule.blocks.shape)
    plan = Plan(
        schedule,
        patch,
        plan_sums(conv, pixels, width, dtype, layout),
        patch.windows,
        columns=tap_offsets(conv.axes, patch.taps, 1, conv.flip),
        taps=math.prod(conv.w.shape[-3:]),
        members=conv.w.shape[-4],
        member_stride=original.x.strides[-4],
        patch_room=layout.floats(patch.size),
        window_rows=layout.table(pixels),
        ahead=layout.table(QUEUE_LENGTH),
    )
    job = Job(_convolve, dtype, plan, tasks=schedule.tasks, cycles=cycles, threads=threads, scratch=layout.size)
    groups_last = conv.w.pick((0, 2, 3, 4, 5, 1))
    rows = Spec.dense((*groups_last.shape[:-1], schedule.panels * width), dtype)
    zeros = pointwise.prepare_copy(Spec.dense((), dtype).broadcast(rows.shape), rows, 1)
    copy, zero = pointwise.prepare_copy(groups_last, rows._replace(shape=groups_last.shape), 1), np.zeros((), dtype)

    def pack(w: np.ndarray, packed: np.ndarray) -> None:
        if rows.shape != groups_last.shape:
            zeros.run(packed, zero)
        copy.run(packed, w)

    pack_and_convolve = after_packing(Packing(pack, rows.size * dtype.itemsize, (groups_last, rows)), job, conv.frozen)

    def run(y: np.ndarray, x: np.ndarray, w: np.ndarray, bias: np.ndarray | None = None) -> None:
        pack_and_convolve(x, w, bias, y)

    return Prepared(run, job.nbytes)
