"""Makes the nodes that take values by integer arrays, or add them up along an axis. The arguments are NumPy's."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from numkern.dispatch.fused.indexing import CUMSUM, GATHER, GatherSettings, ScanSettings
from numkern.fusion.graph import operations, views
from numkern.fusion.graph.nodes import Value
from numkern.kernels.core.specs import working_dtype


def _along(x: Value, axis: int | None) -> tuple[Value, int]:
    return (views.reshape(x, -1), 0) if axis is None or not x.shape else (x, normalize_axis_index(axis, len(x.shape)))


def take_along_axis(x: Value, indices: Value, axis: int | None = -1, *, checked: bool = True) -> Value:
    x, axis = _along(x, axis)
    if indices.dtype.kind not in "iu":
        raise IndexError(f"the indices have dtype {indices.dtype}, but must be integers")
    if len(indices.shape) != len(x.shape):
        raise ValueError(f"the indices have shape {indices.shape}, but need as many axes as the array, {x.shape}")
    if indices.dtype.kind == "u" and indices.dtype.itemsize == 8:  # the largest would count from the end
        indices = operations.ufunc(np.minimum, indices, 2**63 - 1)
    return operations.call(GATHER, (x, operations.astype(indices, np.int64)), GatherSettings(axis, checked)).result


def take(x: Value, indices: Value, axis: int | None = None, *, checked: bool = True) -> Value:
    x, axis = _along(x, axis)
    in_line = [math.prod(indices.shape) if other == axis else 1 for other in range(len(x.shape))]
    taken = take_along_axis(x, views.reshape(indices, in_line), axis, checked=checked)
    return views.reshape(taken, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def cumsum(x: Value, axis: int | None = None, dtype: Any = None) -> Value:
    (x, axis), dtype = _along(x, axis), np.ones(1, x.dtype).cumsum(dtype=dtype).dtype
    terms = operations.astype(operations.astype(x, dtype), working_dtype(dtype) if dtype.kind == "f" else dtype)
    return operations.astype(operations.call(CUMSUM, [terms], ScanSettings(axis)).result, dtype)
