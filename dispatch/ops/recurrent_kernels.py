"""The kernels of the recurrent ops, forwards and backwards."""

from numkern.dispatch.ops.gpu import add_cuda
from numkern.dispatch.registry import LAST_RESORT, SPECIAL, Call, Kernel, Op
from numkern.kernels.cpu.recurrent import sweeps
from numkern.kernels.recurrent.cells import DESIGNS
from numkern.kernels.reference import recurrent as reference

_FEW_STEPS = 2  # too few to pay for packing the weights
_LARGE_WEIGHTS = 3 << 20  # bytes, for a direction


def _worth_a_call_for_each_step(call: Call) -> str | None:
    problem = call.problem
    weights = DESIGNS[problem.cell].gates * problem.units**2 * max(problem.dtype.itemsize, 4)
    leaves_threads_idle = len(problem.flips) * problem.batch < call.threads and not problem.backward
    if not problem.is_grid and (problem.width <= _FEW_STEPS or (leaves_threads_idle and weights >= _LARGE_WEIGHTS)):
        return None
    return f"is for up to {_FEW_STEPS} steps, or for large weights with fewer sequences than threads"


def with_sweeps(op: Op) -> Op:
    op.add_tuned("stepwise", sweeps.prepare_stepwise, SPECIAL, pays_off=(_worth_a_call_for_each_step,))
    op.add_tuned("simd", sweeps.prepare)
    add_cuda(op, "recurrent.prepare")
    op.add(Kernel("reference", LAST_RESORT, lambda call: reference.prepare(call.problem)))
    return op
