"""All three gradients of a convolution. The bias's has its own pass over dy, which takes 1 to 2% of the time."""

from collections.abc import Callable

from numkern.kernels.cpu import reduce
from numkern.kernels.problems import Backward, Prepared, Transposed, WeightGrad
from numkern.kernels.reference import pool as reference
from numkern.kernels.reference.conv import all_gradients


def prepare(
    for_input: Callable[[Transposed, int], Prepared],
    for_weights: Callable[[WeightGrad, int], Prepared],
    problem: Backward,
    threads: int,
) -> Prepared:
    is_complex = problem.db.y.dtype.kind == "c"
    for_bias = reference.prepare_reduce(problem.db) if is_complex else reduce.prepare(problem.db, threads)
    return all_gradients(for_input(problem.dx, threads), for_weights(problem.dw, threads), for_bias)
