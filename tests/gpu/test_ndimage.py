"""`numkern.ndimage` on GPU arrays."""

import numpy as np
import pytest
from support.filters import FLOATING_CALLS, assert_like, calls, expected, image
from support.gpu import check_fused_on_gpu, to_device, to_host, with_gradients

from numkern import ndimage


@pytest.mark.parametrize(
    "shape, dtype, mode",
    [((12, 40), "float32", "reflect"), ((12, 40), "uint8", "constant"), ((5, 4, 9), "int16", "wrap")],
    ids=str,
)
def test_every_function(cp, shape, dtype, mode):
    x = image(shape, dtype)
    for name, settings in calls(len(shape)) + FLOATING_CALLS * (dtype == "float32"):
        result = getattr(ndimage, name)(to_device(cp, x), mode=mode, cval=7, **settings)
        assert_like(to_host(cp, result), expected(name, x, mode=mode, cval=7, **settings), name)


def test_weights_footprints_and_outputs_on_the_gpu(cp):
    x, w = image((12, 40)), image((3, 2), seed=1)
    given, weights, out = to_device(cp, (x, w, np.zeros_like(x)))
    assert ndimage.convolve(given, weights, out) is out
    assert_like(out.get(), expected("convolve", x, weights=w), "convolve")
    assert ndimage.median_filter(given, footprint=weights > 0, output=out) is out
    assert_like(out.get(), expected("median_filter", x, footprint=w > 0), "median_filter")
    both = x + 1j * x[::-1]
    assert_like(ndimage.sobel(to_device(cp, both)).get(), expected("sobel", both), "sobel")


def test_weights_of_zero_are_left_out(cp):
    x, cross = image((6, 9)), np.float32([[0, 1, 0], [1, 1, 1], [0, 1, 0]])
    x[0, 0], x[3, 5] = np.nan, np.inf
    result = ndimage.correlate(*to_device(cp, (x, cross)))
    np.testing.assert_allclose(result.get(), expected("correlate", x, weights=cross), rtol=1e-6)


def test_windows_far_longer_than_the_array(cp):
    x = image((3, 4))
    for name, size in (("uniform_filter", 1000), ("median_filter", 70)):
        result = getattr(ndimage, name)(to_device(cp, x), size, mode="nearest")
        assert_like(result.get(), getattr(ndimage, name)(x, size, mode="nearest"), name)


def test_devices_do_not_mix(cp):
    x = image((4, 4))
    for call in (lambda: ndimage.correlate(x, cp.asarray(x)), lambda: ndimage.sobel(cp.asarray(x), output=x)):
        with pytest.raises(TypeError, match="one device"):
            call()


def test_fused_with_gradients(cp):
    check_fused_on_gpu(cp, with_gradients(lambda x: ndimage.gaussian_filter(x, 1) * x), image((12, 20)))
