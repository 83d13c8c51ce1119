"""The kernels for shapes far from a network's: few rows, long strides and wide windows."""

import numpy as np
import pytest
from support import FORMS, accepting_kernels, assert_close, check_every_kernel, random

import numkern as nk

each_form = pytest.mark.parametrize("form", [FORMS[name] for name in ("c_order", "channels_last", "swapped")])


@pytest.mark.parametrize("rows, depth, columns", [(1, 1100, 203), (7, 37, 2500), (12, 130, 129), (3, 2100, 128)])
def test_few_rows_times_a_large_matrix(rows, depth, columns):
    a, b, out = random((2, rows, depth)), FORMS["cropped"](random((depth, columns), seed=1)), random((2, rows, columns))
    assert "stream" in accepting_kernels("gemm", a, b)
    check_every_kernel("gemm", a, b, b[0], alpha=0.5, beta=2, out=out, activation="relu")
    check_every_kernel("gemm", b.T, a[0].T.astype(np.float16))


@pytest.mark.parametrize("depth", [2, 8, 9, 17, 5000])
def test_stacks_of_dot_products(depth):
    a, b = random((3, 70, 1, depth)), random((70, depth, 1), seed=1)
    assert "dot" in accepting_kernels("gemm", a, b)
    check_every_kernel("gemm", a, b, a[..., :1])


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
@pytest.mark.parametrize("m, k, n", [(2, 2, 2), (1, 3, 5), (5, 4, 1), (9, 1, 3)])
def test_stacks_of_small_complex_products(m, k, n, dtype):
    a, b = random((77, m, k), dtype), random((77, k, n), "complex64", 1)
    assert nk.explain(nk.gemm, a, b).steps[0].kernel == "lanes"
    check_every_kernel("gemm", a, b)
    check_every_kernel("gemm", FORMS["fortran"](a), b.real)


@pytest.mark.parametrize("columns", [2, 3, 5])
def test_many_short_rows(columns):
    check_every_kernel("linear", random((1001, 3)), random((columns, 3), seed=1), random(columns, seed=2))


WINDOWS = [
    ((2, 9, 7, 7), {"window": (7, 7)}),
    ((2, 3, 4100), {"window": (100,)}),
    ((2, 3, 4100), {"window": (300,), "stride": 7, "padding": 130, "ceil_mode": True}),
    ((1, 1, 5000), {"window": (33,), "stride": 1, "padding": 16, "count_include_pad": False}),
    ((2, 10, 43, 70), {"window": (9, 17), "stride": 1, "padding": (4, 3)}),
    ((2, 10, 43, 70), {"window": (16, 16), "padding": 5, "ceil_mode": True}),
    ((1, 2, 12, 13, 30), {"window": (5, 5, 16), "stride": (1, 2, 1), "padding": 2}),
    ((2, 3, 20, 31), {"window": (1, 1), "stride": (2, 3)}),
]


@each_form
@pytest.mark.parametrize("mode", ["max", "min", "mean"])
@pytest.mark.parametrize("shape, settings", WINDOWS, ids=str)
@pytest.mark.sampled(3)
def test_wide_windows_and_their_gradients(shape, settings, mode, form):
    x = form(np.round(3 * random(shape)))  # with ties
    x.flat[x.size // 3], x.flat[x.size // 2] = np.nan, -np.inf
    y = check_every_kernel("pool", x, mode=mode, **settings)
    dy = random(y.shape, seed=1)
    check_every_kernel("pool_grad", dy, x, mode=mode, **settings)
    check_every_kernel("pool_grad", dy, x, mode=mode, ties="all", beta=2, out=form(random(shape)), **settings)


def test_a_running_mean_keeps_its_digits_after_a_huge_value():
    x = np.full((1, 1, 30_000), 0.1, np.float32)
    x[..., 0] = 1e20
    assert_close(nk.pool(x, (10_000,), stride=1, mode="mean")[..., 1:], np.full((1, 1, 20_000), 0.1))


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "int32", "uint32"])
@pytest.mark.parametrize("mode", ["max", "min"])
def test_pools_of_integers_keep_every_digit(mode, dtype):
    x = np.random.default_rng(0).integers(-(2**31), 2**31, (2, 3, 20, 21)).astype(dtype)
    assert nk.explain(nk.pool, x, 3, mode=mode).steps[0].kernel == "simd"
    for window in (3, 9):
        check_every_kernel("pool", x, window, mode=mode, stride=1, padding=1)


@each_form
@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize(
    "x, w, settings",
    [
        ((2, 5, 9), (5, 1, 70), {"stride": 32, "padding": 11}),
        ((2, 6, 9), (6, 20, 13), {"stride": 20, "groups": 2, "output_padding": 3}),
        ((2, 4, 3, 4), (4, 3, 7, 9), {"stride": (4, 5), "padding": (2, 1)}),
        ((5, 7, 1, 1), (7, 18, 4, 4), {}),
        ((5, 4, 1, 6), (4, 1, 11, 3), {"padding": 1, "groups": 4}),
    ],
    ids=str,
)
def test_transposes_with_many_phases(x, w, settings, flip, form):
    x, w, bias = form(random(x)), random(w, seed=1), random(w[1] * settings.get("groups", 1), seed=2)
    y = check_every_kernel("conv_transpose", x, w, bias, flip=flip, **settings)
    own = {name: value for name, value in settings.items() if name != "output_padding"}
    check_every_kernel("conv_grad_input", x, w, y.shape, flip=flip, alpha=3, beta=2, out=y, **own)
    fused = nk.fuse(lambda x, y: nk.tanh(nk.conv_transpose(x, w, bias, flip=flip, **settings) + y))
    assert_close(fused(x, y / 99), fused(x.astype(float), y / 99), terms=9)
    frozen = nk.fuse(lambda x: nk.conv_transpose(x, w, bias, flip=flip, **settings), freeze=True)
    for _ in range(3):
        assert_close(frozen(x), nk.conv_transpose(x.astype(float), w, bias, flip=flip, **settings))


@pytest.mark.parametrize("outputs", [1, 70, 700])
def test_a_filter_nearly_as_long_as_its_signal(outputs):
    x, w = random(90_000 + outputs - 1), random(90_000, seed=1)
    assert_close(nk.conv(x, w, layout="W"), np.correlate(x.astype(float), w), terms=300)


@pytest.mark.parametrize("layer, gates", [(nk.lstm, 4), (nk.gru, 3)])
def test_a_fading_gradient_goes_from_normal_numbers_to_zero(layer, gates):
    x, w, u = random((600, 1, 4)), random((1, 8 * gates, 4), seed=1) / 4, random((1, 8 * gates, 8), seed=2) / 8
    bias = np.zeros((1, 8 * gates), np.float32)
    dx = nk.value_and_grad(lambda x: layer(x, w, u, bias)[0][-1].sum())(x)[1]
    wide = nk.value_and_grad(lambda x: layer(x, w, u, bias)[0][-1].sum())(x.astype(float))[1]
    sizes = abs(wide).max((1, 2))
    assert (sizes < 1e-42).any() and not dx[sizes < 1e-42].any()
    assert (abs(dx - wide).max((1, 2)) < 1e-2 * sizes)[sizes > 1e-33].all()


@pytest.mark.parametrize("mode", ["max", "min"])
@pytest.mark.parametrize("window, stride", [((1, 20), 1), ((3, 17), 2), ((2, 40), (1, 7))], ids=str)
def test_a_sliding_extreme_goes_to_the_first_of_its_ties(window, stride, mode):
    x = np.round(random((1, 4, 5, 150)))
    x[0, 1], x[0, 2, :, 60:] = np.sort(x[0, 1]), -np.inf
    x[0, 3][x[0, 3] > 1] = np.nan
    settings = {"window": window, "stride": stride, "mode": mode, "padding": (0, 9)}
    check_every_kernel("pool_grad", random(nk.pool(x, **settings).shape, seed=1), x, **settings)


@each_form
@pytest.mark.parametrize("classes", [2, 15, 48, 49])
def test_softmax_of_many_short_rows(classes, form):
    x = form(9 * random((3, 70, classes)))
    x[0, 5, 0], x[1, 6, 1], x[2, 69, 0] = -np.inf, np.nan, 1e4
    check_every_kernel("softmax", x)
    check_every_kernel("log_softmax", x)
    check_every_kernel("cross_entropy", x[2], np.arange(70) % classes, reduction="none")
