"""The weight gradient with few channels and filters.

A box's rows are cut into strips as wide as a panel. Each lane sums its column of the strips; then the lanes are added.
"""

import math
from typing import NamedTuple

import numpy as np

from numkern.kernels.blocks.cpu.boxes import (
    Box,
    Span,
    Stored,
    Strides,
    box_at,
    corner,
    cut_into,
    list_offsets,
    stored,
    volume,
)
from numkern.kernels.blocks.cpu.lookahead import QUEUE_LENGTH, clear
from numkern.kernels.blocks.cpu.matrix import Matrix, copy, fill, matrix_of
from numkern.kernels.blocks.cpu.microkernel import Gathered, Panel, multiply_lanes
from numkern.kernels.blocks.cpu.patch import Patch, plan_patch, stage, tap_offsets
from numkern.kernels.blocks.cpu.walk import ceil_div, even_part, offset
from numkern.kernels.compiler.simd import Bytes, Floats, Table, inline, lane_sum, lanes, load, routine, splat
from numkern.kernels.conv.cpu import planar
from numkern.kernels.conv.cpu.schedule import X, Y, box_sizes, panel_width, simplified, weight_order
from numkern.kernels.conv.cpu.weight_sums import Shares, finishing, share_at, shares_of, with_dense_sums, write_sums
from numkern.kernels.conv.problem import WeightGrad
from numkern.kernels.core.specs import Prepared
from numkern.kernels.runtime.cpu.interrupts import is_interrupted
from numkern.kernels.runtime.cpu.job import Job, Kernel, useful_threads
from numkern.kernels.runtime.cpu.scratch import Layout, Region, floats_at, table_at
from numkern.kernels.runtime.cpu.tasks import Tasks

_BOX_STRIPS = 128
_BLOCK_FILTERS = 16
_WEIGHTS_AT_ONCE = 48
_PATCH_BYTES = 2 << 20


class Plan(NamedTuple):
    shares: Shares
    patch: Patch
    windows: Strides
    tap_rows: Table
    dy: Stored
    width: int
    lane_rows: Table
    patch_room: Region
    panel_room: Region
    lanes_room: Region
    sums_room: Region
    strip_starts: Region
    ahead: Region


@Kernel
def _add_up(tasks: Tasks, scratch: Floats, plan: Plan, result: Bytes, dy: Bytes, x: Bytes) -> None:
    shares = plan.shares
    patch = floats_at(scratch, plan.patch_room)
    sums = floats_at(scratch, plan.sums_room)
    clear(table_at(scratch, plan.ahead))
    for index in tasks:
        share = share_at(shares, index)
        inputs = x + (offset(shares.groups, share.group, X) + share.channel * plan.patch.source.c)
        outputs = dy + (offset(shares.groups, share.group, Y) + share.filter * plan.dy.strides.c)
        fill(sums, shares.taps * share.filters, 0.0)
        for number in range(share.first_box, share.end_box):
            if is_interrupted(scratch):
                return
            box = box_at(shares.blocks, number)
            stage(plan.patch, inputs, box, 1, patch, scratch)
            # A narrower last strip is summed apart, so that what lies beyond it stays out of the sums.
            rest = box.w.length % plan.width
            for first, length in ((0, box.w.length - rest), (box.w.length - rest, rest)):
                if length:
                    part = Box(box.n, box.d, box.h, Span(box.w.first + first, length))
                    _add_strips(plan, patch + first, outputs, part, share.filters, scratch)
        write_sums(shares, share, share.channel, 1, sums, share.filters, result)


@routine
def _add_strips(plan: Plan, x: Floats, dy: Bytes, box: Box, filters: int, scratch: Floats) -> None:
    panel = floats_at(scratch, plan.panel_room)
    columns = floats_at(scratch, plan.lanes_room)
    sums = floats_at(scratch, plan.sums_room)
    at, starts, taps = plan.windows, table_at(scratch, plan.strip_starts), plan.shares.taps
    strips = Box(box.n, box.d, box.h, Span(0, ceil_div(box.w.length, plan.width)))
    list_offsets(Strides(at.n, 0, at.d, at.h, plan.width), strips, starts)
    b = Panel(panel, plan.width, volume(strips), min(box.w.length, plan.width))
    for f in range(filters):
        _read_rows(plan, dy + f * plan.dy.strides.c, box, panel, strips.w.length * plan.width)
        for first in range(0, taps, _WEIGHTS_AT_ONCE):
            a = Gathered(x, plan.tap_rows + first, starts)
            count = min(_WEIGHTS_AT_ONCE, taps - first)
            multiply_lanes(a, count, b, columns, plan.lane_rows, False, table_at(scratch, plan.ahead))
            for tap in range(count):
                sums[(first + tap) * filters + f] += _total(columns + tap * plan.width, b.columns)


@inline
def _read_rows(plan: Plan, dy: Bytes, box: Box, panel: Floats, pitch: int) -> None:
    at = plan.dy.strides
    for plane in range(box.n.length * box.d.length):
        start = corner(at, box) + plane // box.d.length * at.n + plane % box.d.length * at.d
        target = matrix_of(panel + plane * box.h.length * pitch, pitch)
        copy(Matrix(dy + start, plan.dy.storage, at.h, at.w), target, box.h.length, box.w.length, panel)


@inline
def _total(values: Floats, count: int) -> float:
    total = splat(0.0, values)
    for i in range(0, count, lanes(values)):
        total += load(values + i, count - i)
    return lane_sum(total)


def estimated_cycles(problem: WeightGrad) -> float:
    conv = simplified(problem.forward)
    strips = min(math.prod(box_sizes(conv)[:-1]) * ceil_div(conv.y.shape[-1], 64), _BOX_STRIPS)
    return planar.estimated_cycles(conv) * (2 + 8 / strips)


def prepare(problem: WeightGrad, threads: int) -> Prepared:
    conv, cycles = simplified(with_dense_sums(problem)), estimated_cycles(problem)
    dtype, threads = conv.w.dtype, useful_threads(threads, cycles)
    width, layout = panel_width(conv.y.shape[-1], dtype), Layout(dtype)

    def patch_for(box: tuple[int, ...], layout: Layout) -> Patch:
        pixels = (*box[:3], min(box[3] * width, conv.y.shape[-1]))
        return plan_patch(
            conv.x, conv.axes, pixels, 1, dtype, layout, planar=True, mode=conv.padding_mode, longest_step=1
        )

    units, strips = (1, 1, 1, width), _BOX_STRIPS
    while (
        strips > 1
        and patch_for(cut_into(box_sizes(conv), strips, units).shape, Layout(dtype)).size * dtype.itemsize
        > _PATCH_BYTES
    ):
        strips //= 2
    blocks = cut_into(box_sizes(conv), strips, units)
    shares = shares_of(conv, blocks, 1, even_part(conv.w.shape[-5], _BLOCK_FILTERS), threads)
    patch = patch_for(blocks.shape, layout)
    plan = Plan(
        shares,
        patch,
        patch.windows,
        tap_rows=tap_offsets(conv.axes, patch.taps, 1, conv.flip, weight_order(conv.w)),
        dy=stored(conv.y, dtype),
        width=width,
        lane_rows=np.arange(_WEIGHTS_AT_ONCE) * width,
        patch_room=layout.floats(patch.size + width),
        panel_room=layout.floats(strips * width),
        lanes_room=layout.floats(_WEIGHTS_AT_ONCE * width),
        sums_room=layout.floats(shares.taps * shares.filter_block),
        strip_starts=layout.table(strips),
        ahead=layout.table(QUEUE_LENGTH),
    )
    job = Job(_add_up, dtype, plan, tasks=shares.tasks, cycles=cycles, threads=threads, scratch=layout.size)
    return finishing(problem, shares.parts, job, job.nbytes)
