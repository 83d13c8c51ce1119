"""The gradients of `linalg`, with PyTorch's conventions. None raises, so a failed matrix spoils only its own.

Where only one triangle of a symmetric matrix is read, the gradient is shared evenly between the two.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from numkern.dispatch.ops import linalg as ops
from numkern.fusion.gradients.rules import Forward, apply, gradient_of, wide
from numkern.fusion.graph.nodes import refusal
from numkern.fusion.tracing.functions.table import Array, positions

_QUIETLY = ops.ErrorSettings("nan")


def _h(x: Array) -> Array:
    return x.mT.conj()


def _hermitian_part(x: Array) -> Array:
    return (x + _h(x)) / 2


def _on_diagonal(beside: Array, size: int) -> Array:
    return positions(beside, size, 1, np.int32) == positions(beside, size, 0, np.int32)


def _solved(a: Array, b: Array, trans: str = "N", *, lower: bool, unit_diagonal: bool = False) -> Array:
    return apply(ops.SOLVE_TRIANGULAR, (a, b), ops.TriangularSettings(trans, lower, unit_diagonal, False, False, "nan"))


def _in_float32(rule: Callable[[Forward], list[Any]]) -> Callable[[Forward], list[Any]]:
    """If the call was in float16."""

    def widened(f: Forward) -> list[Any]:
        return rule(Forward(f.node, *([None if each is None else wide(each) for each in arrays] for arrays in f[1:])))

    return widened


@gradient_of(ops.INV)
@_in_float32
def _inv(f: Forward) -> list[Any]:
    return [-(_h(f.y) @ f.dy @ _h(f.y))]


def _as_columns(f: Forward) -> tuple[Array, Array]:
    """x and its gradient, of a system whose b may be one vector."""
    return (f.y[..., None], f.dy[..., None]) if f.inputs[1].ndim == 1 else (f.y, f.dy)


def _like_b(f: Forward, db: Array, x: Array) -> Array:
    """A system that failed for its b has a good a, which must not hide that."""
    db = np.where(np.isnan(x), x, db)
    return db[..., 0] if f.inputs[1].ndim == 1 else db


@gradient_of(ops.SOLVE)
@_in_float32
def _solve(f: Forward) -> list[Any]:
    x, dx = _as_columns(f)
    db = apply(ops.SOLVE, (_h(f.inputs[0]), dx), _QUIETLY)
    return [-(db @ _h(x)), _like_b(f, db, x)]


@gradient_of(ops.SOLVE_TRIANGULAR)
@_in_float32
def _solve_triangular(f: Forward) -> list[Any]:
    (x, dx), a, (trans, lower, unit, *_) = _as_columns(f), f.inputs[0], f.settings
    trans = "NTC"[trans] if isinstance(trans, int) else trans
    db = _solved(a.conj() if trans == "T" else a, dx, "C" if trans == "N" else "N", lower=lower, unit_diagonal=unit)
    da = -(db @ _h(x))
    da = da if trans == "N" else da.mT if trans == "T" else _h(da)
    return [np.tril(da, -unit) if lower else np.triu(da, unit), _like_b(f, db, x)]


@gradient_of(ops.CHOLESKY)
@_in_float32
def _cholesky(f: Forward) -> list[Any]:
    """Murray (2016), "Differentiation of the Cholesky decomposition"."""
    factor, change = (_h(each) if f.settings.upper else each for each in (f.y, f.dy))
    inner = np.tril(_h(factor) @ np.tril(change))
    inner = (inner + _h(np.tril(inner, -1))) / 2
    return [_hermitian_part(_solved(factor, _h(_solved(factor, inner, "C", lower=True)), "C", lower=True))]


@gradient_of(ops.SLOGDET)
@_in_float32
def _slogdet(f: Forward) -> list[Any]:
    (sign, _), (dsign, dlog) = f.results, f.cotangents
    weight = 0 * sign if dlog is None else dlog
    if dsign is not None and sign.dtype.kind == "c":
        weight = weight + 1j * (dsign * sign.conj()).imag
    return [weight[..., None, None] * _h(apply(ops.INV, f.inputs, _QUIETLY))]


def _or_zeros(cotangent: Array, result: Array) -> Array:
    return 0 * result if cotangent is None else cotangent


def _tall_qr(q: Array, r: Array, dq: Array, dr: Array) -> Array:
    """Seeger and others (2017), "Auto-differentiating linear algebra"."""
    inner = np.triu(dr) @ _h(r) - _h(q) @ dq
    inner = np.where(_on_diagonal(q, r.shape[-1]), inner.real, np.triu(inner) + _h(np.triu(inner)))
    return _h(_solved(r, _h(dq + q @ inner), lower=False))


@gradient_of(ops.QR)
@_in_float32
def _qr(f: Forward) -> list[Any]:
    (a,), mode = f.inputs, f.settings.mode
    rows, columns = a.shape[-2:]
    if mode == "raw" or (mode == "complete" and rows > columns):
        raise refusal(f"qr has no gradient with mode={mode!r} here, since that does not settle Q; use mode='reduced'")
    q, r = apply(ops.QR, [a], ops.QrSettings("reduced", "nan")) if mode == "r" else f.results
    dq, dr = map(_or_zeros, (None, f.dy) if mode == "r" else f.cotangents, (q, r))
    if rows >= columns:
        return [_tall_qr(q, r, dq, dr)]
    square = _tall_qr(q, r[..., :rows], dq + a[..., rows:] @ _h(dr[..., rows:]), dr[..., :rows])
    return [np.concatenate([square, q @ dr[..., rows:]], -1)]


def _over_gaps(x: Array, values: Array) -> Array:
    """x[i, j] / (values[j] - values[i]), with zeros on the diagonal."""
    on_diagonal = _on_diagonal(x, x.shape[-1])
    return np.where(on_diagonal, 0, x / np.where(on_diagonal, 1, values[..., None, :] - values[..., None]))


@gradient_of(ops.EIGH, ops.EIGVALSH)
@_in_float32
def _eigh(f: Forward) -> list[Any]:
    values, vectors = (
        f.results if f.node.op is ops.EIGH else apply(ops.EIGH, f.inputs, f.settings._replace(on_error="nan"))
    )
    dvalues, dvectors = (*f.cotangents, None)[:2]
    left = vectors * _or_zeros(dvalues, values)[..., None, :]
    if dvectors is not None:
        turn = _h(vectors) @ dvectors
        left = left + vectors @ _over_gaps((turn - _h(turn)) / 2, values)
    return [left @ _h(vectors)]


@gradient_of(ops.SVD)
@_in_float32
def _svd(f: Forward) -> list[Any]:
    """Townsend (2016), "Differentiating the singular value decomposition". Further vectors pass nothing back."""
    if f.settings.compute_uv:
        (u, s, vh), (du, ds, dvh) = f.results, f.cotangents
    else:
        thin = f.settings._replace(compute_uv=True, full_matrices=False, on_error="nan")
        (u, s, vh), (du, ds, dvh) = apply(ops.SVD, f.inputs, thin), (None, f.dy, None)
    k, across = s.shape[-1], s[..., None, :]
    u, v = u[..., :k], _h(vh)[..., :k]
    da = u * _or_zeros(ds, s)[..., None, :] @ _h(v)
    if du is not None or dvh is not None:
        du, dv = (
            _or_zeros(None if du is None else du[..., :k], u),
            _or_zeros(None if dvh is None else _h(dvh)[..., :k], v),
        )
        left, right = _h(u) @ du, _h(v) @ dv
        inner = _over_gaps((left - _h(left)) * across + s[..., None] * (right - _h(right)), s * s)
        if u.dtype.kind == "c":
            inner = np.where(_on_diagonal(u, k), 1j * left.imag / across, inner)
        da = da + u @ inner @ _h(v)
        if u.shape[-2] > k:
            da = da + (du - u @ left) / across @ _h(v)
        if v.shape[-2] > k:
            da = da + u @ _h((dv - v @ right) / across)
    return [_hermitian_part(da) if f.settings.hermitian else da]
