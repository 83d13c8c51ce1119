"""Lets steps overwrite what is dead, and packs the buffers of intermediate values into one workspace."""

import functools
import math
from typing import NamedTuple

import numpy as np

from numkern.dispatch.registry import Op
from numkern.fusion.graph.nodes import Node, Value
from numkern.fusion.planning.layout import Buffer, Placement, base_of
from numkern.fusion.rewrites.engine import Rewriter, planning_step
from numkern.kernels.core.sizes import Size, example, larger
from numkern.kernels.runtime.cpu.scratch import whole_lines

OVERWRITE = planning_step("overwrite", "inplace")
REUSE = planning_step("reuse_buffers", "inplace")


class Lifetime(NamedTuple):
    first: int  # the steps, by their place in the program
    last: float


class MemoryPlan(NamedTuple):
    overwritten: dict[Value, Value]  # result: the input whose place it takes
    merged: dict[Buffer, Buffer]  # that input's buffer: the last one to use the same memory
    offsets: dict[Buffer, int]  # in the workspace
    nbytes: int


def planned(placed: Placement, rewriter: Rewriter) -> MemoryPlan:
    steps = [node for node in placed.nodes if isinstance(node.op, Op)]
    lifetimes: dict[Buffer, Lifetime] = {}
    for time, node in enumerate(steps):
        for buffer in filter(None, (_buffer_of(placed, value) for value in (*node.given, *node.results))):
            first = lifetimes[buffer].first if buffer in lifetimes else time
            lifetimes[buffer] = Lifetime(first, math.inf if buffer.is_result else time)

    overwritten, merged = {}, {}
    for time, node in enumerate(steps):
        for result, dead in _candidates(placed, node):
            old, new = _buffer_of(placed, dead), placed.homes[result].buffer
            is_free = old in lifetimes and lifetimes[old].last == time and result not in overwritten
            fits = old and is_free and lifetimes[new].first == time and _fill_alike(placed, dead, old, result, new)
            if old and fits and rewriter.allows(OVERWRITE, node):
                overwritten[result], merged[old] = dead, new
                lifetimes[new] = Lifetime(lifetimes.pop(old).first, lifetimes[new].last)
    for old in reversed(merged):
        merged[old] = merged.get(merged[old], merged[old])

    inner = {buffer: lifetime for buffer, lifetime in lifetimes.items() if not buffer.is_result}
    offsets = _packed(dict.fromkeys(inner, Lifetime(0, math.inf)) if rewriter.excludes(REUSE) else inner)
    nbytes = functools.reduce(larger, dict.fromkeys(start + buffer.nbytes for buffer, start in offsets.items()), 0)
    if example(nbytes) < sum(example(buffer.nbytes) for buffer in inner):
        rewriter.allows(REUSE, steps[0])
    return MemoryPlan(overwritten, merged, offsets, nbytes)


def _buffer_of(placed: Placement, value: Value) -> Buffer | None:
    """None for arguments and constants, which are never written."""
    home = placed.homes.get(base_of(value))
    return home and home.buffer


def _candidates(placed: Placement, node: Node) -> list[tuple[Value, Value]]:
    """The pairs of a result and an input that the step can have in the same memory."""
    if node in placed.graph.kept:
        return []
    allowed = [(0, place) for place in range(len(node.inputs))] if node.op.elementwise else node.op.overwrites
    pairs = []
    for position, place in allowed:
        if (value := node.inputs[place]) and node.types[position] and (buffer := _buffer_of(placed, value)):
            sharing = [i for i, other in enumerate(node.inputs) if other and _buffer_of(placed, other) is buffer]
            if all(node.inputs[i] == value and (position, i) in allowed for i in sharing):
                pairs.append((Value(node, position), value))
    return pairs


def _fill_alike(placed: Placement, dead: Value, old: Buffer, result: Value, new: Buffer) -> bool:
    """The layouts are compared first, since two shapes may have as many bytes by chance, which would leave a guard."""
    spec = placed.specs[result]
    return placed.specs[dead].lies_like(spec) and old.nbytes == new.nbytes == spec.size * spec.dtype.itemsize > 0


def _packed(lifetimes: dict[Buffer, Lifetime]) -> dict[Buffer, int]:
    """The largest first, each in the lowest gap that is free for all of its life."""
    offsets: dict[Buffer, int] = {}
    placed = np.zeros((4, len(lifetimes)))  # where and when each is, from and to. There may be thousands
    for count, buffer in enumerate(sorted(lifetimes, key=lambda buffer: -example(buffer.nbytes))):
        (first, last), size = lifetimes[buffer], example(whole_lines(buffer.nbytes))
        starts, ends = placed[:2, np.flatnonzero((placed[2, :count] <= last) & (first <= placed[3, :count]))]
        order = starts.argsort(kind="stable")
        gaps = np.append(0, np.maximum.accumulate(ends[order]))
        offsets[buffer] = offset = int(gaps[(gaps + size <= np.append(starts[order], math.inf)).argmax()])
        placed[:, count] = offset, offset + size, first, last
    return _stacked(offsets, lifetimes) if any(type(buffer.nbytes) is Size for buffer in offsets) else offsets


def _stacked(example_offsets: dict[Buffer, int], lifetimes: dict[Buffer, Lifetime]) -> dict[Buffer, int]:
    """Each buffer rests on those that the example has under it, so no two overlap whatever their sizes are."""
    steps = 1 + max(max(first, 0 if last == math.inf else int(last)) for first, last in lifetimes.values())
    tops = [0] * steps
    offsets: dict[Buffer, int] = {}
    for buffer in sorted(example_offsets, key=example_offsets.__getitem__):
        first, last = lifetimes[buffer].first, int(min(lifetimes[buffer].last, steps - 1))
        offsets[buffer] = functools.reduce(larger, dict.fromkeys(tops[first : last + 1]))
        tops[first : last + 1] = [offsets[buffer] + whole_lines(buffer.nbytes)] * (last + 1 - first)
    return offsets
