"""The weight gradient as a matrix product: (channels x taps, pixels) times (pixels, filters).

It is the forward product with the two tables of offsets exchanged. The depthwise form does the same in each lane.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from numkern.kernels.blocks.cpu.boxes import (
    Stored,
    Strides,
    box_at,
    cut_into,
    dense_pitch,
    list_offsets,
    stored,
    volume,
)
from numkern.kernels.blocks.cpu.lookahead import QUEUE_LENGTH, clear, expect_box
from numkern.kernels.blocks.cpu.matrix import fill
from numkern.kernels.blocks.cpu.microkernel import Gathered, Panel, multiply, multiply_lanes
from numkern.kernels.blocks.cpu.patch import (
    Patch,
    inputs_of,
    is_planar,
    odd_lines,
    plan_patch,
    read_box,
    stage,
    tap_offsets,
)
from numkern.kernels.blocks.cpu.walk import even_part, offset, round_up
from numkern.kernels.compiler.simd import Bytes, Floats, Table, lanes
from numkern.kernels.conv.cpu import depthwise, gemm
from numkern.kernels.conv.cpu.schedule import X, Y, box_sizes, fitting_pixels, panel_width, simplified, weight_order
from numkern.kernels.conv.cpu.weight_sums import Shares, finishing, share_at, shares_of, with_dense_sums, write_sums
from numkern.kernels.conv.problem import Conv, WeightGrad
from numkern.kernels.core.specs import Prepared
from numkern.kernels.runtime.cpu.interrupts import is_interrupted
from numkern.kernels.runtime.cpu.job import Job, Kernel, useful_threads
from numkern.kernels.runtime.cpu.scratch import Layout, Region, floats_at, table_at
from numkern.kernels.runtime.cpu.tasks import Tasks

_BOX_PIXELS = 256
_BLOCK_WEIGHTS, _BLOCK_FILTERS = 640, 128  # a task's sums: the weights of one filter, by the filters


class Plan(NamedTuple):
    shares: Shares
    patch: Patch
    windows: Strides
    channel_stride: int
    tap_rows: Table
    dy: Stored
    width: int
    sums_pitch: int
    sums_rows: Table
    patch_room: Region
    panel_room: Region
    sums_room: Region
    window_columns: Region
    ahead: Region


def _summing(name: str, product: Callable[..., None], in_lanes: bool) -> Kernel:
    def add_up(tasks: Tasks, scratch: Floats, plan: Plan, result: Bytes, dy: Bytes, x: Bytes) -> None:
        shares = plan.shares
        windows = table_at(scratch, plan.window_columns)
        ahead = table_at(scratch, plan.ahead)
        patch = floats_at(scratch, plan.patch_room)
        panel = floats_at(scratch, plan.panel_room)
        sums = floats_at(scratch, plan.sums_room)
        for index in tasks:
            share = share_at(shares, index)
            inputs = x + (offset(shares.groups, share.group, X) + share.channel * plan.channel_stride)
            inputs, staged = (
                (inputs + share.filter * plan.patch.source.c, share.filters) if in_lanes else (inputs, share.channels)
            )
            outputs = dy + (offset(shares.groups, share.group, Y) + share.filter * plan.dy.strides.c)
            for number in range(share.first_box, share.end_box):
                if is_interrupted(scratch):
                    return
                box, following = box_at(shares.blocks, number), box_at(shares.blocks, number + 1)
                clear(ahead)
                expect_box(ahead, inputs, plan.patch.source, inputs_of(plan.patch, following), staged)
                expect_box(ahead, outputs, plan.dy.strides, following, share.filters)
                stage(plan.patch, inputs, box, staged, patch, scratch)
                list_offsets(plan.windows, box, windows)
                for first in range(0, share.filters, plan.width):
                    filters = min(plan.width, share.filters - first)
                    if filters % lanes(panel):
                        fill(panel, volume(box) * plan.width, 0.0)
                    read_box(
                        outputs + first * plan.dy.strides.c, plan.dy, box, filters, panel, dense_pitch(box, plan.width)
                    )
                    a = Gathered(patch, plan.tap_rows, windows)
                    b = Panel(panel, plan.width, volume(box), filters)
                    product(
                        a,
                        share.channels * shares.taps,
                        b,
                        sums + first,
                        plan.sums_rows,
                        number > share.first_box,
                        ahead,
                    )
            write_sums(shares, share, share.channel, share.channels, sums, plan.sums_pitch, result)

    add_up.__name__ = name
    return Kernel(add_up)


_ADD_UP = _summing("add_up", multiply, in_lanes=False)
_ADD_UP_LANES = _summing("add_up_lanes", multiply_lanes, in_lanes=True)


def estimated_cycles(problem: WeightGrad) -> float:
    return gemm.estimated_cycles(problem.forward)


def prepare(problem: WeightGrad, threads: int) -> Prepared:
    conv = simplified(with_dense_sums(problem))
    filters, channels, *taps = conv.w.shape[-5:]
    width = panel_width(conv.w.shape[-5], conv.w.dtype)
    block = even_part(channels, _BLOCK_WEIGHTS // math.prod(taps)), round_up(even_part(filters, _BLOCK_FILTERS), width)
    return _prepare(problem, conv, block, width, False, estimated_cycles(problem), threads)


def prepare_depthwise(problem: WeightGrad, threads: int) -> Prepared:
    conv = depthwise.across_groups(with_dense_sums(problem))
    width = depthwise.lane_width(conv, conv.w.dtype)
    return _prepare(problem, conv, (1, width), width, True, depthwise.estimated_cycles(problem.forward), threads)


def _prepare(
    problem: WeightGrad, conv: Conv, block: tuple[int, int], width: int, in_lanes: bool, cycles: float, threads: int
) -> Prepared:
    dtype, (channels, filters), threads = conv.w.dtype, block, useful_threads(threads, cycles)
    staged = width if in_lanes else channels
    planar = is_planar(conv.x) and not in_lanes
    layout = Layout(dtype)

    def patch_for(box: tuple[int, ...], layout: Layout) -> Patch:
        return plan_patch(conv.x, conv.axes, box, staged, dtype, layout, planar=planar, mode=conv.padding_mode)

    pixels = fitting_pixels(conv, _BOX_PIXELS, lambda box: patch_for(box, Layout(dtype)).size * dtype.itemsize)
    shares = shares_of(conv, cut_into(box_sizes(conv), pixels), channels, filters, threads)
    patch, pitch = patch_for(shares.blocks.shape, layout), odd_lines(filters, dtype)
    plan = Plan(
        shares,
        patch,
        patch.windows,
        channel_stride=problem.x.strides[-4],
        tap_rows=tap_offsets(conv.axes, patch.taps, channels, conv.flip, weight_order(conv.w)),
        dy=stored(conv.y, dtype),
        width=width,
        sums_pitch=pitch,
        sums_rows=np.arange(channels * shares.taps) * pitch,
        patch_room=layout.floats(patch.size),
        panel_room=layout.floats(pixels * width),
        sums_room=layout.floats(channels * shares.taps * pitch),
        window_columns=layout.table(pixels),
        ahead=layout.table(QUEUE_LENGTH),
    )
    kernel = _ADD_UP_LANES if in_lanes else _ADD_UP
    job = Job(kernel, dtype, plan, tasks=shares.tasks, cycles=cycles, threads=threads, scratch=layout.size)
    return finishing(problem, shares.parts, job, job.nbytes)
