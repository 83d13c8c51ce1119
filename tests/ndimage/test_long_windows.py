"""Windows that are far longer than the array."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import scratch_of
from support.filters import MODES, assert_like, check, expected, image, windows

import numkern as nk
from numkern import ndimage

each_mode = pytest.mark.parametrize("mode", MODES)
TAPS = 70  # along each of two axes, which is enough to be folded


def long_windows(x, mode):
    return windows(x, TAPS, mode, **{"constant_values": 7} if mode == "constant" else {})


@each_mode
@pytest.mark.parametrize("dtype", ["float32", "float64", "uint8"])
@pytest.mark.parametrize("shape", [(7, 10), (1, 2), (400, 3)], ids=str)
def test_separable_filters(shape, dtype, mode):
    x = abs(image(shape, dtype))  # or else SciPy's own sums would cancel
    for name in ("uniform_filter", "minimum_filter", "maximum_filter"):
        for origin in (0, (-150, 499)):
            check(name, x, size=(301, 1000), origin=origin, mode=mode, cval=7)
    if dtype != "uint8":  # SciPy may lose a level where the result is flat
        check("gaussian_filter", x, sigma=600, mode=mode, cval=7)
        check("convolve1d", x, weights=image((5000,), "float64"), origin=2400, mode=mode, cval=7)


@each_mode
@pytest.mark.parametrize("shape", [(5, 6), (1, 40)], ids=str)
def test_footprints_and_weights(shape, mode):
    x, weights = image(shape, "float64"), image((TAPS, TAPS), "float64", 1)
    taps, settings = long_windows(x, mode), {"mode": mode, "cval": 7}
    assert_allclose(ndimage.correlate(x, weights, **settings), taps @ weights.ravel(), atol=1e-8)
    assert_allclose(
        nk.fuse(lambda x, w: ndimage.correlate(x, w, **settings))(x, weights), taps @ weights.ravel(), atol=1e-8
    )
    assert_array_equal(ndimage.grey_erosion(x, structure=weights, **settings), (taps - weights.ravel()).min(-1))
    few = weights > 90
    assert_array_equal(ndimage.maximum_filter(x, footprint=few, **settings), taps[..., few.ravel()].max(-1))
    assert_allclose(ndimage.correlate(x, weights * few, **settings), taps @ (weights * few).ravel(), atol=1e-8)


@each_mode
@pytest.mark.parametrize("require", [(), "reference"], ids=["simd", "reference"])
@pytest.mark.parametrize("shape", [(5, 6), (2, 40)], ids=str)
def test_ranks(shape, require, mode):
    x, holes = image(shape), image((TAPS, TAPS), bool)
    taps, settings = long_windows(x, mode), {"mode": mode, "cval": 7}
    with nk.options(require=require):
        for rank in (1, 700, 2000, -2):
            assert_array_equal(ndimage.rank_filter(x, rank, TAPS, **settings), np.sort(taps)[..., rank])
            result = ndimage.rank_filter(x, rank, footprint=holes, **settings)
            assert_array_equal(result, np.sort(taps[..., holes.ravel()])[..., rank])
        x[1, 0] = np.nan
        result = ndimage.median_filter(x, TAPS, **settings)
    assert_array_equal(np.isnan(result), np.isnan(long_windows(x, mode)).any(-1))


@each_mode
def test_a_mean_keeps_levels_and_infinities(mode):
    x = np.repeat([[0.1], [np.inf], [np.nan], [-1.7e308]], 9, axis=1)
    for line in x:
        assert_array_equal(ndimage.uniform_filter(line, 1001, mode=mode, cval=line[0]), line)
    levels = np.arange(256, dtype=np.uint8)[:, None].repeat(9, axis=1)
    if mode != "constant":
        assert_array_equal(ndimage.uniform_filter1d(levels, 1001, mode=mode), levels)


@each_mode
def test_on_dask_and_with_a_gradient(mode):
    x, change = image((7, 10), "float64"), image((7, 10), "float64", 1)
    for name, settings in [("uniform_filter", {"size": 1000}), ("gaussian_filter", {"sigma": 600})]:
        settings["mode"] = mode
        lazy = getattr(ndimage, name)(da.from_array(x, 4), **settings)
        assert_like(lazy.compute(scheduler="sync"), expected(name, x, **settings), name)
        _, pullback = nk.vjp(lambda x, name=name, settings=settings: getattr(ndimage, name)(x, **settings), x)
        assert (pullback(x)[0] * change).sum() == pytest.approx((expected(name, change, **settings) * x).sum())


@pytest.mark.parametrize("mode", ["reflect", "constant"])
@pytest.mark.parametrize(
    "name, width",
    [
        ("uniform_filter", 10**7),
        ("grey_opening", 10**7),
        ("gaussian_filter", 200_000),
        ("gaussian_laplace", 150_000),
        ("median_filter", 3000),
        ("median_filter", (10**7, 1)),
    ],
    ids=str,
)
def test_memory_does_not_grow_with_the_window(name, width, mode):
    x = image((20, 20))
    assert scratch_of(lambda: getattr(ndimage, name)(x, width, mode=mode)) < 16 << 20
