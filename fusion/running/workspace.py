"""The memory of a program's intermediate values."""

import math

import numpy as np

from numkern.kernels.core.devices import CPU, Device
from numkern.kernels.runtime.cpu.scratch import aligned_bytes

SHARED_WORKSPACE_BYTES = 48 << 20  # the most that a workspace keeps if no function of the user's owns it


class Workspace:
    """Keeps the memory of intermediate values for the next call, because fresh pages are slow to touch."""

    def __init__(self, kept_bytes: float = math.inf) -> None:
        self._kept_bytes = kept_bytes
        self._spare: list[np.ndarray] = []

    def borrow(self, size: int, device: Device) -> np.ndarray:
        if device is not CPU:  # its pool keeps memory too, and knows which stream may still be using it
            return device.xp.empty(size, np.uint8)
        try:
            memory = self._spare.pop()
            if memory.size >= size:
                return memory
            del memory
        except IndexError:  # this is the first call, or another thread has it
            pass
        return aligned_bytes(size)

    def give_back(self, memory: np.ndarray) -> None:
        if isinstance(memory, np.ndarray) and memory.size <= self._kept_bytes:
            self._spare = [memory]
