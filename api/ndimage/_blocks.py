"""Filters that are made of several. A large NumPy array goes a block at a time, so that what lies between is small."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from numkern.kernels.core.specs import quietly
from numkern.kernels.filters.problem import Side, Stage
from numkern.ndimage._arguments import Array
from numkern.ndimage._running import Target, filtered, summed_at_once

Block = tuple[range, ...]  # with the mode "wrap", it may reach past the array's ends
Chain = Sequence[Sequence[Stage]]  # filters, each of which reads what the one before it gives

_BLOCK_BYTES = 4 << 20


def _blocks(x: np.ndarray, itemsize: int, chains: Sequence[Chain]) -> Iterator[Block]:
    """Each is longer than its halos, so it holds what a mirror at the array's end repeats."""
    halos, counts = [0] * x.ndim, [1] * x.ndim
    for chain in chains:
        sides = [side for stages in chain for stage in stages for side in stage.sides]
        halos = [
            max(most, sum(max(side.before, side.after) for side in sides if side.axis == i))
            for i, most in enumerate(halos)
        ]
    while x.size * itemsize > _BLOCK_BYTES * math.prod(counts):
        lengths = [size // count for size, count in zip(x.shape, counts, strict=True)]
        if not (cuttable := [i for i in range(x.ndim) if lengths[i] > 2 * halos[i] + 1]):
            break
        # Cutting a short run of memory costs as a halo does.
        counts[max(cuttable, key=lambda i: lengths[i] / (halos[i] + 4096 / max(abs(x.strides[i]), 1)))] *= 2
    cuts = ([size * i // count for i in range(count + 1)] for size, count in zip(x.shape, counts, strict=True))
    return itertools.product(*(itertools.starmap(range, itertools.pairwise(each)) for each in cuts))


def _taken(x: np.ndarray, block: Block) -> np.ndarray:
    around = [i for i, span in enumerate(block) if span.start < 0 or span.stop > x.shape[i]]
    x = x[..., *(slice(None) if i in around else slice(span.start, span.stop) for i, span in enumerate(block))]
    if around:
        x = x[np.ix_(*(np.array(block[i]) % size if i in around else range(size) for i, size in enumerate(x.shape)))]
    return x


def _part(x: np.ndarray, chain: Chain, cval: complex, block: Block, target: Target) -> np.ndarray:
    """That block of the chain's result."""
    *earlier, stages = chain
    read = list(block)

    def padded_at_ends(side: Side) -> Side:
        size, span = x.shape[side.axis], block[side.axis]
        start, stop = span.start - side.before, span.stop + side.after
        if span == range(size):
            return side
        read[side.axis] = range(start, stop) if side.mode == "circular" else range(max(start, 0), min(stop, size))
        return side._replace(before=read[side.axis].start - start, after=stop - read[side.axis].stop)

    stages = [stage._replace(sides=tuple(map(padded_at_ends, stage.sides))) for stage in stages]
    values = _part(x, earlier, cval, tuple(read), _like(x)) if earlier else _taken(x, tuple(read))
    return filtered(values, stages, cval, target)


def _like(x: Array) -> Target:
    return Target(x.dtype.newbyteorder("="))


def _whole(x: Array, chain: Chain, cval: complex, target: Target) -> Array:
    for stages in chain[:-1]:
        x = filtered(x, stages, cval, _like(x))
    return filtered(x, chain[-1], cval, target)


def _in_blocks(
    x: np.ndarray, chains: Sequence[Chain], target: Target, write: Callable[[np.ndarray, Block, Target], object]
) -> np.ndarray:
    y = np.empty(x.shape, target.dtype) if target.array is None else target.array
    x = x.copy("K") if np.may_share_memory(x, y) else x
    for block in _blocks(x, max(x.itemsize, y.itemsize), chains):
        write(x, block, Target(target.dtype, _taken(y, block)))
    return y


def _is_large(x: Array, target: Target) -> bool:
    is_plain = isinstance(x, np.ndarray) and isinstance(target.array, np.ndarray | None)
    return is_plain and x.size * max(x.itemsize, target.dtype.itemsize) > _BLOCK_BYTES


def chained(x: Array, chain: Chain, cval: float, target: Target) -> Array:
    """What lies between the filters has x's dtype."""
    if len(chain) > 1 and _is_large(x, target):
        return _in_blocks(x, [chain], target, lambda x, block, to: _part(x, chain, cval, block, to))
    return _whole(x, chain, cval, target)


def total(terms: Iterator[Array]) -> Array:
    return functools.reduce(operator.add, terms)


def summed(x: Array, terms: Sequence[Sequence[Stage]], cval: complex, target: Target) -> Array:
    at_once = None if _is_large(x, target) else summed_at_once(x, terms, cval, target)
    return combined(x, terms, total, cval, target) if at_once is None else at_once


@quietly
def combined(
    x: Array,
    terms: Sequence[Sequence[Stage]],
    combine: Callable[[Iterator[Array]], Array],
    cval: complex,
    target: Target,
) -> Array:
    """Each term is a filter of x, in the result's dtype but for float16."""
    own = Target(np.dtype(np.float32) if target.dtype == np.float16 else target.dtype)
    if not terms:
        return filtered(x, (), cval, target)
    if _is_large(x, target):
        return _in_blocks(
            x,
            [[stages] for stages in terms],
            target,
            lambda x, block, to: to.holding(combine(_part(x, [stages], cval, block, own) for stages in terms)),
        )
    return target.holding(combine(filtered(x, stages, cval, own) for stages in terms))
