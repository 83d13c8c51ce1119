"""Turns a call's array arguments into arrays of one device, or finds the stand-in that takes the call over."""

from collections.abc import Callable
from typing import Any

import numpy as np

from numkern.dispatch.arrays import (
    OnGpu,
    StandIn,
    WithStandIn,
    as_array,
    device_of,
    is_dask_array,
    is_masked,
    mixed_devices,
    refuse_mixed,
)
from numkern.kernels.runtime.cuda.launch import is_cupy


def arrays(
    lazy: StandIn, names: tuple[str, ...], values: tuple[Any, ...], out: Any = None, optional: int = 0
) -> tuple[Any, ...]:
    """The array arguments as ndarrays, or as the stand-ins that they are. The last `optional` of them may be None.

    `lazy` takes the call over if one is a Dask array.
    """
    needed = len(values) - optional
    if out is not None and not (type(out) is np.ndarray and out.flags.writeable):
        return _converted(lazy, names, values, out, needed)
    stand_in = None
    for position, value in enumerate(values):
        if type(value) is not np.ndarray and (value is not None or position < needed):
            if not isinstance(value, StandIn):
                return _converted(lazy, names, values, out, needed)
            stand_in = value if stand_in is None else stand_in
    return values if stand_in is None else WithStandIn.of(values, stand_in)


def _converted(
    lazy: StandIn, names: tuple[str, ...], values: tuple[Any, ...], out: Any, needed: int
) -> tuple[Any, ...]:
    stand_in = next((value for value in (*values, out) if isinstance(value, StandIn)), None)
    if stand_in is None and any(map(is_dask_array, (*values, out))):
        return WithStandIn.of(_as_arrays(names, values, needed, is_dask_array), lazy)
    if stand_in is None and not all(value is None or is_cupy(value) for value in (*values, out)):
        refuse_mixed(zip((*names, "out"), (*values, out), strict=True))
    if out is not None and not isinstance(out, StandIn) and not is_cupy(out):
        if not isinstance(out, np.ndarray) or is_masked(out):
            raise TypeError(f"out is a {type(out).__name__}, but must be a plain NumPy or CuPy array")
        if not out.flags.writeable:
            raise ValueError("out is read-only, but must be writable")
    converted = _as_arrays(names, values, needed, lambda value: isinstance(value, StandIn))
    if stand_in is not None:
        return WithStandIn.of(converted, stand_in)
    return _on_one_gpu(names, converted, out) if any(map(is_cupy, (*converted, out))) else converted


def _as_arrays(
    names: tuple[str, ...], values: tuple[Any, ...], needed: int, stays: Callable[[Any], bool]
) -> tuple[Any, ...]:
    given = [
        value if stays(value) or (value is None and i >= needed) else as_array(names[i], value)
        for i, value in enumerate(values)
    ]
    return _with_weak_numbers(values, given)


def _on_one_gpu(names: tuple[str, ...], given: tuple[Any, ...], out: Any) -> OnGpu:
    """What is still on the CPU by now is a number."""
    named = zip((*names, "out"), (*given, out), strict=True)
    places = [(name, device_of(array)) for name, array in named if is_cupy(array)]
    device = places[0][1]
    if any(place is not device for _, place in places):
        raise mixed_devices(places)
    return OnGpu.of([device.holding(each) if isinstance(each, np.ndarray) else each for each in given], device)


def _with_weak_numbers(values: tuple[Any, ...], given: list[Any]) -> tuple[Any, ...]:
    """A Python number takes the precision of the arrays beside it, as in NumPy."""
    is_number = [type(value) in (bool, int, float, complex) for value in values]
    if not any(is_number):
        return tuple(given)
    dtypes = [
        a.dtype for a, weak in zip(given, is_number, strict=True) if a is not None and not weak and a.dtype.kind in "fc"
    ]
    with np.errstate(over="ignore"):
        return tuple(
            np.asarray(value, np.result_type(*dtypes, value)) if weak and dtypes else array
            for value, array, weak in zip(values, given, is_number, strict=True)
        )
