"""Sequences, which are lists, and optional values, which may be None."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from numkern.onnx.limits import MOST_NODES
from numkern.onnx.operators.shapes import concatenated, pieces
from numkern.onnx.operators.table import Appended, Array, Known, define, ints, number, operator


def _place(sequence: list[Array], position: Any, room: int = 0) -> int:
    place = number(position)
    if not -len(sequence) <= place < len(sequence) + room:
        raise IndexError(f"position {place} is out of range for a sequence of {len(sequence)}")
    return place + len(sequence) * (place < 0)


define(SequenceEmpty=lambda *, dtype=None: [], SequenceConstruct=lambda *arrays: list(arrays))


@operator("SequenceLength", reads_only_shapes=True, only_hands_on=True)
def _length(sequence: list[Array]) -> Array:
    return np.array(len(sequence), np.int64)


@operator("SequenceAt", only_hands_on=True)
def _at(sequence: list[Array], position: Known) -> Array:
    return sequence[_place(sequence, position)]


@operator("SequenceInsert", is_eager=True, only_hands_on=True)
def _insert(sequence: Any, array: Array, position: Known = None) -> Any:
    """In a loop, a program would be compiled for each length."""
    place = len(sequence) if position is None else _place(sequence, position, 1)
    if isinstance(sequence, Appended) and place == len(sequence):
        return sequence.followed_by(array)
    items = list(sequence)
    items.insert(place, array)
    return Appended(items, len(items))


@operator("SequenceErase", only_hands_on=True)
def _erase(sequence: list[Array], position: Known = None) -> list[Array]:
    items = list(sequence)
    del items[_place(sequence, -1 if position is None else position)]
    return items


@operator("SplitToSequence")
def _split(x: Array, split: Known = None, *, axis: int, keepdims: int) -> list[Array]:
    axis = normalize_axis_index(axis, x.ndim)
    if np.ndim(split):
        return pieces(x, ints(split), axis)
    most = 1 if split is None else number(split)
    if x.shape[axis] > most * MOST_NODES:
        raise ValueError(f"it would make more than {MOST_NODES:,} pieces")
    parts = pieces(x, [min(most, x.shape[axis] - first) for first in range(0, x.shape[axis], most)], axis)
    return parts if keepdims or split is not None else [each.squeeze(axis) for each in parts]


@operator("ConcatFromSequence")
def _concat(sequence: list[Array], *, axis: int, new_axis: int) -> Array:
    return concatenated(*(np.expand_dims(each, axis) if new_axis else each for each in sequence), axis=axis)


@operator("Optional", only_hands_on=True)
def _optional(value: Any = None, *, type: Any = None) -> Any:
    return value


@operator("OptionalHasElement", reads_only_shapes=True, only_hands_on=True)
def _has_element(value: Any = None) -> Array:
    return np.array(value is not None)


@operator("OptionalGetElement", only_hands_on=True)
def _element(value: Any) -> Any:
    if value is None:
        raise ValueError("the optional value is empty")
    return value
