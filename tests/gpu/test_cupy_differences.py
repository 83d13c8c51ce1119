"""Where CuPy differs from NumPy, results on a GPU are still those of the CPU."""

import functools

import numpy as np
import pytest
from emulator import forget_plans
from emulator.solvers import is_singular
from support import accepting_kernels, integers, only, random
from support.gpu import check_on_gpu, on_reference, to_device, to_host

import numkern as nk
from numkern.dispatch.fused.indexing import SCATTER_ADD, ScatterSettings
from numkern.fusion.gradients.rules import apply
from numkern.kernels.core.conversions import converted

TINY = np.array([1e-45, -1e-45, 3e-42, -1.1e-38, 1.17549421e-38, 0, -0.0, 1.17549435e-38, 2, -np.inf], "f")
NANS = np.array([1, np.nan, -np.nan, -np.inf, np.nan, np.inf], "f")


def test_the_assumptions_about_cupy_hold(cp):
    """On a card, this checks the stand-in. If CuPy changes, it tells which detour can go."""
    assert cp.pad(cp.arange(3), (1, 4), "wrap").get().tolist()[-2:] == [2, 2]
    assert not (cp.asarray(TINY[:5]) != 0).any() and not cp.asarray(TINY[:5]).astype("d").any()
    assert cp.matmul(*[cp.full((1, 1), 16, "u1")] * 2, dtype="f").get() == 0
    assert cp.argsort(cp.asarray(NANS)).get()[0] == 2 and cp.argsort(cp.asarray(NANS[None])).get()[0, -1] == 4
    with pytest.raises(TypeError, match="only supports"):
        cp.add.at(cp.zeros(2, "i2"), cp.arange(2), cp.ones(2, "i2"))


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_every_nan_sorts_last(cp, dtype):
    x = NANS.astype(dtype)
    values, order = to_host(cp, nk.fuse(lambda x: (np.sort(x), np.argsort(x)))(cp.asarray(x)))
    np.testing.assert_equal((values, order), (np.sort(x), np.argsort(x, kind="stable")))


@pytest.mark.parametrize("dtype", ["?", "i1", "u1", "i2", "u2", "u4", "i8"])
def test_a_scatter_adds_integers_of_any_width(cp, dtype):
    x, places, expected = (np.arange(9) * 7000).astype(dtype), np.arange(9) % 2, np.zeros(3, dtype)
    np.add.at(expected, places, x)
    scatter = nk.fuse(lambda *arrays: apply(SCATTER_ADD, arrays, ScatterSettings(0, 3)))
    np.testing.assert_array_equal(scatter(cp.asarray(x), cp.asarray(places)).get(), expected, strict=True)


@pytest.mark.parametrize("name, dtype", integers.CASES)
@pytest.mark.sampled(2)
def test_integers_keep_their_digits(cp, name, dtype):
    f, x, expected = integers.case_of(name, dtype)
    for each in (f, nk.fuse(f)):
        np.testing.assert_array_equal(each(cp.asarray(x)).get(), expected, strict=True)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric", "wrap"])
@pytest.mark.parametrize("size", [1, 2, 3])
def test_padding_that_is_uneven_and_wider_than_the_axis(cp, mode, size):
    x = random((2, size))
    for widths in [((0, 0), (1, 4)), ((5, 2), (7, 0)), ((1, 1), (2, 11))]:
        padded = functools.partial(np.pad, pad_width=widths, mode=mode)
        np.testing.assert_equal(nk.fuse(padded)(cp.asarray(x)).get(), padded(x))


@pytest.mark.parametrize("mode", ["reflect", "symmetric", "replicate", "circular"])
def test_convolutions_with_such_padding(cp, mode):
    x, w, options = random((1, 2, 3, 3)), random((2, 2, 2, 2)), {"padding": ((1, 4), (7, 2)), "padding_mode": mode}
    dy = check_on_gpu(cp, "conv", x, w, **options).get()
    check_on_gpu(cp, "conv_grad_weight", dy, x, w.shape, **options)


@pytest.mark.parametrize("a, b", [("u1", "u1"), ("i1", "u1"), ("?", "?"), ("u1", "f2")])
def test_products_of_narrow_types_do_not_overflow(cp, a, b):
    check_on_gpu(cp, "gemm", np.full((3, 5), 100, a), np.full((5, 4), 100, b))
    o, indices = np.zeros((1, 1, 4), "f"), np.zeros((1, 1), int)
    check_on_gpu(cp, "block_gemv", o, np.full((1, 1, 5, 4), 100, b), np.full((1, 1, 5), 100, a), indices, indices)


def test_a_float16_product_is_scaled_before_it_is_rounded(cp):
    a = np.full((4, 64), 100, "f2")
    check_on_gpu(cp, "gemm", a, a.T, alpha=1 / 64)


def test_on_a_card_without_tensor_cores_too(emulated, monkeypatch):
    monkeypatch.setattr(emulated.state, "capability", "75")
    forget_plans(monkeypatch)
    a = emulated.asarray(np.full((4, 64), 100, "f2"))
    assert (nk.gemm(a, a.T, alpha=1 / 64).get() == 10_000).all()


def with_equal_rows(n, dtype):
    """LU meets an exact zero in this matrix, and rounding hides it in the transpose."""
    for seed in range(100):
        a = random((n, n), seed=seed).astype(dtype)
        a[0] = a[1] = np.concatenate([[16, 21], a[0, 2:]])  # the first pivots. Only 16 has an exact reciprocal
        if is_singular(a) and not is_singular(a.T):
            return a
    raise AssertionError("no such matrix was found")


@pytest.mark.parametrize("op", ["solve", "inv"])
@pytest.mark.parametrize("n, dtype", [(40, "f4"), (40, "f8"), (5, "c16")])
@pytest.mark.parametrize("order", "CF")
def test_a_matrix_is_singular_as_it_is_on_the_cpu(emulated, op, n, dtype, order):
    a, function = np.asarray(with_equal_rows(n, dtype), order=order), getattr(nk.linalg, op)
    rest = [emulated.asarray(np.ones((n, 2), dtype))] * (op == "solve")
    for stack in (a, np.stack([np.eye(n, dtype=dtype), a])):
        with pytest.raises(np.linalg.LinAlgError, match="singular"):
            function(emulated.asarray(stack), *rest)
    fine, failed = function(emulated.asarray(stack), *rest, on_error="nan").get()
    assert np.isfinite(fine).all() and np.isnan(failed).all()


def test_a_solver_that_breaks_down_on_the_transpose_is_noticed(emulated):
    stack = emulated.asarray(np.stack([np.eye(257), with_equal_rows(257, "f8").T]))
    with pytest.raises(np.linalg.LinAlgError, match="singular"):
        nk.linalg.solve(stack, emulated.asarray(np.ones((257, 1))))


def same_bits(ours, theirs):
    assert ours.dtype == theirs.dtype and ours.tobytes() == theirs.tobytes(), (ours, theirs)


@pytest.mark.parametrize("source", "fdFD")
@pytest.mark.parametrize("target", "?fdFD")
@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
def test_conversions_keep_subnormals(cp, source, target):
    halfway = np.array([0.5, 0.500001, 1.5, -2.5, 2**23 - 0.5, -0.25]) * 2.0**-149
    x = np.concatenate([TINY, halfway]).astype(source)
    if x.dtype.kind == "c":
        x.imag = x.real[::-1]
    for view in (lambda x: x, lambda x: x[2, ...], lambda x: x.reshape(4, 4).T[::-1]):
        same_bits(converted(view(cp.asarray(x)), np.dtype(target)).get(), view(x).astype(target))


EXACT = {
    "positive": lambda x: x > 0,
    "equal": lambda x: x == x[::-1] * 0,
    "below_a_subnormal": lambda x: x < np.float32(2e-42),
    "to_bool": lambda x: x.astype(bool),
    "widened": lambda x: x.astype("d"),
    "there_and_back": lambda x: (x.astype("d") * 2).astype("f"),
    "mixed": lambda x: x + np.zeros((), "d"),
    "selected": lambda x: np.where(x, np.sin(x * 0) + 1, x),
    "logic": lambda x: np.logical_not(x),
    "neighbour": lambda x: np.nextafter(x, -x[::-1]),
    "floor": lambda x: np.floor(x),
    "relu": nk.relu,
    "relu6": nk.relu6,
    "joined": lambda x: np.concatenate([x, x.astype("d")]),
    "relu_gradient": lambda x: nk.vjp(nk.relu, x)[1](np.ones_like(x))[0],
    "largest": lambda x: nk.pool(x.reshape(1, 1, -1), (2,)),
    "smallest": lambda x: nk.pool(x.reshape(1, 1, -1), (2,), mode="min"),
    "winner": lambda x: nk.vjp(lambda x: nk.pool(x.reshape(1, 1, -1), (2,)), x)[1](x[None, None, :5])[0],
}


@pytest.mark.parametrize("f", EXACT.values(), ids=EXACT)
@pytest.mark.parametrize("require", [(), "reference"])
def test_fused_comparisons_and_conversions_keep_subnormals(cp, f, require):
    with nk.options(require=require):
        result = nk.fuse(f)(cp.asarray(TINY[::-1].copy())).get()
    np.testing.assert_array_equal(result, on_reference(f, TINY[::-1].copy()), strict=True)


def test_inputs_of_mixed_dtypes_keep_subnormals(cp):
    x, large = TINY[:8].reshape(8, 1), np.full((1, 1), 2.0**140)
    for op, args in [("gemm", (x, large)), ("conv", (x[None, None], large[None, None])), ("concat", ([x, large], 0))]:
        given = to_device(cp, args)
        for name in accepting_kernels(op, *given):
            with only(op, name):
                np.testing.assert_equal(to_host(cp, getattr(nk, op)(*given)), on_reference(getattr(nk, op), *args))


def test_a_subnormal_pivot_is_not_zero(emulated):
    a = np.eye(40, dtype="f") * np.float32(1e-38)
    x = nk.linalg.solve_triangular(emulated.asarray(a), emulated.asarray(a[:, :1]))
    np.testing.assert_allclose(x.get(), np.eye(40, 1), rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_nor_is_it_in_a_determinant(cp, dtype):
    a = np.diag([1] * 32 + [-1e-40]).astype(dtype)
    np.testing.assert_allclose(to_host(cp, tuple(nk.linalg.slogdet(cp.asarray(a)))), np.linalg.slogdet(a), rtol=1e-6)


def test_a_function_that_cupy_lacks_is_named(cp):
    with pytest.raises(ValueError, match="CuPy has no spacing"):
        nk.fuse(lambda x: np.spacing(x))(cp.asarray(TINY))


def test_the_reference_lrn_does_not_wait(emulated):
    x, waits = emulated.asarray(random((1, 6, 2, 2))), emulated.state.waits
    with nk.options(require="reference"):
        nk.lrn(x, 3)
    assert emulated.state.waits == waits
