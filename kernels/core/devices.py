"""Where arrays live. This module has the CPU; `runtime/cuda/launch.py` has the GPUs."""

import contextlib
from typing import Any

import numpy as np

from numkern.kernels.core.sizes import Sizeless
from numkern.kernels.core.specs import Spec

_OVERLAP_EFFORT = 10_000


class Device(Sizeless):
    """There is one object for each, so they compare by identity."""

    kind = "cpu"

    def __str__(self) -> str:
        return "the CPU"

    @property
    def xp(self) -> Any:
        """NumPy, or the library that stands in its place there."""
        return np

    def selected(self) -> contextlib.AbstractContextManager[Any]:
        """In this block, `xp` allocates on this device and kernels run on it."""
        return contextlib.nullcontext()

    def wait(self) -> None:
        """Until the work that has been queued is done."""

    def empty(self, spec: Spec) -> np.ndarray:
        """For a spec that is dense in some order."""
        return np.ndarray(spec.shape, spec.dtype, None, 0, spec.strides)

    def holding(self, array: np.ndarray) -> np.ndarray:
        """An array from the CPU, or from this device, as one of this device."""
        return array

    def memory_of(self, dense: np.ndarray) -> Any:
        return dense.ravel("K")

    def array_in(self, memory: Any, offset: int, spec: Spec) -> np.ndarray:
        return np.ndarray(spec.shape, spec.dtype, memory, offset, spec.strides)

    def address(self, array: np.ndarray) -> int:
        return array.ctypes.data

    def overlap(self, a: np.ndarray, b: np.ndarray) -> bool:
        """It may answer yes for arrays that only interleave."""
        return np.may_share_memory(a, b, _OVERLAP_EFFORT)  # type: ignore[arg-type]


CPU = Device()
