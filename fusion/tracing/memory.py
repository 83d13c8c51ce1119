"""Whose memory an array shows, and whether it can be written."""

from typing import Any

import numpy as np

from numkern.dispatch.arrays import device_of
from numkern.kernels.core.sharing import owner_of


def mapping_of(array: np.ndarray) -> "np.memmap[Any, Any] | None":
    """Returns the mapped file that the array shows a part of, if it does."""
    owner = owner_of(array)
    return owner if isinstance(owner, np.memmap) and not owner.flags.owndata else None


def is_locked(array: np.ndarray) -> bool:
    """Whether it is read-only, and so is the owner of its memory."""
    if not isinstance(array, np.ndarray) or array.flags.writeable:
        return False
    owner = owner_of(array)
    return not owner.flags.writeable and (owner.flags.owndata or isinstance(owner.base, bytes))


def may_overlap(target: np.ndarray, other: np.ndarray) -> bool:
    """Two mappings of one file have different addresses."""
    if mapping_of(target) is not None and (mapping := mapping_of(other)) is not None:
        return mapping.mode != "r"
    (start, end), (other_start, other_end) = _bounds(target), _bounds(other)
    return start < other_end and other_start < end


def _bounds(array: np.ndarray) -> tuple[int, int]:
    first = device_of(array).address(array)
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    return first + sum(min(each, 0) for each in reaches), first + sum(max(each, 0) for each in reaches) + array.itemsize


def knows_its_owner(array: np.ndarray) -> bool:
    """One that comes from `as_strided`, a file, another library or a GPU may show memory that others show too."""
    return isinstance(array, np.ndarray) and owner_of(array).flags.owndata
