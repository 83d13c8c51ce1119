"""The filters' errors and memory, and the filters on Dask's arrays and on traced ones."""

import pickle
import re
import subprocess
import sys
from xml.etree import ElementTree

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.ndimage
from support import ROOT, scratch_of
from support.filters import FLOATING_CALLS, MODES, SUMS, assert_like, calls, expected, image

import numkern as nk
from numkern import ndimage

X = np.ones((5, 6))
each_mode = pytest.mark.parametrize("mode", MODES)


@pytest.mark.parametrize(
    "name, args, settings, words",
    [
        ("correlate", (X, [1, 2]), {}, "weights.ndim"),
        ("correlate", (X, np.ones((0, 2))), {}, "0 taps"),
        ("correlate", (X, X), {"origin": 3}, "origin is 3"),
        ("correlate", (X, X), {"mode": ["wrap"] * 2}, "separable"),
        ("correlate1d", (X, []), {}, "0 taps"),
        ("correlate1d", (X, [1], 2), {}, "out of bounds"),
        ("correlate1d", (X, [1j]), {"cval": 1j}, "must be real"),
        ("correlate1d", (X * 1j, [1]), {"output": X}, "complex dtype"),
        ("gaussian_filter", (X, [1, 2, 3]), {}, "sigma has 3 entries"),
        ("gaussian_filter", (X, 1, -1), {}, "order is -1"),
        ("gaussian_filter", (X, 1), {"radius": 1.5}, "radius is 1.5"),
        ("gaussian_filter", (X, 1), {"mode": "symmetric"}, "must be one of reflect"),
        ("gaussian_filter", (X, 1), {"axes": (0, -2)}, "unique"),
        ("gaussian_filter", (X, 1), {"axes": (2,)}, "out of range"),
        ("gaussian_filter", (X, 1), {"output": X.T}, "output has shape"),
        ("gaussian_filter", (X.astype(object), 1), {}, "dtype object"),
        ("uniform_filter1d", (X, 0), {}, "0 taps"),
        ("maximum_filter", (X,), {}, "size or a footprint"),
        ("maximum_filter", (X, None, 0 * X), {}, "no taps"),
        ("maximum_filter", (X * 1j, 3), {}, "no order"),
        ("median_filter", (X, 2.5), {}, "integer"),
        ("rank_filter", (X, 9, 3), {}, "only 9 taps"),
        ("percentile_filter", (X, 101, 3), {}, "percentile is 101"),
        ("grey_erosion", (X,), {}, "or a structure"),
    ],
)
def test_errors_have_scipys_types(name, args, settings, words):
    with pytest.raises(Exception) as theirs:
        getattr(scipy.ndimage, name)(*args, **settings)
    with pytest.raises(theirs.type, match=words):
        getattr(ndimage, name)(*args, **settings)


def test_what_scipy_lets_pass_is_refused():
    with pytest.raises(TypeError, match="masked"):
        ndimage.median_filter(np.ma.masked_less(X, 0), 3)
    with pytest.raises(ValueError, match="sigma is nan"):
        ndimage.gaussian_filter(X, np.nan)
    with pytest.raises(ValueError, match="cval is nan"):
        ndimage.median_filter(X.astype(int), 3, mode="constant", cval=np.nan)
    with pytest.raises(ValueError, match="structure holds NaN"):
        ndimage.grey_dilation([1, 2], structure=[0, np.inf])
    with pytest.raises(RuntimeError, match="structure has shape"):
        ndimage.grey_erosion(X, None, X, X[:2])
    for name in ("gaussian_filter", "uniform_filter", "median_filter"):
        with pytest.raises(ValueError, match="at most"):
            getattr(ndimage, name)(X, 10**12)


def test_warnings_name_the_callers_line():
    with pytest.warns(UserWarning, match="ignoring size") as caught:
        ndimage.grey_opening(X, 3, np.ones((2, 2)))
    assert [each.filename for each in caught] == [__file__]


def test_scipys_own_tests_pass(tmp_path):
    """But for the one that expects float16 to be refused."""
    modules = [f"scipy.ndimage.tests.test_{name}" for name in ("filters", "morphology")]
    options = [
        "-q",
        "--tb=no",
        "--junitxml=results.xml",
        "-o",
        f"pythonpath={ROOT / 'tests'}",
        "-p",
        "support.scipy_patch",
    ]
    chosen = ["-k", "not Vectorized and not binary and not distance", "--pyargs", *modules]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options, *chosen], cwd=tmp_path, capture_output=True, text=True
    )
    assert int(re.search(r"(\d+) tests called numkern", done.stdout)[1]) > 2000, done.stdout
    cases = ElementTree.parse(tmp_path / "results.xml").iter("testcase")
    failed = {case.get("name") for case in cases if {"failure", "error"} & {child.tag for child in case}}
    assert {name.partition("[")[0] for name in failed} == {"test_gaussian_filter_float16"}


@pytest.mark.parametrize(
    "shape, name, size",
    [
        ((6000, 6000), "gaussian_filter", 3),
        ((6000, 6000), "grey_opening", 15),
        ((6000, 6000), "gaussian_gradient_magnitude", 1),
        ((200, 400, 400), "uniform_filter", 61),
        ((200, 400, 400), "grey_closing", 9),
        ((3000, 3000), "median_filter", 15),
    ],
    ids=str,
)
@pytest.mark.sampled(2)
def test_memory_does_not_grow_with_the_array(shape, name, size):
    x = np.zeros(shape, np.float32)
    assert scratch_of(lambda: getattr(ndimage, name)(x, size, mode="wrap")) < 64 << 20


def test_the_functions_pickle():
    assert pickle.loads(pickle.dumps(ndimage.sobel)) is ndimage.sobel


@each_mode
@pytest.mark.parametrize("chunks", [(13, 40), ((1, 2, 0, 33, 1), (3, 50, 5, 2))], ids=["even", "thin"])
def test_dask_arrays_stay_lazy(chunks, mode):
    x = image((37, 60), "uint8" if mode in MODES[::2] else "float32")
    for name, settings in calls(2) + FLOATING_CALLS * (x.dtype.kind == "f"):
        with dask.config.set(scheduler=lambda *args, **kwargs: pytest.fail("it was computed")):
            lazy = getattr(ndimage, name)(da.from_array(x, chunks), mode=mode, cval=7, **settings)
        result = lazy.compute(scheduler="sync")
        assert (lazy.shape, lazy.dtype) == (result.shape, result.dtype)
        assert_like(result, expected(name, x, mode=mode, cval=7, **settings), name)


def test_dask_with_axes_dtypes_and_complex_numbers():
    x = image((9, 20, 30), "complex64")
    settings = {"sigma": 2, "axes": (2, 0), "mode": ["wrap", "constant"], "cval": 1j, "output": np.complex128}
    lazy = ndimage.gaussian_filter(da.from_array(x, 7), **settings)
    assert_like(lazy.compute(), expected("gaussian_filter", x, **settings), "gaussian_filter")
    with pytest.raises(TypeError, match="store"):
        ndimage.sobel(lazy, output=x)


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
@pytest.mark.parametrize("kernel", ["simd", "composite", "reference"])
@pytest.mark.parametrize("mode", ["reflect", "constant"])
def test_fused_on_each_kernel(mode, kernel, dtype):
    x = image((12, 40), dtype)
    for name, settings in calls(2) + FLOATING_CALLS * (dtype == "float32"):
        fused = nk.fuse(
            lambda x, name=name, settings=settings: getattr(ndimage, name)(x, mode=mode, cval=3, **settings)
        )
        with nk.options(require=() if kernel == "simd" else kernel):
            used = {step.kernel for step in nk.explain(fused, x).steps if step.op == "filter"}
            for _ in range(3):  # the last is replayed
                assert_like(fused(x), expected(name, x, mode=mode, cval=3, **settings), name)
        assert used <= {kernel}


@each_mode
@pytest.mark.parametrize("shape", [(9, 11), (4, 3, 5, 3)], ids=str)
@pytest.mark.sampled(2)
def test_gradients(shape, mode):
    x, dy, change = (image(shape, "float64", seed) for seed in range(3))
    for name, settings in calls(len(shape)) + FLOATING_CALLS:
        if name.startswith((*SUMS, "grey_erosion", "maximum")):
            settings = settings | {"mode": mode, "cval": 2.0}
            _, pullback = nk.vjp(lambda x, name=name, settings=settings: getattr(ndimage, name)(x, **settings), x)
            up, down = (expected(name, x + step * change, **settings) for step in (1e-6, -1e-6))
            assert (pullback(dy)[0] * change).sum() == pytest.approx(((up - down) / 2e-6 * dy).sum(), rel=1e-5), name


@pytest.mark.parametrize("name, shape", [("correlate", (3, 4)), ("convolve", (1, 2)), ("convolve1d", (4,))])
def test_the_weights_have_a_gradient(name, shape):
    x, w, change = image((9, 11), "float64"), image(shape, "float64", 1), image(shape, "float64", 2)
    total, dw = nk.value_and_grad(lambda w: (getattr(ndimage, name)(x, w, mode="mirror") * x).sum())(w)
    for weights, ours in ((w, total), (change, (dw * change).sum())):
        assert ours == pytest.approx((expected(name, x, weights=weights, mode="mirror") * x).sum(), rel=1e-12)


def test_a_median_has_no_gradient():
    with pytest.raises(TypeError, match="percentile filter has no gradient"):
        nk.value_and_grad(lambda x: ndimage.median_filter(x, 3).sum())(X)


def test_the_gradient_of_a_flat_regions_slope_is_zero():
    step = np.repeat([3.0, 7.0], 20)
    total, gradient = nk.value_and_grad(lambda x: ndimage.gaussian_gradient_magnitude(x, 1).sum())(step)
    assert total == pytest.approx(4, rel=1e-3) and np.isfinite(gradient).all() and not gradient[:8].any()


@pytest.mark.parametrize(
    "name, call",
    [
        ("footprint", lambda x, y: ndimage.median_filter(x, footprint=y)),
        ("sigma", lambda x, y: ndimage.gaussian_filter(x, y[0, :2])),
        ("cval", lambda x, y: ndimage.sobel(x, mode="constant", cval=y.mean())),
    ],
)
def test_a_traced_setting_is_named(name, call):
    with pytest.raises(TypeError, match=f"{name} is traced"):
        nk.fuse(call)(X, X.copy())
