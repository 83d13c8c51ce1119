"""Convolution by Winograd's method, with a Toom-Cook scheme for each axis.

A task transforms a box of tiles, multiplies each of the planes by its weights on the microkernel, and transforms
back. Boxes whose results are faint, cancel or are not finite are left to the plain kernel, and so are round filters.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from numkern.kernels.blocks.cpu.boxes import Box, box_at, by_value, list_offsets, volume
from numkern.kernels.blocks.cpu.lookahead import QUEUE_LENGTH, allow_streams, clear, expect_box, stream, stream_pace
from numkern.kernels.blocks.cpu.microkernel import Gathered, Panel, multiply
from numkern.kernels.blocks.cpu.packing import Packing, after_packing
from numkern.kernels.blocks.cpu.patch import inputs_of
from numkern.kernels.blocks.cpu.walk import ceil_div, offset, round_up
from numkern.kernels.compiler.simd import (
    VECTOR_BYTES,
    Bytes,
    Floats,
    Table,
    inline,
    routine,
)
from numkern.kernels.conv.cpu import gemm
from numkern.kernels.conv.cpu.schedule import (
    BIAS,
    Task,
    W,
    X,
    Y,
    filters_in,
    flag_index,
    simplified,
    task_after,
    task_at,
)
from numkern.kernels.conv.cpu.winograd.blanks import clear_dark, note_blanks, note_lit
from numkern.kernels.conv.cpu.winograd.blocking import NEAR_BYTES, Blocking, blocking_of
from numkern.kernels.conv.cpu.winograd.few_tiles import Planes, multiply_few
from numkern.kernels.conv.cpu.winograd.guard import FAILED, NEEDS_MENDING, Guard, plan_guard, settle
from numkern.kernels.conv.cpu.winograd.inputs import Inputs, plan_inputs, slab_of, term_offsets, transform_channels
from numkern.kernels.conv.cpu.winograd.mending import mend
from numkern.kernels.conv.cpu.winograd.outputs import Products, cancels, plan_products, transform_products
from numkern.kernels.conv.cpu.winograd.probe import Probe, plan_probe, probe_segments, probed, start_probe
from numkern.kernels.conv.cpu.winograd.round_values import unless_round
from numkern.kernels.conv.cpu.winograd.tiling import (
    Tilings,
    blocks_of,
    results_pitch,
    segments_of,
    tiles_of,
    tilings_of,
)
from numkern.kernels.conv.cpu.winograd.weights import (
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
from numkern.kernels.runtime.cpu.recording import if_raised, lowered_flags
from numkern.kernels.runtime.cpu.scratch import Layout, Region, floats_at, table_at
from numkern.kernels.runtime.cpu.tasks import Tasks

_MOST_VALUES = 36 * 16384  # of one block's transformed input, which must fit in scratch
_MOST_TILES = 144  # in a block


class Plan(NamedTuple):
    weights: Filters
    pace: int  # of the stream that prefetches the weights, or 0
    band: int
    inputs: Inputs
    output: Output
    products: Products
    columns: Table  # where each term is in the transformed input
    plane_terms: Table  # how many of them count
    probe: Probe
    guard: Guard
    lit: Region
    blanks: Region
    tile_rows: Region
    piece_room: Region
    ahead: Region


@Kernel
def _convolve(
    tasks: Tasks, scratch: Floats, plan: Plan, x: Bytes, w: Bytes, packed: Floats, bias: Bytes, y: Bytes, redo: Table
) -> None:
    schedule, output = plan.weights.schedule, plan.output
    result, ahead = floats_at(scratch, plan.products.results_room), table_at(scratch, plan.ahead)
    transformed, dark, tilings = (-1, -1), 0, plan.inputs.tilings
    if plan.pace:
        allow_streams(ahead, plan.pace)
    for index in tasks:
        task = task_at(schedule, index)
        box = box_at(schedule.blocks, task.box)
        blocks = blocks_of(tilings, box)
        tiles = volume(tiles_of(tilings, blocks))
        if transformed != (task.group, task.box):
            dark = _transform_input(plan, x + offset(schedule.groups, task.group, X), box, blocks, scratch)
            transformed = (task.group, task.box)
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
            start_probe(plan.probe, table_at(scratch, plan.tile_rows), tiles, scratch)
            if plan.weights.stored == PACKED:
                _multiply_few_tiles(plan, packed, band, tiles, scratch)
            else:
                _multiply_planes(plan, w, packed, band, tiles, scratch)
            if _has_results(plan, x, w, band, box, filters, dark, scratch):
                band_bias = bias + (offset(schedule.groups, task.group, BIAS) + first * output.bias.c)
                write_box(output, result, by_value(plan.products.pitch), box, filters, band_bias, band_y, scratch)
            else:
                for failed in range(panel, band.end_panel):
                    redo[flag_index(schedule, task, failed)] = 1


@inline
def _has_results(
    plan: Plan, x: Bytes, w: Bytes, band: Task, box: Box, filters: int, dark: int, scratch: Floats
) -> bool:
    """Transforms the products back, and returns whether the guard lets the results pass."""
    weights, schedule, blocks = plan.weights, plan.weights.schedule, blocks_of(plan.inputs.tilings, box)
    if not transform_products(plan.products, blocks, filters, scratch):
        return False
    if cancels(plan.products, box, filters, probed(plan.probe, scratch), scratch):
        return False
    results, blanks = floats_at(scratch, plan.products.results_room), table_at(scratch, plan.blanks)
    if dark:
        clear_dark(blanks, plan.guard.pixels, box, results, plan.guard.filters)
    verdict = settle(plan.guard, tiles_of(plan.inputs.tilings, blocks), results, filters, blanks)
    if verdict == NEEDS_MENDING:
        x += offset(schedule.groups, band.group, X)
        w += offset(schedule.groups, band.group, W) + band.first_panel * schedule.width * weights.w.n
        mend(weights, plan.inputs.patch, x, w, box, filters, results, plan.products.pitch)
    return verdict != FAILED


@inline
def _expect_inputs(plan: Plan, x: Bytes, task: Task, ahead: Table) -> None:
    schedule = plan.weights.schedule
    inputs = inputs_of(plan.inputs.patch, blocks_of(plan.inputs.tilings, box_at(schedule.blocks, task.box)))
    expect_box(
        ahead, x + offset(schedule.groups, task.group, X), plan.inputs.patch.source, inputs, plan.weights.channels
    )


@routine
def _transform_input(plan: Plan, x: Bytes, box: Box, blocks: Box, scratch: Floats) -> int:
    """Transforms a box of tiles, an image and a few channels at a time. Returns its number of windows of zeros."""
    inputs = plan.inputs
    lit, dark = table_at(scratch, plan.lit), 0
    channels = plan.weights.channels
    slab, tiles = slab_of(inputs, blocks), tiles_of(inputs.tilings, blocks)
    for n in range(tiles.n.length):
        for first in range(0, channels, inputs.staged_channels):
            count = min(inputs.staged_channels, channels - first)
            patch = transform_channels(inputs, x, blocks, n, first, count, n == first == 0, scratch)
            note_lit(patch, inputs.patch.pitch.w, count, slab, lit, first == 0)
        blanks = table_at(scratch, plan.blanks) + n * plan.guard.pixels.n
        dark += note_blanks(lit, slab, inputs.tilings, box, tiles, blanks, plan.guard.pixels)
    list_offsets(inputs.rows, tiles, table_at(scratch, plan.tile_rows))
    return dark


@routine
def _multiply_planes(plan: Plan, w: Bytes, packed: Floats, band: Task, tiles: int, scratch: Floats) -> None:
    """A plane of the input meets all the band's panels while it is in the cache."""
    weights, schedule, ahead = plan.weights, plan.weights.schedule, table_at(scratch, plan.ahead)
    planes, products = floats_at(scratch, plan.inputs.planes_room), floats_at(scratch, plan.products.room)
    for piece in range(weights.pieces):
        panels, panel_step = _weights_of(plan, w, packed, band, piece, scratch)
        first, most = piece_at(weights, piece)
        for plane in range(weights.planes):
            terms = min(most, plan.plane_terms[plane] - first)
            if terms <= 0 and piece > 0:
                continue
            a = Gathered(planes + plane * plan.inputs.plane, table_at(scratch, plan.tile_rows), plan.columns + first)
            for i in range(band.end_panel - band.first_panel):
                data = panels + (i * panel_step + plane * weights.plane_pitch)
                if plan.pace:
                    stream(ahead, data + weights.plane_pitch, weights.plane_pitch)  # they lie in the order of their use
                b = Panel(data, schedule.width, terms, filters_in(schedule, band.first_panel + i))
                c = products + (plane * plan.products.plane + i * schedule.width)
                multiply(a, tiles, b, c, plan.products.rows, piece > 0, ahead)
                if plane == plan.probe.plane:
                    probe_segments(plan.probe, a, first, b, ahead, scratch)


@routine
def _multiply_few_tiles(plan: Plan, packed: Floats, band: Task, tiles: int, scratch: Floats) -> None:
    weights, schedule, room = plan.weights, plan.weights.schedule, floats_at(scratch, plan.piece_room)
    planes, rows = floats_at(scratch, plan.inputs.planes_room), table_at(scratch, plan.tile_rows)
    for panel in range(band.first_panel, band.end_panel):
        products = floats_at(scratch, plan.products.room) + (panel - band.first_panel) * schedule.width
        for piece in range(weights.pieces):
            first, terms = piece_at(weights, piece)
            inputs = Gathered(planes, rows, plan.columns + first)
            at = Planes(inputs, plan.inputs.plane, products, plan.products.rows, plan.products.plane, tiles, piece > 0)
            data = place_in(packed, weights, band.group, panel, piece)
            b = Panel(data, schedule.width, terms, filters_in(schedule, panel))
            multiply_few(at, b, weights.flip, room, data + stored_size(weights))


@inline
def _weights_of(plan: Plan, w: Bytes, packed: Floats, band: Task, piece: int, scratch: Floats) -> tuple[Floats, int]:
    """A transformed piece of the band's first panel, and the distance to that of the next."""
    weights, size = plan.weights, plan.weights.planes * plan.weights.plane_pitch
    if weights.stored == TRANSFORMED:
        return place_in(packed, weights, band.group, band.first_panel, piece), weights.pieces * size
    room = floats_at(scratch, plan.piece_room)
    for panel in range(band.first_panel, band.end_panel):
        transform_piece(weights, w, band.group, panel, piece, room + (panel - band.first_panel) * size, scratch)
    return room, size


def unfit(conv: Conv) -> str | None:
    """The reason why `prepare` cannot take the convolution, if there is one."""
    tilings = tilings_of(simplified(conv).axes)
    if tilings is None:
        return "needs more taps than its stride along an inner axis, and no axis with both a stride and a dilation"
    if tilings.tiles_in_block > _MOST_TILES:
        return f"needs dilations whose product is at most {_MOST_TILES}, got {tilings.tiles_in_block}"
    vector = VECTOR_BYTES // working_dtype(conv.y.dtype).itemsize
    values = round_up(conv.w.shape[-4], vector) * math.prod(axis.side * axis.groups * axis.step for axis in tilings)
    return (
        None if values <= _MOST_VALUES else f"holds at most {_MOST_VALUES} values for a tile, but this needs {values}"
    )


def tilings_for(conv: Conv) -> Tilings:
    tilings = tilings_of(conv.axes)
    assert tilings is not None
    return tilings


def prepare(conv: Conv, threads: int) -> Prepared:
    conv, dtype = simplified(conv), working_dtype(conv.y.dtype)
    cycles = estimated_cycles(conv)
    threads = useful_threads(threads, cycles)
    tilings = tilings_for(conv)
    blocking, layout = blocking_of(conv, tilings, dtype, threads), Layout(dtype)
    schedule, plan = blocking.schedule, _plan(conv, tilings, blocking, dtype, layout)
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
        form = (store_all.name, conv.w, conv.flip, tilings, dtype, schedule.width, blocking.stored)
        packing = Packing(transform, weights.all_pieces * stored_size(weights) * dtype.itemsize, form)
    transform_and_convolve = after_packing(packing, convolve, conv.frozen)
    flags = schedule.groups.steps * schedule.boxes * schedule.panels
    plain = functools.cache(lambda: gemm.prepare(conv, threads, only=schedule))

    def run(y: np.ndarray, x: np.ndarray, w: np.ndarray, bias: np.ndarray | None = None) -> None:
        redo = lowered_flags(flags)
        transform_and_convolve(x, w, bias, y, redo)
        if_raised(redo, lambda *arrays: plain().run(*arrays), (y, x, w, bias, redo))

    whole_plain = functools.cache(lambda: gemm.prepare(conv, threads).run)
    return Prepared(unless_round(conv, run, whole_plain), 8 * convolve.nbytes)


def estimated_cycles(conv: Conv) -> float:
    """On the scale of `gemm.estimated_cycles`. The constants are fitted to where the two kernels break even."""
    if unfit(conv):
        return math.inf
    conv, size = simplified(conv), working_dtype(conv.y.dtype).itemsize
    (filters, channels), tilings = conv.w.shape[-5:-3], tilings_for(conv)
    inputs, outputs = ceil_div(channels * size, VECTOR_BYTES), ceil_div(filters * size, VECTOR_BYTES)
    planes, pixels = tilings.planes, math.prod(axis.outputs for axis in tilings)
    products = int(segments_of(tilings).needed.sum()) * channels * outputs
    phases, short = math.prod(axis.stride for axis in tilings), max(0, 24 * planes * outputs - products)
    # The phases' planes and weights are many times as large as the arrays, and soon leave the cache.
    waiting = 1 if phases == 1 else 1.15 if products * VECTOR_BYTES <= NEAR_BYTES else 1.6
    tile = (
        waiting * products + short + phases * inputs * (5 * planes + 14 * pixels) + outputs * (8 * planes + 10 * pixels)
    )
    return math.prod(conv.y.shape[:-5]) * (tilings.tiles_in_group(conv) * tile + 6.5 * products) + 5000


def _plan(conv: Conv, tilings: Tilings, blocking: Blocking, dtype: np.dtype, layout: Layout) -> Plan:
    schedule, band, stored, streams = blocking
    box, channels = schedule.blocks.shape, conv.w.shape[-4]
    weights = plan_filters(conv, tilings, schedule, stored, dtype, layout)
    inputs = plan_inputs(conv, tilings, box, channels, dtype, layout)
    products = plan_products(tilings, box, band * schedule.width, dtype, layout)
    tiles, pixels = math.prod(box) * tilings.tiles_in_block, inputs.patch.size // inputs.patch.pitch.w
    outputs = results_pitch(tilings, box, 1)
    return Plan(
        weights,
        stream_pace(tiles, schedule.width * dtype.itemsize) if streams else 0,
        band,
        inputs,
        plan_output(conv.y, conv.bias, conv.epilogue, products.pitch.d, dtype, layout),
        products,
        columns=term_offsets(inputs, channels, dtype),
        plane_terms=segments_of(tilings).needed * channels,
        probe=plan_probe(tilings, channels, schedule.width, layout),
        guard=plan_guard(tilings, outputs, band * schedule.width, dtype),
        lit=layout.table(pixels),
        blanks=layout.table(box[0] * outputs.n),
        tile_rows=layout.table(tiles),
        piece_room=layout.floats(0 if stored == TRANSFORMED else band * weights.piece_size),
        ahead=layout.table(QUEUE_LENGTH),
    )
