"""The operators of `ai.onnx.ml` that prepare features and labels. `onnx.reference` lacks some, and errs in others."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from numkern.dispatch.ops.rules import check_choice
from numkern.onnx.limits import checked_shape
from numkern.onnx.operators.table import Map, operator

classical = functools.partial(operator, domain="ai.onnx.ml", is_opaque=True, takes_any_type=True)

Numbers = Sequence[float]


def as_rows(x: np.ndarray) -> np.ndarray:
    """A vector is one sample."""
    if x.ndim not in (1, 2):
        raise ValueError(f"its input has shape {x.shape}, but must have one or two axes")
    return np.atleast_2d(x)


def labels_of(integers: Sequence[int], strings: Sequence[str]) -> np.ndarray:
    return np.array(strings, object) if strings else np.array(integers, np.int64)


def _mapped(x: np.ndarray, keys: Any, values: np.ndarray, default: Any) -> np.ndarray:
    """Any NaN is the same key. Of equal keys the last counts."""

    def listed(array: Any) -> list[Any]:
        return [None if each != each else each for each in np.ravel(array).tolist()]

    table = dict(zip(listed(keys), values.tolist(), strict=True))
    return np.array([table.get(each, default) for each in listed(x)], values.dtype).reshape(x.shape)


@classical("ArrayFeatureExtractor")
def _extract(x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    return np.atleast_2d(x).take(indices.ravel(), -1)


@classical("Binarizer")
def _binarize(x: np.ndarray, *, threshold: float) -> np.ndarray:
    return (x > threshold).astype(x.dtype)


@classical("Normalizer")
def _normalize(x: np.ndarray, *, norm: str) -> np.ndarray:
    check_choice("norm", norm, ("MAX", "L1", "L2"))
    rows = as_rows(x).astype(np.float64)
    if norm == "MAX":
        divisor = rows.max(1, keepdims=True, initial=-np.inf)
    else:
        divisor = np.linalg.norm(rows, int(norm[1]), 1, keepdims=True)
    return (rows / np.where(divisor == 0, 1, divisor)).astype(np.float32).reshape(x.shape)


@classical("Scaler")
def _scale(x: np.ndarray, *, offset: Numbers = (0,), scale: Numbers = (1,)) -> np.ndarray:
    return ((x - np.array(offset, float)) * np.array(scale)).astype(np.float32).reshape(x.shape)


@classical("Imputer")
def _impute(
    x: np.ndarray,
    *,
    replaced_value_float: float,
    replaced_value_int64: int,
    imputed_value_floats: Numbers = (),
    imputed_value_int64s: Sequence[int] = (),
) -> np.ndarray:
    replaced = replaced_value_float if imputed_value_floats else replaced_value_int64
    is_missing = np.isnan(x) if np.isnan(replaced) else x == replaced
    return np.where(is_missing, np.array(imputed_value_floats or imputed_value_int64s, x.dtype), x).reshape(x.shape)


@classical("FeatureVectorizer")
def _vectorize(*arrays: np.ndarray, inputdimensions: Sequence[int] = ()) -> np.ndarray:
    """Each input is cut or padded to its size."""
    parts = []
    for x, size in zip(arrays, inputdimensions, strict=True):
        rows = x.reshape(len(x), np.prod(x.shape[1:])) if x.ndim > 1 else x.reshape(1, x.size)
        parts.append(np.pad(rows[:, :size], [(0, 0), (0, max(size - rows.shape[1], 0))]))
    return np.concatenate(parts, 1).astype(np.float32)


@classical("OneHotEncoder")
def _one_hot(
    x: np.ndarray, *, zeros: int, cats_int64s: Sequence[int] = (), cats_strings: Sequence[str] = ()
) -> np.ndarray:
    categories = labels_of(cats_int64s, cats_strings)
    places = _mapped(x if cats_strings else x.astype(np.int64), categories, np.arange(len(categories)), -1)
    if not zeros and (places < 0).any():
        raise ValueError("its input holds a value that is none of its categories")
    return (places[..., None] == np.arange(len(categories))).astype(np.float32)


@classical("CategoryMapper")
def _map_categories(
    x: np.ndarray,
    *,
    default_int64: int,
    default_string: str,
    cats_int64s: Sequence[int] = (),
    cats_strings: Sequence[str] = (),
) -> np.ndarray:
    integers, strings = np.array(cats_int64s, np.int64), np.array(cats_strings, object)
    if x.dtype.kind == "i":
        return _mapped(x, integers, strings, default_string)
    return _mapped(x, strings, integers, default_int64)


@classical("LabelEncoder")
def _encode_labels(
    x: np.ndarray,
    *,
    default_int64: int,
    default_string: str,
    classes_strings: Sequence[str] = (),
    default_float: float = -0.0,
    default_tensor: np.ndarray | None = None,
    keys_floats: Numbers = (),
    keys_int64s: Sequence[int] = (),
    keys_strings: Sequence[str] = (),
    keys_tensor: np.ndarray | None = None,
    values_floats: Numbers = (),
    values_int64s: Sequence[int] = (),
    values_strings: Sequence[str] = (),
    values_tensor: np.ndarray | None = None,
) -> np.ndarray:
    if classes_strings:  # as in its first version
        defaults: dict[str, Any] = {"default_int64": default_int64, "default_string": default_string}
        return _map_categories(x, cats_int64s=range(len(classes_strings)), cats_strings=classes_strings, **defaults)
    keys = np.array(keys_floats or keys_int64s or keys_strings, object) if keys_tensor is None else keys_tensor
    values = values_tensor
    if values is None:
        values = np.array(values_floats, np.float32) if values_floats else labels_of(values_int64s, values_strings)
    default = {"f": default_float, "i": default_int64}.get(values.dtype.kind, default_string)
    return _mapped(x, keys, values, default if default_tensor is None else default_tensor.item())


@classical("ZipMap")
def _zip_map(
    x: np.ndarray, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> list[dict[Any, float]]:
    return [dict(zip(classlabels_strings or classlabels_int64s, row, strict=True)) for row in as_rows(x).tolist()]


@classical("DictVectorizer")
def _vectorize_dict(x: Map, *, int64_vocabulary: Sequence[int] = (), string_vocabulary: Sequence[str] = ()) -> Any:
    missing = "" if x.kind.hasobject else 0
    return np.array([[x.entries.get(key, missing) for key in string_vocabulary or int64_vocabulary]], x.kind)


@classical("CastMap")
def _cast_map(x: Map, *, cast_to: str, map_form: str, max_map: int) -> np.ndarray:
    keys = sorted(x.entries) if map_form == "DENSE" else range(*checked_shape([max_map]))
    row = np.array([[x.entries.get(key, 0) for key in keys]], object)
    if cast_to == "TO_STRING":
        return np.array([[each if isinstance(each, str) else f"{each:f}" for each in row[0]]], object)
    return row.astype({"TO_FLOAT": np.float32, "TO_INT64": np.int64}[cast_to])
