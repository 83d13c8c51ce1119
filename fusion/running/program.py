"""A rewritten graph as a list of steps, ready to run."""

import dataclasses
import functools
import operator
import time
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numkern.dispatch.call import new_plan
from numkern.dispatch.explain import Attempt, Explanation, step_of
from numkern.dispatch.fused.copies import CONCAT_REST
from numkern.dispatch.fused.map_reduce import CHAIN
from numkern.dispatch.options import current
from numkern.dispatch.plan import Plan
from numkern.fusion.graph.nodes import CONSTANT, Node, Source, Value
from numkern.fusion.graph.views import IDENTITY, View
from numkern.fusion.planning.layout import Placement, out_of
from numkern.fusion.planning.memory import MemoryPlan
from numkern.fusion.running.workspace import Workspace
from numkern.kernels.core.devices import CPU
from numkern.kernels.core.places import Place, recorder
from numkern.kernels.core.sharing import holdings_of
from numkern.kernels.core.specs import Spec, read_only
from numkern.kernels.runtime.cpu.tape import Tape

Slots = list[Any]  # an array for each value of the graph, and last a None
_BYTE = np.dtype(np.uint8)


class Step(NamedTuple):
    plan: Plan
    results: list[int]
    inputs: list[int]
    in_place: bool
    name: str
    source: Source
    layout: str | None

    def __call__(self, slots: Slots) -> None:
        self._run(*[slots[i] for i in self.results], *[slots[i] for i in self.inputs])

    def prepare(self) -> None:
        try:
            self.plan.prepare()
        except Exception as error:
            error.add_note(f"in the {self.name} of {self.source}")
            raise

    def _run(self, *arrays: Any) -> None:
        results, inputs = arrays[: len(self.results)], arrays[len(self.results) :]
        try:
            plan = self.plan.for_values(inputs)
            if plan.has_work:
                plan.run(results, inputs, self.in_place)
        except Exception as error:
            error.add_note(f"in the {self.name} of {self.source}")
            raise

    def record(self, slots: Slots, tape: Tape) -> None:
        arrays, prepared = [slots[i] for i in (*self.results, *self.inputs)], self.plan.settled()
        if not (prepared and tape.record(prepared.run, arrays)):
            tape.pause(self._run, arrays)


class Look(NamedTuple):
    """Fills a slot with a view of another."""

    result: int
    of: int
    view: View = IDENTITY
    settings: Any = None

    def __call__(self, slots: Slots) -> None:
        slots[self.result] = self.view.of_array(slots[self.of], self.settings)

    def record(self, slots: Slots, tape: Tape) -> None:
        x = slots[self.of]
        if type(x) is not Place or self.view is IDENTITY:
            self(slots)
        else:
            spec = Spec.of(x)
            slots[self.result] = x.seen_as(self.view.of_spec(spec, self.settings), self.view.start(spec, self.settings))


class Program:
    """It holds no state of a run, so threads can share it.

    On the CPU, its first run settles the kernels. The second records them on a tape, which all later ones replay.
    """

    def __init__(self, placed: Placement, memory: MemoryPlan, attempts: list[Attempt]) -> None:
        values = [*placed.graph.inputs, *(value for node in placed.nodes for value in node.results)]
        slots = {value: slot for slot, value in enumerate(values)}
        self._attempts, self._nbytes, self._device = attempts, memory.nbytes, placed.graph.device
        self._results = [buffer.spec for buffer in placed.results]
        # These make the results on the CPU without a call of Python code, which very small programs notice.
        self._new_results: list[Any] = [
            functools.partial(np.ndarray, y.shape, y.dtype, None, 0, y.strides) for y in self._results
        ]
        self._inputs = [placed.specs[value] for value in placed.graph.inputs]
        constants = (value.constant for value in values[len(self._inputs) :])
        self._rest = [*(None if each is None else read_only(each) for each in constants), None]
        self._constants = holdings_of(self._rest)
        self._has_run = False
        self._tape: Tape | None = None
        self._numbers = [slots[value] for value in values if value.number is not None]
        self._homes = []
        owners = {buffer: i for i, buffer in enumerate(placed.results)}
        for value, (buffer, offset, spec) in placed.homes.items():
            buffer = memory.merged.get(buffer, buffer)
            if value not in memory.overwritten:
                start = offset + memory.offsets.get(buffer, 0) if spec.size else 0
                self._homes.append((slots[value], owners.get(buffer, -1), start, spec))

        self._actions: list[Look | Step] = []
        layouts: dict[Value, str | None] = {}
        plans: dict[Hashable, Plan] = {}
        for node in placed.nodes:
            if isinstance(node.op, View):
                self._actions.append(Look(slots[node.result], slots[node.input(0)], node.op, node.settings))
            elif node.op is not CONSTANT and not (node.op is CONCAT_REST and all(node.settings.in_place)):
                taken = [(value, memory.overwritten[value]) for value in node.results if value in memory.overwritten]
                self._actions += [Look(slots[result], slots[dead]) for result, dead in taken]
                self._actions.append(_step(node, placed, slots, bool(taken), layouts, plans))

    def run(
        self, arrays: Sequence[np.ndarray], workspace: Workspace, into: Sequence[np.ndarray] = ()
    ) -> list[np.ndarray]:
        """`into` may give an array for each result, which lies as a new one would."""
        device = self._device
        if tape := recorder.get():  # it is a step of another program
            self._record(tape, arrays, into, tape.temporary(Spec.dense((self._nbytes,), _BYTE)))
            return list(into)
        if self._has_run and device is CPU:
            results = list(into or map(operator.call, self._new_results))
            spare = workspace.borrow(self._nbytes, device)
            (self._tape or self._recorded()).replay(spare, *results, *arrays)
        else:
            with device.selected():
                results, spare = list(into or map(device.empty, self._results)), workspace.borrow(self._nbytes, device)
                self._run_steps(arrays, results, spare)
        workspace.give_back(spare)
        return results

    def _run_steps(self, arrays: Sequence[np.ndarray], results: Sequence[np.ndarray], spare: np.ndarray) -> None:
        for step in () if self._has_run else self._steps:
            step.prepare()
        slots = self._slots(arrays, results, spare)
        for action in self._actions:
            action(slots)
        self._has_run = True

    def _slots(self, arrays: Sequence[np.ndarray], results: Sequence[np.ndarray], spare: np.ndarray) -> Slots:
        device = self._device
        memories = list(map(device.memory_of, (*results, spare)))
        slots: Slots = [*arrays, *self._rest]
        for slot in self._numbers:
            slots[slot] = device.holding(slots[slot])
        for slot, owner, start, spec in self._homes:
            slots[slot] = device.array_in(memories[owner], start, spec)
        return slots

    def seconds_of_steps(self, arrays: Sequence[np.ndarray], workspace: Workspace) -> list[float]:
        """Runs it on the CPU a step at a time, which adds some microseconds to each."""
        spare, seconds = workspace.borrow(self._nbytes, CPU), list[float]()
        slots = self._slots(arrays, list(map(CPU.empty, self._results)), spare)
        for action in self._actions:
            start = time.perf_counter()
            action(slots)
            seconds += [time.perf_counter() - start] * isinstance(action, Step)
        workspace.give_back(spare)
        return seconds

    def _recorded(self) -> Tape:
        specs = [Spec.dense((self._nbytes,), _BYTE), *self._results, *self._inputs]
        tape, (spare, *places) = Tape(), (Place(base, 0, spec) for base, spec in enumerate(specs, 1))
        self._record(tape, places[len(self._results) :], places[: len(self._results)], spare)
        tape.finish()
        self._tape = tape
        return tape

    def _record(self, tape: Tape, arrays: Sequence[Any], results: Sequence[Any], spare: Place) -> None:
        slots, memories = [*arrays, *self._rest], [*results, spare]
        for slot, owner, start, spec in self._homes:
            slots[slot] = memories[owner].seen_as(spec, start)
        for action in self._actions:
            action.record(slots, tape)

    @property
    def _steps(self) -> list[Step]:
        return [action for action in self._actions if isinstance(action, Step)]

    def holdings(self) -> dict[int, int]:
        own = sum(plan.nbytes for plan in {step.plan for step in self._steps}) + (
            self._tape.nbytes if self._tape else 0
        )
        return {id(self): own, **self._constants}

    def explanation(self) -> Explanation:
        named = [dataclasses.replace(step_of(s.plan, str(s.source), s.layout), op=s.name) for s in self._steps]
        return Explanation(named, list(self._attempts))


def _step(
    node: Node,
    placed: Placement,
    slots: dict[Value, int],
    in_place: bool,
    layouts: dict[Value, str | None],
    plans: dict[Hashable, Plan],
) -> Step:
    """`layouts` gathers the letters of values' axes, for the steps whose ops have none."""
    out = None if node in placed.graph.kept else out_of(node, placed.specs.get)
    specs = (*(value and placed.specs[value] for value in node.inputs), out)
    repeats = node.op.contracts or node.op is CHAIN  # as a network's layers do
    key = (node.op, specs, node.settings) if repeats else node
    plan = plans.get(key) or plans.setdefault(
        key, new_plan(node.op, specs, node.settings, current(), placed.graph.device)
    )
    inherited = map(layouts.get, node.given)
    layout = plan.layout or next((each for each in inherited if each and len(each) == len(node.result.shape)), None)
    layouts[node.result] = layout
    functions = [each.function for each in node.settings.instructions] if node.op is CHAIN else []
    return Step(
        plan,
        results=[slots.get(Value(node, position), -1) for position in range(len(node.types))],
        inputs=[-1 if value is None else slots[value] for value in node.inputs],
        in_place=in_place,
        name=functions[0] if len(functions) == 1 else node.name,
        source=node.source,
        layout=layout,
    )
