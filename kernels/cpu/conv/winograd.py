"""3x3 convolution at stride 1 by Winograd's F(4x4, 3x3). A third, depth axis may have any number of taps.

A task transforms a box of tiles, multiplies each of the 36 planes by its weights on the microkernel, and transforms
back. Boxes that the guard finds unsafe, or whose results are not finite, are left to the plain kernel.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from numkern.kernels.cpu.blocks import Box, Strides, box_at, list_offsets, volume
from numkern.kernels.cpu.conv import gemm
from numkern.kernels.cpu.conv.packing import after_packing
from numkern.kernels.cpu.conv.schedule import (
    BIAS,
    Schedule,
    Task,
    X,
    Y,
    filters_to_expect,
    flag_index,
    panel_width,
    quickest,
    simplified,
    task_after,
    task_at,
)
from numkern.kernels.cpu.conv.winograd_guard import is_safe, note_peaks
from numkern.kernels.cpu.conv.winograd_inputs import (
    Inputs,
    channel_offsets,
    plan_inputs,
    slab_of,
    spread_channels,
    tiles_in_group,
    tiles_of,
)
from numkern.kernels.cpu.conv.winograd_transforms import PLANES, TILE, gather_tile
from numkern.kernels.cpu.conv.winograd_weights import Lifted, lift_all, lift_piece, piece_at, place_in, plan_lifted
from numkern.kernels.cpu.lookahead import QUEUE_LENGTH, clear, expect_box
from numkern.kernels.cpu.microkernel import Gathered, Panel, multiply
from numkern.kernels.cpu.output import Output, plan_output, write_box
from numkern.kernels.cpu.patch import inputs_of, odd_lines
from numkern.kernels.cpu.runtime.job import Job, Kernel, useful_threads
from numkern.kernels.cpu.runtime.scratch import Layout, Region, floats_at, table_at
from numkern.kernels.cpu.runtime.tasks import Tasks
from numkern.kernels.cpu.simd import VECTOR_BYTES, Bytes, Floats, Table, inline, lane_sum, lanes, routine, splat
from numkern.kernels.cpu.walk import ceil_div, offset
from numkern.kernels.problems import Conv, Prepared, working_dtype

MOST_CHANNELS = 16384  # times the taps of the depth axis: one tile of them must fit in scratch
_BOX_TILES = 28  # with more, the transformed tiles and their products fall out of the second-level cache
_BOX_DEPTH = 6
_SPREAD_BYTES = 4 << 20
_SHARED_BYTES = 64 << 20


class Plan(NamedTuple):
    lifted: Lifted
    shared: bool  # whether the weights are transformed once beforehand, or by each task as it goes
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
    schedule, output = plan.lifted.schedule, plan.output
    result, ahead = floats_at(scratch, plan.result_room), table_at(scratch, plan.ahead)
    transformed, safe = (-1, -1), False
    for index in tasks:
        task = task_at(schedule, index)
        box = box_at(schedule.blocks, task.box)
        tiles = tiles_of(box)
        if transformed != (task.group, task.box):
            safe = _transform_input(plan, x + offset(schedule.groups, task.group, X), tiles, scratch)
            transformed = (task.group, task.box)
        row = TILE * tiles.w.length * schedule.width
        plane = TILE * tiles.h.length * row
        pitch = Strides(tiles.d.length * plane, 1, plane, row, schedule.width)
        for panel in range(task.first_panel, task.end_panel):
            first = panel * schedule.width
            filters = min(schedule.width, schedule.filters - first)
            panel_y = y + (offset(schedule.groups, task.group, Y) + first * output.y.c)
            expected = filters_to_expect(schedule, task, panel)
            if expected:
                clear(ahead)
                expect_box(ahead, panel_y, output.y, box, expected)
            if first + expected == schedule.filters:
                _expect_inputs(plan, x, task_after(schedule, index), ahead)
            if safe:
                _multiply_planes(plan, w, packed, task, panel, volume(tiles), filters, scratch)
            if safe and _transform_output(plan, tiles, filters, result, row, scratch):
                panel_bias = bias + (offset(schedule.groups, task.group, BIAS) + first * output.bias.c)
                write_box(output, result, pitch, box, filters, panel_bias, panel_y, scratch)
            else:
                redo[flag_index(schedule, task, panel)] = 1


@inline
def _expect_inputs(plan: Plan, x: Bytes, task: Task, ahead: Table) -> None:
    schedule = plan.lifted.schedule
    inputs = inputs_of(plan.inputs.patch, tiles_of(box_at(schedule.blocks, task.box)))
    expect_box(
        ahead, x + offset(schedule.groups, task.group, X), plan.inputs.patch.source, inputs, plan.lifted.channels
    )


@routine
def _transform_input(plan: Plan, x: Bytes, tiles: Box, scratch: Floats) -> bool:
    """Spread a box of tiles, an image and a few channels at a time. Return whether the guard lets them pass."""
    inputs = plan.inputs
    peaks = floats_at(scratch, plan.peaks_room)
    channels = plan.lifted.channels
    slab = slab_of(inputs, tiles)
    for n in range(tiles.n.length):
        for first in range(0, channels, inputs.staged_channels):
            count = min(inputs.staged_channels, channels - first)
            patch = spread_channels(inputs, x, tiles, n, first, count, scratch)
            largest = note_peaks(patch, inputs.patch.pitch.w, count, slab, peaks, first == 0)
        if not is_safe(peaks, largest, slab, inputs.depth_taps, floats_at(scratch, plan.magnitudes_room)):
            return False
    list_offsets(inputs.spread, tiles, table_at(scratch, plan.tile_rows))
    return True


@routine
def _multiply_planes(
    plan: Plan, w: Bytes, packed: Floats, task: Task, panel: int, tiles: int, filters: int, scratch: Floats
) -> None:
    lifted, width = plan.lifted, plan.lifted.schedule.width
    spread, products = floats_at(scratch, plan.inputs.spread_room), floats_at(scratch, plan.product_room)
    for piece in range(lifted.pieces):
        if plan.shared:
            weights = place_in(packed, lifted, task.group, panel, piece)
        else:
            weights = floats_at(scratch, plan.piece_room)
            lift_piece(lifted, w, task.group, panel, piece, weights, scratch)
        tap, first, channels = piece_at(lifted, piece)
        for plane in range(PLANES):
            inputs = spread + (tap * plan.inputs.spread.d + plane * plan.inputs.plane)
            a = Gathered(inputs, table_at(scratch, plan.tile_rows), plan.columns + first)
            b = Panel(weights + plane * lifted.plane_pitch, width, channels, filters)
            multiply(
                a,
                tiles,
                b,
                products + plane * plan.product_plane,
                plan.product_rows,
                piece > 0,
                table_at(scratch, plan.ahead),
            )


@routine
def _transform_output(plan: Plan, tiles: Box, filters: int, result: Floats, row: int, scratch: Floats) -> bool:
    """Gather the products into `result`. Return whether all of it is finite."""
    products = floats_at(scratch, plan.product_room)
    width = plan.lifted.schedule.width
    check = splat(0.0, result)
    for h in range(tiles.n.length * tiles.d.length * tiles.h.length):
        for w in range(tiles.w.length):
            target = result + TILE * (h * row + w * width)
            for f in range(0, filters, lanes(result)):
                check += 0.0 * gather_tile(products + f, plan.product_plane, target + f, row, width)
            products += width
    return lane_sum(check) == 0


def prepare(conv: Conv, threads: int) -> Prepared:
    conv, dtype = simplified(conv), working_dtype(conv.y.dtype)
    cycles = estimated_cycles(conv)
    threads = useful_threads(threads, cycles)
    schedule, shared = _schedule(conv, dtype, threads)
    layout = Layout(dtype)
    plan = _plan(conv, schedule, shared, dtype, layout)
    convolve = Job(_convolve, dtype, plan, tasks=schedule.tasks, cycles=cycles, threads=threads, scratch=layout.size)
    lifted, lift = plan.lifted, None
    if shared:
        lift = Job(
            lift_all,
            dtype,
            lifted,
            tasks=lifted.all_pieces,
            cycles=2 * conv.w.size,
            threads=threads,
            scratch=layout.size,
        )
    lift_and_convolve = after_packing(lift, lifted.all_pieces * lifted.piece_size * dtype.itemsize, convolve, conv.frozen)
    flags = schedule.groups.steps * schedule.boxes * schedule.panels
    plain = functools.cache(lambda: gemm.prepare(conv, threads, only=schedule))

    def run(y: np.ndarray, x: np.ndarray, w: np.ndarray, bias: np.ndarray | None = None) -> None:
        redo = np.zeros(flags, np.int64)
        lift_and_convolve(x, w, bias, y, redo)
        if np.count_nonzero(redo):
            plain().run(y, x, w, bias, redo)

    return Prepared(run, 8 * convolve.nbytes)


def estimated_cycles(conv: Conv) -> float:
    """On the scale of `gemm.estimated_cycles`. The constants are fitted to where the two kernels break even."""
    conv = simplified(conv)
    filters, channels, depth_taps = conv.w.shape[-5:-2]
    size = working_dtype(conv.y.dtype).itemsize
    inputs, outputs = ceil_div(channels * size, VECTOR_BYTES), ceil_div(filters * size, VECTOR_BYTES)
    tile = PLANES * outputs * depth_taps * (channels + 4) + 400 * inputs + 300 * outputs
    return math.prod(conv.y.shape[:-5]) * tiles_in_group(conv) * tile + 1.6 * conv.w.size + 5000


def _schedule(conv: Conv, dtype: np.dtype, threads: int) -> tuple[Schedule, bool]:
    """And whether to share the transformed weights: they are so large that a few boxes had better make their own."""
    lifted_bytes = 4 * conv.w.size * dtype.itemsize
    shared = tiles_in_group(conv) > (4 if lifted_bytes > 4 << 20 else 2) * _BOX_TILES and lifted_bytes <= _SHARED_BYTES
    shared |= conv.frozen
    tile_bytes = PLANES * math.prod(conv.w.shape[-4:-2]) * dtype.itemsize
    # A deep box transforms each input plane once for all the taps that read it.
    depth = min(conv.axes[0].outputs, _BOX_DEPTH) if conv.axes[0].taps > 1 else 1
    most = min(_BOX_TILES if shared and depth == 1 else 2 * _BOX_TILES, _SPREAD_BYTES // tile_bytes)
    width = panel_width(conv.y.shape[-4], dtype)
    return quickest(
        conv, most, (1, 1, TILE, TILE), width, threads, box_overhead=1 if shared else 4, depth=depth
    ), shared


def _plan(conv: Conv, schedule: Schedule, shared: bool, dtype: np.dtype, layout: Layout) -> Plan:
    tiles, channels = math.prod(schedule.blocks.shape), conv.w.shape[-4]
    lifted = plan_lifted(conv, schedule, 256 if shared else 32, dtype, layout)
    inputs = plan_inputs(conv, schedule.blocks.shape, channels, dtype, layout)
    pixels, results = inputs.patch.size // inputs.patch.pitch.w, tiles * TILE * TILE * schedule.width
    product_plane = odd_lines(tiles * schedule.width, dtype)
    return Plan(
        lifted,
        shared,
        inputs,
        plan_output(conv.y, conv.bias, conv.epilogue, results, dtype, layout),
        columns=channel_offsets(inputs, channels, dtype),
        product_plane=product_plane,
        product_rows=np.arange(tiles) * schedule.width,
        peaks_room=layout.floats(pixels * VECTOR_BYTES // dtype.itemsize),
        magnitudes_room=layout.floats(pixels),
        tile_rows=layout.table(tiles),
        piece_room=layout.floats(0 if shared else lifted.piece_size),
        product_room=layout.floats(PLANES * product_plane),
        result_room=layout.floats(results),
        ahead=layout.table(QUEUE_LENGTH),
    )
