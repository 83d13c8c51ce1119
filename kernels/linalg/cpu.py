"""Runs the linear algebra on stacks of small matrices, which are transposed so that each has a lane to itself."""

import math
from typing import NamedTuple

import numpy as np

from numkern.kernels.blocks.cpu.matrix import Matrix, copy, fill, matrix_of, storage_of
from numkern.kernels.blocks.cpu.walk import Walk, ceil_div, even_part, offset, walk_of
from numkern.kernels.compiler.simd import (
    NATIVE,
    VECTOR_BYTES,
    Bytes,
    Floats,
    cast,
    inline,
    itemsize,
    lanes,
    routine,
    transpose_square,
)
from numkern.kernels.core.loops import Loop, loops_over
from numkern.kernels.core.specs import Prepared, Spec, working_dtype
from numkern.kernels.linalg.algorithms import ALGORITHMS, run_of
from numkern.kernels.linalg.problem import Matrices
from numkern.kernels.linalg.work import Algorithm, Place, Work, check_inputs, is_by_columns, report, work_for
from numkern.kernels.runtime.cpu.job import Job, Kernel
from numkern.kernels.runtime.cpu.tasks import Tasks

_TASK_CYCLES = 30_000


class Stack(NamedTuple):
    """How an array's matrices lie in memory, in bytes. Each consists of runs of evenly spaced values."""

    number: int  # in the walk
    storage: int
    matrix: int
    runs: int
    run: int
    values: int
    value: int


class Plan(NamedTuple):
    work: Work
    outer: Walk
    matrices: int  # in the loop that the lanes run along
    in_task: int
    a: Stack
    b: Stack
    x: Stack
    left: Stack
    right: Stack
    failures: Stack


class Group(NamedTuple):
    """The matrices in the lanes."""

    step: int  # of the outer walk
    first: int
    used: int


@routine
def _move(plan: Plan, stack: Stack, data: Bytes, group: Group, values: Floats, inward: bool) -> None:
    width, length = lanes(values), stack.values
    data += offset(plan.outer, group.step, stack.number) + group.first * stack.matrix
    is_plain = stack.storage == NATIVE and group.used == width
    for _ in range(stack.runs):
        if is_plain and length >= width and stack.value == itemsize(values):
            for square in range(0, length, width):
                i = min(square, length - width)  # the last two overlap, which is faster than a mask
                if inward:
                    transpose_square(cast(data, values) + i, stack.matrix, values + i * width, VECTOR_BYTES)
                else:
                    transpose_square(values + i * width, VECTOR_BYTES, cast(data, values) + i, stack.matrix)
        elif is_plain:
            for i in range(length):
                for lane in range(width):
                    stored = cast(data + (i * stack.value + lane * stack.matrix), values)
                    if inward:
                        values[i * width + lane] = stored[0]
                    else:
                        stored[0] = values[i * width + lane]
        elif inward:
            fill(values, length * width, 0.0)
            copy(
                Matrix(data, stack.storage, stack.value, stack.matrix),
                matrix_of(values, width),
                length,
                group.used,
                values,
            )
        else:
            copy(
                matrix_of(values, width),
                Matrix(data, stack.storage, stack.value, stack.matrix),
                length,
                group.used,
                values,
            )
        data, values = data + stack.run, values + length * width


@inline
def _transfer(plan: Plan, stack: Stack, data: Bytes, group: Group, place: Place, memory: Floats, inward: bool) -> None:
    if stack.runs:
        _move(plan, stack, data, group, memory + place.start, inward)


def kernel_for(algorithm: Algorithm, module: str = __name__) -> Kernel:
    def in_lanes(
        tasks: Tasks,
        memory: Floats,
        plan: Plan,
        a: Bytes,
        b: Bytes,
        x: Bytes,
        left: Bytes,
        right: Bytes,
        failures: Bytes,
    ) -> None:
        work, parts = plan.work, ceil_div(plan.matrices, plan.in_task)
        for task in tasks:
            step, start = task // parts, task % parts * plan.in_task
            end = min(start + plan.in_task, plan.matrices)
            for first in range(start, end, lanes(memory)):
                group = Group(step, first, min(lanes(memory), end - first))
                _transfer(plan, plan.a, a, group, work.a, memory, True)
                _transfer(plan, plan.b, b, group, work.b, memory, True)
                of_inputs = check_inputs(work, memory)
                report(work, memory, of_inputs, algorithm(work, memory))
                _transfer(plan, plan.x, x, group, work.x, memory, False)
                _transfer(plan, plan.left, left, group, work.left, memory, False)
                _transfer(plan, plan.right, right, group, work.right, memory, False)
                _transfer(plan, plan.failures, failures, group, work.failure, memory, False)

    in_lanes.__name__ = algorithm.__name__
    return Kernel(in_lanes, module)


_KERNELS = {algorithm: kernel_for(algorithm) for algorithm in ALGORITHMS.values()}


def _stack(number: int, array: Spec | None, along: Loop, dtype: np.dtype) -> Stack:
    if array is None:
        return Stack(number, NATIVE, 0, 0, 0, 0, 0)
    (runs, values), (run, value), _ = array.pick((-1, -2) if is_by_columns(array) else (-2, -1))
    if run == values * value:
        runs, values = 1, runs * values
    return Stack(number, storage_of(array.dtype, dtype), along.strides[number], runs, run, values, value)


def lanes_for(problem: Matrices) -> int:
    return VECTOR_BYTES // working_dtype(problem.dtype).itemsize


def job_for(kernel: Kernel, problem: Matrices, threads: int) -> Job:
    """It takes the problem's `arrays`, and then room for the failures if it `raises`."""
    dtype, arrays = working_dtype(problem.dtype), [*problem.arrays, problem.failures if problem.raises else None]
    width = lanes_for(problem)
    loops = loops_over(arrays, range(len(problem.a.shape) - 2), at_least=1)
    along = loops.pop(loops.index(max(reversed(loops), key=lambda loop: loop.size)))
    work, groups = work_for(problem, width), ceil_div(along.size, width)
    cycles = (
        work.size // width * (4 + min(problem.a.shape[-2:])) * (5 if problem.op in ("svd", "eigh", "eigvalsh") else 1)
    )
    in_task = even_part(groups, _TASK_CYCLES // cycles)
    stacks = (_stack(number, array, along, dtype) for number, array in enumerate(arrays))
    plan, steps = (
        Plan(work, walk_of(loops), along.size, in_task * width, *stacks),
        math.prod(each.size for each in loops),
    )
    return Job(
        kernel,
        dtype,
        plan,
        tasks=steps * ceil_div(groups, in_task),
        cycles=steps * groups * cycles,
        threads=threads,
        scratch=work.size * dtype.itemsize,
    )


def prepare(problem: Matrices, threads: int) -> Prepared:
    job = job_for(_KERNELS[ALGORITHMS[problem.op]], problem, threads)
    return Prepared(run_of(problem, job), job.nbytes)
