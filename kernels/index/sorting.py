"""Sorts a scatter-add's indices, on either device, so that each result can gather its own terms in order."""

from typing import Any

import numpy as np

from numkern.kernels.core.specs import Spec, xp_of
from numkern.kernels.index.problem import ScatterAdd


def in_range(indices: Any, size: int) -> Any:
    return np.clip(np.where(indices < 0, indices + size, indices), 0, size - 1)


def sorted_spec(problem: ScatterAdd, dtype: type) -> Spec:
    """Of both arrays that `sorted_indices` gives."""
    lines = problem.indices.compact().shape[:-1]
    return Spec.dense((*lines, problem.x.shape[-1]), np.dtype(dtype)).broadcast(problem.x.shape)


def sorted_indices(problem: ScatterAdd, indices: Any, dtype: type) -> tuple[Any, Any]:
    """The indices of each line in ascending order, and where in the line each has stood."""
    own = problem.indices._replace(shape=(*problem.indices.compact().shape[:-1], problem.x.shape[-1]))
    targets = in_range(own.view(indices), problem.y.shape[-1])
    # A plain sort of both in one number is several times as fast as a stable argsort.
    xp, bits = xp_of(indices), own.shape[-1].bit_length()
    both = xp.sort(targets << bits | xp.arange(own.shape[-1]), -1)
    return (both >> bits).astype(dtype, "C"), (both & (1 << bits) - 1).astype(dtype, "C")
