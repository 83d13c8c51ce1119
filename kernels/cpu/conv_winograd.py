"""3x3 convolution at stride 1 by Winograd's F(4x4, 3x3). A third, depth axis may have any number of taps.

A task transforms a box of tiles, multiplies each of the 36 planes by its weights on the microkernel, and transforms
back. Boxes that the guard finds unsafe, or whose results are not finite, are left to the plain kernel.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from numkern.kernels.cpu import conv_gemm
from numkern.kernels.cpu.blocks import Box, Span, Strides, box_at, list_offsets, volume
from numkern.kernels.cpu.lookahead import QUEUE_LENGTH, clear, expect_box
from numkern.kernels.cpu.matrix import fill
from numkern.kernels.cpu.microkernel import Gathered, Panel, multiply
from numkern.kernels.cpu.output import Output, plan_output, write_box
from numkern.kernels.cpu.patch import Patch, inputs_of, is_planar, odd_lines, plan_patch, stage
from numkern.kernels.cpu.runtime.job import Job, Kernel, useful_threads
from numkern.kernels.cpu.runtime.scratch import Layout, Region, borrow, floats_at, give_back, table_at
from numkern.kernels.cpu.runtime.tasks import Tasks
from numkern.kernels.cpu.schedule import (
    BIAS,
    Schedule,
    Task,
    X,
    Y,
    flag_index,
    panel_width,
    quickest,
    simplified,
    task_after,
    task_at,
)
from numkern.kernels.cpu.simd import VECTOR_BYTES, Bytes, Floats, Table, inline, lane_sum, lanes, routine, splat
from numkern.kernels.cpu.walk import ceil_div, offset
from numkern.kernels.cpu.winograd_guard import Slab, is_safe, note_peaks
from numkern.kernels.cpu.winograd_transforms import PLANES, SIDE, TILE, gather_tile, spread_tile
from numkern.kernels.cpu.winograd_weights import Lifted, lift_all, lift_piece, piece_at, place_in, plan_lifted
from numkern.kernels.problems import Axis, Conv, Prepared, working_dtype

MOST_CHANNELS = 16384  # times the taps of the depth axis: one tile of them must fit in scratch
_BOX_TILES = 28  # with more, the transformed tiles and their products fall out of the second-level cache
_SPREAD_BYTES = 4 << 20
_STAGED_VECTORS = 8
_SHARED_BYTES = 64 << 20


class Plan(NamedTuple):
    lifted: Lifted
    shared: bool  # whether the weights are transformed once beforehand, or by each task as it goes
    patch: Patch
    staged_channels: int
    output: Output
    spread: Strides  # of the transformed input, which is (plane, vector of channels, n, d, tile row, tile, lane)
    spread_plane: int
    columns: Table  # where each channel is in it
    product_plane: int  # the products are (plane, tile, filter)
    product_rows: Table
    patch_room: Region
    peaks_room: Region
    magnitudes_room: Region
    spread_room: Region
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
        tiles = _tiles_of(box)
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
            clear(ahead)
            expect_box(ahead, panel_y, output.y, box, filters)
            if panel == schedule.panels - 1:
                _expect_inputs(plan, x, task_after(schedule, index), ahead)
            if safe:
                _multiply_planes(plan, w, packed, task, panel, volume(tiles), filters, scratch)
            if safe and _transform_output(plan, tiles, filters, result, row, scratch):
                panel_bias = bias + (offset(schedule.groups, task.group, BIAS) + first * output.bias.c)
                write_box(output, result, pitch, box, filters, panel_bias, panel_y, scratch)
            else:
                redo[flag_index(schedule, task, panel)] = 1


@inline
def _tiles_of(box: Box) -> Box:
    h, w = box.h, box.w
    return Box(
        box.n, box.d, Span(h.first // TILE, ceil_div(h.length, TILE)), Span(w.first // TILE, ceil_div(w.length, TILE))
    )


@inline
def _expect_inputs(plan: Plan, x: Bytes, task: Task, ahead: Table) -> None:
    schedule = plan.lifted.schedule
    inputs = inputs_of(plan.patch, _tiles_of(box_at(schedule.blocks, task.box)))
    expect_box(ahead, x + offset(schedule.groups, task.group, X), plan.patch.source, inputs, plan.lifted.channels)


@routine
def _transform_input(plan: Plan, x: Bytes, tiles: Box, scratch: Floats) -> bool:
    """Spread a box of tiles, an image and a few channels at a time. Return whether the guard lets them pass."""
    patch, peaks = floats_at(scratch, plan.patch_room), floats_at(scratch, plan.peaks_room)
    pitch, channels, depth_taps = plan.patch.pitch, plan.lifted.channels, plan.lifted.depth_taps
    height, width = TILE * tiles.h.length + 2, TILE * tiles.w.length + 2
    slab = Slab(tiles.d.length + depth_taps - 1, height, width, pitch.d // pitch.w, pitch.h // pitch.w)
    for n in range(tiles.n.length):
        image = Box(Span(tiles.n.first + n, 1), tiles.d, tiles.h, tiles.w)
        for first in range(0, channels, plan.staged_channels):
            count = min(plan.staged_channels, channels - first)
            if count % lanes(patch):
                fill(patch, plan.patch.size, 0.0)  # the guard reads whole vectors
            stage(plan.patch, x + first * plan.patch.source.c, image, count, patch, scratch)
            largest = note_peaks(patch, pitch.w, count, slab, peaks, first == 0)
            target = floats_at(scratch, plan.spread_room) + (n * plan.spread.n + first * plan.spread.c)
            _spread_slab(plan, patch, slab.planes, tiles, count, target)
        if not is_safe(peaks, largest, slab, depth_taps, floats_at(scratch, plan.magnitudes_room)):
            return False
    list_offsets(plan.spread, tiles, table_at(scratch, plan.tile_rows))
    return True


@routine
def _spread_slab(plan: Plan, patch: Floats, planes: int, tiles: Box, channels: int, spread: Floats) -> None:
    pitch = plan.patch.pitch
    for d in range(planes):
        for h in range(tiles.h.length):
            for w in range(tiles.w.length):
                source = patch + (d * pitch.d + TILE * (h * pitch.h + w * pitch.w))
                target = spread + (d * plan.spread.d + h * plan.spread.h + w * plan.spread.w)
                for c in range(0, channels, lanes(patch)):
                    spread_tile(source + c, pitch.h, pitch.w, target + c * plan.spread.c, plan.spread_plane)


@routine
def _multiply_planes(
    plan: Plan, w: Bytes, packed: Floats, task: Task, panel: int, tiles: int, filters: int, scratch: Floats
) -> None:
    lifted, width = plan.lifted, plan.lifted.schedule.width
    spread, products = floats_at(scratch, plan.spread_room), floats_at(scratch, plan.product_room)
    for piece in range(lifted.pieces):
        if plan.shared:
            weights = place_in(packed, lifted, task.group, panel, piece)
        else:
            weights = floats_at(scratch, plan.piece_room)
            lift_piece(lifted, w, task.group, panel, piece, weights, scratch)
        tap, first, channels = piece_at(lifted, piece)
        for plane in range(PLANES):
            inputs = spread + (tap * plan.spread.d + plane * plan.spread_plane)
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
    products, width, check = floats_at(scratch, plan.product_room), plan.lifted.schedule.width, splat(0.0, result)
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
    packed_bytes = lifted.all_pieces * lifted.piece_size * dtype.itemsize
    flags = schedule.groups.steps * schedule.boxes * schedule.panels
    plain = functools.cache(lambda: conv_gemm.prepare(conv, threads, only=schedule))

    def run(y: np.ndarray, x: np.ndarray, w: np.ndarray, bias: np.ndarray | None) -> None:
        redo = np.zeros(flags, np.int64)
        if lift is None:
            convolve(x, w, None, bias, y, redo)
        else:
            packed = borrow(packed_bytes)
            lift(w, packed)
            convolve(x, w, packed, bias, y, redo)
            give_back(packed)
        if np.count_nonzero(redo):
            plain().run(y, x, w, bias, redo)

    return Prepared(run, 8 * convolve.nbytes)


def _tiles_in_group(conv: Conv) -> int:
    return conv.y.shape[-5] * math.prod(map(ceil_div, conv.y.shape[-3:], (1, TILE, TILE)))


def estimated_cycles(conv: Conv) -> float:
    """On the scale of `conv_gemm.estimated_cycles`. The constants are fitted to where the two kernels break even."""
    (filters, channels, depth_taps), size = conv.w.shape[-5:-2], working_dtype(conv.y.dtype).itemsize
    inputs, outputs = ceil_div(channels * size, VECTOR_BYTES), ceil_div(filters * size, VECTOR_BYTES)
    tile = PLANES * outputs * depth_taps * (channels + 4) + 400 * inputs + 300 * outputs
    return math.prod(conv.y.shape[:-5]) * _tiles_in_group(conv) * tile + 1.6 * conv.w.size + 5000


def _schedule(conv: Conv, dtype: np.dtype, threads: int) -> tuple[Schedule, bool]:
    """And whether to share the transformed weights: they are so large that a few boxes had better make their own."""
    lifted_bytes = 4 * conv.w.size * dtype.itemsize
    shared = _tiles_in_group(conv) > (4 if lifted_bytes > 4 << 20 else 2) * _BOX_TILES and lifted_bytes <= _SHARED_BYTES
    tile_bytes = PLANES * math.prod(conv.w.shape[-4:-2]) * dtype.itemsize
    most = min(_BOX_TILES if shared else 2 * _BOX_TILES, _SPREAD_BYTES // tile_bytes)
    width = panel_width(conv.y.shape[-4], dtype)
    return quickest(conv, most, (1, 1, TILE, TILE), width, threads, box_overhead=1 if shared else 4), shared


def _plan(conv: Conv, schedule: Schedule, shared: bool, dtype: np.dtype, layout: Layout) -> Plan:
    vector, channels = VECTOR_BYTES // dtype.itemsize, conv.w.shape[-4]
    images, depth, height, width = box = schedule.blocks.shape
    tiles, vectors = math.prod(box), ceil_div(channels, vector)
    lifted = plan_lifted(conv, schedule, 256 if shared else 32, dtype, layout)

    tile_axes = [
        Axis(axis.size, ceil_div(axis.outputs, TILE), SIDE, TILE, before=axis.before) for axis in conv.axes[1:]
    ]
    staged = vector * min(vectors, 1 if is_planar(conv.x) else _STAGED_VECTORS)
    patch = plan_patch(
        conv.x, [conv.axes[0], *tile_axes], (1, *box[1:]), staged, dtype, layout, planar=False, mode=conv.padding_mode
    )
    pixels = patch.size // patch.pitch.w

    image = (depth + conv.axes[0].taps - 1) * height * width * vector
    spread = Strides(image, images * image // vector, height * width * vector, width * vector, vector)
    spread_plane, product_plane = odd_lines(vectors * images * image, dtype), odd_lines(tiles * schedule.width, dtype)
    results, channel = tiles * TILE * TILE * schedule.width, np.arange(channels)
    return Plan(
        lifted,
        shared,
        patch,
        staged,
        plan_output(conv, results, dtype, layout),
        spread,
        spread_plane,
        columns=channel // vector * images * image + channel % vector,
        product_plane=product_plane,
        product_rows=np.arange(tiles) * schedule.width,
        patch_room=layout.floats(patch.size),
        peaks_room=layout.floats(pixels * vector),
        magnitudes_room=layout.floats(pixels),
        spread_room=layout.floats(PLANES * spread_plane),
        tile_rows=layout.table(tiles),
        piece_room=layout.floats(0 if shared else lifted.piece_size),
        product_room=layout.floats(PLANES * product_plane),
        result_room=layout.floats(results),
        ahead=layout.table(QUEUE_LENGTH),
    )
