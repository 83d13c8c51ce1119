"""Layer norm and RMS norm, forward and backward. A row is finished while it is in the cache."""

import math
from typing import NamedTuple

from numkern.kernels.compiler.simd import Floats, Vector, inline, lanes, load, splat, store
from numkern.kernels.norm.cpu.lines import moments_of, near, summing
from numkern.kernels.runtime.cpu.job import Kernel
from numkern.kernels.runtime.cpu.tasks import Tasks


class Plan(NamedTuple):
    rows: int
    length: int
    task_rows: int
    eps: float
    centred: bool


@Kernel
def forward(tasks: Tasks, scratch: Floats, plan: Plan, y: Floats, x: Floats, scale: Floats, shift: Floats) -> None:
    length = plan.length
    for task in tasks:
        for row in range(task * plan.task_rows, min((task + 1) * plan.task_rows, plan.rows)):
            values, result = x + row * length, y + row * length
            moments = moments_of(values, length, plan.centred)
            centre, off = splat(moments.centre, x), splat(moments.off, x)
            inverse = splat(1 / math.sqrt(moments.var + plan.eps), x)
            for i in range(0, length, lanes(x)):
                left = length - i
                normal = (load(values + i, left) - centre - off) * inverse
                store(result + i, normal * load(scale + i, left) + load(shift + i, left), left)


@inline
def _scaled_terms(operands: tuple[Floats, Floats, Floats, Vector], i: int, count: int) -> tuple[Vector, Vector]:
    dy, scale, x, centre = operands
    return load(dy + i, count) * load(scale + i, count), near(x + i, count, centre)


_scaled_sums = summing(_scaled_terms)


@Kernel
def backward(
    tasks: Tasks,
    scratch: Floats,
    plan: Plan,
    dx: Floats,
    dscale: Floats,
    dshift: Floats,
    dy: Floats,
    x: Floats,
    scale: Floats,
) -> None:
    """dscale and dshift get a row of partial sums from each task."""
    length = plan.length
    for task in tasks:
        first, scales, shifts = task * plan.task_rows, dscale + task * length, dshift + task * length
        for i in range(0, length, lanes(x)):
            store(scales + i, splat(0.0, x), length - i)
            store(shifts + i, splat(0.0, x), length - i)
        for row in range(first, min(first + plan.task_rows, plan.rows)):
            values, changes, result = x + row * length, dy + row * length, dx + row * length
            moments = moments_of(values, length, plan.centred)
            centre, off, inverse = (
                splat(moments.centre, x),
                splat(moments.off, x),
                1 / math.sqrt(moments.var + plan.eps),
            )
            total, product = _scaled_sums((changes, scale, values, centre), length, x)
            product -= moments.off * total if plan.centred else 0.0
            mean, slope = splat(total / length if plan.centred else 0.0, x), splat(product * inverse / length, x)
            for i in range(0, length, lanes(x)):
                left = length - i
                normal, change = (load(values + i, left) - centre - off) * inverse, load(changes + i, left)
                store(result + i, (change * load(scale + i, left) - mean - normal * slope) * inverse, left)
                store(scales + i, load(scales + i, left) + change * normal, left)
                store(shifts + i, load(shifts + i, left) + change, left)
