"""The arrays that a traced function uses without getting them as arguments.

They are read when the program runs, by which time the function may have changed them. So each is copied when it is
used. Copying weights on every call would be slow, so a large array that has lasted through a whole trace unchanged, and
therefore comes from outside, is from then on read in place. Frozen functions keep their copies, and all
traces that find the same values share one.
"""

import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from numkern.fusion.graph.nodes import Source, Value, constant, current_source
from numkern.kernels.core.devices import CPU, Device
from numkern.kernels.core.sharing import owner_of
from numkern.kernels.core.specs import compact, read_only

_SMALL_BYTES, _LARGE_BYTES = 16 << 10, 256 << 10
_SAMPLES = 128
_MOST_ALIKE = 8  # frozen arrays that differ although their samples are equal

_lasting: weakref.WeakValueDictionary[tuple[int, Source], Any] = weakref.WeakValueDictionary()
_frozen: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()


class _Use(NamedTuple):
    array: np.ndarray
    value: Value
    source: Source


class Captures:
    def __init__(self, snapshots: bool) -> None:
        self._snapshots = snapshots
        self._small: dict[Hashable, Value] = {}
        self._uses: dict[Hashable, _Use] = {}  # by address, which no other array can have while this keeps it alive
        self._samples: list[tuple[np.ndarray, bytes, Source]] = []

    def value_of(self, array: np.ndarray, device: Device, *, in_place: bool = False) -> Value:
        """`in_place` is for one that came with the arguments, and is read as they are."""
        if array.nbytes <= _SMALL_BYTES:
            if device is not CPU:  # to compare it on every call would be to wait for it
                return self._copy_of(array, device)
            key: Hashable = (array.tobytes(), array.shape, array.strides, array.dtype)
            return self._small.get(key) or self._small.setdefault(key, self._copy_of(array, device))
        key = (device.address(array), array.shape, array.strides, array.dtype)
        use = self._uses.get(key)
        if use is None or not (use.value.constant is use.array or _are_equal(use.value.node.settings, array)):
            source = current_source()
            in_place = not self._snapshots and (in_place or _is_lasting(array, source))
            use = self._uses[key] = _Use(array, constant(array) if in_place else self._copy_of(array, device), source)
        if use.value.constant is use.array:
            self.watch(array, current_source())
        return use.value

    def _copy_of(self, array: np.ndarray, device: Device) -> Value:
        return constant(_shared_snapshot(array, device) if self._snapshots else _snapshot(array))

    def watch(self, array: np.ndarray, source: Source) -> None:
        """For one that is read in place. A sample shows most changes that a function could make by mistake."""
        if isinstance(array, np.ndarray):
            self._samples.append((array, _sample(array), source))

    def release(self, array: np.ndarray) -> None:
        """Keep no reference to its memory, unless that is read in place."""
        owner = owner_of(array)
        self._uses = {key: use for key, use in self._uses.items() if owner_of(use.array) is not owner}

    def finish(self) -> None:
        """When the function has returned."""
        for array, sample, source in self._samples:
            if _sample(array) != sample:
                raise TypeError(
                    f"{source}: an array of shape {array.shape} that is used here changes before the function returns, "
                    "but a fused function reads it only then; change a copy"
                )
        for array, value, source in () if self._snapshots else self._uses.values():
            if _can_last(array) and value.constant is not array and _are_equal(value.node.settings, array):
                _lasting[id(owner_of(array)), source] = owner_of(array)
        self._uses, self._samples = {}, []


def _can_last(array: np.ndarray) -> bool:
    """A GPU copies so fast that it always does. Zeros are scratch that a later call may well use."""
    return isinstance(array, np.ndarray) and compact(array).nbytes > _LARGE_BYTES and any(_sample(array))


def _is_lasting(array: np.ndarray, source: Source) -> bool:
    """A mapped file may not even fit in memory."""
    owner = owner_of(array)
    return array.nbytes > _LARGE_BYTES and (isinstance(owner, np.memmap) or (id(owner), source) in _lasting)


def _snapshot(array: np.ndarray) -> np.ndarray:
    return np.broadcast_to(compact(array).copy("K"), array.shape) if 0 in array.strides else array.copy("K")


def _shared_snapshot(array: np.ndarray, device: Device) -> np.ndarray:
    looks = (
        device,
        array.shape,
        array.strides,
        array.dtype,
        hash(_sample(array)) if device is CPU else device.address(array),
    )
    for number in range(_MOST_ALIKE):
        known = _frozen.get(key := (looks, number))
        if known is None:
            break
        if _are_equal(known, array):
            return known
    snapshot = _frozen[key] = read_only(_snapshot(array))
    return snapshot


def _sample(array: np.ndarray) -> bytes:
    return (array if array.nbytes <= _SMALL_BYTES else array.flat[:: array.size // _SAMPLES | 1]).tobytes()


def _are_equal(a: np.ndarray, b: np.ndarray) -> bool:
    """Bit for bit, so that NaN is equal to itself and -0.0 is not 0.0."""
    a, b = compact(a), compact(b)
    if isinstance(a, np.ndarray) and a.strides == b.strides and a.flags.forc and a.nbytes % 8 == 0:
        return bool((a.ravel("K").view(np.uint64) == b.ravel("K").view(np.uint64)).all())
    if a.dtype.kind == "c":
        return _are_equal(a.real, b.real) and _are_equal(a.imag, b.imag)
    bits = f"u{a.dtype.itemsize}" if a.dtype.itemsize <= 8 else a.dtype
    return bool((a.view(bits) == b.view(bits)).all())
