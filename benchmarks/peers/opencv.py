"""The image filters in OpenCV."""

import importlib
from typing import Any

import numpy as np

from numkern.benchmarks.cases.families import Case
from numkern.benchmarks.cases.filters import Filtering
from numkern.benchmarks.harness.timing import Run


def opencv_run(case: Case, arrays: list[Any]) -> Run | None:
    """It has two axes only, and medians of more than 5x5 only for bytes."""
    x, size, sigma = arrays[0], case.settings.get("size", 1), case.settings.get("sigma", 0)
    if not isinstance(case, Filtering) or x.ndim != 2 or (case.op == "median_filter" and size > 5 and x.itemsize > 1):
        return None
    cv2 = importlib.import_module("cv2")
    box, reflect = np.ones((size, size), np.uint8), {"borderType": cv2.BORDER_REFLECT}
    runs: dict[str, Run] = {
        "gaussian_filter": lambda: cv2.GaussianBlur(x, (8 * sigma + 1,) * 2, sigma, **reflect),
        "uniform_filter": lambda: cv2.blur(x, box.shape, **reflect),
        "correlate": lambda: cv2.filter2D(x, -1, arrays[1], **reflect),
        "maximum_filter": lambda: cv2.dilate(x, box, **reflect),
        "median_filter": lambda: cv2.medianBlur(x, size),
        "grey_opening": lambda: cv2.morphologyEx(x, cv2.MORPH_OPEN, box, **reflect),
    }
    return runs[case.op]
