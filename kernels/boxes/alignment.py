"""RoI align. A task takes some channels of one region, so that they share the work of placing each sample.

A sample's value jumps to 0 where it leaves the image, and their count jumps with a region's size. Whole coordinates
often lie just there, so the geometry is rounded to the dtype after each step, as ONNX's definition has it.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from numkern.kernels.blocks.cpu.matrix import copy, matrix_of, transposed
from numkern.kernels.blocks.cpu.walk import ceil_div
from numkern.kernels.boxes.problem import Alignment
from numkern.kernels.compiler.simd import Floats, Table, inline, lanes, load, maximum, splat, store
from numkern.kernels.core.specs import Prepared
from numkern.kernels.runtime.cpu.interrupts import is_interrupted
from numkern.kernels.runtime.cpu.job import Job, Kernel
from numkern.kernels.runtime.cpu.tasks import Tasks

_PLANES = 8  # in a task, if they lie apart. More would evict each other from the first-level cache at some sizes.
_PITCH = 128  # A task has so many channels if they are adjacent.
_BINS = 64  # They are written at a time.
_SPARE = _BINS * _PITCH  # One more value follows them in the scratch.
_MOST_SAMPLES = 2.0**62
_CYCLES_PER_BIN, _CYCLES_PER_VALUE = 64, 4  # They are rough, and for the usual four samples.


class AlignmentPlan(NamedTuple):
    channels: int
    channels_in_task: int
    height: int
    width: int
    bins_down: int
    bins_across: int
    image_step: int  # in elements, like the next three
    channel_step: int
    row_step: int
    column_step: int
    scale: float
    samples: int
    is_shifted: bool
    is_max: bool


class _Axis(NamedTuple):
    """A region along one axis."""

    start: float
    bin_size: float
    samples: float  # in a bin
    pixels: int  # of the image
    step: int


class _Pair(NamedTuple):
    """The two pixels around a sample along one axis, and the second one's weight."""

    is_inside: bool
    low: int
    high: int
    weight: float


@inline
def _rounded(number: float, scratch: Floats) -> float:
    """Returns it in the dtype. Unlike arithmetic in that dtype, it is never merged with the next step."""
    scratch[_SPARE] = number
    return scratch[_SPARE]


@inline
def _axis_of(corners: Floats, bins: int, pixels: int, step: int, plan: AlignmentPlan, scratch: Floats) -> _Axis:
    shift = 0.5 if plan.is_shifted else 0.0
    start = _rounded(_rounded(corners[0] * plan.scale, scratch) - shift, scratch)
    side = _rounded(_rounded(corners[2] * plan.scale, scratch) - shift, scratch) - start
    size = _rounded((side if plan.is_shifted else max(side, 1.0)) / bins, scratch)
    samples = 1.0 * plan.samples if plan.samples > 0 else 1.0 * math.ceil(min(max(0.0, size), _MOST_SAMPLES))
    return _Axis(start, size, _rounded(samples, scratch), pixels, step)


@inline
def _near_the_image(axis: _Axis, origin: float) -> tuple[int, int]:
    """Returns the range of a bin's samples to visit. A region may be far larger than its image."""
    if axis.samples <= 4 or not axis.bin_size > 0:
        return 0, int(axis.samples)
    density = 1.0 * axis.samples / axis.bin_size
    first, end = (-2.0 - origin) * density - 1, (axis.pixels + 1.0 - origin) * density + 1
    return int(min(max(0.0, first), axis.samples)), int(min(max(0.0, end), axis.samples))


@inline
def _pair_at(axis: _Axis, origin: float, sample: int, scratch: Floats) -> _Pair:
    position = origin + _rounded((sample + 0.5) * axis.bin_size, scratch) / axis.samples
    inside = min(max(0.0, position), axis.pixels - 1.0)
    low = int(inside)
    high = min(low + 1, axis.pixels - 1)
    return _Pair(-1 <= position <= axis.pixels, low * axis.step, high * axis.step, inside - low)


@inline
def _pool_sample(
    totals: Floats, x: Floats, count: int, rows: _Pair, columns: _Pair, plan: AlignmentPlan, scratch: Floats
) -> None:
    """As ONNX defines it, a maximum is taken over the four weighted pixels, and not over their sums."""
    upper, lower, left, right = 1 - rows.weight, rows.weight, 1 - columns.weight, columns.weight
    wa, wb = _rounded(upper * left, scratch), _rounded(upper * right, scratch)
    wc, wd = _rounded(lower * left, scratch), _rounded(lower * right, scratch)
    a, b = x + (rows.low + columns.low), x + (rows.low + columns.high)
    c, d = x + (rows.high + columns.low), x + (rows.high + columns.high)
    if plan.channel_step == 1:
        for i in range(0, count, lanes(x)):
            va, vb = wa * load(a + i, count - i), wb * load(b + i, count - i)
            vc, vd = wc * load(c + i, count - i), wd * load(d + i, count - i)
            if plan.is_max:
                store(totals + i, maximum(load(totals + i), maximum(maximum(va, vb), maximum(vc, vd))))
            else:
                store(totals + i, load(totals + i) + (va + vb + vc + vd))
    elif plan.is_max:
        for i in range(count):
            at = i * plan.channel_step
            sa, sb, sc, sd = wa * a[at], wb * b[at], wc * c[at], wd * d[at]
            has_nan = sa != sa or sb != sb or sc != sc or sd != sd
            totals[i] = sa + sb + sc + sd if has_nan else max(totals[i], max(sa, sb), max(sc, sd))
    else:
        for i in range(count):
            at = i * plan.channel_step
            totals[i] += (wa * a[at] + wb * b[at]) + (wc * c[at] + wd * d[at])


@inline
def _pool_bin(
    totals: Floats, x: Floats, count: int, number: int, down: _Axis, across: _Axis, plan: AlignmentPlan, scratch: Floats
) -> None:
    for i in range(0, count, lanes(x)):
        store(totals + i, splat(-np.inf if plan.is_max else 0.0, x))
    top = down.start + _rounded(number // plan.bins_across * down.bin_size, scratch)
    left = across.start + _rounded(number % plan.bins_across * across.bin_size, scratch)
    first_row, end_row = _near_the_image(down, top)
    first_column, end_column = _near_the_image(across, left)
    taken = 0
    for row in range(first_row, end_row):
        rows = _pair_at(down, top, row, scratch)
        if is_interrupted(scratch):
            break
        for column in range(first_column, end_column if rows.is_inside else 0):
            columns = _pair_at(across, left, column, scratch)
            if columns.is_inside:
                _pool_sample(totals, x, count, rows, columns, plan, scratch)
                taken += 1

    samples = max(1.0 * down.samples * across.samples, 1.0)
    least = 0.0 if taken < samples else -np.inf  # A sample beyond the image is 0.
    for i in range(0, count, lanes(x)):
        store(totals + i, maximum(load(totals + i), least) if plan.is_max else load(totals + i) / samples)


@Kernel
def _align(
    tasks: Tasks, scratch: Floats, plan: AlignmentPlan, y: Floats, x: Floats, corners: Floats, images: Table
) -> None:
    bins, parts = plan.bins_down * plan.bins_across, ceil_div(plan.channels, plan.channels_in_task)
    for task in tasks:
        region, channel = task // parts, task % parts * plan.channels_in_task
        count = min(plan.channels - channel, plan.channels_in_task)
        source = x + (images[region] * plan.image_step + channel * plan.channel_step)
        across = _axis_of(corners + 4 * region, plan.bins_across, plan.width, plan.column_step, plan, scratch)
        down = _axis_of(corners + (4 * region + 1), plan.bins_down, plan.height, plan.row_step, plan, scratch)
        for first in range(0, bins, _BINS):
            some = min(bins - first, _BINS)
            for i in range(some):
                _pool_bin(scratch + i * _PITCH, source, count, first + i, down, across, plan, scratch)
            target = matrix_of(y + ((region * plan.channels + channel) * bins + first), bins)
            copy(matrix_of(scratch, _PITCH), transposed(target), some, count, scratch)


def prepare(problem: Alignment, threads: int) -> Prepared:
    x, y = problem.x, problem.y
    steps = [stride // x.dtype.itemsize for stride in x.strides]
    regions, channels, bins_down, bins_across = y.shape
    in_task = _PITCH if steps[1] == 1 else _PLANES
    fields: list[Any] = [channels, in_task, *x.shape[2:], bins_down, bins_across, *steps, *problem.sampling]
    plan = AlignmentPlan(*fields)
    tasks = regions * ceil_div(channels, in_task)
    cycles = regions * bins_down * bins_across * (_CYCLES_PER_BIN + channels * _CYCLES_PER_VALUE)
    scratch = (_SPARE + 1) * x.dtype.itemsize
    job = Job(_align, x.dtype, plan, tasks=tasks, cycles=cycles, threads=threads, scratch=scratch)
    return Prepared(job, job.nbytes)
