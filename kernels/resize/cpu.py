"""Resizes one row of the result at a time: first it mixes the input's rows, and then the pixels of that mixture.

For the pixels the vectors run along the channels. If those do not come last, several rows are transposed instead.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from numkern.kernels.blocks.cpu.grid import CELL_VALUES
from numkern.kernels.blocks.cpu.matrix import copy, matrix_of, transposed
from numkern.kernels.blocks.cpu.walk import ceil_div
from numkern.kernels.compiler.simd import VECTOR_BYTES, Floats, Table, inline, lanes, load, routine, splat, store
from numkern.kernels.core.sizes import larger, pinned
from numkern.kernels.core.slabs import Cut, Part, cut_to, fits, halves_of, in_slabs, outermost
from numkern.kernels.core.specs import Prepared, Spec, read_only, working_dtype
from numkern.kernels.pointwise.cpu.staging import Pair, staged, staged_bytes
from numkern.kernels.resize.problem import Resize, Taps, taps_from
from numkern.kernels.runtime.cpu.job import Job, Kernel
from numkern.kernels.runtime.cpu.scratch import Layout, Region, floats_at
from numkern.kernels.runtime.cpu.tasks import Tasks

_TAP_BYTES = 96  # while the tables are made
_MOST_BLOCK = 2 * VECTOR_BYTES  # in bytes


class Side(NamedTuple):
    starts: Table
    sources: Table
    inputs: int
    outputs: int


class Plan(NamedTuple):
    rows: Side  # of one image, through all its depth
    pixels: Side
    channels: int  # that lie together
    all_rows: int
    task_rows: int
    block: int  # the rows that are transposed together, or 1
    mixed: Region
    turned: Region
    resized: Region


@inline
def _mix(side: Side, weights: Floats, output: int, x: Floats, y: Floats, width: int) -> None:
    """One output, of lines that are `width` long."""
    first, end, sources, step = side.starts[output], side.starts[output + 1], side.sources, lanes(x)
    if end - first == 1:
        a, weight = x + sources[first] * width, splat(weights[first], x)
        whole = width - width % (2 * step)
        for i in range(0, whole, 2 * step):
            store(y + i, load(a + i) * weight)
            store(y + (i + step), load(a + (i + step)) * weight)
        for i in range(whole, width, step):
            store(y + i, load(a + i, width - i) * weight, width - i)
    elif end - first == 2:
        a, b = x + sources[first] * width, x + sources[first + 1] * width
        weight, other = splat(weights[first], x), splat(weights[first + 1], x)
        for i in range(0, width, step):
            store(y + i, load(a + i, width - i) * weight + load(b + i, width - i) * other, width - i)
    else:
        i = 0
        while i + 2 * step <= width:
            left = right = splat(0.0, x)
            for tap in range(first, end):
                a, weight = x + (sources[tap] * width + i), splat(weights[tap], x)
                left, right = left + load(a) * weight, right + load(a + step) * weight
            store(y + i, left)
            store(y + (i + step), right)
            i += 2 * step
        while i < width:
            left = splat(0.0, x)
            for tap in range(first, end):
                left += load(x + (sources[tap] * width + i), width - i) * splat(weights[tap], x)
            store(y + i, left, width - i)
            i += step


@routine
def _mix_pixels(side: Side, weights: Floats, x: Floats, y: Floats, width: int) -> None:
    for output in range(side.outputs):
        _mix(side, weights, output, x, y + output * width, width)


@Kernel
def _resize(tasks: Tasks, scratch: Floats, plan: Plan, y: Floats, x: Floats, down: Floats, across: Floats) -> None:
    rows, pixels = plan.rows, plan.pixels
    before, after, mixed = pixels.inputs * plan.channels, pixels.outputs * plan.channels, floats_at(scratch, plan.mixed)
    for task in tasks:
        end = min((task + 1) * plan.task_rows, plan.all_rows)
        image, output = task * plan.task_rows // rows.outputs, task * plan.task_rows % rows.outputs
        for first in range(task * plan.task_rows, end, plan.block):
            count, line = min(plan.block, end - first), mixed
            for row in range(count):
                source, tap = x + image * rows.inputs * before, rows.starts[output]
                if plan.block == 1 and rows.starts[output + 1] == tap + 1 and down[tap] == 1:
                    line = source + rows.sources[tap] * before
                else:
                    _mix(rows, down, output, source, mixed + row * before, before)
                image, output = (image, output + 1) if output + 1 < rows.outputs else (image + 1, 0)
            if plan.block == 1:
                _mix_pixels(pixels, across, line, y + first * after, plan.channels)
            else:
                turned, resized = floats_at(scratch, plan.turned), floats_at(scratch, plan.resized)
                copy(matrix_of(mixed, before), transposed(matrix_of(turned, count)), count, before, x)
                _mix_pixels(pixels, across, turned, resized, count)
                copy(transposed(matrix_of(resized, count)), matrix_of(y + first * after, after), count, after, x)


class _Sparse(NamedTuple):
    taps: Taps
    inputs: int
    outputs: int


def _both(outer: _Sparse, inner: _Sparse) -> _Sparse:
    """Returns their Kronecker product."""
    if outer.inputs == outer.outputs == 1 and outer.taps.weights.tolist() == [1]:
        return inner
    a, b = (_trimmed(each.taps, pinned(each.outputs)) for each in (outer, inner))
    first, second = (np.repeat(np.arange(len(each.starts) - 1), np.diff(each.starts)) for each in (a, b))
    inputs, outputs = pinned(inner.inputs), pinned(inner.outputs)
    targets, sources = np.add.outer(first * outputs, second), np.add.outer(a.sources * inputs, b.sources)
    taps = taps_from(targets, sources, np.outer(a.weights, b.weights), pinned(outer.outputs) * outputs)
    return _Sparse(taps, outer.inputs * inputs, outer.outputs * outputs)


def _trimmed(taps: Taps, outputs: int) -> Taps:
    end = taps.starts[outputs]
    return Taps(taps.starts[: outputs + 1], taps.sources[:end], taps.weights[:end])


def _unchanged(size: int) -> _Sparse:
    return _Sparse(Taps(np.arange(size + 1), np.arange(size), np.ones(size)), size, size)


def _axes(problem: Resize) -> tuple[list[int], list[int], list[int]]:
    """Those that lie outside the resized ones in memory, the resized ones, and those inside."""
    order = max(problem.x, problem.y, key=lambda each: each.size).memory_order()  # the smaller is the one to copy
    own = {each.axis for each in problem.stretches}
    spatial = [axis for axis in order if axis in own]
    inner = [axis for axis in order[order.index(spatial[-1]) :] if axis not in own]
    return [axis for axis in order if axis not in spatial + inner], spatial, inner


def _pairs(problem: Resize) -> list[Pair]:
    order, dtype = [axis for axes in _axes(problem) for axis in axes], working_dtype(problem.y.dtype)
    return [(each, Spec.dense(each.shape, dtype, order)) for each in (problem.y, problem.x)]


def _prepare_whole(problem: Resize, threads: int) -> Prepared:
    x, y, dtype = problem.x, problem.y, working_dtype(problem.y.dtype)
    own = {each.axis: _Sparse(problem.taps(each), x.shape[each.axis], y.shape[each.axis]) for each in problem.stretches}
    (_, spatial, inner), lanes = _axes(problem), VECTOR_BYTES // dtype.itemsize
    rows, pixels = functools.reduce(_both, map(own.get, spatial[:-1]), _unchanged(1)), own[spatial[-1]]  # type: ignore[arg-type]
    channels, all_rows = x.pick(inner).size, y.size // y.pick([spatial[-1], *inner]).size
    block = 1 if channels >= lanes // 2 or all_rows == 1 else min(_MOST_BLOCK // dtype.itemsize, all_rows)
    if block > 1:
        pixels, channels = _both(pixels, _unchanged(channels)), 1
    sides = [Side(taps.starts, taps.sources, inputs, outputs) for taps, inputs, outputs in (rows, pixels)]
    weights = [read_only(taps.weights.astype(dtype)) for taps, _, _ in (rows, pixels)]

    before, after, scratch = sides[1].inputs * channels, sides[1].outputs * channels, Layout(dtype)
    regions = [scratch.floats(size) for size in (block * before, *[block * n * (block > 1) for n in (before, after)])]
    task_rows = block * ceil_div(CELL_VALUES, block * larger(before, after))
    plan = Plan(sides[0], sides[1], channels, all_rows, task_rows, block, *regions)
    cycles, tasks = x.size + y.size, ceil_div(all_rows, task_rows)
    job = Job(_resize, dtype, plan, tasks=tasks, cycles=cycles, threads=threads, scratch=scratch.size)

    def run(y: Any, x: Any) -> None:
        job(y, x, *weights)

    result, given = _pairs(problem)
    return Prepared(staged(run, [result], [given], threads).run, 2 * job.nbytes)


def _bytes_of_axes(problem: Resize) -> int:
    """Those of the tables and of one thread's rows, however many images there are."""
    (_, spatial, inner), dtype = _axes(problem), working_dtype(problem.y.dtype)
    forward = problem.x if problem.transposed else problem.y
    taps = {each.axis: forward.shape[each.axis] * problem.most_taps(each) for each in problem.stretches}
    channels, length = forward.pick(inner).size, problem.x.shape[spatial[-1]] + problem.y.shape[spatial[-1]]
    if channels >= VECTOR_BYTES // dtype.itemsize // 2:
        pixels = taps[spatial[-1]] * _TAP_BYTES + length * channels * dtype.itemsize
    else:
        block = min(_MOST_BLOCK, problem.y.size // problem.y.pick([spatial[-1], *inner]).size * dtype.itemsize)
        pixels = channels * (taps[spatial[-1]] * _TAP_BYTES + 2 * length * block)
    return pixels + _TAP_BYTES * math.prod(taps[axis] for axis in spatial[:-1])


def _needs(problem: Resize) -> int:
    return staged_bytes(_pairs(problem)) + _bytes_of_axes(problem)


def _halves(problem: Resize) -> Iterator[tuple[Resize, Cut]]:
    x, y = problem.x, problem.y
    axis = outermost(y, range(len(y.shape)))
    halvable = [each.axis for each in problem.stretches if y.shape[each.axis] > 1]
    if halvable and not fits(2 * _bytes_of_axes(problem)):
        axis = max(halvable, key=lambda each: x.shape[each] + y.shape[each])
    if axis is None:
        return
    for outputs in halves_of(range(y.shape[axis])):
        inputs, stretches = outputs, list(problem.stretches)
        for i, each in enumerate(stretches):
            if each.axis == axis:
                read = problem.inputs_of(each, range(each.y_start + outputs.start, each.y_start + outputs.stop))
                inputs = range(read.start - each.x_start, read.stop - each.x_start)
                stretches[i] = each._replace(x_start=read.start, y_start=each.y_start + outputs.start)
        source, target = Part(x, axis, inputs), Part(y, axis, outputs)
        yield problem._replace(x=source.spec, y=target.spec, stretches=tuple(stretches)), cut_to(target, source)


def prepare(problem: Resize, threads: int) -> Prepared:
    return in_slabs(problem, functools.partial(_prepare_whole, threads=threads), _needs, _halves)
