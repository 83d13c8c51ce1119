"""What all the runs of one model share."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numkern.fusion.running.cache import Programs
from numkern.fusion.running.workspace import Workspace
from numkern.kernels.core.devices import CPU, Device
from numkern.kernels.core.specs import read_only


class _Copies(NamedTuple):
    original: weakref.ref[np.ndarray]
    on_gpus: dict[Device, Any]


class Store:
    def __init__(self) -> None:
        self.programs = Programs()
        self.workspace = Workspace()
        self._has_warned = False
        self._constants: dict[int, _Copies] = {}  # by the array's id. An entry goes when its array does

    def keep(self, array: np.ndarray) -> np.ndarray:
        """Makes it a constant, which is copied to each GPU only once."""
        constants, key = self._constants, id(array)
        constants.setdefault(key, _Copies(weakref.ref(array, lambda _: constants.pop(key, None)), {}))
        return read_only(array)

    def upload(self, array: Any, device: Device) -> Any:
        if not isinstance(array, np.ndarray) or device is CPU:
            return array
        kept = self._constants.get(id(array))
        copies = kept.on_gpus if kept and kept.original() is array else {}
        if device not in copies:
            with device.selected():
                copies.setdefault(device, device.xp.asarray(np.array(array, array.dtype.newbyteorder("="))))
        return copies[device]

    def warn_once(self, warn: Callable[[], None]) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn()
