"""Symbolic sizes, with which a graph is rewritten and a kernel is planned once for many shapes."""

from numkern.kernels.core.sizes.nested import Sizeless, replaced, sizes_in, with_terms
from numkern.kernels.core.sizes.ranges import counted, length, part_of, range_of, whole
from numkern.kernels.core.sizes.size import (
    Size,
    chosen,
    example,
    in_single,
    is_less,
    larger,
    pinned,
    smaller,
    square_root,
)
from numkern.kernels.core.sizes.terms import Symbols, Term
from numkern.kernels.core.sizes.words import offsets_of, ramp, room_for, words_of

__all__ = [
    "Size",
    "Sizeless",
    "Symbols",
    "Term",
    "chosen",
    "counted",
    "example",
    "in_single",
    "is_less",
    "larger",
    "length",
    "offsets_of",
    "part_of",
    "pinned",
    "ramp",
    "range_of",
    "replaced",
    "room_for",
    "sizes_in",
    "smaller",
    "square_root",
    "whole",
    "with_terms",
    "words_of",
]
