"""The arrays that a traced function uses without getting them as arguments.

A program runs after the function has returned, and the function may have changed them by then. So each use takes a
copy, or finds an earlier copy that is equal. No reference to the array itself is kept, since `accumulators.py` and
`filled.py` need to see it die.
"""

from collections.abc import Hashable

import numpy as np

from numkern.fusion.graph.nodes import Value, constant
from numkern.fusion.tracing.contents import SMALL_BYTES, are_equal, shared_snapshot, snapshot
from numkern.kernels.core.devices import CPU, Device


class Captures:
    def __init__(self, snapshots: bool) -> None:
        self._snapshots = snapshots
        self._small: dict[Hashable, Value] = {}
        self._latest: dict[Hashable, Value] = {}  # by address, which says only which copy to compare with
        self.copies: list[np.ndarray] = []  # while something holds these, later traces need not make them again

    def value_of(self, array: np.ndarray, device: Device) -> Value:
        if array.nbytes <= SMALL_BYTES:
            if device is not CPU:  # to compare it on every call would be to wait for it
                return self._copy_of(array, device)
            key: Hashable = (array.tobytes(), array.shape, array.strides, array.dtype)
            return self._small.get(key) or self._small.setdefault(key, self._copy_of(array, device))
        key = (device.address(array), array.shape, array.strides, array.dtype)
        value = self._latest.get(key)
        if value is None or not are_equal(value.node.settings, array):
            value = self._latest[key] = self._copy_of(array, device)
        return value

    def _copy_of(self, array: np.ndarray, device: Device) -> Value:
        if not self._snapshots and (device is not CPU or array.nbytes <= SMALL_BYTES):
            return constant(snapshot(array))
        self.copies.append(shared_snapshot(array))
        return constant(self.copies[-1])
