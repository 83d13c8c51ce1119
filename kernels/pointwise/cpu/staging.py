"""Lets a kernel that needs dense arrays of its own dtype take any, by copying those that are not."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numkern.kernels.core.specs import Prepared, Spec
from numkern.kernels.pointwise.cpu.pointwise import prepare_copy

Pair = tuple[Spec | None, Spec]  # an array as it is given, or None, and as the kernel needs it


def staged_bytes(pairs: Sequence[Pair]) -> int:
    """Those of the copies that `staged` makes."""
    return sum(needed.size * needed.dtype.itemsize for given, needed in pairs if given and not given.lies_like(needed))


def staged(kernel: Callable[..., None], results: Sequence[Pair], inputs: Sequence[Pair], threads: int) -> Prepared:
    def copy(source: Spec | None, target: Spec | None) -> Prepared | None:
        return prepare_copy(source, target, threads) if source and target and not source.lies_like(target) else None

    before, after = (
        [copy(given, needed) for given, needed in inputs],
        [copy(needed, given) for given, needed in results],
    )
    needs = [needed for _, needed in (*results, *inputs)]

    def run(*arrays: Any) -> None:
        own: list[np.ndarray] = [
            needed.empty() if move else array for needed, move, array in zip(needs, after + before, arrays, strict=True)
        ]
        for i, move in enumerate(before, len(after)):
            if move:
                move.run(own[i], arrays[i])
        kernel(*own)
        for i, move in enumerate(after):
            if move:
                move.run(arrays[i], own[i])

    moves = list(filter(None, before + after))
    return Prepared(run if moves else kernel, sum(move.nbytes for move in moves))
