"""What detectors do with their boxes. Both operators run on the CPU."""

import math

import numpy as np

from numkern.dispatch.call import dispatch
from numkern.dispatch.fused.copies import REORDER, ReorderSettings
from numkern.dispatch.ops.boxes import ALIGN, INDEX, SUPPRESS, AlignmentSettings, SuppressionSettings
from numkern.dispatch.ops.rules import check_choice
from numkern.kernels.boxes.problem import Sampling
from numkern.onnx.limits import checked_shape
from numkern.onnx.operators.checks import check_shape
from numkern.onnx.operators.table import Known, like, operator

_COPIES_PER_VALUE = 8  # Copying so many values takes as long as sampling one value of the result from a plane.


@operator("NonMaxSuppression", is_eager=True, has_new_results=True)
def _non_max_suppression(
    boxes: Known,
    scores: Known,
    limit: Known = None,
    most_overlap: Known = None,
    threshold: Known = None,
    *,
    center_point_box: int,
) -> np.ndarray:
    """Of equal scores the first box comes first. One whose score is NaN is never kept."""
    if scores.ndim != 3:
        raise ValueError(f"scores has shape {scores.shape}, but must be (images, classes, boxes)")
    check_shape("boxes", boxes, (len(scores), scores.shape[2], 4))
    settings = SuppressionSettings(
        0 if limit is None else limit.item(),
        0.0 if most_overlap is None else most_overlap.item(),
        None if threshold is None else threshold.item(),
        bool(center_point_box),
    )
    if not 0 <= settings.most_overlap <= 1:
        raise ValueError(f"iou_threshold is {settings.most_overlap}, but must be from 0 to 1")
    if settings.limit <= 0 or not scores.size:
        return np.empty((0, 3), INDEX)
    arrays = [np.ascontiguousarray(boxes, np.float32), np.ascontiguousarray(scores, np.float32)]
    chosen, counts = dispatch(SUPPRESS, arrays, settings)
    return np.concatenate([chosen[place, :kept] for place, kept in enumerate(counts.tolist())])


def _as_suits_the_kernel(x: np.ndarray, values: int) -> np.ndarray:
    """It is several times as fast with the channels last, which repays a copy if the result has enough values."""
    is_worth_a_copy = x.strides[1] != x.itemsize and x.size < _COPIES_PER_VALUE * values
    return dispatch(REORDER, [x], ReorderSettings((0, 2, 3, 1))) if is_worth_a_copy else x


@operator("RoiAlign", is_opaque=True, has_new_results=True, takes_any_type=True)
def _roi_align(
    x: np.ndarray,
    rois: np.ndarray,
    images: np.ndarray,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> np.ndarray:
    """That default is for the opsets before 16, which lack the attribute."""
    check_choice("mode", mode, ("avg", "max"))
    check_choice("coordinate_transformation_mode", coordinate_transformation_mode, ("half_pixel", "output_half_pixel"))
    if x.ndim != 4 or min(output_height, output_width) < 1 or sampling_ratio < 0:
        raise ValueError("X must have four axes, the output's sides must be positive, and sampling_ratio not negative")
    check_shape("batch_indices", images, (images.size,))
    check_shape("rois", rois, (images.size, 4))
    bins = output_height, output_width
    shape = checked_shape((len(rois), x.shape[1], *bins), x.dtype)
    images = np.ascontiguousarray(images, INDEX)
    if np.count_nonzero(images.view(np.uint64) >= len(x)):  # Negative ones count as huge.
        raise IndexError(f"its batch indices must be from 0 to {len(x) - 1}")
    if np.count_nonzero(np.isfinite(rois)) < rois.size:
        raise ValueError("the corners of its regions must be finite")
    if not x.size or not rois.size:
        return np.zeros(shape, x.dtype)
    dtype = np.float64 if x.dtype == np.float64 else np.float32
    maps = _as_suits_the_kernel(x.astype(dtype, copy=not x.flags.aligned), math.prod(shape))
    sampling = Sampling(spatial_scale, sampling_ratio, coordinate_transformation_mode == "half_pixel", mode == "max")
    arrays = [maps, np.ascontiguousarray(rois, dtype), images]
    return like(dispatch(ALIGN, arrays, AlignmentSettings(bins, sampling)), x)
