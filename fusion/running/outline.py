"""A rewritten and laid-out graph as a list of actions on numbered slots. It has no plans yet, so it may hold sizes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numkern.dispatch.explain import Attempt
from numkern.dispatch.fused.copies import CONCAT_REST
from numkern.dispatch.fused.map_reduce import CHAIN
from numkern.dispatch.options import current
from numkern.dispatch.plan import Plan
from numkern.dispatch.planning import new_plan
from numkern.dispatch.registry import Op
from numkern.fusion.graph.nodes import CONSTANT, Node, Source, Value
from numkern.fusion.graph.views import BROADCAST, IDENTITY, View
from numkern.fusion.planning.layout import Placement, out_of
from numkern.fusion.planning.memory import MemoryPlan
from numkern.kernels.core.devices import Device
from numkern.kernels.core.places import Place
from numkern.kernels.core.sizes import Size, sizes_in
from numkern.kernels.core.specs import Spec, compact, read_only

Slots = list[Any]  # an array for each value of the graph, and last a None
BYTE = np.dtype(np.uint8)


class Request(NamedTuple):
    """It is all that a step's plan depends on, so steps with equal ones share a plan."""

    op: Op
    specs: tuple[Any, ...]  # of its inputs, and last of its `out`
    settings: Any

    def plan(self, device: Device) -> Plan:
        return new_plan(self.op, self.specs, self.settings, current(), device)


class Step(NamedTuple):
    request: Request
    results: tuple[int, ...]
    inputs: tuple[int, ...]
    in_place: bool
    name: str
    source: Source

    @property
    def note(self) -> str:
        return f"in the {self.name} of {self.source}"

    def arrays(self, slots: Slots) -> list[Any]:
        return [slots[i] for i in (*self.results, *self.inputs)]

    def run(self, plan: Plan, *arrays: Any) -> None:
        results, inputs = arrays[: len(self.results)], arrays[len(self.results) :]
        plan = plan.for_values(inputs)
        if plan.has_work:
            plan.run(results, inputs, self.in_place)


class Look(NamedTuple):
    """It fills a slot with a view of another."""

    result: int
    of: int
    view: View = IDENTITY
    settings: Any = None

    def __call__(self, slots: Slots) -> None:
        slots[self.result] = self.view.of_array(slots[self.of], self.settings)

    def place(self, slots: Slots) -> None:
        """A view of a constant stays an array, unless it depends on sizes."""
        x = slots[self.of]
        if self.view is IDENTITY or not (type(x) is Place or sizes_in(self.settings)):
            self(slots)
            return
        spec = Spec.of(x)
        x = x if type(x) is Place else Place(x, 0, spec)
        slots[self.result] = x.seen_as(self.view.of_spec(spec, self.settings), self.view.start(spec, self.settings))


class Home(NamedTuple):
    slot: int
    owner: int  # the number of a result, or -1 for the workspace
    start: int
    spec: Spec


class Outline(NamedTuple):
    device: Device
    inputs: list[Spec]
    results: list[Spec]
    nbytes: int  # of the workspace
    constants: "Constants"
    homes: list[Home]
    actions: list[Look | Step]

    def bases(self) -> tuple[list[Place], list[Place], Place]:
        """Returns the inputs, the results and the workspace, as a tape of its own numbers them."""
        specs = [Spec.dense((self.nbytes,), BYTE), *self.results, *self.inputs]
        workspace, *places = (Place(base, 0, spec) for base, spec in enumerate(specs, 1))
        return places[len(self.results) :], places[: len(self.results)], workspace

    def placed(self, arrays: Sequence[Any], results: Sequence[Any], workspace: Place) -> list[tuple[Step, list[Any]]]:
        """Returns each step with its places."""
        slots, memories, steps = [*arrays, *self.constants.slots], [*results, workspace], []
        for slot, owner, start, spec in self.homes:
            slots[slot] = memories[owner].seen_as(spec, start)
        for action in self.actions:
            if isinstance(action, Step):
                steps.append((action, action.arrays(slots)))
            else:
                action.place(slots)
        return steps


class Constants:
    """These are the same for all sizes."""

    def __init__(self, slots: Slots, numbers: list[int], attempts: list[Attempt]) -> None:
        self.slots = slots  # those after the inputs
        self.numbers = numbers  # the slots that hold one number, which is still on the CPU
        self.attempts = attempts

    def with_sizes(self, change: Callable[[Any], Any]) -> "Constants":
        return self


def outline_of(placed: Placement, memory: MemoryPlan, attempts: list[Attempt]) -> Outline:
    graph = placed.graph
    values = [*graph.inputs, *(value for node in placed.nodes for value in node.results)]
    slots = {value: slot for slot, value in enumerate(values)}
    owners = {buffer: i for i, buffer in enumerate(placed.results)}
    homes = []
    for value, (buffer, offset, spec) in placed.homes.items():
        buffer = memory.merged.get(buffer, buffer)
        if value not in memory.overwritten:
            start = offset + memory.offsets.get(buffer, 0) if spec.size else 0
            homes.append(Home(slots[value], owners.get(buffer, -1), start, spec))

    arrays: Slots = [None] * (len(values) + 1)
    actions: list[Look | Step] = []
    for node in placed.nodes:
        slot = slots[node.results[0]]
        if node.op is CONSTANT and Size in map(type, node.result.shape):
            arrays[slot] = read_only(compact(node.settings))
            actions.append(Look(slot, slot, BROADCAST, node.result.shape))
        elif node.op is CONSTANT:
            arrays[slot] = read_only(node.settings)
        elif isinstance(node.op, View):
            actions.append(Look(slot, slots[node.input(0)], node.op, node.settings))
        elif not (node.op is CONCAT_REST and all(node.settings.in_place)):
            taken = [(value, memory.overwritten[value]) for value in node.results if value in memory.overwritten]
            actions += [Look(slots[result], slots[dead]) for result, dead in taken]
            actions.append(_step(node, placed, slots, bool(taken)))

    numbers = [slots[value] for value in values if value.number is not None]
    constants = Constants(arrays[len(graph.inputs) :], numbers, attempts)
    inputs, results = [placed.specs[value] for value in graph.inputs], [buffer.spec for buffer in placed.results]
    return Outline(graph.device, inputs, results, memory.nbytes, constants, homes, actions)


def _step(node: Node, placed: Placement, slots: dict[Value, int], in_place: bool) -> Step:
    out = None if node in placed.graph.kept else out_of(node, placed.specs.get)
    specs = (*(value and placed.specs[value] for value in node.inputs), out)
    functions = [each.function for each in node.settings.instructions] if node.op is CHAIN else []
    return Step(
        Request(node.op, specs, node.settings),
        results=tuple(slots.get(Value(node, position), -1) for position in range(len(node.types))),
        inputs=tuple(-1 if value is None else slots[value] for value in node.inputs),
        in_place=in_place,
        name=functions[0] if len(functions) == 1 else node.name,
        source=node.source,
    )
