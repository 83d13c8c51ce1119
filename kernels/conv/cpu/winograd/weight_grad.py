"""The weight gradient by Winograd's method: the planes are summed over all tiles, then transformed once.

If the guard does not trust the result, the plain kernel does the work again. It also gets all calls on round values.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from numkern.kernels.blocks.cpu.boxes import (
    Box,
    Stored,
    Strides,
    box_at,
    by_value,
    cut_into,
    list_offsets,
    stored,
    volume,
)
from numkern.kernels.blocks.cpu.lookahead import QUEUE_LENGTH, clear, expect_box
from numkern.kernels.blocks.cpu.matrix import fill
from numkern.kernels.blocks.cpu.microkernel import Gathered, Panel, multiply
from numkern.kernels.blocks.cpu.patch import inputs_of, odd_lines, read_box, tap_offsets
from numkern.kernels.blocks.cpu.walk import even_part, offset, round_up
from numkern.kernels.compiler.simd import (
    VECTOR_BYTES,
    Bytes,
    Floats,
    Table,
    inline,
    lanes,
    load,
    routine,
    splat,
    store,
)
from numkern.kernels.conv.cpu import gemm_grad
from numkern.kernels.conv.cpu.schedule import X, Y, box_sizes, panel_width, simplified
from numkern.kernels.conv.cpu.weight_sums import (
    Share,
    Shares,
    finishing,
    share_at,
    shares_of,
    with_dense_sums,
    write_sums,
)
from numkern.kernels.conv.cpu.winograd import forward as winograd
from numkern.kernels.conv.cpu.winograd.guard import peak_of
from numkern.kernels.conv.cpu.winograd.inputs import Inputs, plan_inputs, term_offsets, transform_channels
from numkern.kernels.conv.cpu.winograd.round_values import is_found, prepare_search
from numkern.kernels.conv.cpu.winograd.tiling import (
    ABSENT,
    Tilings,
    blocks_of,
    results_pitch,
    segments_of,
    start_of,
    tiles_of,
)
from numkern.kernels.conv.cpu.winograd.transforms import Steps, Transform, plan_line, plan_transform, transform
from numkern.kernels.conv.cpu.winograd.weight_grad_guard import (
    REPORT,
    GradientGuard,
    check_channels,
    check_filters,
    is_accurate,
    plan_gradient_guard,
    start_report,
)
from numkern.kernels.conv.problem import Conv, WeightGrad
from numkern.kernels.core.specs import Prepared
from numkern.kernels.pointwise.problem import Epilogue
from numkern.kernels.runtime.cpu.interrupts import is_interrupted
from numkern.kernels.runtime.cpu.job import Job, Kernel, useful_threads
from numkern.kernels.runtime.cpu.scratch import Layout, Region, floats_at, table_at
from numkern.kernels.runtime.cpu.tasks import Tasks

_PLANES = 36  # for which the next three are meant
_BOX_TILES = 32
_BLOCK_CHANNELS, _BLOCK_FILTERS = 64, 128
_CHANNELS_AT_ONCE = 16


class Plan(NamedTuple):
    shares: Shares
    inputs: Inputs
    planes: int
    segments: int
    term_rows: Table  # where each (channel, segment) is in the transformed input
    dy: Stored
    dy_pitch: Strides
    dy_deep: Transform
    dy_flat: Transform
    dw_flat: Transform
    dw_deep: Transform
    places: Table  # where each (segment, tap) goes among a channel's weights, or ABSENT
    width: int
    dy_plane: int  # the transformed dy is (plane, tile, filter)
    sums_plane: int  # the sums are (plane, channel, segment, filter)
    sums_rows: Table
    guard: GradientGuard
    dy_room: Region
    slices_room: Region
    taps_room: Region
    dy_planes_room: Region
    sums_room: Region
    dw_room: Region
    tile_columns: Region
    ahead: Region


@Kernel
def _add_up(tasks: Tasks, scratch: Floats, plan: Plan, result: Bytes, dy: Bytes, x: Bytes, reports: Floats) -> None:
    shares = plan.shares
    inputs = plan.inputs
    columns = table_at(scratch, plan.tile_columns)
    ahead = table_at(scratch, plan.ahead)
    planes = floats_at(scratch, inputs.planes_room)
    dy_planes = floats_at(scratch, plan.dy_planes_room)
    sums = floats_at(scratch, plan.sums_room)
    for index in tasks:
        share = share_at(shares, index)
        channels = x + (offset(shares.groups, share.group, X) + share.channel * inputs.patch.source.c)
        filters = dy + (offset(shares.groups, share.group, Y) + share.filter * plan.dy.strides.c)
        rows = share.channels * plan.segments
        for number in range(share.first_box, share.end_box):
            if is_interrupted(scratch):
                return
            box, following = box_at(shares.blocks, number), box_at(shares.blocks, number + 1)
            blocks = blocks_of(inputs.tilings, box)
            tiles = tiles_of(inputs.tilings, blocks)
            clear(ahead)
            next_inputs = inputs_of(inputs.patch, blocks_of(inputs.tilings, following))
            expect_box(ahead, channels, inputs.patch.source, next_inputs, share.channels)
            expect_box(ahead, filters, plan.dy.strides, following, share.filters)
            for n in range(tiles.n.length):
                for first in range(0, share.channels, inputs.staged_channels):
                    count = min(inputs.staged_channels, share.channels - first)
                    transform_channels(inputs, channels, blocks, n, first, count, True, scratch)
            list_offsets(inputs.rows, tiles, columns)
            for first in range(0, share.filters, plan.width):
                count = min(plan.width, share.filters - first)
                _transform_dy(plan, filters + first * plan.dy.strides.c, box, blocks, count, scratch)
                for plane in range(plan.planes):
                    a = Gathered(planes + plane * inputs.plane, plan.term_rows, columns)
                    b = Panel(dy_planes + plane * plan.dy_plane, plan.width, volume(tiles), count)
                    c = sums + (first // plan.width * plan.planes + plane) * plan.sums_plane
                    multiply(a, rows, b, c, plan.sums_rows, number > share.first_box, ahead)
        _transform_sums(plan, share, result, reports + REPORT * index, scratch)


@routine
def _transform_dy(plan: Plan, dy: Bytes, box: Box, blocks: Box, filters: int, scratch: Floats) -> None:
    staged, target = floats_at(scratch, plan.dy_room), floats_at(scratch, plan.dy_planes_room)
    tilings, pitch = plan.inputs.tilings, plan.dy_pitch
    deep, high, wide, tiles = tilings.d, tilings.h, tilings.w, tiles_of(tilings, blocks)
    if volume(box) < volume(tiles) * deep.outputs * high.outputs * wide.outputs or filters % lanes(staged):
        fill(staged, tiles.n.length * pitch.n, 0.0)
    read_box(dy, plan.dy, box, filters, staged, by_value(pitch))
    for layer in range(tiles.n.length * tiles.d.length):
        slices = staged + (layer // tiles.d.length * pitch.n + layer % tiles.d.length * deep.outputs * pitch.d)
        if plan.dy_deep.cell:
            raw, slices = slices, floats_at(scratch, plan.slices_room)
            for h in range(tiles.h.length * high.outputs):
                transform(plan.dy_deep, raw + h * pitch.h, slices + h * pitch.h, tiles.w.length * wide.outputs, filters)
        for h in range(tiles.h.length):
            row = slices + start_of(h, high.outputs, high.dilation) * pitch.h
            for i in range(deep.side):
                for w in range(wide.dilation):
                    planes = target + (i * high.side * wide.side * plan.dy_plane + w * plan.width)
                    transform(plan.dy_flat, row + (i * pitch.d + w * plan.width), planes, blocks.w.length, filters)
            target += tiles.w.length * plan.width


@routine
def _transform_sums(plan: Plan, share: Share, result: Bytes, report: Floats, scratch: Floats) -> None:
    """Writes the share's gradients, and the guard's report on them."""
    dw_block, width, pitch = floats_at(scratch, plan.dw_room), plan.width, plan.shares.filter_block
    start_report(plan.guard, report, scratch)
    for first in range(0, share.channels, _CHANNELS_AT_ONCE):
        count = min(_CHANNELS_AT_ONCE, share.channels - first)
        for panel in range(0, share.filters, width):
            start = panel // width * plan.planes * plan.sums_plane + first * plan.segments * width
            sums, filters = floats_at(scratch, plan.sums_room) + start, min(width, share.filters - panel)
            _transform_panel(plan, sums, count, filters, dw_block + panel, scratch)
            _note_largest_sums(plan, sums, count, filters, floats_at(scratch, plan.guard.sums) + panel)
        check_channels(plan.guard, dw_block, count, share.filters, report, scratch)
        write_sums(plan.shares, share, share.channel + first, count, dw_block, pitch, result)
    check_filters(plan.guard, share.filters, report, scratch)


@inline
def _note_largest_sums(plan: Plan, sums: Floats, channels: int, filters: int, largest: Floats) -> None:
    for c in range(channels):
        for f in range(0, filters, lanes(sums)):
            peak = splat(0.0, sums)
            for term in range(c * plan.segments, (c + 1) * plan.segments):
                peak = peak_of(peak, sums + (term * plan.width + f), plan.planes, plan.sums_plane)
            store(largest + (c * plan.guard.pitch + f), peak)


@routine
def _transform_panel(plan: Plan, sums: Floats, channels: int, filters: int, dw: Floats, scratch: Floats) -> None:
    deep, high, wide, width = plan.inputs.tilings.d, plan.inputs.tilings.h, plan.inputs.tilings.w, plan.width
    terms, taps, one_slice = channels * plan.segments, floats_at(scratch, plan.taps_room), high.taps * wide.taps
    for i in range(deep.side):
        planes = sums + i * high.side * wide.side * plan.sums_plane
        transform(plan.dw_flat, planes, taps + i * one_slice * width, terms, filters)
    for tap in range(one_slice if plan.dw_deep.cell else 0):
        transform(plan.dw_deep, taps + tap * width, taps + tap * width, terms, filters)
    for term in range(terms):
        places = plan.places + term % plan.segments * deep.taps * one_slice
        for tap in range(deep.taps * one_slice):
            if places[tap] != ABSENT:
                target = dw + (term // plan.segments * plan.shares.taps + places[tap]) * plan.shares.filter_block
                for f in range(0, filters, lanes(dw)):
                    store(target + f, load(taps + ((term * deep.side * one_slice + tap) * width + f)))


def estimated_cycles(problem: WeightGrad) -> float:
    return winograd.estimated_cycles(problem.forward) + 2 * problem.dw.size


def _shares(conv: Conv, tilings: Tilings, width: int, threads: int) -> Shares:
    (filters, channels), planes, vector = conv.w.shape[-5:-3], tilings.planes, VECTOR_BYTES // conv.w.dtype.itemsize
    most = _BLOCK_CHANNELS * max(1, _PLANES // planes) // len(segments_of(tilings).taps)
    channel_block = min(channels, round_up(even_part(channels, most), vector))
    filter_block = round_up(even_part(filters, _BLOCK_FILTERS // max(1, planes // _PLANES)), width)
    blocks = max(1, _BOX_TILES * max(1, _PLANES // planes) // tilings.tiles_in_block)
    return shares_of(conv, cut_into(box_sizes(conv), blocks, tilings.units), channel_block, filter_block, threads)


def _plan(conv: Conv, tilings: Tilings, threads: int, layout: Layout) -> Plan:
    dtype, (d, h, w), numbers = conv.w.dtype, tilings, segments_of(tilings).taps
    shares = _shares(conv, tilings, width := panel_width(conv.w.shape[-5], dtype), threads)
    box, terms = shares.blocks.shape, shares.channel_block * len(numbers)
    inputs = plan_inputs(conv, tilings, box, shares.channel_block, dtype, layout)
    tiles, pitch = math.prod(box) * tilings.tiles_in_block, results_pitch(tilings, box, width)
    dy_plane, sums_plane = odd_lines(tiles * width, dtype), odd_lines(terms * width, dtype)
    places = np.asarray(tap_offsets(conv.axes, Strides(*conv.w.strides[-5:]), 1, conv.flip)) // dtype.itemsize
    one_slice = h.taps * w.taps * width
    pixels, slices = Steps(h.dilation * pitch.h, w.dilation * width, w.unit * width), Steps(0, pitch.d, width)
    taps, tap_slices = Steps(w.taps * width, width, d.side * one_slice), Steps(0, one_slice, d.side * one_slice)
    return Plan(
        shares,
        inputs,
        tilings.planes,
        len(numbers),
        term_rows=term_offsets(inputs, shares.channel_block, dtype, by_channel=True),
        dy=stored(conv.y, dtype),
        dy_pitch=pitch,
        dy_deep=plan_line("output_grad", d, slices, slices, dtype),
        dy_flat=plan_transform(
            "output_grad", h, w, pixels, Steps(w.side * dy_plane, dy_plane, w.dilation * width), dtype
        ),
        dw_flat=plan_transform("filter_grad", h, w, Steps(w.side * sums_plane, sums_plane, width), taps, dtype),
        dw_deep=plan_line("filter_grad", d, tap_slices, tap_slices, dtype),
        places=np.where(numbers == ABSENT, ABSENT, places[numbers]),
        width=width,
        dy_plane=dy_plane,
        sums_plane=sums_plane,
        sums_rows=np.arange(terms) * width,
        guard=plan_gradient_guard(tilings, _CHANNELS_AT_ONCE, shares.taps, shares.filter_block, layout),
        dy_room=layout.floats(box[0] * pitch.n),
        slices_room=layout.floats(d.side * pitch.d if d.side > 1 else 0),
        taps_room=layout.floats(_CHANNELS_AT_ONCE * len(numbers) * taps.tile),
        dy_planes_room=layout.floats(tilings.planes * dy_plane),
        sums_room=layout.floats(shares.filter_block // width * tilings.planes * sums_plane),
        dw_room=layout.floats(_CHANNELS_AT_ONCE * shares.taps * shares.filter_block),
        tile_columns=layout.table(tiles),
        ahead=layout.table(QUEUE_LENGTH),
    )


def prepare(problem: WeightGrad, threads: int) -> Prepared:
    conv, cycles = simplified(with_dense_sums(problem)), estimated_cycles(problem)
    dtype, tilings, threads = conv.w.dtype, winograd.tilings_for(conv), useful_threads(threads, cycles)
    plan = _plan(conv, tilings, threads, layout := Layout(dtype))
    shares = plan.shares
    job = Job(_add_up, dtype, plan, tasks=shares.tasks, cycles=cycles, threads=threads, scratch=layout.size)
    plain = functools.cache(
        lambda: gemm_grad.prepare(problem._replace(dw=with_dense_sums(problem).w, epilogue=Epilogue()), threads)
    )

    round_dy, round_x = (prepare_search(each, -4, dtype) for each in (conv.y, conv.x))

    def is_done(sums: np.ndarray, dy: np.ndarray, x: np.ndarray) -> bool:
        job(sums, dy, x, reports := np.empty((shares.tasks, REPORT), dtype))
        return is_accurate(plan.guard, reports)

    def add_up(sums: np.ndarray, dy: np.ndarray, x: np.ndarray) -> None:
        if (is_found(round_dy, dy) and is_found(round_x, x)) or not is_done(sums, dy, x):
            sums.fill(0)  # the plain kernel writes the first part alone
            plain().run(sums, dy, x)

    return finishing(problem, shares.parts, add_up, 8 * job.nbytes)
