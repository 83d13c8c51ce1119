"""Carries a trace on over sizes that do not fit, to learn the ranks and dtypes of its results from those of its inputs.

Such a trace never runs. `@njit` code needs it, since that is compiled before any size is known.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

from numkern.fusion.graph.nodes import Type

Types = tuple[Type | None, ...]

is_guessing: ContextVar[bool] = ContextVar("numkern guessing", default=False)


def _repairs(inputs: Types, settings: Any) -> Iterator[Types]:
    """First with one axis resized to suit another input, and at last with all axes equal."""
    groups = getattr(getattr(settings, "geometry", settings), "groups", 1)
    sizes = sorted({size * factor for each in filter(None, inputs) for size in each.shape for factor in (1, groups)})
    if pieces := getattr(settings, "sizes", None):  # of a split
        sizes.append(int(np.sum(pieces)))
    for place, (shape, dtype) in ((place, each) for place, each in enumerate(inputs) if each):
        for axis, size in ((axis, size) for axis in range(len(shape)) for size in (*sizes, groups)):
            yield (*inputs[:place], Type((*shape[:axis], size, *shape[axis + 1 :]), dtype), *inputs[place + 1 :])
    for size in (1, 2):
        yield tuple(each and Type((size,) * len(each.shape), each.dtype) for each in inputs)


def guessed_types(rule: Callable[[Types], Types], inputs: Types, settings: Any) -> Types:
    """For a call that the rule refuses. Most ops give an array like their first."""
    for repaired in _repairs(inputs, settings):
        with contextlib.suppress(ValueError):
            return rule(repaired)
    return inputs[:1]
