"""Finds the program for a call: a recent one, one that is stamped from a template, or a new one.

Fused functions, frozen functions and models all look theirs up here.
"""

import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numkern.dispatch.byte_cache import ByteCache, Holder, Recent
from numkern.dispatch.explain import Guard
from numkern.dispatch.options import current
from numkern.dispatch.registry import Op
from numkern.dispatch.templates import FIRST_TEMPLATE, History, Templates, attempted
from numkern.fusion.graph.graph import Graph
from numkern.fusion.graph.nodes import Value, source_under_way, structure_of
from numkern.fusion.rewrites import custom
from numkern.fusion.running.collector import uncollected
from numkern.fusion.running.compiler import compiled, has_user_code, outlined
from numkern.fusion.running.generalising import Generalised
from numkern.fusion.running.program import Program
from numkern.fusion.running.template import AnyProgram, StampedProgram, Template
from numkern.kernels.core.devices import Device
from numkern.kernels.core.sharing import holdings_of
from numkern.kernels.core.sizes import Symbols
from numkern.kernels.core.specs import Spec

MOST_BYTES = 256 << 20  # for each function, beyond what its first shapes take
_STAMPED_BYTES = 4 << 20  # Stamping again is so cheap that only the latest are worth keeping.
_NODE_BYTES = 200  # in a family's key, roughly


def circumstances() -> Hashable:
    """All that a program depends on beside its trace."""
    return current(), Op.edits, custom.registered()


class Family(Templates[Template]):
    """These are the templates for calls that differ only in their sizes."""

    def __init__(self, held: dict[int, int]) -> None:
        super().__init__()
        self._held = held
        self.history: History | None = None  # where nothing declares which sizes may change
        self.constants: Any = None  # that its key names by their ids

    def reason_for_another(self, numbers: Sequence[int]) -> Guard | None:
        """Returns the guard that stops these numbers in the template that they get furthest in."""
        inputs = np.array(numbers, np.float64)
        failures = [(int(template.stamp(inputs)[0][0]), template) for template in self.all]
        if not failures:
            return None
        number, template = max(failures, key=operator.itemgetter(0))
        return template.guard(number)

    def holdings(self) -> dict[int, int]:
        held = dict(self._held)
        for template in self.all:
            held |= template.holdings()
        return held


class _First(NamedTuple):
    """The numbers with which a structure was first seen, and the program for them."""

    numbers: tuple[bytes, ...]
    program: AnyProgram

    def holdings(self) -> dict[int, int]:
        return self.program.holdings()


class Programs:
    def __init__(self) -> None:
        self.cache = ByteCache(MOST_BYTES)
        self._stamped = Recent(_STAMPED_BYTES)

    def get(self, key: Hashable) -> Any:
        return self.cache.get(key) or self._stamped.get(key)

    def put(self, key: Hashable, entry: Any) -> Any:
        """Keeps something that has a `program`. Returns it, or another thread's if that came first."""
        if type(entry.program) is StampedProgram:
            self._stamped.put(key, entry, sum(entry.holdings().values()))
            return entry
        return self.cache.put(key, entry)

    def family(self, key: Hashable, make: Callable[[], Holder]) -> Any:
        return self.cache.get((Family, key)) or self.cache.put((Family, key), make())

    def add(self, key: Hashable, family: Family, template: Template) -> None:
        family.add(template)
        self.cache.put((Family, key), family)  # which weighs it again

    def program_for(
        self,
        device: Device,
        inputs: Sequence[Value],
        arrays: Sequence[Any],
        outputs: Sequence[Value],
        in_any_order: int = 0,
    ) -> tuple[AnyProgram, list[np.ndarray]]:
        """Returns the program, and the arrays to run it on: the given ones, then those that the trace captured."""
        structure, constants = structure_of(inputs, outputs)
        is_number = [not value.shape and value.number is not None for value in constants]
        captured = [value for value, number in zip(constants, is_number, strict=True) if not number]
        looks = tuple([(a.shape, a.strides, a.dtype) for a in (*arrays, *(v.node.settings for v in constants))])
        key: Hashable = (structure, looks, tuple(is_number), in_any_order, device, circumstances())

        numbers = list(itertools.compress(constants, is_number))
        now = tuple([value.node.settings.tobytes() for value in numbers])
        first = self.get(key)
        # Rewrites may build on a number until it is seen to change. From then on it is an input like the arrays.
        if first and first.numbers != now:
            changed = tuple(map(operator.ne, first.numbers, now))
            captured += itertools.compress(numbers, changed)
            first = self.get(key := (key, changed, first.numbers))
        arrays = [*arrays, *[device.holding(value.node.settings) for value in captured]]
        if first is None:
            program = self.of_trace(device, [*inputs, *captured], list(map(Spec.of, arrays)), outputs, in_any_order)
            self.put(key, first := _First(now, program))
        return first.program, arrays

    @uncollected
    def of_trace(
        self,
        device: Device,
        inputs: Sequence[Value],
        specs: Sequence[Spec],
        outputs: Sequence[Value],
        in_any_order: int = 0,
    ) -> AnyProgram:
        """Returns the program for a trace on plain ints. Earlier traces show which of those are sizes that change."""
        with device.selected():
            graph = Graph.copied(device, inputs, outputs)
        if has_user_code(graph):
            return Program(outlined(graph, specs, in_any_order))

        general = Generalised(graph, specs)
        key = (general.key, in_any_order, device, circumstances())
        family = self.family(key, lambda: _family_for(general))
        if match := family.match(np.array(general.numbers, np.float64)):
            template, values, words = match
            return (
                template.program(values, words) if template.outline else Program(outlined(graph, specs, in_any_order))
            )
        family.history.note(general.numbers)
        if family.history.calls < FIRST_TEMPLATE or not family.repays_another():
            return Program(outlined(graph, specs, in_any_order))

        symbols = Symbols(source_under_way)
        sized = general.take_sizes(family.history.sizes(symbols, general.numbers, general.names()))
        reason = family.reason_for_another(general.numbers)
        template = attempted(lambda: Template(symbols, outlined(graph, sized, in_any_order), reason))
        self.add(key, family, template or Template(symbols, None))
        return template.first_program() if template else compiled(device, inputs, specs, outputs, in_any_order)


def _family_for(general: Generalised) -> Family:
    family = Family(holdings_of(general.constants) | {id(general.key): _NODE_BYTES * len(general.key)})
    family.history, family.constants = History(len(general.numbers)), general.constants
    return family
