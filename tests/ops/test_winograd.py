"""Each Toom-Cook scheme, with its gradients and its guard."""

import numpy as np
import pytest
from support import FORMS, assert_close, expected_of, only, random

import numkern as nk
from numkern.kernels.conv.cpu import gemm, gemm_grad, toom_cook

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
    w = np.round(4 * random((16, 16, *taps), seed=1))
    along = np.moveaxis(w, -2 if taps[-1] == 1 else -1, 0)
    if gap:  # which may put the two taps in different segments
        along[1:] = 0
        along[min(gap, len(along) - 1)] = -along[0]
    else:
        along -= along[::-1].copy()
    for level in (1, 2, 4, 8, 16, 32, 64, 256):
        x = np.round(16 * random((1, 16, *sides))) / 16 + np.float32(level)
        assert_close(winograd(nk.conv, x, w, **settings), exact("conv", x, w, **settings))


@pytest.mark.parametrize("taps", [16, 31])
def test_tones_that_a_long_filter_stops(taps):
    w = abs(random((64, 64, taps)))
    for frequency in np.arange(1, 1.5, 0.01):
        x = np.tile(np.sin(frequency * np.arange(600, dtype=np.float32)).astype(np.float32), (1, 64, 1))
        assert_close(winograd(nk.conv, x, w), exact("conv", x, w), 2e-5)
