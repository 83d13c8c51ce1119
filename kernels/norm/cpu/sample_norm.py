"""Prepares the kernels of layer norm and group norm, which take dense arrays in a few memory orders."""

import math
from typing import Any, NamedTuple

import numpy as np

from numkern.kernels.blocks.cpu.grid import CELL_VALUES
from numkern.kernels.blocks.cpu.walk import ceil_div, even_part, round_up
from numkern.kernels.compiler.simd import VECTOR_BYTES
from numkern.kernels.core.specs import Prepared, Spec, read_only, working_dtype
from numkern.kernels.mapreduce.cpu import reduce
from numkern.kernels.mapreduce.problem import Reduce
from numkern.kernels.norm.cpu import group_norm, layer_norm
from numkern.kernels.norm.problem import SampleNorm
from numkern.kernels.pointwise.cpu.staging import staged
from numkern.kernels.runtime.cpu.job import Job
from numkern.kernels.runtime.cpu.scratch import LINE

_MOST_ROWS, _FEWEST_PARTS = 128, 16  # for the partial sums of layer norm's weight gradients


class _Work(NamedTuple):
    job: Job
    order: list[int]  # of x's axes in memory
    parts: int  # of the weights' gradients


def _by_rows(problem: SampleNorm, dtype: np.dtype, threads: int) -> _Work:
    sets, x = problem.sets, problem.x
    order = [*(axis for axis in x.memory_order() if axis not in sets.along), *sets.along]
    length = x.pick(sets.along).size
    rows, task_rows = x.size // length, ceil_div(CELL_VALUES, length)
    if problem.dy:
        task_rows = min(max(task_rows, ceil_div(rows, _FEWEST_PARTS)), _MOST_ROWS)
    plan, tasks = layer_norm.Plan(rows, length, task_rows, sets.eps, sets.centred), ceil_div(rows, task_rows)
    kernel, cycles = layer_norm.backward if problem.dy else layer_norm.forward, x.size + 50 * rows
    return _Work(Job(kernel, dtype, plan, tasks=tasks, cycles=cycles, threads=threads), order, tasks)


def _by_groups(problem: SampleNorm, dtype: np.dtype, threads: int) -> _Work:
    sets, x, (channel,) = problem.sets, problem.x, problem.sets.along
    spatial = [axis for axis in x.memory_order() if axis not in (channel, sets.batch)]
    samples, channels, pixels = x.pick([sets.batch]).size, x.shape[channel], x.pick(spatial).size
    members = channels // (sets.groups or 1)
    steps = [abs(x.strides[axis]) for axis in spatial if x.shape[axis] > 1]
    planar = channels == 1 or abs(x.strides[channel]) > min(steps, default=math.inf)
    if planar:
        task_channels = members * ceil_div(CELL_VALUES, members * pixels)
    else:  # whole pixels if there are samples enough, and otherwise whole cache lines
        shares = 1 if samples >= 4 * threads else threads // math.gcd(samples, threads)
        task_channels = round_up(
            even_part(channels, ceil_div(channels, shares)), math.lcm(members, LINE // dtype.itemsize)
        )
    plan = group_norm.Plan(channels, pixels, members, min(task_channels, channels), planar, sets.eps)
    job = Job(
        group_norm.backward if problem.dy else group_norm.forward,
        dtype,
        plan,
        tasks=samples * ceil_div(channels, task_channels),
        cycles=x.size + 50 * samples * channels,
        threads=threads,
        scratch=group_norm.ROWS * round_up(plan.task_channels * dtype.itemsize, VECTOR_BYTES),
    )
    order = [channel, *spatial] if planar else [*spatial, channel]
    return _Work(job, order if sets.batch is None else [sets.batch, *order], samples)


def prepare(problem: SampleNorm, threads: int) -> Prepared:
    """Its run takes (y, x, scale, shift), or (dx, dscale, dshift, dy, x, scale)."""
    x, dtype = problem.x, working_dtype(problem.y.dtype)
    job, order, parts = (_by_groups if problem.sets.groups else _by_rows)(problem, dtype, threads)
    whole, weights = Spec.dense(x.shape, dtype, order), Spec.dense(x.pick(problem.sets.along).shape, dtype)
    ones = None if problem.scale else read_only(np.ones(weights.size, dtype))
    zeros = None if problem.shift or problem.dy else read_only(np.zeros(weights.size, dtype))
    nbytes = job.nbytes + 2 * weights.size * dtype.itemsize

    def forward(y: Any, x: Any, scale: Any, shift: Any) -> None:
        job(y, x, scale if ones is None else ones, shift if zeros is None else zeros)

    if not problem.dy:
        inputs = [(x, whole), (problem.scale, weights), (problem.shift, weights)]
        return Prepared(staged(forward, [(problem.y, whole)], inputs, threads).run, nbytes)

    partial = Spec.dense((parts, weights.size), dtype)
    add_up = reduce.prepare(Reduce(partial.pick((1, 0)), partial.pick([1]), "sum"), threads)

    def backward(dx: Any, dscale: Any, dshift: Any, dy: Any, x: Any, scale: Any) -> None:
        scales, shifts = partial.empty(), partial.empty()
        job(dx, scales, shifts, dy, x, scale if ones is None else ones)
        add_up.run(partial.pick([1]).view(dscale), scales)
        add_up.run(partial.pick([1]).view(dshift), shifts)

    results = [(problem.y, whole), (weights, weights), (weights, weights)]
    inputs = [(problem.dy, whole), (x, whole), (problem.scale, weights)]
    return Prepared(staged(backward, results, inputs, threads).run, nbytes + add_up.nbytes)
