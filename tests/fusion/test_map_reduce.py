"""Reductions that join the pointwise functions around them."""

import numpy as np
import pytest
from support import FORMS, arrays_in, assert_close, check_fused, check_gradients, ops_of, random
from support.primitives import DOMAINS, MAP_REDUCES, layer_norm, layer_norm_by_var

import numkern as nk

each_domain = pytest.mark.parametrize("shape, axes", DOMAINS, ids=str)
each_function = pytest.mark.parametrize("f", MAP_REDUCES.values(), ids=MAP_REDUCES)
each_norm = pytest.mark.parametrize("norm", [layer_norm, layer_norm_by_var])


@pytest.fixture(autouse=True)
def as_written():
    """Softmax and layer norm would otherwise be recognised, and go to their own kernels."""
    with nk.options(exclude="layers"):
        yield


def check(f, x, y, axes, tolerance=None):
    fused = nk.fuse(lambda x, y: f(x, y, axes))
    with np.errstate(all="ignore"):
        expected = f(x.astype(np.longdouble), y.astype(np.longdouble), axes)
    assert_close(tuple(arrays_in(fused(x, y))), tuple(arrays_in(expected)), tolerance)
    return fused


@each_function
@each_domain
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_one_step_that_repeats_on_any_threads(f, shape, axes, dtype):
    x, y = random(shape, dtype) + 1, random(shape[-1], dtype, 1) + 2
    fused = check(f, x, y, axes)
    assert [(step.op, step.kernel) for step in nk.explain(fused, x, y).steps] == [("map_reduce", "simd")]
    with nk.options(threads=1):
        alone = fused(x, y)
    with nk.options(threads=5):
        np.testing.assert_equal(fused(x, y), alone)
    with nk.options(require="reference"):  # NumPy adds down a column one value at a time
        check(f, x, y, axes, 1e-12 if dtype == "float64" else None)


@each_function
@each_domain
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.sampled(3)
def test_any_memory_in_float32(f, shape, axes, form):
    check(f, form(random(shape) + 1), form(random(shape[-1], seed=1) + 2), axes)


@each_domain
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_reaches_its_row_alone(shape, axes, value):
    x = random(shape)
    x.flat[x.size // 3] = value
    check(lambda x, y, axes: ((x * y).sum(axes), (x + 1).max(axes), x - x.min(axes, keepdims=True)), x, x, axes)


@pytest.mark.parametrize("shape, axis", [((40, 1 << 18), 1), ((1 << 18, 40), 0), ((1 << 24,), 0), ((20_000, 4200), 0)])
def test_long_sums_stay_accurate(shape, axis):
    tenths = np.broadcast_to(np.full(shape[-1], 0.1, np.float32), shape)
    np.testing.assert_allclose(nk.fuse(lambda x: (x * 3).mean(axis))(tenths), 0.3, 2e-6)


def test_float16_is_summed_in_float32():
    x = np.full((3, 70_000), 30, np.float16)
    assert (nk.fuse(lambda x: (x * 2).mean(1) - x.var(1))(x) == 60).all()


@each_norm
@pytest.mark.parametrize("shape", [(7, 50), (2, 3, 50)])
def test_layer_norm_in_numpy_is_one_step_and_three_with_its_gradient(norm, shape):
    args, w = (random(shape, "float64"), *random((2, 50), "float64", 1)), random(shape, "float64", 2)
    assert ops_of(check_fused(norm, *args)) == ["map_reduce"]
    for loss in (lambda y: (y * w).sum(), lambda y: np.mean(y**2), np.sum):
        step = nk.value_and_grad(lambda *args, loss=loss: loss(norm(*args)), (0, 1, 2))
        assert len(nk.explain(step, *args).steps) <= 3
    both = nk.fuse(lambda w, *args: (found := nk.vjp(norm, *args))[:1] + found[1](w))
    assert len(nk.explain(both, w, *args).steps) == 2
    assert_close(both(w, *args)[1:], nk.vjp(nk.layer_norm, *args)[1](w))
    check_gradients(norm, *args)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x - x.mean(1),  # a row's mean goes to a column
        lambda x: (x - x.mean(1, keepdims=True).T).sum(1),
        lambda x: x.sum(1) * x.sum(0) + (x * x).sum(1)[:, None],
        lambda x: (x @ (x / x.sum(1, keepdims=True)) * x).sum(1),  # the product must lie between two steps
        lambda x: ((a := x - x.mean(0)) * (b := x - x.mean(1)[:, None])).sum(0) + (a * b).sum(1),
        lambda x: (x[:, :1] * x[:1]).sum(1) + (x[0] + 1).sum(),
        lambda x: (x.astype("float64").sum(1, keepdims=True) + x, (x > 0).sum(1), (x * 1j).mean(1) + 1),
        lambda x: (x[:, :0] * 2).sum(1) + x[:0].sum(),
    ],
)
def test_what_only_looks_like_a_row(f):
    check_fused(f, random((17, 17)) + 2)


@pytest.mark.parametrize("name", ["max", "min", "var", "std"])
@pytest.mark.parametrize("dtype", ["float64", "float16", "int8", "bool", "complex64"])
def test_reductions_follow_numpy(name, dtype):
    for options in ({}, {"axis": 1, "keepdims": True}, {"axis": (0, 2)}, {"axis": 0, "ddof": 1})[
        : 3 + (name[0] != "m")
    ]:
        check_fused(lambda x, options=options: getattr(np, name)(x, **options), random((4, 5, 6), dtype))
        if dtype == "float64":
            check_gradients(lambda x, options=options: getattr(x, name)(**options), random((4, 5, 6), dtype))


def test_ties_share_an_extremes_gradient():
    assert nk.value_and_grad(np.max)(np.array([1.0, 3, 3, 2]))[1].tolist() == [0, 0.5, 0.5, 0]


def test_an_extreme_of_nothing_is_refused():
    with pytest.raises(ValueError, match=r"max of an array of shape \(3, 0\)"):
        nk.fuse(lambda x: x.max(1))(np.ones((3, 0)))


def test_a_variance_is_taken_about_the_mean():
    x = random((5, 999)) + np.float32(1e4)
    assert_close(nk.fuse(lambda x: x.var(1))(x), x.astype("float64").var(1))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_constant_data_gives_std_a_gradient_of_zero(dtype):
    total, dx = nk.value_and_grad(lambda x: x.std(1, ddof=1).sum())(np.array([[3, 3, 3], [0, 2, 4]], dtype))
    assert total == 2 and dx.tolist() == [[0, 0, 0], [-0.5, 0, 0.5]]


@pytest.mark.parametrize(
    "f, named",
    [
        (lambda x: x.sum(where=x > 0), "where"),
        (lambda x: np.mean(x, where=x > 0), "where"),
        (lambda x: np.var(x, correction=1), "correction"),
        (lambda x: x.std(mean=0), "mean"),
        (lambda x: x.max(initial=9), "initial"),
        (lambda x: x.take([1], out=None), "out"),
        (lambda x: x.astype("f", order="F"), "order"),
        (lambda x: np.concatenate([x, x], casting="no"), "casting"),
        (lambda x: divmod(x, 2), "divmod"),
    ],
)
def test_an_argument_that_cannot_be_traced_is_named_with_its_line(f, named):
    with pytest.raises(TypeError, match=rf"test_map_reduce.py:\d+: .*{named}"):
        nk.fuse(f)(np.ones(3))
