"""Calls of `numkern.ndimage`, and their comparison with SciPy's."""

import numpy as np
import scipy.ndimage
from numpy.lib.stride_tricks import sliding_window_view

from numkern import ndimage

MODES = ["reflect", "mirror", "nearest", "wrap", "constant"]
SUMS = ("co", "gaussian", "uniform", "sobel", "prewitt", "laplace")
_NUMPY_MODES = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge"}


def image(shape, dtype="float32", seed=0):
    """Integers fill their range, so that sums wrap and rounding shows."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind in "fc":
        values = 30 * rng.standard_normal((2, *shape))
        return np.asarray(values[0] + 1j * values[1] if dtype.kind == "c" else values[0], dtype)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.asarray(rng.integers(max(low, -(2**20)), min(high, 2**20), shape, endpoint=True), dtype)


def windows(x, size, mode="reflect", **more):
    """Each pixel's window along a further axis."""
    padded = np.pad(x, (size // 2, (size - 1) // 2), _NUMPY_MODES.get(mode, mode), **more)
    return sliding_window_view(padded, (size,) * x.ndim).reshape(*x.shape, -1)


def calls(rank):
    """Each function at least once, with even windows, origins and footprints. By name: its arguments."""
    rng, shape = np.random.default_rng(rank), (4, 3, 2, 2)[:rank]
    holes = rng.random(shape) < 0.7 if rank > 1 else np.ones(shape, bool)  # SciPy's 1-D ranks ignore holes
    weights, origin, sizes = rng.standard_normal(shape), [1, -1, 0, -1][:rank], (7, 12, 2, 3)[:rank]
    holes.flat[:2] = True
    return [
        ("correlate", {"weights": weights, "origin": origin}),
        ("convolve", {"weights": rng.integers(-2, 3, shape), "origin": origin}),
        ("correlate1d", {"weights": rng.standard_normal(14), "axis": 0, "origin": -7}),
        ("convolve1d", {"weights": [1, 0, -3, 2], "origin": 1}),
        ("gaussian_filter", {"sigma": (1.5, 0.7, 0, 1)[:rank]}),
        ("gaussian_filter1d", {"sigma": 2, "order": 3, "radius": 5}),
        ("uniform_filter", {"size": sizes, "origin": origin}),
        ("uniform_filter1d", {"size": 27}),
        ("sobel", {"axis": -1}),
        ("prewitt", {"axis": 0}),
        ("laplace", {}),
        ("minimum_filter", {"size": sizes, "origin": origin}),
        ("maximum_filter", {"footprint": holes, "origin": origin}),
        ("minimum_filter1d", {"size": 4, "axis": 0, "origin": 1}),
        ("maximum_filter1d", {"size": 31}),
        ("median_filter", {"size": 3}),
        ("rank_filter", {"rank": -2, "footprint": holes, "origin": origin if rank > 1 else 0}),
        ("percentile_filter", {"percentile": 30, "size": sizes}),
        ("grey_erosion", {"structure": rng.integers(-5, 9, shape), "footprint": holes}),
        ("grey_dilation", {"size": sizes, "origin": origin}),
        ("grey_opening", {"size": shape, "origin": origin}),
        ("grey_closing", {"footprint": holes}),
    ]


# In an integer dtype, these turn one term's difference of one into a larger one.
FLOATING_CALLS = [("gaussian_laplace", {"sigma": 1.2}), ("gaussian_gradient_magnitude", {"sigma": 1, "truncate": 3})]


def assert_like(ours, theirs, name):
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    if ours.dtype.kind in "fc":
        is_exact = not name.startswith((*SUMS, "grey_erosion"))
        tolerance = 0 if is_exact else 5e-7 if ours.real.itemsize == 4 else 1e-13
        np.testing.assert_allclose(
            ours, theirs, rtol=0, atol=tolerance * np.nanmax(abs(theirs), initial=0), err_msg=name
        )
    elif name.startswith("gaussian"):
        differences = abs(ours.astype(float) - theirs)
        assert differences.max() <= 1 and differences.sum() <= 1 + ours.size / 1000, name
    else:
        np.testing.assert_array_equal(ours, theirs, name)


def expected(name, x, **settings):
    return getattr(scipy.ndimage, name)(np.array(x, x.dtype.newbyteorder("="), order="C"), **settings)


def check(name, x, **settings):
    before = x.copy()
    assert_like(getattr(ndimage, name)(x, **settings), expected(name, x, **settings), name)
    np.testing.assert_array_equal(x, before)
