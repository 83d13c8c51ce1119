"""What becomes of a matrix that has no result."""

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
    if not index:
        raise np.linalg.LinAlgError(f"{op}: the matrix {reason}")
    place = index[0] if len(index) == 1 else index
    raise np.linalg.LinAlgError(f'{op}: the matrix at index {place} {reason}; on_error="nan" would keep the others')
