"""Prepares the kernels of layer norm and group norm, which take dense arrays in a few memory orders."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from numkern.kernels.blocks.cpu.grid import CELL_VALUES
from numkern.kernels.blocks.cpu.walk import ceil_div, even_part, round_up
from numkern.kernels.compiler.simd import VECTOR_BYTES
from numkern.kernels.core.slabs import Cut, Part, cut_to, fits, halves_of, in_slabs, outermost
from numkern.kernels.core.specs import Prepared, Spec, quietly, read_only, working_dtype
from numkern.kernels.mapreduce.cpu import reduce
from numkern.kernels.mapreduce.problem import Reduce
from numkern.kernels.norm.cpu import group_norm, layer_norm
from numkern.kernels.norm.problem import SampleNorm, Sets
from numkern.kernels.pointwise.cpu.staging import Pair, staged, staged_bytes
from numkern.kernels.runtime.cpu.job import Job
from numkern.kernels.runtime.cpu.scratch import LINE

_MOST_ROWS, _FEWEST_PARTS = 128, 16  # for the partial sums of layer norm's weight gradients


def _is_planar(problem: SampleNorm) -> bool:
    x, (channel,) = problem.x, problem.sets.along
    steps = [abs(x.strides[axis]) for axis in _others(problem) if axis != problem.sets.batch and x.shape[axis] > 1]
    return x.shape[channel] == 1 or abs(x.strides[channel]) > min(steps, default=math.inf)


def _others(problem: SampleNorm) -> list[int]:
    """The axes that scale does not have, in x's order."""
    return [axis for axis in problem.x.memory_order() if axis not in problem.sets.along]


def _dense(problem: SampleNorm) -> tuple[Spec, Spec]:
    """As the kernels take x, and as they take scale."""
    sets, x, dtype = problem.sets, problem.x, working_dtype(problem.y.dtype)
    order = [*_others(problem), *sets.along]
    if sets.groups and _is_planar(problem):
        order = [*sets.along, *_others(problem)]
    if sets.groups:
        order.sort(key=lambda axis: axis != sets.batch)
    return Spec.dense(x.shape, dtype, order), Spec.dense(x.pick(sets.along).shape, dtype)


def _task_rows(problem: SampleNorm) -> int:
    rows = ceil_div(CELL_VALUES, problem.x.pick(problem.sets.along).size)
    if not problem.dy:
        return rows
    return min(max(rows, ceil_div(problem.x.pick(_others(problem)).size, _FEWEST_PARTS)), _MOST_ROWS)


def _parts(problem: SampleNorm) -> int:
    """Of the weights' gradients."""
    if problem.sets.groups:
        return problem.x.pick([problem.sets.batch]).size
    return ceil_div(problem.x.pick(_others(problem)).size, _task_rows(problem))


def _by_rows(problem: SampleNorm, dtype: np.dtype, threads: int) -> Job:
    sets, x = problem.sets, problem.x
    length = x.pick(sets.along).size
    rows = x.size // length
    plan = layer_norm.Plan(rows, length, _task_rows(problem), sets.eps, sets.centred)
    kernel, cycles = layer_norm.backward if problem.dy else layer_norm.forward, x.size + 50 * rows
    return Job(kernel, dtype, plan, tasks=_parts(problem), cycles=cycles, threads=threads)


def _by_groups(problem: SampleNorm, dtype: np.dtype, threads: int) -> Job:
    sets, x = problem.sets, problem.x
    samples, channels = x.pick([sets.batch]).size, x.pick(sets.along).size
    pixels, members, planar = x.size // (samples * channels), channels // (sets.groups or 1), _is_planar(problem)
    if planar:
        task_channels = members * ceil_div(CELL_VALUES, members * pixels)
    else:  # whole pixels if there are samples enough, and otherwise whole cache lines
        shares = 1 if samples >= 4 * threads else threads // math.gcd(samples, threads)
        task_channels = round_up(
            even_part(channels, ceil_div(channels, shares)), math.lcm(members, LINE // dtype.itemsize)
        )
    plan = group_norm.Plan(channels, pixels, members, min(task_channels, channels), planar, sets.eps)
    return Job(
        group_norm.backward if problem.dy else group_norm.forward,
        dtype,
        plan,
        tasks=samples * ceil_div(channels, task_channels),
        cycles=x.size + 50 * samples * channels,
        threads=threads,
        scratch=group_norm.ROWS * round_up(plan.task_channels * dtype.itemsize, VECTOR_BYTES),
    )


def _pairs(problem: SampleNorm) -> tuple[list[Pair], list[Pair]]:
    """The results and the inputs, for `staged`."""
    whole, weights = _dense(problem)
    inputs = [(problem.x, whole), (problem.scale, weights)]
    if problem.dy:
        return [(problem.y, whole), (weights, weights), (weights, weights)], [(problem.dy, whole), *inputs]
    return [(problem.y, whole)], [*inputs, (problem.shift, weights)]


def _prepare_whole(problem: SampleNorm, threads: int) -> Prepared:
    weights, dtype = _dense(problem)[1], working_dtype(problem.y.dtype)
    job = (_by_groups if problem.sets.groups else _by_rows)(problem, dtype, threads)
    ones = None if problem.scale else read_only(np.ones(weights.size, dtype))
    zeros = None if problem.shift or problem.dy else read_only(np.zeros(weights.size, dtype))
    nbytes = job.nbytes + 2 * weights.size * dtype.itemsize

    def forward(y: Any, x: Any, scale: Any, shift: Any) -> None:
        job(y, x, scale if ones is None else ones, shift if zeros is None else zeros)

    if not problem.dy:
        return Prepared(staged(forward, *_pairs(problem), threads).run, nbytes)

    partial = Spec.dense((_parts(problem), weights.size), dtype)
    add_up = reduce.prepare(Reduce(partial.pick((1, 0)), partial.pick([1]), "sum"), threads)

    def backward(dx: Any, dscale: Any, dshift: Any, dy: Any, x: Any, scale: Any) -> None:
        scales, shifts = partial.empty(), partial.empty()
        job(dx, scales, shifts, dy, x, scale if ones is None else ones)
        add_up.run(partial.pick([1]).view(dscale), scales)
        add_up.run(partial.pick([1]).view(dshift), shifts)

    return Prepared(staged(backward, *_pairs(problem), threads).run, nbytes + add_up.nbytes)


def _needs(problem: SampleNorm) -> int:
    """The bytes of the copies, of the weights that were left out, and of the partial sums."""
    (results, inputs), weights = _pairs(problem), _dense(problem)[1]
    rows = sum(given is None for given, _ in inputs) + (2 * _parts(problem) if problem.dy else 0)
    return staged_bytes(results + inputs) + rows * weights.size * weights.dtype.itemsize


def _halves(problem: SampleNorm) -> Iterator[tuple[SampleNorm, Cut]]:
    """Each has whole sets."""
    sets, x = problem.sets, problem.x
    axis = outermost(x, [each for each in _others(problem) if not sets.groups or each == sets.batch])
    if axis is not None:
        for span in halves_of(range(x.shape[axis])):
            yield _part(problem, axis, span, sets)
    elif sets.groups and sets.groups > 1:
        members = x.pick(sets.along).size // sets.groups
        for groups in halves_of(range(sets.groups)):
            channels = range(groups.start * members, groups.stop * members)
            yield _part(problem, sets.along[0], channels, sets._replace(groups=len(groups)))


def _part(problem: SampleNorm, axis: int, span: range, sets: Sets) -> tuple[SampleNorm, Cut]:
    def of_weights(whole: Spec | None) -> Part | None:
        return Part(whole, 0, span) if whole and axis in sets.along else None

    x, y, dy = Part(problem.x, axis, span), Part(problem.y, axis, span), problem.dy and Part(problem.dy, axis, span)
    scale, shift = of_weights(problem.scale), of_weights(problem.shift)
    weights = scale.spec if scale else problem.scale, shift.spec if shift else problem.shift
    part = SampleNorm(sets, x.spec, y.spec, *weights, dy and dy.spec)
    if dy:
        total = of_weights(_totals(problem))
        return part, cut_to(y, total, total, dy, x, scale)
    return part, cut_to(y, x, scale, shift)


def _totals(problem: SampleNorm) -> Spec:
    """Of the slabs' weight gradients."""
    return Spec.dense(problem.x.pick(problem.sets.along).shape, np.dtype(np.float64))


def _prepare_adding(problem: SampleNorm, threads: int) -> Prepared:
    """It adds the weights' gradients to their totals."""
    backward, weights = _prepare_whole(problem, threads), _dense(problem)[1]

    @quietly
    def run(dx: np.ndarray, scales: np.ndarray, shifts: np.ndarray, *inputs: np.ndarray) -> None:
        backward.run(dx, dscale := weights.empty(), dshift := weights.empty(), *inputs)
        scales += dscale
        shifts += dshift

    return Prepared(run)


def fits_a_slab(problem: SampleNorm) -> bool:
    """Whether it can be cut so far that its temporary arrays are small."""
    while not fits(_needs(problem)) and (halves := list(_halves(problem))):
        problem = halves[-1][0]
    return fits(_needs(problem))


def prepare(problem: SampleNorm, threads: int) -> Prepared:
    """Its run takes (y, x, scale, shift), or (dx, dscale, dshift, dy, x, scale)."""
    if not problem.dy or fits(_needs(problem)) or not any(_halves(problem)):
        return in_slabs(problem, functools.partial(_prepare_whole, threads=threads), _needs, _halves)
    backward = in_slabs(problem, functools.partial(_prepare_adding, threads=threads), _needs, _halves)

    @quietly
    def run(dx: np.ndarray, dscale: np.ndarray, dshift: np.ndarray, *inputs: np.ndarray) -> None:
        scales, shifts = np.zeros((2, *_totals(problem).shape))
        backward.run(dx, scales, shifts, *inputs)
        dscale[...], dshift[...] = scales, shifts

    return Prepared(run)
