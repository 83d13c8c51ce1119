"""Arrays as a kernel's `prepare` sees them, with everything known but the values, on any device."""

import math
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

import numpy as np

from numkern.kernels.core.places import Place, recorder
from numkern.kernels.core.sizes import Size

_ON_HOST = (np.ndarray, Place, np.generic, int, float, complex, type(None))

quietly = np.errstate(all="ignore")  # NaN and infinity are data here, as in the tuned kernels


def xp_of(array: Any) -> Any:
    """NumPy, or CuPy for one of its arrays."""
    return np if isinstance(array, _ON_HOST) else sys.modules["cupy"]


class Spec(NamedTuple):
    """A way to look at an array, from its first element."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: np.dtype

    @classmethod
    def of(cls, array: np.ndarray | Place) -> Self:
        return cls(array.shape, array.strides, array.dtype)

    @classmethod
    def dense(cls, shape: tuple[int, ...], dtype: np.dtype, order: Iterable[int] | None = None) -> Self:
        """`order` lists the axes from the outermost in memory to the innermost. The default is C order."""
        strides, step = [0] * len(shape), dtype.itemsize
        for axis in reversed(list(range(len(shape)) if order is None else order)):
            strides[axis], step = step, step * max(shape[axis], 1)
        return cls(shape, tuple(strides), dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def memory_order(self) -> list[int]:
        """The axes from the outermost to the innermost."""
        return sorted(range(len(self.shape)), key=lambda axis: (-abs(self.strides[axis]), self.shape[axis] == 1))

    def is_dense(self, order: Iterable[int]) -> bool:
        dense = Spec.dense(self.shape, self.dtype, order)
        return all(size == 1 or a == b for size, a, b in zip(self.shape, self.strides, dense.strides, strict=True))

    def lies_like(self, other: "Spec") -> bool:
        same_steps = (size == 1 or i == j for size, i, j in zip(self.shape, self.strides, other.strides, strict=False))
        return (self.shape, self.dtype) == (other.shape, other.dtype) and all(same_steps)

    def dense_order(self) -> tuple[int, ...]:
        """The memory order that a result takes from this array: its own if it is dense, and otherwise C order."""
        plain, own = tuple(range(len(self.shape))), tuple(self.memory_order())
        return own if self.size and not self.is_dense(plain) and self.is_dense(own) else plain

    def pick(self, axes: Iterable[int | None]) -> "Spec":
        """These axes in this order, with a new axis of length 1 for each None."""
        (shape, strides, dtype), axes = self, tuple(axes)
        sizes = tuple([1 if axis is None else shape[axis] for axis in axes])
        return Spec(sizes, tuple([0 if axis is None else strides[axis] for axis in axes]), dtype)

    def broadcast(self, shape: tuple[int, ...]) -> "Spec":
        strides = tuple(0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True))
        return Spec(shape, (0,) * (len(shape) - len(strides)) + strides, self.dtype)

    def compact(self) -> "Spec":
        """Without the repeats of a broadcast."""
        sizes = (size if stride else min(size, 1) for size, stride in zip(self.shape, self.strides, strict=True))
        return self._replace(shape=tuple(sizes))

    def grouped(self, axis: int, groups: int) -> "Spec":
        """With `axis` cut into equal groups, which a new first axis counts."""
        members = self.shape[axis] // groups
        shape = (groups, *self.shape[:axis], members, *self.shape[axis + 1 :])
        return Spec(shape, (members * self.strides[axis], *self.strides), self.dtype)

    def empty(self, beside: np.ndarray | None = None) -> np.ndarray:
        """A new array, for a spec that is dense in some order. It is on the CPU, or on the device of that array."""
        if tape := recorder.get():
            return tape.temporary(self)
        if (xp := xp_of(beside)) is np:
            return np.ndarray(self.shape, self.dtype, None, 0, self.strides)
        return self.view(xp.empty(self.size, self.dtype))

    def view(self, array: Any) -> Any:
        if type(array) is Place:
            return array.seen_as(self._replace(dtype=array.dtype))
        if recorder.get() and Size in map(type, (*self.shape, *self.strides)):
            return Place(array, 0, self._replace(dtype=array.dtype))
        return xp_of(array).lib.stride_tricks.as_strided(array, self.shape, self.strides)

    def byte_bounds(self) -> tuple[int, int]:
        """From its first element to its lowest byte, and to the end of its highest."""
        reaches = [max(size - 1, 0) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + self.dtype.itemsize


def compact(array: np.ndarray) -> np.ndarray:
    """Without the repeats of a broadcast."""
    if 0 not in array.strides:
        return array
    return array[..., *(slice(None) if stride else slice(1) for stride in array.strides)]


def read_only(array: np.ndarray) -> np.ndarray:
    """For a new array whose values are final. Only such arrays may be shared, or be built into a tape."""
    if isinstance(array, np.ndarray):
        array.setflags(write=False)
    return array


def working_dtype(result: np.dtype) -> np.dtype:
    """The dtype that a result is computed in: float16 is only for storage."""
    return np.promote_types(result, np.float32)


class Prepared(NamedTuple):
    """A kernel made ready for one problem."""

    run: Callable[..., None]  # takes the results, then the op's arrays
    nbytes: int = 0  # what it keeps alive


def optional_view(spec: Spec | None, array: np.ndarray | None) -> np.ndarray | None:
    return None if spec is None or array is None else spec.view(array)
