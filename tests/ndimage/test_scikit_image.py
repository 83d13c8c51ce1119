"""scikit-image must give the same results on numkern's filters as on SciPy's."""

import numpy as np
import pytest
import scipy.ndimage
import skimage
from skimage.filters import edges
from skimage.metrics import _structural_similarity

from numkern import ndimage

USES = {
    "canny": lambda x: skimage.feature.canny(x, 2),
    "canny_in_fortran_order": lambda x: skimage.feature.canny(np.asfortranarray(x), 2),
    "peaks": lambda x: skimage.feature.peak_local_max(skimage.filters.gaussian(x, 3), 3),
    "corners": lambda x: skimage.feature.corner_peaks(skimage.feature.corner_harris(x), min_distance=3),
    "blobs": lambda x: skimage.feature.blob_log(x, max_sigma=5, num_sigma=3),
    "gaussian_threshold": lambda x: x > skimage.filters.threshold_local(x, 35),
    "sobel": lambda x: skimage.filters.sobel(x) > 0,
    "laplace": lambda x: skimage.filters.laplace(x) > 0,
    "resize": lambda x: skimage.transform.resize(x, (50, 50)),
}
# In float64, SciPy's running mean drifts in flat regions, and its Gaussian of ones may pass 1.
FLOAT32_USES = {
    "mean_threshold": lambda x: x > skimage.filters.threshold_local(x, 35, "mean"),
    "bytes": lambda x: skimage.img_as_ubyte(skimage.filters.gaussian(np.float32(x > 0.1), 2)),
    "similarity": lambda x: skimage.metrics.structural_similarity(x, x[::-1], data_range=1),
    "spread": lambda x: scipy.ndimage.uniform_filter(x**2, 7) < scipy.ndimage.uniform_filter(x, 7) ** 2,
}


@pytest.mark.parametrize(
    "name, dtype", [*((name, "float32") for name in USES | FLOAT32_USES), *((name, "float64") for name in USES)]
)
def test_on_an_image_of_flat_regions(name, dtype, monkeypatch):
    x, use = skimage.data.shepp_logan_phantom()[::2, ::2].astype(dtype), (USES | FLOAT32_USES)[name]
    theirs, called = use(x), []

    def noting(function):
        return lambda *args, **kwargs: called.append(function) or function(*args, **kwargs)

    for function in ndimage.__all__:
        ours, original = noting(getattr(ndimage, function)), getattr(scipy.ndimage, function)
        for module in (scipy.ndimage, edges, _structural_similarity):  # these import functions by name
            if getattr(module, function, None) is original:
                monkeypatch.setattr(module, function, ours)
    np.testing.assert_array_equal(use(x), theirs)
    assert called
