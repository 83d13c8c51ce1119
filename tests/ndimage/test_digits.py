"""The last digits of the filters' results, which decide thresholds, ties and whether a mask passes 1."""

import math
import platform
from fractions import Fraction

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.filters import FLOATING_CALLS, SUMS, calls, expected, image, windows

import numkern as nk
from numkern import ndimage

each = pytest.mark.parametrize
each_float = each("dtype", ["float32", "float64"])
on_x86 = pytest.mark.skipif(
    platform.machine() not in ("x86_64", "AMD64"), reason="elsewhere SciPy's compiler may fuse its multiply-adds"
)
CROSS = np.array([[0, 1, 0], [1, 1, 1], [0, 1, 0.0]])


def as_composite(function, *arrays):
    """That is the body which a GPU runs."""
    with nk.options(require="composite"):
        return function(*arrays)


WAYS = {
    "plain": lambda function, x: function(x),
    "fused": lambda function, x: nk.fuse(function)(x),
    "dask": lambda function, x: function(da.from_array(x, 17)).compute(scheduler="sync"),
    "composite": as_composite,
}
each_way = each("way", WAYS.values(), ids=WAYS)


def patches(dtype):
    """Flat squares of 15 by 15, with noise below them."""
    x = image((45, 60), dtype)
    x[:30] = x[:2, :4].repeat(15, 0).repeat(15, 1)
    return x


@on_x86
@each_way
@each_float
def test_weighted_sums_have_scipys_bits(dtype, way):
    x = patches(dtype)
    nearly_symmetric = np.exp(-(np.linspace(-3, 3, 15) ** 2)) / 4
    more = [("gaussian_filter", {"sigma": 1.3, "order": (4, 1)}), ("correlate1d", {"weights": nearly_symmetric})]
    for name, settings in calls(2) + FLOATING_CALLS + more:
        if name.startswith(SUMS) and not name.startswith("uniform"):
            settings = settings | {"mode": "constant", "cval": 0.1}
            result = way(lambda x, name=name, settings=settings: getattr(ndimage, name)(x, **settings), x)
            assert_array_equal(result, expected(name, x, **settings), name)


@on_x86
@each("dtype, output", [("uint8", "float32"), ("uint8", "float64"), ("float64", "float32"), ("uint8", "uint8")])
def test_other_dtypes_have_scipys_bits(dtype, output):
    x, weights = image((200, 300), dtype), image((5, 5), "float64") ** 2
    for name, settings in [("gaussian_filter", {"sigma": 2}), ("correlate", {"weights": weights / weights.sum()})]:
        assert_array_equal(
            getattr(ndimage, name)(x, output=output, **settings), expected(name, x, output=output, **settings)
        )


def test_tiny_weights_are_not_taken_for_symmetric():
    assert ndimage.correlate1d([1.0, 0, 0], [1e-20, 0, 3e-20], mode="wrap").tolist() == [0, 1e-20, 3e-20]


@each_way
@each_float
def test_a_gaussian_commutes_with_a_flip(dtype, way):
    x = image((40, 50), dtype)
    flipped, plain = (way(lambda x: ndimage.gaussian_filter(x, 2), each) for each in (x[::-1, ::-1], x))
    assert_array_equal(flipped[::-1, ::-1], plain)


@each_way
@each("size", [3, 7, 12])
@each_float
def test_a_mean_keeps_each_flat_regions_level(dtype, size, way):
    x = patches(dtype)
    is_flat = np.ptp(windows(x, size), axis=-1) == 0
    assert_array_equal(way(lambda x: ndimage.uniform_filter(x, size), x)[is_flat], x[is_flat])


@each("size", [3, 6, 49, 100])
@each("axis", [0, 1])
def test_a_float64_mean_is_the_true_one_rounded(axis, size):
    """So it depends neither on a flip nor on where a block starts."""
    line = 1 + np.random.default_rng(0).random(130)
    padded = list(map(Fraction, np.pad(line, (size // 2, (size - 1) // 2), "symmetric")))
    right = [float(sum(padded[i : i + size]) / size) for i in range(len(line))]
    x = np.moveaxis(np.tile(line, (40, 1)), 1, axis).copy()
    assert_array_equal(np.moveaxis(ndimage.uniform_filter1d(x, size, axis), axis, 1), np.tile(right, (40, 1)))


@each_way
def test_a_smoothed_mask_is_one_inside_and_never_more(way):
    mask = np.zeros((70, 70), np.float32)
    mask[5:65, 5:65] = 1
    for name, width in [("gaussian_filter", 1), ("gaussian_filter", 2), ("gaussian_filter", 4), ("uniform_filter", 41)]:
        smooth = way(lambda x, name=name, width=width: getattr(ndimage, name)(x, width), mask)
        assert smooth.min() >= 0 and smooth.max() == smooth[35, 35] == 1, name


@each_float
@each("name, width", [("gaussian_filter", 1), ("gaussian_filter", 2), ("uniform_filter", 7), ("gaussian_laplace", 2)])
def test_a_no_data_value_stays_finite(name, width, dtype):
    x = image((40, 50), dtype)
    x[:, :25] = np.finfo(dtype).min
    result, scaled = getattr(ndimage, name)(x, width), getattr(ndimage, name)(x / 1024, width)
    assert np.isfinite(result).all()
    assert_allclose(result / 1024, scaled, rtol=1e-15)


def test_a_sum_that_is_too_large_is_infinite():
    assert ndimage.correlate1d(np.full(3, 1e308), [1, 1, 1]).tolist() == [math.inf] * 3


@each("size", [3, 13])
def test_infinities_stay_in_their_windows_in_float64(size):
    x = image((40, 60), "float64")
    x[3, 4], x[20, 30], x[22, 32] = np.nan, np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        assert_allclose(ndimage.uniform_filter(x, size), windows(x, size).mean(-1), atol=1e-13)


@each("way", [WAYS["plain"], WAYS["fused"], WAYS["dask"]], ids=["plain", "fused", "dask"])
def test_an_infinity_stays_in_its_part_of_a_complex_number(way):
    x = image((20, 30), "complex64")
    x.imag[3, 3], x.imag[10, 10], x.imag[15, 25] = np.inf, -np.inf, np.nan
    result, right = way(lambda x: ndimage.gaussian_filter(x, 0.5), x), expected("gaussian_filter", x, sigma=0.5)
    assert_allclose([result.real, result.imag], [right.real, right.imag], rtol=1e-6, strict=True)


def test_large_integers_keep_their_level():
    x = np.full((20, 40), 2**47 + 12345)
    assert_array_equal(ndimage.gaussian_filter(x, 20), x)
    assert_array_equal(ndimage.uniform_filter(x * 63, 7), x * 63)


@each("way", [WAYS["plain"], as_composite], ids=["plain", "composite"])
@each("dtype", [np.int64, np.uint64])
@each("cval", [2**60 + 501, 2**63 - 1, 2**64 - 1, np.int64(2**60 + 1), 2.0**63, 0.5, np.inf, -np.inf])
def test_a_cval_costs_64_bit_integers_no_digit(cval, dtype, way):
    x, info = dtype(2**60) + image((9, 11), "uint8").astype(dtype), np.iinfo(dtype)
    padding = dtype(int(min(max(cval, info.min), info.max)))
    ranked = np.sort(windows(x, 3, "constant", constant_values=padding))
    settings = {"mode": "constant", "cval": cval}
    assert_array_equal(ndimage.median_filter(x, 3, **settings), ranked[..., 4])
    assert_array_equal(way(lambda x: ndimage.minimum_filter(x, 3, **settings), x), ranked[..., 0])
    crossed = windows(x, 3, "constant", constant_values=padding)[..., CROSS.ravel() == 1]
    assert_array_equal(way(lambda x: ndimage.maximum_filter(x, footprint=CROSS, **settings), x), crossed.max(-1))


@each("way", [WAYS["plain"], as_composite], ids=["plain", "composite"])
@each("dtype, level", [("int64", 2**60), ("uint64", 2**63), ("uint8", 50)])
def test_a_structure_keeps_every_digit_beside_an_infinite_cval(dtype, level, way):
    small, heights = image((9, 11), "uint8") // 2, np.arange(-4, 5).reshape(3, 3)
    right = (windows(small.astype(int), 3, "constant", constant_values=999) - heights.ravel()).min(-1)
    x = small.astype(dtype) + level
    result = way(lambda x: ndimage.grey_erosion(x, structure=heights, mode="constant", cval=np.inf), x)
    assert_array_equal(result, (right.astype(object) + level).astype(dtype))


def test_an_infinite_cval_that_wins_is_the_dtypes_end():
    x = np.ones(3, np.int16)
    assert ndimage.maximum_filter(x, 3, mode="constant", cval=np.inf).tolist() == [32767, 1, 32767]
    with pytest.raises(ValueError, match="cval is inf"):
        ndimage.grey_dilation(x, structure=[1, 2, 1], mode="constant", cval=np.inf)


@each("way", [lambda function, *arrays: function(*arrays), as_composite], ids=["simd", "composite"])
def test_traced_weights_of_zero_are_left_out(way):
    x, fused = image((12, 20), "float64"), nk.fuse(ndimage.correlate)
    x[0, 0], x[5, 5], x[5, 7], x[9, 15] = np.nan, np.inf, -np.inf, np.inf
    for weights in (CROSS, CROSS, CROSS, 1 - CROSS, CROSS * [-1, 2, 3]):  # the third call is replayed
        assert_allclose(way(fused, x, weights), expected("correlate", x, weights=weights), atol=1e-12)


@on_x86
def test_traced_weights_give_scipys_bits():
    x, weights = image((12, 20), "float64"), np.hanning(9)
    assert_array_equal(nk.fuse(ndimage.convolve1d)(x, weights), expected("convolve1d", x, weights=weights))
