"""Puts an array together from pieces, on any device: for padding, assignment and the gradients of slices."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numkern.kernels.core.sizes import length
from numkern.kernels.core.specs import Prepared, Spec, read_only, xp_of
from numkern.kernels.index.problem import Assembly, Part

Move = Callable[[Spec, Spec], Prepared]  # takes a source and a target. Its run takes them the other way round


def slice_of(positions: range) -> slice:
    if not positions:
        return slice(0)
    return slice(positions.start, None if positions.stop < 0 else positions.stop, positions.step)


def sliced(x: Spec, part: Sequence[range]) -> Spec:
    steps = (stride * (each.step if length(each) > 1 else 1) for stride, each in zip(x.strides, part, strict=True))
    return Spec(tuple(map(length, part)), tuple(steps), x.dtype)


def lie_apart(parts: Sequence[Part]) -> bool:
    """Whether one axis shows that no two overlap."""
    for ranges in zip(*parts, strict=True):
        ends = sorted(sorted((each[0], each[-1])) for each in ranges if each)
        if all(last < first for (_, last), (first, _) in itertools.pairwise(ends)):
            return True
    return len(parts) < 2


def prepare(copy: Move, add: Move, problem: Assembly) -> Prepared:
    y, base, pieces, parts, adds = problem
    adds = adds and (base is not None or not lie_apart(parts))
    is_covered = not adds and sum(math.prod(map(length, part)) for part in parts) == y.size
    start = None if is_covered else copy(base or Spec.dense((), y.dtype).broadcast(y.shape), y)
    prepare_move = functools.cache(add if adds else copy)  # many pieces are mostly alike
    moves: list[tuple[int, Any, Prepared]] = [
        (position, (..., *map(slice_of, part)), prepare_move(piece, sliced(y, part)))
        for position, (piece, part) in enumerate(zip(pieces, parts, strict=True), base is not None)
        if piece.size
    ]

    def run(whole: np.ndarray, *given: Any) -> None:
        if start and not (base and given[0] is whole):
            start.run(whole, given[0] if base else read_only(xp_of(whole).zeros((), y.dtype)))
        for position, index, move in moves:
            move.run(whole[index], given[position])

    return Prepared(run, sum(move.nbytes for move in {move for *_, move in moves}) + 200 * len(moves))
