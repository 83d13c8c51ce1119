"""Convolution of any geometry as a matrix product: (pixels, channels x taps) times (channels x taps, filters).

The left matrix is never built. The microkernel finds its elements through two tables of offsets, either in a patch of
the input or, where that needs no padding or conversion, in the input itself.
"""

import math
from typing import NamedTuple

import numpy as np

from numkern.kernels.blocks.cpu.boxes import (
    Strides,
    box_at,
    corner,
    list_offsets,
    volume,
)
from numkern.kernels.blocks.cpu.lookahead import QUEUE_LENGTH, allow_streams, clear, expect_box, stream, stream_pace
from numkern.kernels.blocks.cpu.matrix import Matrix, fill, storage_of
from numkern.kernels.blocks.cpu.microkernel import Gathered, Panel, multiply_and_finish
from numkern.kernels.blocks.cpu.packing import Packing, after_packing, pack_panel
from numkern.kernels.blocks.cpu.patch import Patch, inputs_of, is_planar, plan_patch, stage, tap_offsets, windows_in
from numkern.kernels.blocks.cpu.walk import ceil_div, even_part, offset
from numkern.kernels.compiler.simd import VECTOR_BYTES, Bytes, Floats, Table, cast, inline
from numkern.kernels.conv.cpu.registers import Sums, begin, end, ending_of, plan_sums
from numkern.kernels.conv.cpu.schedule import (
    BIAS,
    Schedule,
    Task,
    W,
    X,
    Y,
    filters_to_expect,
    fitting_pixels,
    flag_index,
    group_walk,
    panel_width,
    quickest,
    simplified,
    task_after,
    task_at,
    weight_order,
)
from numkern.kernels.conv.problem import Conv
from numkern.kernels.core.loops import loops_over
from numkern.kernels.core.specs import Prepared, Spec, working_dtype
from numkern.kernels.pointwise.cpu import pointwise
from numkern.kernels.runtime.cpu.interrupts import is_interrupted
from numkern.kernels.runtime.cpu.job import Job, Kernel, useful_threads
from numkern.kernels.runtime.cpu.scratch import Layout, Region, floats_at, table_at
from numkern.kernels.runtime.cpu.tasks import Tasks

_BOX_PIXELS = 384
_PIECE_DEPTH = 768  # of a panel: what is packed at once, and summed before it is added to the total
_SWEEP_DEPTH = 8192  # a longer sum is made in sweeps over the channels, so that the patch and the table stay small
_SHARED_BYTES = 32 << 20
_NEAR_BYTES = 256 << 10


class Weights(NamedTuple):
    storage: int
    step: int  # bytes along the sum
    filter: int
    depth: int
    shared: bool  # packed once beforehand; otherwise each task packs the piece that it is about to use
    pace: int  # of the stream that prefetches the next piece, or 0 if they are near
    piece: int


class Plan(NamedTuple):
    schedule: Schedule
    weights: Weights
    patch: Patch
    sums: Sums
    reads_in_place: bool
    windows: Strides  # in elements
    columns: Table  # where each step of the sum is in a window
    channels: int
    sweep: int  # channels
    taps: int
    partial: bool  # only the panels of the boxes that `wanted` flags
    patch_room: Region
    piece_room: Region
    window_rows: Region
    ahead: Region


@Kernel
def _convolve(
    tasks: Tasks, scratch: Floats, plan: Plan, x: Bytes, w: Bytes, packed: Floats, bias: Bytes, y: Bytes, wanted: Table
) -> None:
    schedule, output = plan.schedule, plan.sums.output
    patch, window_rows = floats_at(scratch, plan.patch_room), table_at(scratch, plan.window_rows)
    ahead, staged = table_at(scratch, plan.ahead), (-1, -1, -1)
    fill(floats_at(scratch, plan.sums.bias_room), schedule.width, 0.0)
    clear(ahead)
    if plan.weights.pace:
        allow_streams(ahead, plan.weights.pace)
    for index in tasks:
        task = task_at(schedule, index)
        box = box_at(schedule.blocks, task.box)
        list_offsets(plan.windows, box, window_rows)
        list_offsets(plan.sums.y, box, table_at(scratch, plan.sums.y_rows))
        for panel in range(task.first_panel, task.end_panel):
            if plan.partial and not wanted[flag_index(schedule, task, panel)]:
                continue
            first = panel * schedule.width
            filters = min(schedule.width, schedule.filters - first)
            panel_y = y + (offset(schedule.groups, task.group, Y) + first * output.y.c)
            panel_bias = bias + (offset(schedule.groups, task.group, BIAS) + first * output.bias.c)
            c = begin(plan.sums, box, filters, panel_bias, panel_y, scratch)

            expected = filters_to_expect(schedule, task, panel)
            if expected:
                clear(ahead)
                expect_box(ahead, panel_y, output.y, box, expected)
            if first + expected == schedule.filters:
                _expect_inputs(plan, x, task_after(schedule, index), ahead)

            for channel in range(0, max(plan.channels, 1), plan.sweep):
                channels = min(plan.sweep, plan.channels - channel)
                source = x + (offset(schedule.groups, task.group, X) + channel * plan.patch.source.c)
                if not plan.reads_in_place and staged != (task.group, task.box, channel):
                    stage(plan.patch, source, box, channels, patch, scratch)
                    staged = (task.group, task.box, channel)
                a = cast(source, patch) + corner(plan.windows, box) if plan.reads_in_place else patch
                done, depth = channel * plan.taps, channels * plan.taps
                for k in range(0, max(depth, 1), plan.weights.piece):
                    if is_interrupted(scratch):
                        return
                    b = _piece(
                        plan, w, packed, task.group, panel, done + k, min(plan.weights.piece, depth - k), scratch
                    )
                    ending = ending_of(plan.sums, c, done + k == 0, done + k + b.depth == plan.weights.depth, scratch)
                    if plan.weights.pace:
                        stream(ahead, b.data + b.depth * b.pitch, b.depth * b.pitch)
                    multiply_and_finish(
                        Gathered(a, window_rows, plan.columns + k), volume(box), b, c.data, c.rows, ending, ahead
                    )
            end(plan.sums, c, box, filters, panel_bias, panel_y, scratch)


@inline
def _expect_inputs(plan: Plan, x: Bytes, task: Task, ahead: Table) -> None:
    inputs = inputs_of(plan.patch, box_at(plan.schedule.blocks, task.box))
    expect_box(ahead, x + offset(plan.schedule.groups, task.group, X), plan.patch.source, inputs, plan.sweep)


@inline
def _piece(plan: Plan, w: Bytes, packed: Floats, group: int, panel: int, k: int, depth: int, scratch: Floats) -> Panel:
    schedule = plan.schedule
    if plan.weights.shared:
        data = _place_in(packed, plan, group, panel, k)
    else:
        data = floats_at(scratch, plan.piece_room)
        _pack(plan, w, group, panel, k, depth, data)
    return Panel(data, schedule.width, depth, min(schedule.width, schedule.filters - panel * schedule.width))


@inline
def _place_in(packed: Floats, plan: Plan, group: int, panel: int, k: int) -> Floats:
    return packed + ((group * plan.schedule.panels + panel) * plan.weights.depth + k) * plan.schedule.width


@inline
def _pack(plan: Plan, w: Bytes, group: int, panel: int, k: int, depth: int, target: Floats) -> None:
    schedule, weights, first = plan.schedule, plan.weights, panel * plan.schedule.width
    start = w + (offset(schedule.groups, group, W) + first * weights.filter + k * weights.step)
    filters = min(schedule.width, schedule.filters - first)
    pack_panel(Matrix(start, weights.storage, weights.step, weights.filter), depth, filters, target, schedule.width)


@Kernel
def _pack_all(tasks: Tasks, scratch: Floats, plan: Plan, w: Bytes, packed: Floats) -> None:
    panels, depth, piece = plan.schedule.panels, plan.weights.depth, plan.weights.piece
    pieces = ceil_div(depth, piece)
    for task in tasks:
        group, panel, k = task // pieces // panels, task // pieces % panels, task % pieces * piece
        _pack(plan, w, group, panel, k, min(piece, depth - k), _place_in(packed, plan, group, panel, k))


def prepare(conv: Conv, threads: int, only: Schedule | None = None) -> Prepared:
    """With `only`, the run takes one more array: a flag for each panel of each box, set if it is to be computed."""
    conv, dtype = simplified(conv), working_dtype(conv.y.dtype)
    given, reorder = conv.w, None
    if given.size and not _is_matrix(given, _sweep(conv)):
        rank = len(given.shape)
        conv = conv._replace(w=Spec.dense(given.shape, dtype, [*range(rank - 5), *range(rank - 4, rank), rank - 5]))
        reorder = pointwise.prepare_copy(given, conv.w, threads)
    depth, cycles = math.prod(given.shape[-4:]), estimated_cycles(conv)
    threads = useful_threads(threads, cycles)
    layout = Layout(dtype)
    # The groups of reordered weights lie at other strides than those that `only` was made for.
    schedule = only._replace(groups=group_walk(conv)) if only else _schedule(conv, dtype, threads)
    plan = _plan(conv, schedule, only is not None, dtype, layout)
    convolve = Job(
        _convolve, dtype, plan, tasks=plan.schedule.tasks, cycles=cycles, threads=threads, scratch=layout.size
    )

    def as_matrix(w: np.ndarray) -> np.ndarray:
        if reorder is None:
            return w
        reorder.run(matrix := conv.w.empty(), w)
        return matrix

    packing = None
    if plan.weights.shared:
        pieces = plan.schedule.groups.steps * plan.schedule.panels * ceil_div(depth, plan.weights.piece)
        pack = Job(_pack_all, dtype, plan, tasks=pieces, cycles=given.size / 2, threads=threads)
        form = (_pack_all.name, given, conv.w, dtype, schedule.width)
        packing = Packing(lambda w, packed: pack(as_matrix(w), packed), _packed_bytes(schedule, depth, dtype), form)
    pack_and_convolve = after_packing(packing, convolve, conv.frozen)

    def run(
        y: np.ndarray, x: np.ndarray, w: np.ndarray, bias: np.ndarray | None = None, wanted: np.ndarray | None = None
    ) -> None:
        pack_and_convolve(x, w if packing else as_matrix(w), bias, y, wanted)

    return Prepared(run, 2 * convolve.nbytes)


def estimated_cycles(conv: Conv) -> float:
    transposing = 16 if is_planar(conv.y) else 8
    vectors = ceil_div(conv.y.shape[-4] * working_dtype(conv.y.dtype).itemsize, VECTOR_BYTES)
    return (
        conv.y.size / max(conv.y.shape[-4], 1) * vectors * (math.prod(conv.w.shape[-4:]) + transposing)
        + conv.w.size / 2
    )


def _sweep(conv: Conv) -> int:
    return even_part(conv.w.shape[-4], _SWEEP_DEPTH // math.prod(conv.w.shape[-3:]))


def _is_matrix(w: Spec, sweep: int) -> bool:
    """Whether one stride runs through a filter, with each sweep's channels in one piece."""
    one = w.pick(range(-4, 0))
    channels_first = next((axis for axis in one.memory_order() if one.shape[axis] > 1), 0) == 0
    return len(loops_over([one], range(4))) <= 1 and (channels_first or sweep >= one.shape[0])


def _packed_bytes(schedule: Schedule, depth: int, dtype: np.dtype) -> int:
    return schedule.groups.steps * schedule.panels * schedule.width * depth * dtype.itemsize


def _patch(conv: Conv, box: tuple[int, ...], dtype: np.dtype, layout: Layout) -> Patch:
    return plan_patch(
        conv.x, conv.axes, box, _sweep(conv), dtype, layout, planar=is_planar(conv.x), mode=conv.padding_mode
    )


def _schedule(conv: Conv, dtype: np.dtype, threads: int) -> Schedule:
    pixels = fitting_pixels(
        conv, _BOX_PIXELS, lambda box: _patch(conv, box, dtype, Layout(dtype)).size * dtype.itemsize
    )
    return quickest(conv, pixels, (1, 1, 1, 1), panel_width(conv.y.shape[-4], dtype), threads, box_overhead=6)


def _plan(conv: Conv, schedule: Schedule, partial: bool, dtype: np.dtype, layout: Layout) -> Plan:
    box = tuple(cut.longest * cut.unit for cut in schedule.blocks)
    pixels, sweep, depth = math.prod(box), _sweep(conv), math.prod(conv.w.shape[-4:])
    taps_per_channel = math.prod(conv.w.shape[-3:])
    scattered = is_planar(conv.x) and conv.x.shape[-4] > 8  # more streams than the hardware prefetches
    patch = _patch(conv, box, dtype, layout)
    direct = None if scattered else windows_in(conv.x, conv.axes, dtype)
    windows, taps = direct or (patch.windows, patch.taps)
    packed = _packed_bytes(schedule, depth, dtype)
    shared = not partial and packed > 0 and (conv.frozen or (schedule.boxes > 4 and packed <= _SHARED_BYTES))
    weights = Weights(
        storage_of(conv.w.dtype, dtype),
        step=loops_over([conv.w.pick(range(-4, 0))], range(4), at_least=1)[0].strides[0],
        filter=conv.w.strides[-5],
        depth=depth,
        shared=shared,
        pace=stream_pace(pixels, schedule.width * dtype.itemsize) if shared and packed > _NEAR_BYTES else 0,
        piece=even_part(sweep * taps_per_channel, _PIECE_DEPTH),
    )
    return Plan(
        schedule,
        weights,
        patch,
        plan_sums(conv, pixels, schedule.width, dtype, layout),
        reads_in_place=direct is not None,
        windows=windows,
        columns=tap_offsets(conv.axes, taps, sweep, conv.flip, weight_order(conv.w)),
        channels=conv.w.shape[-4],
        sweep=sweep,
        taps=taps_per_channel,
        partial=partial,
        patch_room=layout.floats(0 if direct else patch.size),
        piece_room=layout.floats(weights.piece * schedule.width),
        window_rows=layout.table(pixels),
        ahead=layout.table(QUEUE_LENGTH),
    )
