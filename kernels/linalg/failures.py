"""What becomes of a matrix that has no result."""

import operator
from collections.abc import Sequence

import numpy as np

FINE, NOT_FINITE, UNSOLVED = 0.0, 1.0, 2.0

_SINGULAR = "is singular"
_UNSOLVED = {
    "cholesky": "is not positive definite",
    "inv": _SINGULAR,
    "solve": _SINGULAR,
    "solve_triangular": _SINGULAR,
}


def raise_first(op: str, failures: np.ndarray, has_b: bool) -> None:
    """`failures` has one of the numbers above for each matrix of the stack."""
    if not failures.any():
        return
    index = tuple(map(int, np.unravel_index(int((failures != FINE).argmax().item()), failures.shape)))
    reason = _UNSOLVED.get(op, "did not converge")
    if failures[index].item() == NOT_FINITE:
        reason = f"{'or its b ' * has_b}holds NaN or infinity"
    raise _error(op, index, reason)


def moved(error: Exception, origin: Sequence[int]) -> Exception:
    """The same error, for a stack that starts at this index of a larger one."""
    op, index, reason = vars(error)["failure"]
    return _error(op, tuple(map(operator.add, index, origin)), reason)


def _error(op: str, index: tuple[int, ...], reason: str) -> Exception:
    place = index[0] if len(index) == 1 else index
    which = f'at index {place} {reason}; on_error="nan" would keep the others' if index else reason
    error = np.linalg.LinAlgError(f"{op}: the matrix {which}")
    vars(error)["failure"] = op, index, reason
    return error
