"""The gradient of pooling with wide windows, in a time that grows with a window's sides and not with its area.

A task owns a plane, and takes one line of outputs at a time. Their windows lie in one *band* of rows. So the extreme of
each of the band's columns is found once, and a window's extreme is the best of its columns'.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from numkern.kernels.blocks.cpu.boxes import Box, Span, Strides, corner
from numkern.kernels.blocks.cpu.folding import MAX, SUM
from numkern.kernels.blocks.cpu.matrix import fill
from numkern.kernels.compiler.simd import (
    Floats,
    Table,
    any_lane,
    first_lanes,
    inline,
    lane_max,
    lanes,
    load,
    maximum,
    splat,
    store,
    where,
)
from numkern.kernels.core.slabs import Cut, Part, cut_to, halves_of, in_slabs
from numkern.kernels.core.specs import Prepared, Spec, working_dtype
from numkern.kernels.pointwise.cpu import pointwise
from numkern.kernels.pointwise.cpu.staging import staged, staged_bytes
from numkern.kernels.pointwise.problem import Epilogue, Pointwise
from numkern.kernels.pool.cpu.halving import axis_to_halve, part_of
from numkern.kernels.pool.cpu.windows import Windows, count_in, inputs_in, tap_steps, windows_of
from numkern.kernels.pool.problem import PoolGrad
from numkern.kernels.runtime.cpu.interrupts import is_interrupted
from numkern.kernels.runtime.cpu.job import Job, Kernel
from numkern.kernels.runtime.cpu.scratch import Layout, Region, floats_at, table_at
from numkern.kernels.runtime.cpu.tasks import Tasks

_MOST_ROWS = 1 << 24  # in a band, since floats count them
_FEW_WINDOWS = 8  # if no more share a column, reading it for each is quicker than a queue
_COLUMN_BYTES = 32  # of scratch, at most


class Plan(NamedTuple):
    windows: Windows
    all_ties: bool
    pitch: Strides  # of x and dx, which are dense. n steps through the planes
    peaks_room: Region
    rows_room: Region
    shares_room: Region
    queue_room: Region


class Columns(NamedTuple):
    """What is known of each column of a band."""

    peaks: Floats  # its extreme, or NaN if it has one. Minima are negated
    rows: Floats  # the first that holds that
    shares: Floats  # of the gradient, for each of its winners


@Kernel
def _spread(tasks: Tasks, scratch: Floats, plan: Plan, dx: Floats, dy: Floats, x: Floats) -> None:
    windows, pitch, queue = plan.windows, plan.pitch, table_at(scratch, plan.queue_room)
    steps, sign, width = tap_steps(windows, pitch), 1.0 if windows.how == MAX else -1.0, windows.w.size
    columns = Columns(
        floats_at(scratch, plan.peaks_room), floats_at(scratch, plan.rows_room), floats_at(scratch, plan.shares_room)
    )
    is_sum, lines = windows.how == SUM, windows.d.outputs * windows.h.outputs
    for plane in tasks:
        fill(dx + plane * pitch.n, pitch.n, 0.0)
        for line in range(lines):
            i, j = line // windows.h.outputs, line % windows.h.outputs
            gradients, band = dy + (plane * lines + line) * windows.w.outputs, inputs_in(windows, i, j, 0)
            if band.d.length == 0 or band.h.length == 0:  # dilated windows may hold nothing but padding
                continue
            start = plane * pitch.n + corner(pitch, band) - band.w.first
            if not is_sum:
                _find_peaks(sign, x + start, steps, band, width, columns)
            if is_sum or plan.all_ties:
                fill(columns.shares, width, 0.0)
            queued = Span(0, 0)
            seen = 0  # the columns that have been offered to the queue
            for k in range(windows.w.outputs):
                if is_interrupted(scratch):
                    return
                span = inputs_in(windows, i, j, k).w
                if is_sum:
                    _share(gradients[k] / (count_in(windows, i, j, k) if windows.mean else 1), span, columns)
                    continue
                if windows.w.taps <= _FEW_WINDOWS * windows.w.stride:
                    winner = _best_in(span, columns)
                else:
                    queued = _moved_on(queue, queued, seen, span, columns)
                    seen = span.first + span.length
                    winner = queue[queued.first]
                if plan.all_ties:
                    _share_among_ties(gradients[k], columns.peaks[winner], span, columns)
                else:
                    dx[start + _row(steps, band, int(columns.rows[winner])) + winner] += gradients[k]
            if is_sum or plan.all_ties:
                _hand_out(is_sum, sign, x + start, dx + start, steps, band, width, columns)


@inline
def _row(steps: Strides, band: Box, row: int) -> int:
    return row // band.h.length * steps.d + row % band.h.length * steps.h


@inline
def _find_peaks(sign: float, x: Floats, steps: Strides, band: Box, width: int, columns: Columns) -> None:
    for i in range(0, width, lanes(x)):
        left, peaks = width - i, splat(-math.inf, x)
        row = rows = splat(0.0, x)
        for d in range(band.d.length):
            for h in range(band.h.length):
                values = sign * load(x + (d * steps.d + h * steps.h + i), left)
                wins = (values > peaks) | ((values != values) & (peaks == peaks))
                peaks, rows = where(wins, values, peaks), where(wins, row, rows)
                row += 1.0
        store(columns.peaks + i, peaks, left)
        store(columns.rows + i, rows, left)


@inline
def _beats(columns: Columns, later: int, earlier: int) -> bool:
    """NaN beats all numbers, and of equals the first in C order wins."""
    a, b = columns.peaks[later], columns.peaks[earlier]
    if a == b or (a != a and b != b):
        return columns.rows[later] < columns.rows[earlier]
    return a > b or a != a


@inline
def _best_in(window: Span, columns: Columns) -> int:
    end, side, peaks = window.first + window.length, lanes(columns.peaks), splat(-math.inf, columns.peaks)
    for i in range(window.first, end, side):
        peaks = maximum(first_lanes(load(columns.peaks + i, end - i), end - i, -math.inf), peaks)
    peak, winner = lane_max(peaks), -1
    for i in range(window.first, end, side):
        values = load(columns.peaks + i, end - i)
        if any_lane((values == peak) | (values != values)):  # if there is a NaN, the peak equals nothing
            for column in range(i, min(i + side, end)):
                if not columns.peaks[column] < peak and (winner < 0 or _beats(columns, column, winner)):
                    winner = column
    return winner


@inline
def _moved_on(queue: Table, queued: Span, seen: int, window: Span, columns: Columns) -> Span:
    """The queue holds those of the window's columns that no later one beats. So its first is the winner."""
    first, end = queued.first, queued.first + queued.length
    while first < end and queue[first] < window.first:
        first += 1
    for column in range(max(seen, window.first), window.first + window.length):
        while first < end and _beats(columns, column, queue[end - 1]):
            end -= 1
        queue[end] = column
        end += 1
    return Span(first, end - first)


@inline
def _share(gradient: float, window: Span, columns: Columns) -> None:
    end = window.first + window.length
    for i in range(window.first, end, lanes(columns.shares)):
        store(columns.shares + i, load(columns.shares + i, end - i) + gradient, end - i)


@inline
def _share_among_ties(gradient: float, peak: float, window: Span, columns: Columns) -> None:
    end = window.first + window.length
    for i in range(window.first, end, lanes(columns.shares)):
        peaks, shares = load(columns.peaks + i, end - i), load(columns.shares + i, end - i)
        store(columns.shares + i, where((peaks == peak) | (peaks != peaks), shares + gradient, shares), end - i)


@inline
def _hand_out(
    to_all: bool, sign: float, x: Floats, dx: Floats, steps: Strides, band: Box, width: int, columns: Columns
) -> None:
    for row in range(band.d.length * band.h.length):
        start = _row(steps, band, row)
        for i in range(0, width, lanes(x)):
            left = width - i
            shares = load(columns.shares + i, left)
            if not to_all:
                values = sign * load(x + (start + i), left)
                shares = where((values == load(columns.peaks + i, left)) | (values != values), shares, 0.0)
            store(dx + (start + i), load(dx + (start + i), left) + shares, left)


def takes(problem: PoolGrad) -> bool:
    deep, high, wide = problem.pool.axes
    return wide.dilation == 1 and deep.taps * high.taps <= _MOST_ROWS


class _Slab(NamedTuple):
    """Its dx is a box within its x. All windows that touch that box are the pool's."""

    problem: PoolGrad
    corner: tuple[int, ...]  # of the box

    @property
    def sums(self) -> Spec:
        return Spec.dense(self.problem.pool.x.shape, working_dtype(self.problem.dx.dtype))

    @property
    def is_in_place(self) -> bool:
        return self.problem.dx.lies_like(self.sums) and self.problem.beta == 0

    @property
    def inputs(self) -> list[tuple[Spec | None, Spec]]:
        """The kernel takes dense arrays, and does not read x for a sum."""
        pool, dense = self.problem.pool, self.sums
        return [
            (pool.y, Spec.dense(pool.y.shape, dense.dtype)),
            (pool.x if pool.mode in ("max", "min") else None, dense),
        ]


def _needs(slab: _Slab) -> int:
    sums = slab.sums
    own = 0 if slab.is_in_place else sums.size * sums.dtype.itemsize
    return own + staged_bytes(slab.inputs) + sums.shape[-1] * _COLUMN_BYTES


def _halves(slab: _Slab) -> Iterator[tuple[_Slab, Cut]]:
    """Each half of dx comes with the windows that touch it, and with all their inputs."""
    (pool, dx, *_), axis = slab.problem, axis_to_halve(slab.problem.pool)
    if axis is None:
        return
    place, start = axis - (len(dx.shape) - 3), slab.corner[axis]
    if place >= 0 and dx.shape[axis] < 2 * max(pool.axes[place].reach, pool.axes[place].stride):
        return
    for own in halves_of(range(dx.shape[axis])):
        first, end, outputs = start + own.start, start + own.stop, own
        if place >= 0:
            window = pool.axes[place]
            lowest = (first + window.before - window.reach) // window.stride + 1
            # At least one, in case the box lies where no window reaches.
            last = min(max(end - 1 + window.before, 0) // window.stride, window.outputs - 1)
            outputs = range(min(max(lowest, 0), last), last + 1)
        part, dy, x = part_of(pool, axis, outputs)
        if place >= 0:  # the box may begin or end between windows
            inputs = range(min(x.span.start, first), max(x.span.stop, end))
            axes, x = list(part.axes), x._replace(span=inputs)
            before = window.before + inputs.start - outputs.start * window.stride
            axes[place] = axes[place]._replace(size=len(inputs), before=before)
            part = part._replace(x=x.spec, axes=tuple(axes))
        target, moved = Part(dx, axis, own), list(slab.corner)
        moved[axis] = first - x.span.start
        yield _Slab(slab.problem._replace(pool=part, dx=target.spec), tuple(moved)), cut_to(target, dy, x)


def _prepare_slab(slab: _Slab, threads: int) -> Prepared:
    (pool, dx, all_ties, beta), sums = slab.problem, slab.sums
    (depth, height, width), layout = sums.shape[-3:], Layout(sums.dtype)
    rooms = layout.floats(width), layout.floats(width), layout.floats(width), layout.table(width)
    pitch = Strides(depth * height * width, 0, height * width, width, 1)
    plan = Plan(windows_of(pool, pool.axes), all_ties, pitch, *rooms)
    deep, high, wide = pool.axes
    cycles = sums.size + pool.y.size * (10 + (deep.taps * high.taps * wide.stride + wide.taps) / 2)
    planes = math.prod(sums.shape[:-3])
    job = Job(_spread, sums.dtype, plan, tasks=planes, cycles=cycles, threads=threads, scratch=layout.size)
    write = pointwise.prepare(Pointwise(sums._replace(shape=dx.shape), None, dx, Epilogue(beta=beta)), threads)
    box = tuple(slice(first, first + size) for first, size in zip(slab.corner, dx.shape, strict=True))

    def through_sums(result: np.ndarray, dy: np.ndarray, x: np.ndarray) -> None:
        job(values := sums.empty(), dy, x)
        write.run(result, values[box])

    spread = staged(job if slab.is_in_place else through_sums, [(dx, dx)], slab.inputs, threads)
    return Prepared(spread.run, job.nbytes)


def prepare(problem: PoolGrad, threads: int) -> Prepared:
    whole = _Slab(problem, (0,) * len(problem.dx.shape))
    return in_slabs(whole, functools.partial(_prepare_slab, threads=threads), _needs, _halves)
