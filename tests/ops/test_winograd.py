"""Each Toom-Cook scheme, with its gradients and its guard."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import FORMS, assert_close, expected_of, only, random

import numkern as nk
from numkern.kernels.conv.cpu import gemm, gemm_grad
from numkern.kernels.conv.cpu.winograd import toom_cook

LAYERS = [  # the input's sides, the taps and the settings
    *(((301,), (taps,), {}) for taps in (2, 3, 4, 5, 7, 11)),
    ((301,), (3,), {"dilation": 7}),
    ((301,), (11,), {"dilation": 5}),
    ((301,), (5,), {"stride": 2}),
    ((301,), (16,), {"stride": 3}),
    *(((23, 26), (taps, taps), {}) for taps in (2, 4, 5, 7)),
    ((23, 26), (7, 1), {}),
    ((23, 26), (3, 5), {}),
    ((23, 26), (3, 3), {"dilation": (2, 3)}),
    ((23, 26), (3, 3), {"stride": 2}),
    ((33, 36), (7, 7), {"stride": 2}),
    ((7, 11, 14), (3, 3, 3), {}),
    ((7, 11, 14), (3, 3, 3), {"dilation": (1, 2, 2)}),
    ((9, 11, 14), (5, 3, 3), {"stride": (2, 1, 1)}),
]
each_layer = pytest.mark.parametrize("sides, taps, settings", LAYERS, ids=str)


def winograd(function, *args, **settings):
    with nk.options(require="winograd"):
        return function(*args, **settings)


def exact(op, *arrays, **settings):
    """The plain kernel in float64, which other tests hold to the oracles."""
    with only(op, "gemm"):
        return getattr(nk, op)(*(each.astype(float) for each in arrays), **settings)


@pytest.mark.parametrize(
    "scheme", [each for each in vars(toom_cook).values() if isinstance(each, toom_cook.Scheme)], ids=str
)
def test_the_matrices_correlate(scheme):
    d, g = random(scheme.side, float), random(scheme.taps, float, 1)
    assert_close(scheme.output_grad.T @ ((scheme.input @ d) * (scheme.filter @ g)), np.correlate(d, g))
    parts, butterflies = toom_cook.factored(scheme.input, scaled=True)
    np.testing.assert_array_equal(butterflies.astype("f") @ parts.astype("f"), scheme.input)


@each_layer
@pytest.mark.parametrize("form, flip", [("c_order", False), ("channels_last", True)])
def test_ordinary_data_needs_no_other_kernel(sides, taps, settings, form, flip, monkeypatch):
    x, w = FORMS[form](np.maximum(random((2, 19, *sides)), 0)), random((37, 19, *taps), seed=1)
    settings = settings | {"padding": tuple(each // 2 for each in taps), "flip": flip}
    y = expected_of("conv", x, w, **settings)
    gradients = exact("conv_backward", dy := random(y.shape, seed=2), x, w, **settings)
    assert_close(winograd(nk.conv_grad_input, dy, w, x.shape, **settings), gradients[0])
    monkeypatch.setattr(gemm, "prepare", None)
    monkeypatch.setattr(gemm_grad, "prepare", None)
    assert_close(winograd(nk.conv, x, w, **settings), y)
    assert_close(winograd(nk.fuse(lambda x: nk.conv(x, w, **settings), freeze=True), x), y)
    assert_close(winograd(nk.conv_grad_weight, dy, x, w.shape, **settings), gradients[1])


@each_layer
@pytest.mark.parametrize("bad", [1e6, np.nan])
def test_one_value_reaches_only_its_windows(sides, taps, settings, bad):
    w = random((16, 8, *taps), seed=1) / np.float32(np.prod(taps)) ** 0.5
    for seed in range(4):
        x = random((1, 8, *sides))
        x[0, 3, *np.random.default_rng(seed).integers(0, sides)] = bad
        np.testing.assert_allclose(
            winograd(nk.conv, x, w, **settings), exact("conv", x, w, **settings), rtol=1e-5, atol=1e-4
        )


@each_layer
@pytest.mark.parametrize("gap", [1, 4, None])
def test_edges_on_any_level(sides, taps, settings, gap):
    """Sums of these numbers are exact in the plain kernel, so all the error is Winograd's."""
    w = np.round(4 * random((16, 16, *taps), seed=1)) / 2**16  # whole weights would go to the plain kernel
    along = np.moveaxis(w, -2 if taps[-1] == 1 else -1, 0)
    if gap:  # which may put the two taps in different segments
        along[1:] = 0
        along[min(gap, len(along) - 1)] = -along[0]
    else:
        along -= along[::-1].copy()
    for level in (1, 2, 4, 8, 16, 32, 64, 256):
        x = np.round(16 * random((1, 16, *sides))) / 16 + np.float32(level)
        assert_close(winograd(nk.conv, x, w, **settings), exact("conv", x, w, **settings))


@pytest.mark.parametrize("taps", [3, 7, 16, 31])
def test_tones_that_a_long_filter_stops(taps):
    w = abs(random((64, 64, taps)))
    for frequency in np.arange(1, 2.2, 0.02):
        x = np.tile(np.sin(frequency * np.arange(600, dtype=np.float32)).astype(np.float32), (1, 64, 1))
        assert_close(winograd(nk.conv, x, w), exact("conv", x, w))


def padded(taps, settings):
    return settings | {"padding": tuple(each // 2 for each in taps)}


def with_a_hole(x):
    x[(..., *(slice(side // 5, side - 1) for side in x.shape[2:]))] = 0
    return x


@each_layer
@pytest.mark.parametrize("form", ["c_order", "channels_last"])
def test_a_window_of_zeros_gives_the_bias_with_no_other_kernel(sides, taps, settings, form, monkeypatch):
    x, w, b = FORMS[form](with_a_hole(random((2, 19, *sides)))), random((37, 19, *taps), seed=1), random(37, seed=2)
    settings = padded(taps, settings)
    is_blank = exact("conv", abs(x), abs(w), **settings) == 0
    assert is_blank.any()
    y, dy = exact("conv", x, w, b, **settings), with_a_hole(random(is_blank.shape, seed=3))
    dx = winograd(nk.conv_grad_input, dy, w, x.shape, **settings)
    assert_array_equal(dx == 0, exact("conv_backward", dy, x, w, **settings)[0] == 0)
    if max(taps) == 3:  # beside a hole, the segments of a longer filter look as if they cancelled
        monkeypatch.setattr(gemm, "prepare", None)
    for conv in (nk.conv, nk.fuse(lambda x, *_, **__: nk.conv(x, w, b, **settings), freeze=True)):
        result = winograd(conv, x, w, b, **settings)
        assert_close(result, y)
        assert_array_equal(result[is_blank], y[is_blank])


@each_layer
def test_zeros_that_zero_weights_leave(sides, taps, settings):
    """One filter reads only a mask, and another is causal, as in a PixelCNN."""
    x, w, settings = random((1, 8, *sides)), random((16, 8, *taps), seed=1), padded(taps, settings)
    with_a_hole(x[:, :1])
    w[3, 1:] = 0
    assert_array_equal(winograd(nk.conv, x, w, **settings) == 0, exact("conv", x, w, **settings) == 0)
    w.reshape(16, 8, -1)[..., np.prod(taps) // 2 :] = 0
    x *= random(sides, seed=2) > 1.5
    assert_array_equal(winograd(nk.conv, x, w, **settings) == 0, exact("conv", x, w, **settings) == 0)


@each_layer
@pytest.mark.parametrize("dtype, unit", [(np.float32, 1), (np.float32, 1 / 16), (np.float16, 1)])
def test_whole_numbers_give_whole_sums(sides, taps, settings, dtype, unit):
    x, w = (
        np.round(random((2, 19, *sides))).astype(dtype),
        unit * np.round(random((21, 19, *taps), seed=1)).astype(dtype),
    )
    y = exact("conv", x, w, **settings)
    dy = np.round(random(y.shape, seed=2)).astype(dtype)
    assert_array_equal(winograd(nk.conv, x, w, **settings), y)
    gradients = winograd(nk.conv_backward, dy, x, w, **settings)
    for gradient, right in zip(gradients, exact("conv_backward", dy, x, w, **settings), strict=True):
        assert_array_equal(gradient, right)


@pytest.mark.parametrize("freeze", [False, True])
def test_one_counting_filter_among_others_on_every_replay(freeze):
    x, w = np.float32(random((1, 32, 20, 20)) > 0), random((2, 19, 16, 3, 3), seed=1).reshape(38, 16, 3, 3)
    w[36] = 1
    layers = nk.fuse(lambda x: nk.conv(x, w, groups=2), freeze=freeze)
    for _ in range(3):
        assert_array_equal(winograd(layers, x)[:, 36], exact("conv", x, w, groups=2)[:, 36])


def test_weights_that_become_whole_between_replays():
    x, layer = np.float32(random((1, 16, 20, 20)) > 0), nk.fuse(nk.conv)
    for _ in range(3):
        winograd(layer, x, w := random((16, 16, 3, 3)))
    assert_array_equal(winograd(layer, x, np.round(w)), exact("conv", x, np.round(w)))


def test_dead_filters_need_no_other_kernel(monkeypatch):
    x, w = random((1, 16, 20, 20)), random((24, 16, 3, 3), seed=1)
    w[::3] = 0
    y = exact("conv", x, w)
    monkeypatch.setattr(gemm, "prepare", None)
    assert_close(winograd(nk.conv, x, w), y)


@each_layer
@pytest.mark.parametrize("large", ["channel", "filter", "sample"])
def test_large_units_hide_no_spike(sides, taps, settings, large):
    x, w = random((2, 8, *sides)), random((16, 8, *taps), seed=1) / np.float32(np.prod(taps)) ** 0.5
    x[1, 3, *(side // 2 for side in sides)] = 1e6
    if large == "channel":
        x[:, 0] *= 1e6
        w[:, 0] *= 1e-6
    else:
        (w if large == "filter" else x)[0] *= 1e6
    y, right = winograd(nk.conv, x, w, **settings), exact("conv", x, w, **settings)
    np.testing.assert_allclose(y[1, 1:], right[1, 1:], rtol=1e-5, atol=1e-4)


def weight_gradients(dy, x, taps, settings):
    w = np.ones((dy.shape[1], x.shape[1], *taps))
    return winograd(nk.conv_grad_weight, dy, x, w.shape, **settings), exact("conv_backward", dy, x, w, **settings)[1]


def cotangent(x, taps, settings):
    return random(exact("conv", x, np.ones((16, x.shape[1], *taps)), **settings).shape, seed=2)


@each_layer
@pytest.mark.parametrize("case", ["channel", "filter", "sparse", "border"])
def test_a_weight_that_meets_only_zeros_has_no_gradient(sides, taps, settings, case):
    x, settings = random((1, 16, *sides)), padded(taps, settings)
    dy = cotangent(x, taps, settings)
    if case == "sparse":
        x, dy = x * (random(x.shape, seed=3) > 2), dy * (random(dy.shape, seed=4) > 2)
    elif case == "border":
        dy[..., 1:] = dy[:, :, 1:] = 0
    else:
        part, other = (x[:, 5:6], dy) if case == "channel" else (dy[:, 5:6], x)
        with_a_hole(part)
        reaches = (
            exact("conv", abs(part), np.ones((1, 1, *taps)), **settings)
            if case == "channel"
            else exact("conv_backward", abs(part), x[:, :1], np.ones((1, 1, *taps)), **settings)[0]
        )
        other *= reaches == 0
    dw, right = weight_gradients(dy, x, taps, settings)
    assert (right == 0).any() and (dw[right == 0] == 0).all()
    assert_close(dw, right)


@each_layer
def test_large_units_hide_no_masked_spike_from_the_weight_gradient(sides, taps, settings):
    x, spike = random((1, 16, *sides)), np.zeros((1, 1, *sides), np.float32)
    spike[0, 0, *(side // 2 for side in sides)] = 1e6
    dy = cotangent(x, taps, settings) * (exact("conv", spike, np.ones((1, 1, *taps)), **settings) == 0)
    x[:, 0] *= 1e6
    x[:, 3:4] += spike
    dw, right = weight_gradients(dy, x, taps, settings)
    assert_close(dw[:, 1:], right[:, 1:])


@pytest.mark.parametrize("sides, taps, settings", [each for each in LAYERS if each[1] != (7, 7)], ids=str)
@pytest.mark.parametrize("mode", ["zeros", "reflect", "circular"])
def test_single_outputs_are_mended_by_the_plain_sum(sides, taps, settings, mode):
    """A filter's tap is tuned so that one output in a corner cancels to almost nothing.

    In a 7x7 filter that tap would be so large that the plain kernel got the box.
    """
    settings = padded(taps, settings) | {"padding_mode": mode, "flip": mode == "reflect", "groups": 2}
    x, w = random((2, 16, *sides)), random((36, 8, *taps), seed=1)
    x[1, 15] += np.sign(x[1, 15])  # so that the tuned tap stays small
    w[18:35] = 0  # with a few more faint results by chance, the plain kernel would get the box
    corner, tap = (1, 35, *[0] * len(sides)), (35, 7, *(each // 2 for each in taps))
    (one := np.zeros_like(w))[tap] = 1
    w[tap] -= exact("conv", x, w, **settings)[corner] / exact("conv", x, one, **settings)[corner]
    y, right = winograd(nk.conv, x, w, **settings), exact("conv", x, w, **settings)
    assert_close(y, right)
    assert abs(y[corner] - right[corner]) < 1e-9
