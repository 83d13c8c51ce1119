"""What may be passed for an array: anything that converts to one, or a stand-in that takes the call over."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np

from numkern.dispatch.registry import Op

_DLPACK_CPU = 1


class StandIn:
    """Has a shape and a dtype, but no values that a kernel could read."""

    __slots__ = ()

    def take_over(self, op: Op, arrays: Sequence[Any], settings: Any, out: Any) -> Any:
        """Called in place of the dispatcher, with the same arguments."""
        raise NotImplementedError


class WithStandIn(tuple[Any, ...]):
    """The arrays of a call that is taken over. Its type tells the dispatcher so without a look at each."""

    stand_in: StandIn

    @classmethod
    def of(cls, arrays: Iterable[Any], stand_in: StandIn) -> Self:
        marked = cls(arrays)
        marked.stand_in = stand_in
        return marked


def is_masked(value: Any) -> bool:
    return type(value) is not np.ndarray and isinstance(value, np.ndarray) and isinstance(value, np.ma.MaskedArray)


def _is_on_gpu(value: Any) -> bool:
    if hasattr(type(value), "__dlpack_device__"):
        return value.__dlpack_device__()[0] != _DLPACK_CPU
    return hasattr(value, "__cuda_array_interface__")


def refuse_devices(names: tuple[str, ...], values: tuple[Any, ...]) -> None:
    on_gpu = [name for name, value in zip(names, values, strict=True) if _is_on_gpu(value)]
    on_cpu = [name for name, value in zip(names, values, strict=True) if value is not None and name not in on_gpu]
    if on_gpu:
        mixed = f" and {', '.join(on_cpu)} on the CPU" if on_cpu else ""
        raise TypeError(f"{', '.join(on_gpu)} on a GPU{mixed}: numkern has only CPU kernels, so pass NumPy arrays")


def as_array(name: str, value: Any) -> np.ndarray:
    if value is None or is_masked(value):
        why = "must be an array" if value is None else f"its mask would be lost; pass {name}.filled(value)"
        raise TypeError(f"{name} is {'None' if value is None else 'a masked array'}, but {why}")
    try:
        if type(value) is int:
            return np.asarray(float(value))  # it may be too long for any integer dtype
        return (
            np.from_dlpack(value)
            if hasattr(value, "__dlpack__") and not hasattr(value, "__array__")
            else np.asarray(value)
        )
    except (BufferError, OverflowError, RuntimeError, TypeError, ValueError) as error:
        kind = ValueError if isinstance(error, ValueError) else TypeError
        raise kind(f"{name} is a {type(value).__name__} that cannot be read as an array: {error}") from error


def read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view
