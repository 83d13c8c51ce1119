"""Steps through the same axes of several arrays at once, whatever their rank and strides."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from numkern.kernels.compiler.simd import Table, inline
from numkern.kernels.core.loops import Loop
from numkern.kernels.core.sizes import larger, words_of


class Walk(NamedTuple):
    steps: int
    loops: int
    width: int
    table: Table  # a row for each loop, innermost first: its size, then its strides


def walk_of(loops: Sequence[Loop]) -> Walk:
    table = [number for loop in reversed(loops) for number in (loop.size, *loop.strides)]
    width = 1 + len(loops[0].strides) if loops else 0
    return Walk(math.prod(loop.size for loop in loops), len(loops), width, words_of(table))


@inline
def offset(walk: Walk, step: int, array: int) -> int:
    """The distance in bytes from an array's first element to where the walk is at that step."""
    distance = 0
    for loop in range(walk.loops):
        row = walk.table + loop * walk.width
        distance += step % row[0] * row[1 + array]
        step //= row[0]
    return distance


@inline
def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


@inline
def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def even_part(total: int, most: int) -> int:
    """The size of the fewest nearly equal parts, none larger than `most`, that make up `total`. At least 1."""
    return ceil_div(total, ceil_div(total, larger(most, 1))) if total else 1
