"""The filters beside SciPy's, and beside the right value where SciPy has none."""

import functools
import inspect

import numpy as np
import pytest
import scipy.ndimage
from numpy.lib.stride_tricks import sliding_window_view
from support import FORMS
from support.filters import FLOATING_CALLS, MODES, SUMS, assert_like, calls, check, expected, image

import numkern as nk
from numkern import ndimage

SHAPES = [(300,), (37, 150), (9, 14, 40), (6, 5, 4, 7)]
each_mode = pytest.mark.parametrize("mode", MODES)
each_common_dtype = pytest.mark.parametrize("dtype", ["float32", "uint8", "uint16"])


def test_the_signatures_are_scipys():
    def parameters(function):
        return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]

    assert {name for name, _ in calls(2) + FLOATING_CALLS} == set(ndimage.__all__)
    for name in ndimage.__all__:
        assert parameters(getattr(ndimage, name)) == parameters(getattr(scipy.ndimage, name))


@each_mode
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("dtype", ["float32", "float64", "uint8", "uint16"])
def test_every_function(dtype, shape, mode):
    for name, settings in calls(len(shape)) + FLOATING_CALLS * dtype.startswith("float"):
        check(name, image(shape, dtype), mode=mode, cval=7, **settings)


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "uint32", "int64", "complex64", "complex128"])
@pytest.mark.sampled(2)
def test_other_dtypes(dtype):
    for name, settings in calls(2):
        if name.startswith(SUMS) or "complex" not in dtype:
            check(name, image((40, 170), dtype), mode="constant", cval=3, **settings)


def test_bools():
    for name, settings in calls(2):
        if not name.startswith((*SUMS, "grey_erosion")):
            check(name, image((40, 170), bool), **settings)
    check("uniform_filter", image((40, 170), bool), size=5, output=np.float32)


@pytest.mark.parametrize("form", FORMS)
def test_memory_forms(form):
    x = FORMS[form](image((5, 21, 140), "uint16"))
    for name, settings in calls(3):
        check(name, x, **settings)
        out = FORMS[form](np.zeros(x.shape, x.dtype.newbyteorder("=")))
        assert getattr(ndimage, name)(x, output=out, **settings) is out
        assert_like(out.astype("uint16"), expected(name, x, **settings), name)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_new_results_are_in_c_order(dtype, monkeypatch):
    x = np.asfortranarray(image((30, 40), dtype))
    for name, settings in [*calls(2), *FLOATING_CALLS, ("gaussian_filter", {"sigma": 0})]:
        if dtype == "float32" or name.startswith(SUMS):
            function = functools.partial(getattr(ndimage, name), **settings)
            assert function(x).flags.c_contiguous and nk.fuse(function)(x).flags.c_contiguous, name
    assert ndimage.uniform_filter(x, 1000).flags.c_contiguous
    monkeypatch.setattr("numkern.ndimage._blocks._BLOCK_BYTES", 1000)
    assert ndimage.laplace(x).flags.c_contiguous


@each_mode
@pytest.mark.parametrize("channels", [1, 3, 4, 200])
def test_colours_last(channels, mode):
    for name, settings in [*calls(2), ("uniform_filter", {"size": (3, 500)}), ("maximum_filter", {"size": (2, 150)})]:
        more = {"axis": 1} if name.endswith(("1d", "sobel", "prewitt")) else {"axes": (0, 1)}
        check(name, image((20, 70, channels), "uint8"), mode=mode, **settings | more)


@each_mode
@pytest.mark.parametrize("shape", [(1100, 1000), (70, 110, 140), (1_200_000,)], ids=str)
@pytest.mark.sampled(3)
def test_many_tiles_and_blocks(shape, mode):
    x = image(shape)
    for name, settings in calls(len(shape)) + FLOATING_CALLS:
        if name.endswith(("laplace", "opening", "closing", "gaussian_filter", "uniform_filter", "correlate")):
            check(name, x, mode=mode, cval=-2.5, **settings)


@each_common_dtype
@each_mode
@pytest.mark.parametrize("size", [6, 23, 101, 450, 2100])
def test_long_boxes(size, mode, dtype):
    x = image((90, 2500), dtype)
    for name in ("uniform_filter", "maximum_filter", "minimum_filter"):
        check(name, x, size=(min(size, 200), size), origin=(-2, 1), mode=mode, cval=9)


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_halos_that_need_several_passes(dtype):
    x = image((50, 60, 70), dtype)
    x[:25] //= 4
    check("uniform_filter", x, size=45, mode=["wrap", "constant", "mirror"], cval=100)
    check("gaussian_filter", x, sigma=9, mode="constant", output=np.float32)


@pytest.mark.parametrize("dtype", ["float32", "float64", "uint8", "uint16", "int16"])
@pytest.mark.parametrize("size", [(3, 3), (5, 5), (1, 4), (7, 1), (13, 9), (41, 1)], ids=str)
def test_ranks_by_networks_and_by_running(size, dtype):
    x = image((150, 330), dtype)
    x[40:90, :200] = x[0, 0]
    check("median_filter", x, size=size)
    check("rank_filter", x[:20, :33], rank=2, size=size, mode="constant", cval=5)


def test_every_rank_of_a_network():
    for rank in range(7):
        check("rank_filter", image((70, 70), "uint8"), rank=rank, footprint=[[1, 1, 0], [1, 1, 1], [0, 1, 1]])


def test_large_integers_keep_every_digit():
    x = 2**62 + image((30, 40), "int64")
    windows = sliding_window_view(np.pad(x, 1, "symmetric"), (3, 3)).reshape(*x.shape, 9)
    np.testing.assert_array_equal(ndimage.median_filter(x, 3), np.sort(windows)[..., 4])
    np.testing.assert_array_equal(ndimage.maximum_filter(x.astype("uint64") + 2**63, 3) - 2**63, windows.max(-1))


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int32"])
def test_a_flat_image_keeps_its_level(dtype):
    levels = np.linspace(np.iinfo(dtype).min, np.iinfo(dtype).max, 256).astype(dtype)
    x, rng = np.broadcast_to(levels[:, None, None], (256, 9, 70)), np.random.default_rng(0)
    for n in range(1, 36):
        weights = rng.random((1 + n % 7, 1 + n // 4)) ** 4
        np.testing.assert_array_equal(ndimage.gaussian_filter(x, n / 4, axes=(1, 2)), x)
        np.testing.assert_array_equal(ndimage.uniform_filter(x, n, axes=(1, 2)), x)
        np.testing.assert_array_equal(ndimage.correlate(x, weights / weights.sum(), axes=(1, 2)), x)


@pytest.mark.parametrize("size", [3, 5, 13])
@pytest.mark.parametrize("name", ["uniform", "minimum", "maximum", "median"])
def test_nan_and_infinity_stay_in_their_windows(name, size):
    x = image((90, 140))
    x[3, 4], x[50, 70], x[52, 72], x[20, 100], x[70, 9], x[89, 139] = np.nan, -np.nan, np.nan, np.inf, -np.inf, 1e30
    windows = sliding_window_view(np.pad(x, size // 2, "symmetric").astype(float), (size, size))
    fold = {"uniform": np.mean, "minimum": np.min, "maximum": np.max, "median": np.median}[name]
    np.testing.assert_allclose(getattr(ndimage, f"{name}_filter")(x, size), fold(windows, (2, 3)), rtol=1e-5, atol=1e-5)


def test_a_weight_of_zero_is_left_out_only_in_several_dimensions():
    x = image((20, 50))
    x[7, 7] = np.nan
    check("correlate", x, weights=[[0, 1, 0], [1, 0, 1], [0, 1, 0]])
    check("correlate", x, weights=np.zeros((2, 2)))
    check("sobel", x)


def test_weights_and_cvals_beyond_float32():
    x = image((20, 50))
    check("correlate1d", x * 1e-30, weights=[1e50, 3e50])
    check("correlate1d", x * 1e30, weights=[1e-50, 3e-50])
    check("correlate1d", x, weights=[1e-30, 1], mode="constant", cval=1e50)


@pytest.mark.parametrize("cval", [-1, 0.5, 300, np.inf])
def test_a_cval_that_the_dtype_cannot_hold(cval):
    x = image((20, 50), "uint8")
    check("minimum_filter", x, size=3, mode="constant", cval=cval)
    if np.isfinite(cval):
        check("maximum_filter", x, footprint=np.eye(3), mode="constant", cval=cval)
        check("median_filter", x, size=3, mode="constant", cval=cval)
        check("uniform_filter", x, size=3, mode="constant", cval=cval)


@pytest.mark.parametrize("dtype, output", [("uint8", "float32"), ("float64", "int16"), ("int16", "uint8")])
def test_another_dtype_for_the_output(dtype, output):
    for name, settings in calls(2):
        check(name, image((30, 140), dtype), output=output, **settings)


def test_complex_weights():
    w = image((3, 4), "complex128")
    for dtype, cval in (("float32", 2), ("complex64", 1 - 2j)):
        for name in ("correlate", "convolve"):
            check(name, image((20, 30), dtype), weights=w, mode="constant", cval=cval)
            check(f"{name}1d", image((20, 30), dtype), weights=w[0], mode="constant", cval=cval)


def test_float16_is_computed_in_float32():
    x = image((30, 50), "float16")
    for name, settings in calls(2):
        result, wide = getattr(ndimage, name)(x, **settings), expected(name, x.astype("float32"), **settings)
        assert result.dtype == np.float16
        np.testing.assert_allclose(result, wide, atol=2e-3 * abs(wide).max())


@pytest.mark.parametrize("shape", [(30, 50), (1100, 1000)], ids=str)
def test_the_output_may_be_the_input(shape):
    x = image(shape)
    for name, settings in [*calls(2)[::3], ("laplace", {}), ("grey_opening", {"size": 5})]:
        own = x.copy()
        getattr(ndimage, name)(own, output=own, **settings)
        np.testing.assert_array_equal(own, getattr(ndimage, name)(x, **settings), name)


def test_threads_do_not_change_a_result():
    x = image((700, 900))
    for name, settings in calls(2):
        with nk.options(threads=1):
            alone = getattr(ndimage, name)(x, **settings)
        with nk.options(threads=3):
            np.testing.assert_array_equal(getattr(ndimage, name)(x, **settings), alone)


@pytest.mark.parametrize("shape", [(0,), (3, 0), (1, 1), (2, 1, 3)], ids=str)
def test_empty_and_tiny_arrays(shape):
    x = np.full(shape, 5.0)
    for name in ("gaussian_filter", "uniform_filter", "median_filter", "grey_opening"):
        for mode in MODES[:-1]:
            np.testing.assert_allclose(getattr(ndimage, name)(x, 9, mode=mode), x, strict=True)


def test_lists_and_single_numbers():
    assert ndimage.correlate([1, 2, 4], [1, 1]).tolist() == [2, 3, 6]
    assert ndimage.correlate(np.float32(3), np.float64(2)) == 6
    assert ndimage.gaussian_filter(7, 1) == ndimage.median_filter(7, 3) == 7


def test_a_one_dimensional_footprint_may_have_holes():
    assert ndimage.median_filter([1, 9, 2, 8, 3], footprint=[1, 0, 1, 0, 1], mode="nearest").tolist() == [1, 8, 2, 8, 3]


@pytest.mark.parametrize("size", [3, 9, 500])
def test_a_mean_of_huge_values_does_not_overflow(size):
    x = np.full((30, 700), -3.4e38, np.float32)
    np.testing.assert_allclose(ndimage.uniform_filter(x, size), x, rtol=1e-5)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_the_slope_of_a_tall_step_is_zero_beside_it(dtype):
    x = np.full((60, 200), 1234.567, dtype)
    x[30:] *= 3
    slope = ndimage.gaussian_gradient_magnitude(x, 2)
    assert not slope[:20].any() and not slope[40:].any()
    np.testing.assert_allclose(slope, expected("gaussian_gradient_magnitude", x.astype(float), sigma=2), atol=0.5)


def test_a_structure_may_mark_its_outside_with_minus_infinity():
    x, inside = image((20, 30), "uint8"), np.array([[0, 1, 1], [1, 1, 0]], bool)
    for name in ("grey_dilation", "grey_erosion"):
        result = getattr(ndimage, name)(x, structure=np.where(inside, 0, -np.inf))
        np.testing.assert_array_equal(result, expected(name, x, footprint=inside))


@each_mode
def test_blocks_that_are_hardly_longer_than_their_halos(mode, monkeypatch):
    monkeypatch.setattr("numkern.ndimage._blocks._BLOCK_BYTES", 1)
    x = image((37, 50))
    check("grey_opening", x, size=(4, 7), origin=(1, -3), mode=mode)
    check("grey_closing", x, footprint=np.eye(4), origin=-2, mode=mode)
    check("gaussian_laplace", x, sigma=1, mode=[mode, "wrap"])
    check("laplace", image((37, 50), "complex64"), mode=mode)
