"""3x3 convolution at stride 1 by Winograd's F(4x4, 3x3). A third, depth axis may have any number of taps.

A task transforms a box of tiles, multiplies each of the 36 planes by its weights on the microkernel, and transforms
back. Boxes that the guard finds unsafe, or whose results cancel or are not finite, are left to the plain kernel.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from numkern.kernels.blocks.cpu.boxes import Box, Strides, box_at, list_offsets, volume
from numkern.kernels.blocks.cpu.lookahead import QUEUE_LENGTH, allow_streams, clear, expect_box, stream, stream_pace
from numkern.kernels.blocks.cpu.microkernel import Gathered, Panel, multiply
from numkern.kernels.blocks.cpu.packing import Packing, after_packing
from numkern.kernels.blocks.cpu.patch import inputs_of, odd_lines
from numkern.kernels.blocks.cpu.walk import ceil_div, offset
from numkern.kernels.compiler.simd import (
    VECTOR_BYTES,
    Bytes,
    Floats,
    Table,
    inline,
    lane_max,
    lane_sum,
    lanes,
    routine,
    splat,
)
from numkern.kernels.conv.cpu import gemm
from numkern.kernels.conv.cpu.schedule import BIAS, Task, X, Y, filters_in, flag_index, simplified, task_after, task_at
from numkern.kernels.conv.cpu.winograd_blocking import Blocking, blocking_of
from numkern.kernels.conv.cpu.winograd_few_tiles import Planes, multiply_few
from numkern.kernels.conv.cpu.winograd_guard import MOST_CANCELLING, is_safe, note_peaks, peak_of
from numkern.kernels.conv.cpu.winograd_inputs import (
    Inputs,
    channel_offsets,
    plan_inputs,
    slab_of,
    tiles_in_group,
    tiles_of,
    transform_channels,
)
from numkern.kernels.conv.cpu.winograd_transforms import PLANES, TILE, transform_output
from numkern.kernels.conv.cpu.winograd_weights import (
    PACKED,
    RAW,
    TRANSFORMED,
    Filters,
    piece_at,
    place_in,
    plan_filters,
    store_all,
    stored_size,
    transform_piece,
)
from numkern.kernels.conv.problem import Conv
from numkern.kernels.core.specs import Prepared, working_dtype
from numkern.kernels.pointwise.cpu.output import Output, plan_output, write_box
from numkern.kernels.runtime.cpu.interrupts import is_interrupted
from numkern.kernels.runtime.cpu.job import Job, Kernel, useful_threads
from numkern.kernels.runtime.cpu.scratch import Layout, Region, floats_at, table_at
from numkern.kernels.runtime.cpu.tape import if_raised, lowered_flags
from numkern.kernels.runtime.cpu.tasks import Tasks

MOST_CHANNELS = 16384  # times the taps of the depth axis: one tile of them must fit in scratch


class Plan(NamedTuple):
    weights: Filters
    pace: int  # of the stream that prefetches the weights, or 0
    band: int
    inputs: Inputs
    output: Output
    columns: Table  # where each channel is in the transformed input
    product_plane: int  # the products are (plane, tile, filter)
    product_rows: Table
    peaks_room: Region
    magnitudes_room: Region
    tile_rows: Region
    piece_room: Region
    product_room: Region
    result_room: Region
    ahead: Region


@Kernel
def _convolve(
    tasks: Tasks, scratch: Floats, plan: Plan, x: Bytes, w: Bytes, packed: Floats, bias: Bytes, y: Bytes, redo: Table
) -> None:
    schedule, output = plan.weights.schedule, plan.output
    result, ahead = floats_at(scratch, plan.result_room), table_at(scratch, plan.ahead)
    transformed, safe, pixel = (-1, -1), False, plan.band * schedule.width
    if plan.pace:
        allow_streams(ahead, plan.pace)
    for index in tasks:
        task = task_at(schedule, index)
        box = box_at(schedule.blocks, task.box)
        tiles = tiles_of(box)
        if transformed != (task.group, task.box):
            safe = _transform_input(plan, x + offset(schedule.groups, task.group, X), tiles, scratch)
            transformed = (task.group, task.box)
        row = TILE * tiles.w.length * pixel
        pitch = Strides(tiles.d.length * TILE * tiles.h.length * row, 1, TILE * tiles.h.length * row, row, pixel)
        for panel in range(task.first_panel, task.end_panel, plan.band):
            if is_interrupted(scratch):
                return
            band = Task(task.group, task.box, panel, min(panel + plan.band, task.end_panel))
            first = panel * schedule.width
            filters = min(band.end_panel * schedule.width, schedule.filters) - first
            band_y = y + (offset(schedule.groups, task.group, Y) + first * output.y.c)
            clear(ahead)
            expect_box(ahead, band_y, output.y, box, filters)
            if first + filters == schedule.filters:
                _expect_inputs(plan, x, task_after(schedule, index), ahead)
            if safe and plan.weights.stored == PACKED:
                _multiply_few_tiles(plan, packed, band, volume(tiles), scratch)
            elif safe:
                _multiply_planes(plan, w, packed, band, volume(tiles), scratch)
            is_finite = safe and _transform_output(plan, tiles, filters, result, row, scratch)
            if is_finite and not _cancels(plan, box, filters, result, row, scratch):
                band_bias = bias + (offset(schedule.groups, task.group, BIAS) + first * output.bias.c)
                write_box(output, result, pitch, box, filters, band_bias, band_y, scratch)
            else:
                for failed in range(panel, band.end_panel):
                    redo[flag_index(schedule, task, failed)] = 1


@inline
def _expect_inputs(plan: Plan, x: Bytes, task: Task, ahead: Table) -> None:
    schedule = plan.weights.schedule
    inputs = inputs_of(plan.inputs.patch, tiles_of(box_at(schedule.blocks, task.box)))
    expect_box(
        ahead, x + offset(schedule.groups, task.group, X), plan.inputs.patch.source, inputs, plan.weights.channels
    )


@routine
def _transform_input(plan: Plan, x: Bytes, tiles: Box, scratch: Floats) -> bool:
    """Spread a box of tiles, an image and a few channels at a time. Return whether the guard lets them pass."""
    inputs = plan.inputs
    peaks = floats_at(scratch, plan.peaks_room)
    channels = plan.weights.channels
    slab = slab_of(inputs, tiles)
    for n in range(tiles.n.length):
        for first in range(0, channels, inputs.staged_channels):
            count = min(inputs.staged_channels, channels - first)
            patch = transform_channels(inputs, x, tiles, n, first, count, scratch)
            largest = note_peaks(patch, inputs.patch.pitch.w, count, slab, peaks, first == 0)
        if not is_safe(peaks, largest, slab, inputs.depth_taps, floats_at(scratch, plan.magnitudes_room)):
            return False
    list_offsets(inputs.strides, tiles, table_at(scratch, plan.tile_rows))
    return True


@routine
def _multiply_planes(plan: Plan, w: Bytes, packed: Floats, band: Task, tiles: int, scratch: Floats) -> None:
    """A plane of the input meets all the band's panels while it is in the cache."""
    weights, schedule, ahead = plan.weights, plan.weights.schedule, table_at(scratch, plan.ahead)
    planes, products = floats_at(scratch, plan.inputs.planes_room), floats_at(scratch, plan.product_room)
    for piece in range(weights.pieces):
        panels, panel_step = _weights_of(plan, w, packed, band, piece, scratch)
        tap, first, channels = piece_at(weights, piece)
        for plane in range(PLANES):
            inputs = planes + (tap * plan.inputs.strides.d + plane * plan.inputs.plane)
            a = Gathered(inputs, table_at(scratch, plan.tile_rows), plan.columns + first)
            for i in range(band.end_panel - band.first_panel):
                data = panels + (i * panel_step + plane * weights.plane_pitch)
                if plan.pace:
                    stream(ahead, data + weights.plane_pitch, weights.plane_pitch)  # they lie in the order of their use
                b = Panel(data, schedule.width, channels, filters_in(schedule, band.first_panel + i))
                c = products + (plane * plan.product_plane + i * schedule.width)
                multiply(a, tiles, b, c, plan.product_rows, piece > 0, ahead)


@routine
def _multiply_few_tiles(plan: Plan, packed: Floats, band: Task, tiles: int, scratch: Floats) -> None:
    weights, schedule, room = plan.weights, plan.weights.schedule, floats_at(scratch, plan.piece_room)
    planes, rows = floats_at(scratch, plan.inputs.planes_room), table_at(scratch, plan.tile_rows)
    for panel in range(band.first_panel, band.end_panel):
        products = floats_at(scratch, plan.product_room) + (panel - band.first_panel) * schedule.width
        for piece in range(weights.pieces):
            tap, first, channels = piece_at(weights, piece)
            inputs = Gathered(planes + tap * plan.inputs.strides.d, rows, plan.columns + first)
            at = Planes(inputs, plan.inputs.plane, products, plan.product_rows, plan.product_plane, tiles, piece > 0)
            data = place_in(packed, weights, band.group, panel, piece)
            b = Panel(data, schedule.width, channels, filters_in(schedule, panel))
            multiply_few(at, b, weights.flip, room, data + stored_size(weights))


@inline
def _weights_of(plan: Plan, w: Bytes, packed: Floats, band: Task, piece: int, scratch: Floats) -> tuple[Floats, int]:
    """A transformed piece of the band's first panel, and the distance to that of the next."""
    weights, size = plan.weights, PLANES * plan.weights.plane_pitch
    if weights.stored == TRANSFORMED:
        return place_in(packed, weights, band.group, band.first_panel, piece), weights.pieces * size
    room = floats_at(scratch, plan.piece_room)
    for panel in range(band.first_panel, band.end_panel):
        transform_piece(weights, w, band.group, panel, piece, room + (panel - band.first_panel) * size, scratch)
    return room, size


@routine
def _transform_output(plan: Plan, tiles: Box, filters: int, result: Floats, row: int, scratch: Floats) -> bool:
    """Gather the products into `result`. Return whether all of it is finite."""
    products = floats_at(scratch, plan.product_room)
    pixel = plan.band * plan.weights.schedule.width
    check = splat(0.0, result)
    for h in range(tiles.n.length * tiles.d.length * tiles.h.length):
        for w in range(tiles.w.length):
            target = result + TILE * (h * row + w * pixel)
            for f in range(0, filters, lanes(result)):
                check += 0.0 * transform_output(products + f, plan.product_plane, target + f, row, pixel)
            products += pixel
    return lane_sum(check) == 0


@routine
def _cancels(plan: Plan, box: Box, filters: int, result: Floats, row: int, scratch: Floats) -> bool:
    """Whether the products dwarf the results. A level is wide, so the middle tile of each row stands for the rest."""
    tiles, pixel = tiles_of(box), plan.band * plan.weights.schedule.width
    middle = (tiles.w.length - 1) // 2
    products, columns = floats_at(scratch, plan.product_room), min(TILE, box.w.length - TILE * middle)
    before = after = splat(0.0, result)
    for h in range(tiles.n.length * tiles.d.length * tiles.h.length):
        for f in range(0, filters, lanes(result)):
            before = peak_of(before, products + ((h * tiles.w.length + middle) * pixel + f), PLANES, plan.product_plane)
            for i in range(min(TILE, box.h.length - TILE * (h % tiles.h.length))):
                after = peak_of(after, result + ((TILE * h + i) * row + TILE * middle * pixel + f), columns, pixel)
    return lane_max(before) > MOST_CANCELLING * lane_max(after)


def prepare(conv: Conv, threads: int) -> Prepared:
    conv, dtype = simplified(conv), working_dtype(conv.y.dtype)
    cycles = estimated_cycles(conv)
    threads = useful_threads(threads, cycles)
    blocking, layout = blocking_of(conv, dtype, threads), Layout(dtype)
    schedule, plan = blocking.schedule, _plan(conv, blocking, dtype, layout)
    convolve = Job(_convolve, dtype, plan, tasks=schedule.tasks, cycles=cycles, threads=threads, scratch=layout.size)
    weights, packing = plan.weights, None
    if blocking.stored != RAW:
        transform = Job(
            store_all,
            dtype,
            weights,
            tasks=weights.all_pieces,
            cycles=2 * conv.w.size,
            threads=threads,
            scratch=layout.size,
        )
        form = (store_all, conv.w, conv.flip, dtype, schedule.width, blocking.stored)
        packing = Packing(transform, weights.all_pieces * stored_size(weights) * dtype.itemsize, form)
    transform_and_convolve = after_packing(packing, convolve, conv.frozen)
    flags = schedule.groups.steps * schedule.boxes * schedule.panels
    plain = functools.cache(lambda: gemm.prepare(conv, threads, only=schedule))

    def run(y: np.ndarray, x: np.ndarray, w: np.ndarray, bias: np.ndarray | None = None) -> None:
        redo = lowered_flags(flags)
        transform_and_convolve(x, w, bias, y, redo)
        if_raised(redo, lambda *arrays: plain().run(*arrays), (y, x, w, bias, redo))

    return Prepared(run, 8 * convolve.nbytes)


def estimated_cycles(conv: Conv) -> float:
    """On the scale of `gemm.estimated_cycles`. The constants are fitted to where the two kernels break even."""
    conv = simplified(conv)
    filters, channels, depth_taps = conv.w.shape[-5:-2]
    size = working_dtype(conv.y.dtype).itemsize
    inputs, outputs = ceil_div(channels * size, VECTOR_BYTES), ceil_div(filters * size, VECTOR_BYTES)
    tile = PLANES * outputs * depth_taps * (channels + 4) + 400 * inputs + 300 * outputs
    return math.prod(conv.y.shape[:-5]) * tiles_in_group(conv) * tile + 26 * conv.w.size * size / VECTOR_BYTES + 5000


def _plan(conv: Conv, blocking: Blocking, dtype: np.dtype, layout: Layout) -> Plan:
    schedule, band, stored, streams = blocking
    tiles, channels, pixel = math.prod(schedule.blocks.shape), conv.w.shape[-4], band * schedule.width
    weights = plan_filters(conv, schedule, stored, dtype, layout)
    inputs = plan_inputs(conv, schedule.blocks.shape, channels, dtype, layout)
    pixels, results = inputs.patch.size // inputs.patch.pitch.w, tiles * TILE * TILE * pixel
    product_plane = odd_lines(tiles * pixel, dtype)
    return Plan(
        weights,
        stream_pace(tiles, schedule.width * dtype.itemsize) if streams else 0,
        band,
        inputs,
        plan_output(conv.y, conv.bias, conv.epilogue, results, dtype, layout),
        columns=channel_offsets(inputs, channels, dtype),
        product_plane=product_plane,
        product_rows=np.arange(tiles) * pixel,
        peaks_room=layout.floats(pixels * VECTOR_BYTES // dtype.itemsize),
        magnitudes_room=layout.floats(pixels),
        tile_rows=layout.table(tiles),
        piece_room=layout.floats(0 if stored == TRANSFORMED else band * weights.piece_size),
        product_room=layout.floats(PLANES * product_plane),
        result_room=layout.floats(results),
        ahead=layout.table(QUEUE_LENGTH),
    )
