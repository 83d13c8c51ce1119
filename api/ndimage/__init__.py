"""The filters of `scipy.ndimage`, with its signatures and results, for NumPy, CuPy and Dask arrays of any rank.

They share these arguments:

- `output`: an array for the result, or its dtype. The default is the input's, in which sums drop their fractions.
- `mode`: how `a b c d` goes on past its ends. "reflect" gives `b a | a b c d`, "mirror" `c b | a b c d`, "nearest"
  `a a | a b c d` and "wrap" `c d | a b c d`. "constant" pads with `cval`. A separable filter takes one for each axis.
- `origin`: moves the window towards lower indices by so many places.
- `axes`: those that are filtered. The default is all.
- `size` or `footprint`: the window's lengths, or an array that is true where it has taps.
"""

from numkern.ndimage._derivatives import gaussian_gradient_magnitude, gaussian_laplace, laplace, prewitt, sobel
from numkern.ndimage._linear import (
    convolve,
    convolve1d,
    correlate,
    correlate1d,
    gaussian_filter,
    gaussian_filter1d,
    uniform_filter,
    uniform_filter1d,
)
from numkern.ndimage._morphology import (
    grey_closing,
    grey_dilation,
    grey_erosion,
    grey_opening,
    maximum_filter,
    maximum_filter1d,
    minimum_filter,
    minimum_filter1d,
)
from numkern.ndimage._rank import median_filter, percentile_filter, rank_filter

__all__ = [
    "convolve",
    "convolve1d",
    "correlate",
    "correlate1d",
    "gaussian_filter",
    "gaussian_filter1d",
    "gaussian_gradient_magnitude",
    "gaussian_laplace",
    "grey_closing",
    "grey_dilation",
    "grey_erosion",
    "grey_opening",
    "laplace",
    "maximum_filter",
    "maximum_filter1d",
    "median_filter",
    "minimum_filter",
    "minimum_filter1d",
    "percentile_filter",
    "prewitt",
    "rank_filter",
    "sobel",
    "uniform_filter",
    "uniform_filter1d",
]

# Pickles then name these by their public place.
for _name in __all__:
    globals()[_name].__module__ = __name__


def __getattr__(name: str) -> object:
    raise AttributeError(f"numkern.ndimage has no {name!r}; for SciPy's other functions, import scipy.ndimage too")
