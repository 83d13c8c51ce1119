"""A model's inputs and outputs, and how a call's arguments are fitted to them."""

import difflib
import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from onnx import helper

from numkern.dispatch.arrays import as_array
from numkern.fusion.tracing.filled import Filled
from numkern.fusion.tracing.tracer import Tracer
from numkern.onnx.limits import quoted
from numkern.onnx.operators.checks import unless
from numkern.onnx.operators.table import Map
from numkern.onnx.reading.graph import declared_shape


class ValueInfo(NamedTuple):
    """An input or an output. A size is a name or None where it may vary, and so is all that the file leaves open."""

    name: str
    dtype: np.dtype | None
    shape: tuple[int | str | None, ...] | None


def info_of(name: str, kind: Any) -> ValueInfo:
    tensor = kind.tensor_type
    dtype = (
        helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        if tensor.elem_type in helper.get_all_tensor_dtypes()
        else None
    )
    return ValueInfo(name, dtype, declared_shape(kind))


def refuse_unknown(what: str, name: Any, names: Collection[str]) -> None:
    if name not in names:
        close = difflib.get_close_matches(str(name), [each for each in names if isinstance(each, str)], 3)
        listed = ", ".join(map(quoted, list(names) if len(names) <= 8 else close))
        hint = f"; {'it has' if len(names) <= 8 else 'the closest are'} {listed}" if listed else ""
        raise ValueError(f"the model has no {what} {quoted(str(name))}{hint}")


def _converted(name: str, array: Any, dtype: np.dtype) -> Any:
    """A conversion may round a float, but may not change a whole number."""
    if array.dtype == dtype:
        return array
    if array.dtype.kind in "biu" and dtype.kind in "biu" and not np.can_cast(array.dtype, dtype):
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        own = np.iinfo(array.dtype)
        is_outside = (array < max(low, own.min)) | (array > min(high, own.max))
        array = unless(is_outside, ValueError(f"{name} holds values that do not fit its dtype, {dtype}"), array)
    elif array.size and dtype.kind != "V" and not np.can_cast(array.dtype, dtype, "same_kind"):
        raise TypeError(f"{name} has dtype {array.dtype}, but must be {dtype}")
    return array.astype(dtype)


def fitted(role: str, info: ValueInfo, given: Any) -> Any:
    if type(given) is np.ndarray and given.dtype == info.dtype and given.shape == info.shape:
        return given
    name = f"the {role} {quoted(info.name)}"
    if isinstance(given, dict):
        raise TypeError(f"{name} is a dict, but must be an array; for a dict of inputs, call model.run(None, feeds)")
    if info.dtype is None or info.dtype.kind not in "biufc" or type(given) in (bool, int):
        array = given if isinstance(given, Tracer) else np.asarray(given)
    else:
        array = (
            given
            if isinstance(given, Tracer)
            else as_array(name, given.values() if isinstance(given, Filled) else given)
        )
    if info.shape is not None:
        fixed = (size == own for size, own in zip(info.shape, array.shape, strict=False) if isinstance(size, int))
        if array.ndim != len(info.shape) or not all(fixed):
            wanted = "the shape" if array.ndim == len(info.shape) else f"{len(info.shape)} axes:"
            raise ValueError(f"{name} has shape {array.shape}, but must have {wanted} {info.shape}")
    return array if info.dtype is None else _converted(name, array, info.dtype)


def fit_check(info: ValueInfo) -> Callable[[Any], bool]:
    """Returns a quick test for an array that `fitted` would return as it is."""
    dtype, shape = info.dtype, info.shape
    if dtype is None or shape is None:
        return lambda given: False
    fixed = [axis for axis, size in enumerate(shape) if isinstance(size, int)]
    sizes_of = operator.itemgetter(*fixed) if fixed else len
    rank, sizes = len(shape), sizes_of(shape)
    return lambda x: type(x) is np.ndarray and x.dtype == dtype and x.ndim == rank and sizes_of(x.shape) == sizes


def fitted_input(info: ValueInfo, kind: Any, given: Any) -> Any:
    """It may also be a sequence or a map, or optional."""
    which = kind.WhichOneof("value")
    if which == "map_type":
        if not isinstance(given, Mapping):
            raise TypeError(f"the input {quoted(info.name)} is a {type(given).__name__}, but must be a dict")
        values = fitted("input", info_of(info.name, kind.map_type.value_type)._replace(shape=None), [*given.values()])
        return Map(dict(zip(given, values.tolist(), strict=True)), values.dtype)
    if which not in ("optional_type", "sequence_type"):
        return fitted("input", info, given)
    inner = getattr(kind, which).elem_type
    own = info_of(info.name, inner)
    if which == "optional_type":
        return None if given is None else fitted_input(own, inner, given)
    return [fitted_input(own._replace(shape=None), inner, each) for each in given]
