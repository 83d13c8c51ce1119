"""The rules and kernels of the ops for a detector's boxes. Only ONNX's operators call them, and check their arrays."""

from typing import NamedTuple

import numpy as np

from numkern.dispatch.registry import Op, Outcome
from numkern.kernels.boxes import alignment, suppression
from numkern.kernels.boxes.problem import Alignment, Sampling, Suppression
from numkern.kernels.core.sizes import smaller
from numkern.kernels.core.specs import Spec

INDEX = np.dtype(np.int64)


class SuppressionSettings(NamedTuple):
    limit: int
    most_overlap: float
    threshold: float | None
    is_centred: bool


def _suppression_rule(boxes: Spec, scores: Spec, out: None, settings: SuppressionSettings) -> Outcome:
    """The results are room for each class's rows of (image, class, box), and how many it has kept."""
    images, classes, count = scores.shape
    problem = Suppression(scores, smaller(settings.limit, count), *settings[1:])
    chosen, counts = Spec.dense((images * classes, problem.limit, 3), INDEX), Spec.dense((images * classes,), INDEX)
    return Outcome(chosen, problem, None, (counts,))


SUPPRESS = Op("non_max_suppression", ("boxes", "scores"), _suppression_rule, bundle=tuple, public=False)
SUPPRESS.add_tuned("simd", suppression.prepare)


class AlignmentSettings(NamedTuple):
    bins: tuple[int, int]
    sampling: Sampling


def _alignment_rule(x: Spec, regions: Spec, images: Spec, out: None, settings: AlignmentSettings) -> Outcome:
    y = Spec.dense((regions.shape[0], x.shape[1], *settings.bins), x.dtype)
    return Outcome(y, Alignment(x, y, settings.sampling))


ALIGN = Op("roi_align", ("x", "regions", "images"), _alignment_rule, public=False)
ALIGN.add_tuned("simd", alignment.prepare)
