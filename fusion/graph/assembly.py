"""Makes the nodes that put an array together from pieces: joining, padding and assignment."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from numkern.dispatch.fused.assembly import ASSIGN, JOIN, PAD, AssemblySettings
from numkern.dispatch.ops.pieces import CONCAT, ConcatSettings
from numkern.dispatch.ops.rules import resized, result_spec
from numkern.dispatch.registry import Op
from numkern.fusion.graph import operations, views
from numkern.fusion.graph.nodes import Node, Shape, Value, constant, refusal
from numkern.kernels.core.padding import NUMPY_MODES
from numkern.kernels.core.sizes import Size, counted, length, range_of, whole
from numkern.kernels.index.problem import Part

_PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")
_CONV_MODES = {theirs: ours for ours, theirs in NUMPY_MODES.items()}
_MOST_PIECES = 64  # that several axes' padding may multiply to in one step
_MOST_PERIODS = 8  # of an axis's padding that are pieces of their own

Pieces = Sequence[tuple[Part, Value]]  # each broadcasts to its part


def assembled(op: Op, shape: Shape, pieces: Pieces, base: Value | None = None, *, adds: bool = False) -> Value:
    """All have one dtype."""
    arrays = [views.broadcast_to(piece, tuple(map(length, part))) for part, piece in pieces]
    settings = AssemblySettings(shape, tuple([part for part, _ in pieces]), adds)
    return operations.call(op, [base, *arrays] if base else arrays, settings).result


def concatenate(arrays: Sequence[Value], axis: int) -> Value:
    joined, dtype = operations.call(CONCAT, arrays, ConcatSettings(axis)).result, operations.common_dtype(*arrays)
    if joined.dtype == dtype:
        return joined
    axis, all_of = axis % len(joined.shape), tuple(map(whole, joined.shape))  # `concat` would make integers float64
    ends = itertools.pairwise(itertools.accumulate((array.shape[axis] for array in arrays), initial=0))
    parts = [(*all_of[:axis], range_of(*pair), *all_of[axis + 1 :]) for pair in ends]
    return assembled(
        JOIN, joined.shape, [(part, operations.astype(x, dtype)) for part, x in zip(parts, arrays, strict=True)]
    )


def with_part(x: Value, part: Part, piece: Value) -> Value:
    """x with that in place of the part."""
    if part == tuple(map(whole, x.shape)):
        return views.broadcast_to(piece, x.shape)
    return assembled(ASSIGN, x.shape, [(part, piece)], operations.astype(x, x.dtype))


def written_through(whole: Value, path: Sequence[Node], view: Value) -> Value:
    """What `whole` becomes if its view, to which those slices, transposes and reshapes lead, gets these values."""
    if not path:
        return view
    step, *rest = path
    part = written_through(seen_through(whole, [step]), rest, view)
    if step.op is views.SLICE:
        return with_part(whole, step.settings, part)
    if step.op is views.TRANSPOSE:
        return views.transpose_as(np.transpose, part, np.argsort(step.settings))
    return views.reshape(part, whole.shape)


def seen_through(whole: Value, path: Sequence[Node]) -> Value:
    for step in path:
        whole = Node(step.op, (whole,), step.settings, step.types).result
    return whole


def _has_sizes(pad_width: Any) -> bool:
    """Only a model's operators pass sizes, as a pair for each axis."""
    return type(pad_width) is list and any(
        type(pair) in (list, tuple) and Size in map(type, pair) for pair in pad_width
    )


def _widths(shape: Shape, pad_width: Any) -> list[list[int]]:
    if _has_sizes(pad_width) and len(pad_width) == len(shape) and all(a >= 0 and b >= 0 for a, b in pad_width):
        return [list(pair) for pair in pad_width]
    if isinstance(pad_width, dict):  # by axis, as from NumPy 2.4 on
        given = {normalize_axis_index(axis, len(shape)): each for axis, each in pad_width.items()}
        pad_width = [np.broadcast_to(given.get(axis, 0), 2).tolist() for axis in range(len(shape))]
    widths = np.broadcast_to(pad_width, (len(shape), 2))
    if widths.dtype.kind not in "iu" or (widths < 0).any():
        raise ValueError(f"pad_width is {pad_width!r}, but must hold whole numbers from 0 up")
    return widths.tolist()


def _with_constants(x: Value, widths: list[list[int]], values: Any) -> Value:
    """A later axis's padding takes the corners."""
    shape = tuple(size + sum(pair) for size, pair in zip(x.shape, widths, strict=True))
    inside = tuple(counted(before, size) for size, (before, _) in zip(x.shape, widths, strict=True))
    pieces = [(inside, x)]
    if _has_sizes(widths) and not np.ndim(values):  # Each border that may be empty would double the templates.
        filling = constant(np.pad(np.empty(0, x.dtype), 1, constant_values=values)[0, ...])
        return assembled(ASSIGN, shape, pieces, views.broadcast_to(filling, shape))
    for axis, pair in enumerate(np.broadcast_to(values, (len(shape), 2))):
        converted = np.pad(np.empty(0, x.dtype), 1, constant_values=pair)  # as NumPy would for a whole array
        for side, border in enumerate((whole(inside[axis].start), range_of(inside[axis].stop, shape[axis]))):
            if border:
                pieces.append(
                    ((*map(whole, shape[:axis]), border, *inside[axis + 1 :]), constant(converted[side, ...]))
                )
    return assembled(PAD, shape, pieces)


def _runs(size: int, before: int, after: int, mode: str) -> list[tuple[range, range]]:
    """The stretches of a padded axis, each with the elements that it copies, or with the one that it repeats."""
    runs, first = [], -before
    for end in (0, size, size + after):
        while first < end:
            start = _source_of(first, size, mode)
            if (mode == "replicate" or size == 1) and not 0 <= first < size:
                count, source = end - first, counted(start, 1)
            else:
                forward = 0 <= first < size or first % _period(size, mode) < size
                period = range_of(start, size) if forward else range_of(start, 0 if mode == "reflect" else -1, -1)
                source = period[: end - first]
                count = length(source)
            runs.append((counted(before + first, count), source))
            first += count
    return runs or [(range(0), range(0))]


def _source_of(index: int, size: int, mode: str) -> int:
    """Returns the element that stands at an index of the padded axis. It is `source_indices` for sizes."""
    if mode == "replicate" or size == 1:
        return min(max(index, 0), size - 1)
    period = _period(size, mode)
    index += period * (index < 0) - period * (index >= period)
    index = index if 0 <= index < period else index % period
    return index if index < size else period - index - (mode != "reflect")


def _period(size: int, mode: str) -> int:
    return size if mode == "circular" else max(2 * size - 2 * (mode == "reflect"), 1)


def _with_copies(x: Value, widths: list[list[int]], mode: str) -> Value:
    chosen: list[list[tuple[range, range]]] = []
    left = [*widths]
    for axis, size in enumerate(x.shape):
        runs, count = _runs(size, widths[axis][0], widths[axis][1], mode), np.prod([len(each) for each in chosen])
        fits = count == 1 or count * len(runs) <= _MOST_PIECES
        chosen.append(runs if fits else _runs(size, 0, 0, mode))
        left[axis] = [0, 0] if fits else widths[axis]
    blocks = (zip(*block, strict=True) for block in itertools.product(*chosen))
    y = assembled(
        PAD, tuple(runs[-1][0].stop for runs in chosen), [(part, views.sliced(x, source)) for part, source in blocks]
    )
    return _with_copies(y, left, mode) if any(map(any, left)) else y


def _with_periods(x: Value, axis: int, before: int, after: int, mode: str) -> Value:
    """Padding that is many times as long as its axis repeats one period, so its gradient is a plain sum."""
    size, widths = x.shape[axis], [[0, 0] for _ in x.shape]
    period = _period(size, mode)
    widths[axis][1], first = period - size, -before % period
    once, total = views.reshape_as(np.expand_dims, _with_copies(x, widths, mode), axis), before + size + after
    copies = views.broadcast_to(once, resized(once.shape, axis, -(-(first + total) // period)))
    joined = views.reshape(copies, resized(x.shape, axis, copies.shape[axis] * period))
    return views.index(joined, (*[slice(None)] * axis, slice(first, first + total)))


def pad(x: Value, pad_width: Any, mode: Any = "constant", **more: Any) -> Value:
    values = more.pop("constant_values", 0) if mode == "constant" else 0
    if mode not in _PAD_MODES or more:
        raise refusal(f"a traced np.pad takes the modes {', '.join(_PAD_MODES)}, and no option but constant_values")
    x, widths = operations.astype(x, x.dtype), _widths(x.shape, pad_width)
    result_spec(tuple(size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)), x.dtype, None)
    if mode == "constant" or not x.shape:
        return _with_constants(x, widths, values)
    if any(size == 0 and any(pair) for size, pair in zip(x.shape, widths, strict=True)):
        raise ValueError(f"mode is {mode!r}, but an empty axis has nothing to pad with")
    for axis, size in enumerate(x.shape):
        if mode != "edge" and sum(widths[axis]) > _MOST_PERIODS * size:
            x, widths[axis] = (
                _with_periods(x, axis, widths[axis][0], widths[axis][1], _CONV_MODES.get(mode, mode)),
                [0, 0],
            )
    return _with_copies(x, widths, _CONV_MODES.get(mode, mode))
