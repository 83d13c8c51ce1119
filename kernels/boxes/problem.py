"""What the kernels for boxes compute. Their arrays are in C order, unless a field says otherwise."""

from typing import NamedTuple

from numkern.kernels.core.specs import Spec


class Suppression(NamedTuple):
    """Each class of each image keeps its best boxes, and passes over those that overlap one that it has kept."""

    scores: Spec  # (images, classes, boxes), beside boxes of (images, boxes, 4)
    limit: int  # of the boxes that a class keeps
    most_overlap: float  # as intersection over union
    threshold: float | None  # which a score must exceed
    is_centred: bool  # A box is then its centre and its sides, and otherwise two opposite corners.


class Sampling(NamedTuple):
    scale: float  # from a region's coordinates to the image's
    samples: int  # of a bin along each axis, or 0 for one in each of its pixels
    is_shifted: bool  # Whole coordinates are then the pixels' corners. Otherwise they are their centres.
    is_max: bool


class Alignment(NamedTuple):
    """Each region (left, top, right, bottom) is cut into bins, and each bin pools a grid of interpolated samples."""

    x: Spec  # (images, channels, height, width), with any strides that are whole elements
    y: Spec  # (regions, channels, bins down, bins across)
    sampling: Sampling
