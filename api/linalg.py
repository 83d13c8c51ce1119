"""Linear algebra on stacks `(..., m, n)`. The results are those of `numpy.linalg`, up to the signs of vectors.

A matrix fails if it holds NaN or infinity anywhere, or has no result. With `on_error="raise"`, a `LinAlgError` gives
the index of the first one, and `out` is left as it was. With `on_error="nan"`, only that matrix's results are NaN.
"""

from typing import Any

import numpy as np
from numpy.linalg import LinAlgError
from numpy.typing import ArrayLike

from numkern import _arguments as _check
from numkern.dispatch import call as _call
from numkern.dispatch import registry as _registry
from numkern.dispatch.ops import linalg as _ops

__all__ = ["LinAlgError", "cholesky", "eigh", "eigvalsh", "inv", "qr", "slogdet", "solve", "solve_triangular", "svd"]


def _run(op: _registry.Op, values: tuple[Any, ...], settings: Any, out: np.ndarray | None = None) -> Any:
    may_fail = _check.word("on_error", settings.on_error) == "raise"
    return _call.dispatch(op, _check.arrays(op.arrays, values, out), settings, out, may_fail=may_fail)


def cholesky(
    a: ArrayLike, *, upper: bool = False, out: np.ndarray | None = None, on_error: str = "raise"
) -> np.ndarray:
    """The lower triangular L with `L @ L.mT.conj() == a`, from a's lower triangle. `a` must be positive definite.

    With `upper`, the result is L's conjugate transpose, from a's upper triangle.
    """
    return _run(_ops.CHOLESKY, (a,), _ops.CholeskySettings(_check.flag("upper", upper), on_error), out)


def inv(a: ArrayLike, *, out: np.ndarray | None = None, on_error: str = "raise") -> np.ndarray:
    """The inverse. As in NumPy, a matrix counts as singular only if a pivot is exactly zero."""
    return _run(_ops.INV, (a,), _ops.ErrorSettings(on_error), out)


def solve(a: ArrayLike, b: ArrayLike, *, out: np.ndarray | None = None, on_error: str = "raise") -> np.ndarray:
    """The x with `a @ x == b`. `b` is one vector `(n,)`, or matrices `(..., n, k)` whose stack broadcasts with a's."""
    return _run(_ops.SOLVE, (a, b), _ops.ErrorSettings(on_error), out)


def solve_triangular(
    a: ArrayLike,
    b: ArrayLike,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    *,
    out: np.ndarray | None = None,
    on_error: str = "raise",
) -> np.ndarray:
    """`solve` for a triangular a, with SciPy's arguments.

    Args:
        a: `(..., n, n)`.
        b: `(n,)` or `(..., n, k)`.
        trans: 0 or "N" solves with a, 1 or "T" with its transpose, and 2 or "C" with its conjugate transpose.
        lower: Use a's lower triangle, and not its upper one.
        unit_diagonal: Take the diagonal to be ones.
        overwrite_b: Has no effect. To work in place, pass `out=b`.
        check_finite: Without it, NaN and infinity are no failure, and only reach the results that depend on them.
        out: Takes the result.
        on_error: "raise" or "nan".
    """
    settings = _ops.TriangularSettings(
        trans if isinstance(trans, str) else _check.integer("trans", trans, "0, 1, 2, 'N', 'T' or 'C'"),
        _check.flag("lower", lower),
        _check.flag("unit_diagonal", unit_diagonal),
        _check.flag("overwrite_b", overwrite_b),
        _check.flag("check_finite", check_finite),
        on_error,
    )
    return _run(_ops.SOLVE_TRIANGULAR, (a, b), settings, out)


def slogdet(a: ArrayLike, *, on_error: str = "raise") -> _ops.SlogdetResult:
    """`(sign, logabsdet)` of the determinant. A singular matrix does not fail, but gives `(0, -inf)`."""
    result = _run(_ops.SLOGDET, (a,), _ops.ErrorSettings(on_error))
    is_single = result and isinstance(result.sign, np.ndarray) and not result.sign.ndim
    return result._make(each[()] for each in result) if is_single else result


def qr(a: ArrayLike, mode: str = "reduced", *, on_error: str = "raise") -> Any:
    """`(Q, R)` with `Q @ R == a`, where Q has orthonormal columns and R is upper triangular.

    Q has `min(m, n)` columns for "reduced" and m for "complete". "r" gives R alone, and "raw" LAPACK's `(h, tau)`.
    """
    result = _run(_ops.QR, (a,), _ops.QrSettings(_check.word("mode", mode), on_error))
    return result and tuple(result) if mode == "raw" else result


def svd(
    a: ArrayLike,
    full_matrices: bool = True,
    compute_uv: bool = True,
    hermitian: bool = False,
    *,
    on_error: str = "raise",
) -> Any:
    """`(U, S, Vh)` with `(U * S[..., None, :]) @ Vh == a` and S descending, or S alone without `compute_uv`.

    With `full_matrices` U and Vh are square, and the product takes their first `min(m, n)` vectors. With `hermitian`,
    a's lower triangle stands for all of it.
    """
    flags = {"full_matrices": full_matrices, "compute_uv": compute_uv, "hermitian": hermitian}
    return _run(_ops.SVD, (a,), _ops.SvdSettings._make((*map(_check.flag, flags, flags.values()), on_error)))


def eigh(a: ArrayLike, UPLO: str = "L", *, on_error: str = "raise") -> _ops.EighResult:
    """`(eigenvalues, eigenvectors)` of a symmetric or Hermitian matrix: ascending, and with a vector in each column.

    Its lower triangle is used, or for "U" its upper one.
    """
    return _run(_ops.EIGH, (a,), _ops.EighSettings(_check.word("UPLO", UPLO), on_error))


def eigvalsh(a: ArrayLike, UPLO: str = "L", *, out: np.ndarray | None = None, on_error: str = "raise") -> np.ndarray:
    """The eigenvalues of `eigh` alone."""
    return _run(_ops.EIGVALSH, (a,), _ops.EighSettings(_check.word("UPLO", UPLO), on_error), out)
