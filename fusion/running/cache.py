"""Keeps the programs of recent traces, by their structure."""

import itertools
import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numkern.dispatch.byte_cache import ByteCache
from numkern.dispatch.options import current
from numkern.dispatch.registry import Op
from numkern.fusion.graph.nodes import Value, structure_of
from numkern.fusion.rewrites import custom
from numkern.fusion.running.compiler import compiled
from numkern.fusion.running.program import Program
from numkern.kernels.core.devices import Device
from numkern.kernels.core.specs import Spec

MOST_BYTES = 256 << 20  # for each function, beyond what its first shapes take


def circumstances() -> Hashable:
    """All that a program depends on beside its trace."""
    return current(), Op.edits, custom.registered()


class _First(NamedTuple):
    """The numbers with which a structure was first seen, and the program for them."""

    numbers: tuple[bytes, ...]
    program: Program

    def holdings(self) -> dict[int, int]:
        return self.program.holdings()


class Programs:
    def __init__(self) -> None:
        self._cache = ByteCache(MOST_BYTES)

    def program_for(
        self,
        device: Device,
        inputs: Sequence[Value],
        arrays: Sequence[Any],
        outputs: Sequence[Value],
        in_any_order: int = 0,
    ) -> tuple[Program, list[np.ndarray]]:
        """And the arrays to run it on: the given ones, then those that the trace captured."""
        structure, constants = structure_of(inputs, outputs)
        is_number = [not value.shape and value.number is not None for value in constants]
        captured = [value for value, number in zip(constants, is_number, strict=True) if not number]
        looks = tuple([(a.shape, a.strides, a.dtype) for a in (*arrays, *(v.node.settings for v in constants))])
        key: Hashable = (structure, looks, tuple(is_number), in_any_order, device, circumstances())
        numbers = list(itertools.compress(constants, is_number))
        now = tuple([value.node.settings.tobytes() for value in numbers])
        first = self._cache.get(key)
        # Rewrites may build on a number until it is seen to change. From then on it is an input like the arrays.
        if first and first.numbers != now:
            changed = tuple(map(operator.ne, first.numbers, now))
            captured += itertools.compress(numbers, changed)
            first = self._cache.get(key := (key, changed, first.numbers))
        arrays = [*arrays, *[device.holding(value.node.settings) for value in captured]]
        if first is None:
            program = compiled(device, [*inputs, *captured], list(map(Spec.of, arrays)), outputs, in_any_order)
            self._cache.put(key, first := _First(now, program))
        return first.program, arrays
