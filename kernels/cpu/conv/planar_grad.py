"""The weight gradient with few channels and filters. Each lane sums a column of a narrow box; then they are added."""

import math
from typing import NamedTuple

import numpy as np

from numkern.kernels.cpu.blocks import Blocks, Box, Cut, Span, Strides, box_at, corner, cut_into, list_offsets
from numkern.kernels.cpu.conv import planar
from numkern.kernels.cpu.conv.schedule import X, Y, box_sizes, in_weight_order, panel_width, simplified
from numkern.kernels.cpu.conv.weight_sums import Shares, finishing, share_at, shares_of, with_dense_sums, write_sums
from numkern.kernels.cpu.lookahead import QUEUE_LENGTH, clear
from numkern.kernels.cpu.matrix import Matrix, copy, fill, matrix_of
from numkern.kernels.cpu.microkernel import Gathered, Panel, multiply_lanes
from numkern.kernels.cpu.patch import Patch, plan_patch, stage, tap_offsets
from numkern.kernels.cpu.runtime.job import Job, Kernel, useful_threads
from numkern.kernels.cpu.runtime.scratch import Layout, Region, floats_at, table_at
from numkern.kernels.cpu.runtime.tasks import Tasks
from numkern.kernels.cpu.simd import Bytes, Floats, Table, inline, lane_sum, lanes, load, splat, storage_of
from numkern.kernels.cpu.walk import ceil_div, even_part, offset
from numkern.kernels.problems import Prepared, WeightGrad

_BOX_ROWS = 128
_BLOCK_FILTERS = 16
_WEIGHTS_AT_ONCE = 48
_PATCH_BYTES = 2 << 20


class Plan(NamedTuple):
    shares: Shares
    patch: Patch
    windows: Strides
    tap_rows: Table
    dy_storage: int
    dy: Strides
    width: int
    lane_rows: Table
    patch_room: Region
    panel_room: Region
    lanes_room: Region
    sums_room: Region
    row_columns: Region
    ahead: Region


@Kernel
def _add_up(tasks: Tasks, scratch: Floats, plan: Plan, result: Bytes, dy: Bytes, x: Bytes) -> None:
    shares, rows, ahead = plan.shares, table_at(scratch, plan.row_columns), table_at(scratch, plan.ahead)
    patch, panel = floats_at(scratch, plan.patch_room), floats_at(scratch, plan.panel_room)
    columns, sums = floats_at(scratch, plan.lanes_room), floats_at(scratch, plan.sums_room)
    clear(ahead)
    for index in tasks:
        share = share_at(shares, index)
        inputs = x + (offset(shares.groups, share.group, X) + share.channel * plan.patch.source.c)
        outputs = dy + (offset(shares.groups, share.group, Y) + share.filter * plan.dy.c)
        fill(sums, shares.taps * share.filters, 0.0)
        for number in range(share.first_box, share.end_box):
            box = box_at(shares.blocks, number)
            stage(plan.patch, inputs, box, 1, patch, scratch)
            list_offsets(plan.windows, Box(box.n, box.d, box.h, Span(0, 1)), rows)
            for f in range(share.filters):
                b = _read_rows(plan, outputs + f * plan.dy.c, box, panel)
                for first in range(0, shares.taps, _WEIGHTS_AT_ONCE):
                    count = min(_WEIGHTS_AT_ONCE, shares.taps - first)
                    multiply_lanes(
                        Gathered(patch, plan.tap_rows + first, rows), count, b, columns, plan.lane_rows, False, ahead
                    )
                    for tap in range(count):
                        sums[(first + tap) * share.filters + f] += _total(columns + tap * plan.width, box.w.length)
        write_sums(shares, share, share.channel, 1, sums, share.filters, result)


@inline
def _read_rows(plan: Plan, dy: Bytes, box: Box, panel: Floats) -> Panel:
    at, planes = plan.dy, box.n.length * box.d.length
    for plane in range(planes):
        start = corner(at, box) + plane // box.d.length * at.n + plane % box.d.length * at.d
        target = matrix_of(panel + plane * box.h.length * plan.width, plan.width)
        copy(Matrix(dy + start, plan.dy_storage, at.h, at.w), target, box.h.length, box.w.length, panel)
    return Panel(panel, plan.width, planes * box.h.length, box.w.length)


@inline
def _total(values: Floats, count: int) -> float:
    total = splat(0.0, values)
    for i in range(0, count, lanes(values)):
        total += load(values + i, count - i)
    return lane_sum(total)


def estimated_cycles(problem: WeightGrad) -> float:
    conv = simplified(problem.forward)
    rows = min(math.prod(box_sizes(conv)[:-1]), _BOX_ROWS)
    return planar.estimated_cycles(conv) * (2 + 8 / rows)


def prepare(problem: WeightGrad, threads: int) -> Prepared:
    conv, cycles = simplified(with_dense_sums(problem)), estimated_cycles(problem)
    dtype, (*others, columns), threads = conv.w.dtype, box_sizes(conv), useful_threads(threads, cycles)
    width, rows, layout = panel_width(columns, dtype), _BOX_ROWS, Layout(dtype)

    def patch_for(blocks: Blocks, layout: Layout) -> Patch:
        return plan_patch(
            conv.x, conv.axes, blocks.shape, 1, dtype, layout, planar=True, mode=conv.padding_mode, longest_step=1
        )

    while True:
        blocks = cut_into((*others, 1), rows)._replace(w=Cut(columns, ceil_div(columns, width), 1))
        if rows == 1 or patch_for(blocks, Layout(dtype)).size * dtype.itemsize <= _PATCH_BYTES:
            break
        rows //= 2
    shares, patch = (
        shares_of(conv, blocks, 1, even_part(conv.w.shape[-5], _BLOCK_FILTERS), threads),
        patch_for(blocks, layout),
    )
    plan = Plan(
        shares,
        patch,
        patch.windows,
        tap_rows=in_weight_order(tap_offsets(conv.axes, patch.taps, 1, conv.flip), conv.w),
        dy_storage=storage_of(conv.y.dtype, dtype),
        dy=Strides(*conv.y.strides[-5:]),
        width=width,
        lane_rows=np.arange(_WEIGHTS_AT_ONCE) * width,
        patch_room=layout.floats(patch.size + width),
        panel_room=layout.floats(rows * width),
        lanes_room=layout.floats(_WEIGHTS_AT_ONCE * width),
        sums_room=layout.floats(shares.taps * shares.filter_block),
        row_columns=layout.table(rows),
        ahead=layout.table(QUEUE_LENGTH),
    )
    job = Job(_add_up, dtype, plan, tasks=shares.tasks, cycles=cycles, threads=threads, scratch=layout.size)
    return finishing(problem, shares.parts, job, job.nbytes)
