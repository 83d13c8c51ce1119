"""The gradients of `linalg`, against PyTorch's."""

import numpy as np
import pytest
from support import assert_close, random
from support.autograd import check_against_pytorch

import numkern as nk

torch = pytest.importorskip("torch")


def h(x):
    return x.mT.conj()


def positive(x):
    return x @ h(x) + np.eye(x.shape[-1], dtype=x.dtype)


def through_vectors(values, *vectors):
    """What does not depend on their signs."""
    return values, *(abs(each) ** 2 for each in vectors)


def through_svd(u, s, vh):
    return *through_vectors(s, u[..., : s.shape[-1]], vh[..., : s.shape[-1], :]), u[..., :2] @ vh[..., :2, :]


SQUARE, TALL, WIDE = (3, 4, 4), (2, 5, 3), (2, 3, 5)
CALLS = {
    "inv": (lambda m, a: m.inv(a), positive, SQUARE),
    "solve": (lambda m, a, b: m.solve(a, b), positive, SQUARE, (2, 1, 4, 2)),
    "solve_vector": (lambda m, a, b: m.solve(a, b), positive, SQUARE, (4,)),
    "slogdet": (lambda m, a: tuple(m.slogdet(a)), np.array, SQUARE),
    "cholesky": (lambda m, a: m.cholesky(a + h(a)), positive, SQUARE),
    "cholesky_upper": (lambda m, a: m.cholesky(a + h(a), upper=True), positive, SQUARE),
    "large": (lambda m, a: m.cholesky(a + h(a)), positive, (40, 40)),
    "eigvalsh": (lambda m, a: m.eigvalsh(a), positive, SQUARE),
    "eigh": (lambda m, a: through_vectors(*m.eigh(a)), positive, SQUARE),
    **{f"qr{s}": (lambda m, a: tuple(m.qr(a)), np.array, s) for s in (SQUARE, TALL, WIDE)},
    **{
        f"svd{s}": (lambda m, a: through_svd(*m.svd(a, full_matrices=False)), np.array, s) for s in (SQUARE, TALL, WIDE)
    },
    "full_svd": (lambda m, a: through_svd(*m.svd(a)), np.array, TALL),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128"])
def test_gradients(name, dtype):
    call, prepare, *shapes = CALLS[name]
    a, *rest = (random(shape, dtype, i) for i, shape in enumerate(shapes))
    check_against_pytorch(
        lambda *x: call(nk.linalg, *x), lambda *x: call(torch.linalg, *x), prepare(a), *rest, looseness=100
    )


@pytest.mark.parametrize("trans", "NTC")
@pytest.mark.parametrize("lower, unit", [(False, False), (True, True)])
def test_triangular_systems(trans, lower, unit):
    def theirs(a, b):
        a = {"N": a, "T": a.mT, "C": h(a)}[trans]
        return torch.linalg.solve_triangular(a, b, upper=lower == (trans != "N"), unitriangular=unit)

    def ours(a, b):
        return nk.linalg.solve_triangular(a, b, trans=trans, lower=lower, unit_diagonal=unit)

    check_against_pytorch(ours, theirs, positive(random(SQUARE, "c16")), random((3, 4, 2), "c16"), looseness=100)


FAILING = {
    "cholesky": (lambda a, **k: nk.linalg.cholesky(a, **k), -1),
    "inv": (lambda a, **k: nk.linalg.inv(a, **k), 0),
    "solve": (lambda a, **k: nk.linalg.solve(a, np.ones(a.shape[-1]), **k), 0),
    "solve_triangular": (lambda a, **k: nk.linalg.solve_triangular(a, np.ones(a.shape[-1]), **k), 0),
    "eigh": (lambda a, **k: nk.linalg.eigh(a, **k)[1] ** 4, np.nan),
    "eigvalsh": (lambda a, **k: nk.linalg.eigvalsh(a, **k), np.nan),
    "svd": (lambda a, **k: nk.linalg.svd(a, compute_uv=False, **k), np.nan),
    "qr": (lambda a, **k: nk.linalg.qr(a, **k)[0], np.nan),
}


@pytest.mark.parametrize("name", FAILING)
@pytest.mark.parametrize("side", [4, 70])
def test_a_failing_matrix_spoils_only_its_own_gradient(name, side):
    (call, factor), a = FAILING[name], positive(random((5, side, side), "float64"))
    expected = nk.value_and_grad(lambda a: call(a).sum())(a)[1]
    a[2] *= factor
    gradient = nk.value_and_grad(lambda a: call(a, on_error="nan").sum())(a)[1]
    assert_close(np.delete(gradient, 2, 0), np.delete(expected, 2, 0), 1e-9)
    assert np.isnan(np.diagonal(gradient[2])).all()
