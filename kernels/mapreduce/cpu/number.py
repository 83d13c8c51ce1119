"""Writes one number, which may be a size."""

from typing import Any, NamedTuple

from numkern.kernels.compiler.simd import Floats
from numkern.kernels.core.specs import Prepared
from numkern.kernels.runtime.cpu.job import Job, Kernel
from numkern.kernels.runtime.cpu.tasks import Tasks


class Plan(NamedTuple):
    number: float


@Kernel
def _write(tasks: Tasks, scratch: Floats, plan: Plan, y: Floats) -> None:
    for _ in tasks:
        y[0] = plan.number


def prepare_number(number: float, y: Any) -> Prepared:
    job = Job(_write, y.dtype, Plan(1.0 * number), tasks=1, cycles=1, threads=1)
    return Prepared(lambda y, *_: job(y), job.nbytes)
