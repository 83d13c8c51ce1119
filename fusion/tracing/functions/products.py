"""Products, as matrix products of reshaped arrays."""

import itertools
import math
import string
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from numkern.fusion.tracing.functions.table import Array, traces
from numkern.fusion.tracing.tracer import (
    FUNCTIONS,
    computed,
    traced,
)

Labelled = tuple[Array, list[Any]]  # with a label for each axis


def _product(a: Array, b: Array) -> Array:
    """Of stacks of matrices. The kernels are for floats, and for sums of more than one term."""
    if a.shape[-1] == 1:
        return a * b
    if np.result_type(a.dtype, b.dtype).kind in "fc":
        return a @ b
    terms = a[..., None] * b[..., None, :, :]
    return terms.any(-2) if terms.dtype == bool else terms.sum(-2, terms.dtype)


def _summed(operand: Labelled, kept: set[Any]) -> Labelled:
    """Without repeated labels, and without those that nothing else needs."""
    x, labels = operand
    while twice := next((label for label in labels if labels.count(label) > 1), None):
        first, second = [axis for axis, label in enumerate(labels) if label == twice][:2]
        if x.shape[first] != x.shape[second]:
            raise ValueError(
                f"the axes that are both labelled {twice} have the lengths {x.shape[first]} and {x.shape[second]}"
            )
        x, labels = (
            x.diagonal(0, first, second),
            [each for axis, each in enumerate(labels) if axis not in (first, second)] + [twice],
        )
    if axes := tuple(axis for axis, label in enumerate(labels) if label not in kept):
        x = x.any(axes) if x.dtype == bool else x.sum(axes, x.dtype)
    return x, [label for label in labels if label in kept]


def _contracted(left: Labelled, right: Labelled, kept: set[Any]) -> Labelled:
    (a, ours), (b, theirs) = _summed(left, kept | set(right[1])), _summed(right, kept | set(left[1]))
    sizes = dict(zip(ours + theirs, a.shape + b.shape, strict=True))
    stack, inner = (
        [label for label in ours if label in theirs and (label in kept) == stays] for stays in (True, False)
    )
    rows, columns = ([label for label in each if label not in stack + inner] for each in (ours, theirs))

    def as_matrices(x: Array, labels: list[Any], down: list[Any], across: list[Any]) -> Array:
        shape = [*map(sizes.get, stack), *(math.prod(sizes[label] for label in side) for side in (down, across))]
        return x.transpose([labels.index(label) for label in stack + down + across]).reshape(shape)

    product = _product(as_matrices(a, ours, rows, inner), as_matrices(b, theirs, inner, columns))
    return product.reshape([sizes[label] for label in stack + rows + columns]), stack + rows + columns


def _labels(term: str, rank: int) -> list[str]:
    """The axes of an ellipsis are numbered from the end."""
    before, dots, after = term.partition("...")
    return [*before, *(f".{axis}" for axis in range(len(before + after) - rank, 0) if dots), *after]


def _as_text(operands: Sequence[Any]) -> tuple[Any, ...]:
    """From the form in which each array is followed by a list of numbers."""
    letters = string.ascii_uppercase + string.ascii_lowercase
    end = len(operands) - len(operands) % 2
    *terms, result = (
        "".join("..." if i is ... else letters[i] for i in each)
        for each in (*operands[1:end:2], *(operands[end:] or [[]]))
    )
    return ",".join(terms) + (f"->{result}" if end < len(operands) else ""), *operands[:end:2]


@traces(np.einsum)
def _einsum(*operands: Any, dtype: Any = None, optimize: Any = False) -> Array:
    text, *arrays = operands if isinstance(operands[0], str) else _as_text(operands)
    arrays = traced(*arrays)
    np.einsum(text, *(np.ones((1,) * each.ndim) for each in arrays))  # for NumPy's checks of the text
    dtype = dtype or np.result_type(*(each.dtype for each in arrays))
    inputs, arrow, output = text.replace(" ", "").partition("->")
    terms = [_labels(term, each.ndim) for term, each in zip(inputs.split(","), arrays, strict=True)]
    everything = [label for term in terms for label in term]
    dotted = len({label for label in everything if label.startswith(".")})
    output = (
        output
        if arrow
        else "..." + "".join(sorted(each for each in everything if each.isalpha() and everything.count(each) == 1))
    )
    result = _labels(output, len(output.replace("...", "")) + dotted)

    sizes: dict[str, int] = {}
    for label, size in zip(everything, (size for each in arrays for size in each.shape), strict=True):
        if size != 1 and sizes.setdefault(label, size) != size:
            raise ValueError(f"in {text!r}, the axes labelled {label[0]} have the lengths {sizes[label]} and {size}")
    pending = []
    for x, labels in zip(arrays, terms, strict=True):  # an axis of length 1 broadcasts, so it is left out
        long = [label for label, size in zip(labels, x.shape, strict=True) if size != 1]
        pending.append((x.astype(dtype, copy=False).reshape([sizes[label] for label in long]), long))

    def needed_after(pair: Sequence[int]) -> set[str]:
        return set(result).union(*(labels for place, (_, labels) in enumerate(pending) if place not in pair))

    def size_from(pair: Sequence[int]) -> int:
        return math.prod(sizes[label] for label in needed_after(pair) & {*pending[pair[0]][1], *pending[pair[1]][1]})

    while len(pending) > 1:
        first, second = pair = min(itertools.combinations(range(len(pending)), 2), key=size_from)
        pending[first] = _contracted(pending[first], pending[second], needed_after(pair))
        del pending[second]
    x, labels = _summed(pending[0], set(result))
    x = x.transpose([labels.index(label) for label in result if label in labels])
    y = computed(x.tracing, x.reshape([sizes.get(label, 1) for label in result]).value)
    return y.as_view_of(arrays[0]) if len(arrays) == 1 and set(everything) == set(result) else y


@traces(np.tensordot)
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Array:
    a, b = traced(a, b)
    given = (range(-axes, 0), range(axes)) if isinstance(axes, int | np.integer) else axes
    ours, theirs = (normalize_axis_tuple(each, x.ndim) for each, x in zip(given, (a, b), strict=True))
    if [a.shape[axis] for axis in ours] != [b.shape[axis] for axis in theirs]:
        raise ValueError(f"the axes {ours} of the shape {a.shape} do not match the axes {theirs} of {b.shape}")
    left = [f"a{axis}" for axis in range(a.ndim)]
    right = [left[ours[theirs.index(axis)]] if axis in theirs else f"b{axis}" for axis in range(b.ndim)]
    return computed(a.tracing, _contracted((a, left), (b, right), set(left) ^ set(right))[0].value)


@traces(np.dot, method="dot")
def _dot(a: Any, b: Any) -> Array:
    a, b = traced(a, b)
    return _tensordot(a, b, (-1, max(b.ndim - 2, 0)) if a.ndim and b.ndim else 0)


@traces(np.inner)
def _inner(a: Any, b: Any) -> Array:
    return _tensordot(a, b, (-1, -1) if np.ndim(a) and np.ndim(b) else 0)


@traces(np.outer)
def _outer(a: Any, b: Any) -> Array:
    a, b = traced(a, b)
    return a.reshape(a.size, 1) * b.ravel()


@traces(method="ufunc.vecdot")
def _vecdot(function: Any, a: Any, b: Any, *, axis: int = -1, keepdims: bool = False) -> Array:
    a, b = (np.moveaxis(each, axis, -1) for each in traced(a, b))
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(f"vecdot needs vectors of one length, but they have {a.shape[-1]} and {b.shape[-1]}")
    terms = a.conj() * b
    total = terms.any(-1) if terms.dtype == bool else terms.sum(-1, terms.dtype)
    return np.expand_dims(total, axis) if keepdims else total


FUNCTIONS[np.linalg.vecdot] = lambda x1, x2, axis=-1: _vecdot(np.vecdot, x1, x2, axis=axis)


@traces(np.trace, method="trace")
def _trace(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Array:
    return a.diagonal(offset, axis1, axis2).sum(-1, dtype)
