"""Rounding error where it is hardest: long sums, extreme values and Winograd's weak spots."""

import numpy as np
import pytest
from support import FORMS, assert_close, check_every_kernel, expected_of, random
from support.hard_values import check_activation, check_variance_of_a_large_mean
from support.op_table import ACTIVATIONS

import numkern as nk
from numkern.kernels.conv.cpu import gemm
from numkern.kernels.conv.cpu.subnormals import flushed

X, W = random((2, 64, 28, 30)), random((80, 64, 3, 3), seed=1) / 24


def winograd(*args, **kwargs):
    assert nk.explain(nk.conv, *args, **kwargs).steps[0].kernel == "winograd"
    return nk.conv(*args, **kwargs)


@pytest.mark.parametrize("spike", [1e5, 1e30, 3e38])
@pytest.mark.parametrize("where", [(1, 5, 13, 6), (0, 63, 27, 29), (0, 0, 3, 4)])
def test_winograd_keeps_a_spike_from_its_neighbours(spike, where):
    x = X.copy()
    x[where] = spike
    np.testing.assert_allclose(winograd(x, W, padding=1), expected_of("conv", x, W, padding=1), rtol=1e-5, atol=1e-4)


def test_winograd_keeps_a_faint_region_accurate():
    x = X.copy()
    x[:, :, 9:14, 9:14] *= 1e-6
    assert_close(1e6 * winograd(x, W)[:, :, 9:12, 9:12], 1e6 * expected_of("conv", x, W)[:, :, 9:12, 9:12])


def test_winograd_guards_across_depth():
    x, w = random((1, 32, 6, 16, 16)), random((32, 32, 3, 3, 3), seed=1) / 30
    x[0, :, 2] = 0
    x[0, 3, 2, 7, 7] = 1e6
    np.testing.assert_allclose(winograd(x, w), expected_of("conv", x, w), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_winograd_redoes_non_finite_work_once(bad):
    w, out = W.copy(), random((2, 80, 26, 28), seed=2)
    w[70, 3, 1, 1] = bad
    expected = expected_of("conv", X, w, beta=1, out=out)
    assert_close(winograd(X, w, beta=1, out=out), expected)


def test_winograd_does_not_overflow_where_the_sum_does_not():
    x = np.sign(X) * np.float32(2e38)
    assert_close(winograd(x, W * 1e-3), expected_of("conv", x, W * 1e-3))


def test_whole_numbers_stay_exact_in_float64():
    x, w = random(X.shape, "int16"), random(W.shape, "int16")
    np.testing.assert_array_equal(nk.conv(x, w), expected_of("conv", x, w))


def test_long_sums_of_one_sign():
    tenths = np.full(3_000_000, 0.1, np.float32)
    check_every_kernel("global_pool", tenths.reshape(1, 1, -1))
    check_every_kernel("global_pool", tenths.reshape(1, -1, 3), layout="NWC", mode="sum")
    check_every_kernel("log_softmax", np.append(tenths, np.float32(1)))
    assert_close(nk.gemm(tenths, tenths), expected_of("gemm", tenths, tenths))
    check_every_kernel("conv", abs(random((1, 256, 9, 9))), abs(random((16, 256, 7, 7))))


@pytest.mark.parametrize("op", ACTIVATIONS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_activations_are_accurate_at_every_magnitude(op, dtype):
    check_activation(op, dtype, getattr(nk, op))


@pytest.mark.parametrize("axis", [0, 1])
def test_softmax_of_masked_and_huge_logits(axis):
    x = np.full((3, 5000), -np.inf, np.float32)
    x[0, [4097, 4999]], x[2, [0, 2600]] = 3e38, (-500, -700)
    for op in ("softmax", "log_softmax"):
        check_every_kernel(op, x if axis else x.T.copy(), axis)


def test_every_float16_is_read_and_rounded_as_numpy_does():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    others = np.random.default_rng(0).permutation(halves)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(nk.add(halves, np.zeros(1, np.float32)), halves.astype(np.float32))
        for b in (others, halves / np.float16(2048), -halves[::-1]):
            np.testing.assert_array_equal(nk.add(halves, b), halves + b)


@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
def test_float16_products_finish_in_place(orders):
    a, b = random((131, 900), "f2").copy(orders[0]), random((900, 77), "f2", 1).copy(orders[1])
    out = random((131, 77), "f2", 2).copy(orders[0])
    check_every_kernel("gemm", a, b, b[0], activation="gelu", alpha=0.1, beta=-2, out=out)


def test_float16_is_summed_in_float32():
    ones = np.ones((1, 6000, 1), np.float16)
    assert nk.conv(ones, ones).item() == nk.gemm(ones[0].T, ones[0]).item() == 6000


def test_winograd_weight_gradient_is_redone_when_its_sums_cancel():
    x, dy = X.copy(), random((2, 80, 26, 28), seed=2)
    x[1, :, 13, 6], dy[1, :, 11:14, 4:7] = 1e7, 0
    assert nk.explain(nk.conv_grad_weight, dy, x, W.shape).steps[0].kernel == "winograd"
    check_every_kernel("conv_grad_weight", dy, x, W.shape, beta=1, out=W.copy())


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_variance_survives_a_large_mean(layout):
    check_variance_of_a_large_mean(layout, lambda *args: nk.batch_norm_train(*args, layout=layout)[:3])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_lrn_at_every_magnitude(dtype):
    x = (random((1, 3, 400), dtype) * 10 ** np.linspace(-17, 17, 400)).astype(dtype)
    settings = {"alpha": 1, "beta": 0.75, "k": 0}
    np.testing.assert_allclose(nk.lrn(x, **settings), expected_of("lrn", x, **settings), rtol=200 * np.finfo(dtype).eps)


SOBEL = np.float32([[1, 0, -1], [2, 0, -2], [1, 0, -1]])


@pytest.mark.parametrize("side", [7, 30, 33])
@pytest.mark.parametrize("level", [30, 290, 5000])
def test_winograd_leaves_edges_on_a_high_level_to_the_plain_kernel(level, side):
    x, w = np.round(64 * random((2, 32, side, side))) / 32 + np.float32(level), np.tile(SOBEL, (32, 32, 1, 1))
    with nk.options(require="winograd"):
        assert_close(nk.conv(x, w), expected_of("conv", x, w))


def test_winograd_keeps_ordinary_data_to_itself(monkeypatch):
    monkeypatch.setattr(gemm, "prepare", None)
    for x in (X, abs(X), np.maximum(X, 0), X + 100):
        assert_close(winograd(x + 0, W, padding=1, alpha=3), expected_of("conv", x, W, padding=1, alpha=3))


WEIGHTED = {
    "gemm": lambda x, w: nk.conv(x, w, stride=3),
    "winograd": lambda x, w: nk.conv(x, w),
    "depthwise": lambda x, w: nk.conv(x, w[:, :1], groups=64),
    "transpose": lambda x, w: nk.conv_transpose(x, w.swapaxes(0, 1), stride=2),
    "gradient": lambda x, w: nk.conv_grad_input(x, w.swapaxes(0, 1), x.shape, padding=1),
    "linear": lambda x, w: nk.linear(x[0].T, w[:, :, 0, 0]).T[None],
}


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("form", ["c_order", "fortran", "swapped", "reversed"])
@pytest.mark.parametrize("f", WEIGHTED.values(), ids=WEIGHTED)
def test_subnormal_weights_are_flushed_beside_large_ones_only(f, form, freeze):
    """Inputs of 1e30 make them show."""
    x, w = abs(X) * np.float32(1e30), FORMS[form](np.full((64, 64, 3, 3), 1e-40, np.float32))

    def result():
        return (nk.fuse(lambda x: f(x, w), freeze=True) if freeze else lambda x: f(x, w))(x)

    assert_close(result(), f(x.astype(float), w.astype(float)), 1e-3)
    w[:32] = 1e-3
    before, y = w.copy(), result()
    assert_close(y, f(x.astype(float), w.astype(float)))
    assert not y[:, 32:].any() and np.array_equal(w, before)


@pytest.mark.parametrize("dtype", ["f", "d", ">f"])
@pytest.mark.parametrize("others", [(1, 2), (-1, -2), (1, -1), (1, -0.0), (-1, 0)])
@pytest.mark.parametrize("sign", [1, -1])
def test_one_subnormal_weight_is_found_among_any_signs(dtype, others, sign):
    w = np.array([*others, sign * np.finfo(dtype).tiny], dtype)
    assert flushed(w) is w
    w[-1] /= 2
    assert flushed(w).tolist() == [*others, 0]


def test_folding_batch_norm_leaves_no_subnormal_weights():
    scale, zeros = np.where(np.arange(80) % 2, 1, 2e-38).astype(np.float32), np.zeros(80, np.float32)
    f = nk.fuse(lambda x: nk.batch_norm(nk.conv(x, W), scale, scale / 9, zeros, zeros + 1), freeze=True)
    y = f(X * np.float32(1e30))
    assert y[:, 1::2].all() and not y[:, ::2].any()


def test_a_matrix_product_keeps_its_subnormal_values():
    b = np.where(np.eye(300), 1, 1e-40).astype(np.float32)
    np.testing.assert_array_equal(nk.gemm(np.eye(300, dtype=np.float32), b), b)


def test_a_softmax_of_millions_of_equal_terms():
    x = np.zeros((2_000_000, 2), "f")
    x[0] = 2.3
    for logits in (x, x.reshape(-1)):
        assert_close(nk.softmax(logits, 0), expected_of("softmax", logits, 0))


@pytest.mark.parametrize("value", [0.1, np.inf])
def test_a_mean_of_millions_of_equal_terms(value):
    x = np.broadcast_to(np.full((2**13, 2), value, "f"), (2**12, 2**13, 2))
    np.testing.assert_allclose(nk.global_pool(x, layout="HWC"), value, rtol=1e-5)
