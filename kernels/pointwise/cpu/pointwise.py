"""Activations and sums of arrays: the epilogue on its own."""

from typing import NamedTuple

from numkern.kernels.blocks.cpu.grid import Grid, cell_at, elementwise_grid, matrix_in
from numkern.kernels.compiler.simd import Bytes, Floats
from numkern.kernels.core.specs import Prepared, Spec, working_dtype
from numkern.kernels.pointwise.cpu.epilogue import SPARE_BLOCKS, Steps, finish, steps_of
from numkern.kernels.pointwise.problem import Epilogue, Pointwise
from numkern.kernels.runtime.cpu.job import Job, Kernel
from numkern.kernels.runtime.cpu.tasks import Tasks

_Y, _X, _ADDEND = range(3)


class Plan(NamedTuple):
    grid: Grid
    steps: Steps


@Kernel
def _map(tasks: Tasks, scratch: Floats, plan: Plan, y: Bytes, x: Bytes, addend: Bytes) -> None:
    grid = plan.grid
    for task in tasks:
        cell = cell_at(grid, task)
        values, bias = matrix_in(grid, cell, _X, x), matrix_in(grid, cell, _ADDEND, addend)
        finish(plan.steps, values, bias, matrix_in(grid, cell, _Y, y), cell.rows, cell.columns, scratch)


def prepare(problem: Pointwise, threads: int) -> Prepared:
    dtype = working_dtype(problem.y.dtype)
    grid = elementwise_grid([problem.y, problem.x, problem.addend], dtype)
    plan = Plan(grid, steps_of(problem.epilogue, problem.addend is not None, dtype))
    cycles = problem.y.size * (0.4 if problem.epilogue.activation in (None, "relu", "relu6") else 1.5)
    scratch = SPARE_BLOCKS * grid.cell_values * dtype.itemsize
    job = Job(_map, dtype, plan, tasks=grid.cells, cycles=cycles, threads=threads, scratch=scratch)
    return Prepared(job, job.nbytes)


def prepare_copy(source: Spec, target: Spec, threads: int) -> Prepared:
    """Its run takes the target, which must be floating, and then the source."""
    return prepare(Pointwise(source, None, target, Epilogue()), threads)
