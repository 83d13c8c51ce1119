"""Non-maximum suppression. A task takes one class of one image.

Its candidates leave a heap in the order of their scores, so few of them are ever sorted if the limit is low. Each meets
the boxes that were kept a vector at a time.
"""

from typing import NamedTuple

import numpy as np

from numkern.kernels.boxes.problem import Suppression
from numkern.kernels.compiler.simd import (
    Floats,
    Table,
    any_lane,
    as_table,
    cast,
    inline,
    lanes,
    load,
    maximum,
    minimum,
    splat,
)
from numkern.kernels.compiler.simd.last_bits import bits_of, product
from numkern.kernels.core.specs import Prepared
from numkern.kernels.runtime.cpu.interrupts import is_interrupted
from numkern.kernels.runtime.cpu.job import Job, Kernel
from numkern.kernels.runtime.cpu.tasks import Tasks

_SINGLE = np.dtype(np.float32)
_LAST_BOX = 0xFFFFFFFF
_MAGNITUDE = 0x7FFFFFFF
_EDGES = 4


class SuppressionPlan(NamedTuple):
    classes: int
    boxes: int
    limit: int
    most_overlap: float
    threshold: float
    has_threshold: bool
    is_centred: bool


@inline
def _sift_down(heap: Table, count: int, place: int, key: int) -> None:
    while 2 * place + 1 < count:
        child = 2 * place + 1
        child += int(heap[min(child + 1, count - 1)] > heap[child])
        if heap[child] < key:
            break
        heap[place] = heap[child]
        place = child
    heap[place] = key


@inline
def _fill_heap(heap: Table, scores: Floats, plan: SuppressionPlan) -> int:
    """A key has the score's bits above the box's number, such that of equal scores the first box is the largest."""
    count = 0
    for first in range(0, plan.boxes, lanes(scores)):
        if plan.has_threshold and not any_lane(load(scores + first, plan.boxes - first) > plan.threshold):
            continue
        for box in range(first, min(first + lanes(scores), plan.boxes)):
            score = scores[box]
            bits = bits_of(score) & _MAGNITUDE
            heap[count] = ((-bits if score < 0 else bits) << 32) + (_LAST_BOX - box)
            count += int(score > plan.threshold if plan.has_threshold else score == score)
    for place in range(count // 2 - 1, -1, -1):
        _sift_down(heap, count, place, heap[place])
    return count


@inline
def _write_edges(edges: Floats, step: int, box: Floats, is_centred: bool) -> None:
    """The two lower edges come first."""
    for axis in range(2):
        first, second = box[axis], box[2 + axis]
        edges[axis * step] = first - second / 2 if is_centred else min(first, second)
        edges[(2 + axis) * step] = first + second / 2 if is_centred else max(first, second)


@inline
def _overlaps_earlier(edges: Floats, step: int, kept: int, most_overlap: float) -> bool:
    """It compares the box after those that are kept. Whole coordinates often tie, so no rounding is left out."""
    top, left = splat(edges[kept], edges), splat(edges[step + kept], edges)
    bottom, right = splat(edges[2 * step + kept], edges), splat(edges[3 * step + kept], edges)
    area = product(bottom - top, right - left)
    for i in range(0, kept, lanes(edges)):
        tops, lefts = load(edges + i, kept - i), load(edges + (step + i), kept - i)
        bottoms, rights = load(edges + (2 * step + i), kept - i), load(edges + (3 * step + i), kept - i)
        height = maximum(minimum(bottom, bottoms) - maximum(top, tops), 0.0)
        width = maximum(minimum(right, rights) - maximum(left, lefts), 0.0)
        shared = product(height, width)
        if any_lane(shared / (area + product(bottoms - tops, rights - lefts) - shared) > most_overlap):
            return True
    return False


def _suppress(
    tasks: Tasks, scratch: Floats, plan: SuppressionPlan, chosen: Table, counts: Table, boxes: Floats, scores: Floats
) -> None:
    heap = as_table(scratch)
    edges = cast(heap + plan.boxes, scratch)
    for task in tasks:
        own_boxes = boxes + task // plan.classes * plan.boxes * _EDGES
        waiting = _fill_heap(heap, scores + task * plan.boxes, plan)
        kept = 0
        while waiting > 0 and kept < plan.limit and not is_interrupted(scratch):
            box = _LAST_BOX - (heap[0] & _LAST_BOX)
            waiting -= 1
            _sift_down(heap, waiting, 0, heap[waiting])
            _write_edges(edges + kept, plan.limit, own_boxes + box * _EDGES, plan.is_centred)
            if not _overlaps_earlier(edges, plan.limit, kept, plan.most_overlap):
                row = chosen + 3 * (task * plan.limit + kept)
                row[0], row[1], row[2] = task // plan.classes, task % plan.classes, box
                kept += 1
        counts[task] = kept


_SUPPRESS = Kernel(_suppress, dtypes=(_SINGLE,))


def prepare(problem: Suppression, threads: int) -> Prepared:
    images, classes, boxes = problem.scores.shape
    limit, threshold = problem.limit, problem.threshold
    plan = SuppressionPlan(
        classes, boxes, limit, problem.most_overlap, threshold or 0.0, threshold is not None, problem.is_centred
    )
    scratch = 8 * boxes + _EDGES * _SINGLE.itemsize * limit
    cycles = problem.scores.size * (8 + limit // 4)
    job = Job(_SUPPRESS, _SINGLE, plan, tasks=images * classes, cycles=cycles, threads=threads, scratch=scratch)
    return Prepared(job, job.nbytes)
