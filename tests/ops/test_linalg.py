"""Factorisations and solvers: their accuracy on hard matrices, their options, and matrices that fail."""

import tracemalloc

import numpy as np
import pytest
import scipy.linalg
from support import FORMS, assert_close, ops_of, random
from support.linalg_cases import (
    CALLS,
    OPS,
    SCALES,
    SQUARE,
    arguments,
    as_list,
    check_failures,
    check_result,
    hard_matrices,
)

import numkern as nk
from numkern.kernels.linalg import library

each_op = pytest.mark.parametrize("op", OPS)
each_call = pytest.mark.parametrize("op, options", CALLS, ids=str)
each_float = pytest.mark.parametrize("dtype", SCALES)
TAKE_OUT = ["cholesky", "inv", "solve", "solve_triangular", "eigvalsh"]


@pytest.fixture(params=["simd", "lapack"])
def kernel(request):
    with nk.options(require=request.param):
        yield request.param


def checked(op, *args, **options):
    before, result = [each.copy() for each in args], getattr(nk.linalg, op)(*args, **options)
    check_result(op, args, result, **options)
    np.testing.assert_equal(list(args), before)
    return as_list(result)


def kernel_of(op, *args):
    (step,) = nk.explain(getattr(nk.linalg, op), *args).steps
    assert step.op == op
    return step.kernel


@each_call
@pytest.mark.parametrize("dtype", ["float16", *SCALES])
def test_every_size(kernel, op, options, dtype):
    for stack, n in [((), 1), ((), 3), ((37,), 2), ((3, 7), 3), ((19,), 4), ((17,), 5), ((2, 1, 9), 9), ((18,), 33)]:
        assert {each.dtype.name for each in checked(op, *arguments(op, stack, n, dtype=dtype), **options)} == {dtype}


@pytest.mark.parametrize("op, options", [c for c in CALLS if c[0] not in SQUARE and "hermitian" not in c[1]], ids=str)
@each_float
def test_rectangular_matrices(kernel, op, options, dtype):
    for m, n in [(1, 5), (5, 1), (2, 3), (7, 4), (4, 13), (50, 3)]:
        checked(op, *arguments(op, (21,), m, n, dtype), **options)


@each_call
@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_matrices_go_to_lapack(op, options, dtype):
    args = arguments(op, (2, 3), 5, dtype=dtype)
    like = [args[0]] if op == "solve_triangular" else as_list(getattr(np.linalg, op)(*args, **options))
    assert [each.dtype for each in checked(op, *args, **options)] == [each.dtype for each in like]
    assert kernel_of(op, *args) == "lapack"


@each_op
def test_the_kernel_follows_the_size(op):
    sizes = [((), 3), ((1000,), 24), ((16,), 90), ((), 90), ((16,), 130), ((), 300)]
    assert [kernel_of(op, *arguments(op, *each)) for each in sizes] == ["simd"] * 3 + ["lapack"] * 3
    checked(op, *arguments(op, (), 300))


@pytest.mark.parametrize("op", ["qr", "svd", "eigh", "eigvalsh"])
@pytest.mark.parametrize("shape", [(2, 2), (3, 3), (6, 6), (24, 24), (9, 4), (3, 7)], ids=str)
@each_float
def test_hard_matrices_at_any_scale(op, shape, dtype):
    info, shape = np.finfo(dtype), (shape[0],) * 2 if op in SQUARE else shape
    stack = np.concatenate(list(hard_matrices(*shape, float(info.eps)).values()))
    stack = np.tril(stack) if op in SQUARE else stack
    stack /= np.maximum(abs(stack).max((1, 2), keepdims=True), 1e-300)
    for scale in (1, SCALES[dtype], 1 / SCALES[dtype], float(info.max) / 1e3, float(info.tiny) / float(info.eps)):
        checked(op, (stack * scale).astype(dtype))


@pytest.mark.parametrize("op", ["cholesky", "inv", "solve", "solve_triangular", "slogdet"])
@each_float
def test_solvers_at_any_scale_and_grading(op, dtype):
    for n in (2, 3, 6, 24):
        a, *b = arguments(op, (40,), n)
        grades = np.logspace(0, -3, n)
        for factor in (
            SCALES[dtype],
            1 / SCALES[dtype],
            grades * grades[:, None],
            (grades * grades[:, None])[::-1, ::-1],
        ):
            checked(op, *(each.astype(dtype) for each in (a * factor, *b)))


def test_small_values_survive_beside_large_ones():
    a = scipy.linalg.block_diag(1e150, [[2e-150, 1e-150], [1e-150, 2e-150]])
    np.testing.assert_allclose(nk.linalg.eigvalsh(a), [1e-150, 3e-150, 1e150], rtol=1e-15)
    np.testing.assert_allclose(nk.linalg.svd(a).S, [1e150, 3e-150, 1e-150], rtol=1e-15)
    np.testing.assert_allclose(nk.linalg.qr(a, "r"), np.linalg.qr(a, "r"), rtol=1e-15)
    np.testing.assert_allclose(nk.linalg.inv(a), np.linalg.inv(a), rtol=1e-15)


def test_pivots_are_the_largest(kernel):
    assert nk.linalg.solve([[1e-20, 1], [1, 1]], [1, 2]).tolist() == [1, 1]
    shuffles = np.eye(12)[np.argsort(random((50, 12)))]
    assert (nk.linalg.inv(shuffles) == shuffles.mT).all()
    np.testing.assert_equal(nk.linalg.slogdet(shuffles), np.linalg.slogdet(shuffles))


def test_a_singular_determinant_is_no_failure(kernel):
    signs, logarithms = nk.linalg.slogdet([np.zeros((3, 3)), [[3, 7, 1], [5, 1, 2], [3, 7, 1]], -np.eye(3)])
    assert signs.tolist() == [0, 0, -1] and logarithms.tolist() == [-np.inf, -np.inf, 0]
    assert [type(each) for each in nk.linalg.slogdet(np.eye(2))] == [np.float64] * 2


@each_call
@each_float
def test_a_failing_matrix_leaves_its_neighbours_alone(kernel, op, options, dtype):
    check_failures(getattr(nk.linalg, op), op, dtype, 4, **options)


@pytest.mark.parametrize("op", ["qr", "svd", "eigh"])
@each_float
def test_results_do_not_depend_on_the_neighbours(op, dtype):
    stack = np.concatenate(list(hard_matrices(7, 7, float(np.finfo(dtype).eps), count=3).values())).astype(dtype)
    order, function = np.argsort(random(len(stack))), getattr(nk.linalg, op)
    np.testing.assert_equal([each[order] for each in function(stack)], list(function(stack[order])))


def test_only_a_check_makes_nan_a_failure(kernel):
    a, b = [[2, 1], [np.nan, 1]], np.array([[np.nan, 3], [1, 1]])
    np.testing.assert_equal(nk.linalg.solve_triangular(a, b, check_finite=False), [[np.nan, 1], [1, 1]])
    with pytest.raises(nk.linalg.LinAlgError, match="the matrix or its b holds NaN"):
        nk.linalg.solve(np.eye(2), b)


@pytest.mark.parametrize("op", ["solve", "solve_triangular"])
def test_stacks_broadcast(kernel, op):
    for stack, b in [
        ((), (3,)),
        ((9,), (3,)),
        ((3,), (3, 3)),
        ((), (20, 3, 1)),
        ((5, 1), (7, 3, 6)),
        ((11, 2), (1, 1, 3, 2)),
    ]:
        a, b = arguments(op, stack, 3)[0], random(b, "f8")
        assert_close(getattr(nk.linalg, op)(a, b), np.linalg.solve(a if op == "solve" else np.triu(a), b), 1e-11)


def test_triangular_arguments_are_scipys(kernel):
    a, b = arguments("solve_triangular", (), 6)
    expected = scipy.linalg.solve_triangular(a, b, 2, True, True, False, False)
    assert_close(nk.linalg.solve_triangular(a, b, 2, True, True, True, False), expected)
    assert nk.linalg.solve_triangular(a, b, "C", True, True, out=b) is b
    assert_close(b, expected)


@each_call
@pytest.mark.parametrize(
    "stack, m, n", [((0,), 3, 3), ((2, 0), 3, 3), ((2,), 0, 0), ((), 0, 0), ((2,), 3, 0), ((), 0, 2)]
)
def test_empty_arrays(op, options, stack, m, n):
    checked(op, *arguments(op, stack, m, m if op in SQUARE or "hermitian" in options else n), **options)


@each_op
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_inputs_in_any_form(kernel, op, form):
    args, function = arguments(op, (2, 19), 5, dtype="f4"), getattr(nk.linalg, op)
    results = checked(op, *map(form, args))
    assert all(each.dtype == np.float32 and each.flags.owndata for each in results)
    np.testing.assert_equal(results, as_list(function(*args)))


@each_op
def test_integers_give_float64(kernel, op):
    a, *b = arguments(op, (9,), 4)
    assert checked(op, (a * 100).astype(">i2"), *(each > 0 for each in b))[0].dtype == np.float64


@pytest.mark.parametrize("op", TAKE_OUT)
@pytest.mark.parametrize("on_error", ["raise", "nan"])
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_out_in_any_form(kernel, op, on_error, form):
    args, function = arguments(op, (2, 19), 5, dtype="f4"), getattr(nk.linalg, op)
    out = form(np.zeros_like(function(*args)))
    around = None if out.base is None else out.base.copy()
    assert function(*args, out=out, on_error=on_error) is out
    np.testing.assert_equal(out, function(*args))
    out[...] = 0
    assert around is None or out.base.tobytes() == around.tobytes()


@pytest.mark.parametrize("op", ["cholesky", "inv"])
def test_a_failure_in_place_loses_nothing(kernel, op):
    (a,), function = arguments(op, (50,), 3), getattr(nk.linalg, op)
    a[44] = 0
    before = a.copy()
    with pytest.raises(np.linalg.LinAlgError, match="index 44"):
        function(a, out=a)
    np.testing.assert_equal(a, before)
    np.testing.assert_equal(function(a, out=a, on_error="nan"), function(before, on_error="nan"))


@each_op
def test_results_repeat_on_any_number_of_threads(op):
    args, function = arguments(op, (3001,), 3), getattr(nk.linalg, op)
    with nk.options(threads=5):
        results = checked(op, *args)
    with nk.options(threads=1):
        np.testing.assert_equal(as_list(function(*args)), results)


def test_lapack_takes_a_large_stack_in_parts(monkeypatch):
    monkeypatch.setattr(library, "_PART_VALUES", 10_000)
    (a,) = arguments("inv", (5, 4000), 4, dtype="c16")
    a[3, 17] = 0
    tracemalloc.start()
    x = nk.linalg.inv(a, on_error="nan")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.3 * a.nbytes and np.argwhere(np.isnan(x).any((2, 3))).tolist() == [[3, 17]]
    np.testing.assert_equal(x[4], np.linalg.inv(a[4]))


@each_call
def test_inside_a_fused_function(op, options):
    def f(a, *b):
        results = as_list(getattr(nk.linalg, op)((2 * a).transpose(1, 0, 2, 3), *b, **options))
        return [*results, *(each.T for each in results), results[-1] + 1]

    a, *b = arguments(op, (3, 3), 4)
    np.testing.assert_equal(nk.fuse(f)(a, *b), f(a, *b))
    assert op in ops_of(nk.explain(nk.fuse(f), a, *b))
    with pytest.raises(np.linalg.LinAlgError, match=r"\(0, 0\)"):
        nk.fuse(f)(a * np.nan, *b)
    if options.get("mode") == "raw":
        with pytest.raises(TypeError, match="qr has no gradient with mode='raw'"):
            nk.vjp(f, a, *b)


def test_a_registered_kernel_gives_results_and_verdicts(registry):
    @nk.register(nk.linalg.svd, priority=0)
    def numpy_svd(a, full_matrices, compute_uv):
        return np.linalg.svd(a, full_matrices, compute_uv)

    nk.register("inv", priority=0)(np.linalg.inv)
    a = random((2, 3, 3))
    assert kernel_of("svd", a) == "numpy_svd"
    checked("svd", a), checked("svd", a, compute_uv=False)
    with pytest.raises(np.linalg.LinAlgError, match="Singular matrix"):
        nk.linalg.inv(0 * a)
    assert np.isnan(nk.linalg.inv(0 * a, on_error="nan")).all()


def test_autotune_drops_no_kernel_for_a_failing_matrix():
    with nk.options(autotune=True):
        with pytest.raises(np.linalg.LinAlgError):
            nk.linalg.inv(np.zeros((5, 2, 2)))
        checked("inv", *arguments("inv", (5,), 2))


A = np.eye(3)


@pytest.mark.parametrize(
    "op, args, options, error, message",
    [
        ("inv", [A[0]], {}, np.linalg.LinAlgError, r"inv: a has shape \(3,\)"),
        ("qr", [1.0], {}, ValueError, r"a has shape \(\).*\(\.\.\., m, n\)"),
        ("eigh", [A[:2]], {}, np.linalg.LinAlgError, r"\(2, 3\).*square"),
        ("svd", [A[:2]], {"hermitian": True}, ValueError, "square"),
        ("svd", [A], {"compute_uv": "no"}, TypeError, "compute_uv is 'no'"),
        ("inv", [A.astype(object)], {}, TypeError, "a has dtype object"),
        ("inv", [np.ma.masked_array(A)], {}, TypeError, "masked"),
        ("inv", [A], {"on_error": "ignore"}, ValueError, "on_error is 'ignore'.*'nan'"),
        ("inv", [A], {"on_error": []}, TypeError, "on_error"),
        ("inv", [A], {"out": A[:2].copy()}, ValueError, r"out has shape \(2, 3\)"),
        ("cholesky", [A], {"out": A.astype("f4")}, TypeError, "out has dtype float32"),
        ("cholesky", [-A], {}, np.linalg.LinAlgError, "cholesky: the matrix is not positive definite$"),
        ("solve", [A, A[0, :2]], {}, ValueError, r"b has shape \(2,\).*\(3,\)"),
        ("solve", [A, 1.0], {}, ValueError, r"b has shape \(\)"),
        ("solve", [[A] * 5, np.ones((5, 3))], {}, ValueError, r"b\[\.\.\., None\]"),
        ("solve", [[A] * 5, [A] * 4], {}, ValueError, "broadcast"),
        ("solve_triangular", [A, A], {"trans": 3}, ValueError, "trans is 3"),
        ("qr", [A], {"mode": "full"}, ValueError, "mode is 'full'"),
        ("eigvalsh", [A], {"UPLO": "X"}, ValueError, "UPLO is 'X'"),
    ],
)
def test_refusals(op, args, options, error, message):
    with pytest.raises(error, match=message):
        getattr(nk.linalg, op)(*args, **options)
