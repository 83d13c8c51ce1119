"""An outline with a plan for each step, ready to run."""

import dataclasses
import functools
import operator
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from numkern.dispatch.explain import Explanation, TemplateSizes, step_of
from numkern.dispatch.plan import Plan
from numkern.fusion.running.outline import BYTE, Outline, Request, Slots, Step
from numkern.fusion.running.workspace import Workspace
from numkern.kernels.core.devices import CPU
from numkern.kernels.core.places import Place, recorder
from numkern.kernels.core.sharing import holdings_of
from numkern.kernels.core.specs import Spec
from numkern.kernels.runtime.cpu.recording import Recording
from numkern.kernels.runtime.cpu.tape import Tape

STEP_BYTES = 4 << 10  # of its Python objects, roughly


def makers_of(results: Sequence[Any]) -> list[Any]:
    """These make the results on the CPU without a call of Python code, which very small programs notice."""
    return [functools.partial(np.ndarray, shape, dtype, None, 0, strides) for shape, strides, dtype in results]


class Program:
    """It holds no state of a run, so threads can share it.

    On the CPU, its first run settles the kernels. The second records them on a tape, which all later ones replay.
    """

    def __init__(self, outline: Outline, sizes: TemplateSizes | None = None) -> None:
        self._outline = outline
        self._sizes = sizes  # of the template that it comes from
        self._device = outline.device
        self._nbytes = outline.nbytes
        self._new_results = makers_of(outline.results)
        self._constants = holdings_of(outline.constants.slots)
        self._has_run = False
        self._tape: Tape | None = None
        self._tape_bytes = 0

        self._steps = [action for action in outline.actions if isinstance(action, Step)]
        shared: dict[Request, Plan] = {}
        with self._device.selected():
            self._plans = [
                shared.get(step.request) or shared.setdefault(step.request, step.request.plan(self._device))
                for step in self._steps
            ]

    def run(
        self, arrays: Sequence[np.ndarray], workspace: Workspace, into: Sequence[np.ndarray] = ()
    ) -> list[np.ndarray]:
        """`into` may give an array for each result, which lies as a new one would."""
        device = self._device
        if recording := recorder.get():  # It is a step of another program.
            self._record(recording, arrays, into, recording.temporary(Spec.dense((self._nbytes,), BYTE)))
            return list(into)
        if self._has_run and device is CPU:
            results = list(into or map(operator.call, self._new_results))
            spare = workspace.borrow(self._nbytes, device)
            (self._tape or self._recorded()).replay(spare, *results, *arrays)
        else:
            with device.selected():
                results = list(into or map(device.empty, self._outline.results))
                spare = workspace.borrow(self._nbytes, device)
                self._run_steps(arrays, results, spare)
        workspace.give_back(spare)
        return results

    def _prepare(self) -> None:
        for step, plan in zip(self._steps, self._plans, strict=True):
            try:
                plan.prepare()
            except Exception as error:
                error.add_note(step.note)
                raise

    def _run_steps(self, arrays: Sequence[np.ndarray], results: Sequence[np.ndarray], spare: np.ndarray) -> list[float]:
        """Returns the time of each."""
        if not self._has_run:
            self._prepare()
        slots, plans, seconds = self._slots(arrays, results, spare), iter(self._plans), []
        for action in self._outline.actions:
            if not isinstance(action, Step):
                action(slots)
                continue
            start = time.perf_counter()
            try:
                action.run(next(plans), *action.arrays(slots))
            except Exception as error:
                error.add_note(action.note)
                raise
            seconds.append(time.perf_counter() - start)
        self._has_run = True
        return seconds

    def _slots(self, arrays: Sequence[np.ndarray], results: Sequence[np.ndarray], spare: np.ndarray) -> Slots:
        device, constants = self._device, self._outline.constants
        memories = list(map(device.memory_of, (*results, spare)))
        slots: Slots = [*arrays, *constants.slots]
        for slot in constants.numbers:
            slots[slot] = device.holding(slots[slot])
        for slot, owner, start, spec in self._outline.homes:
            slots[slot] = device.array_in(memories[owner], start, spec)
        return slots

    def seconds_of_steps(self, arrays: Sequence[np.ndarray], workspace: Workspace) -> list[float]:
        """Runs it on the CPU a step at a time, which adds some microseconds to each."""
        spare = workspace.borrow(self._nbytes, CPU)
        seconds = self._run_steps(arrays, list(map(CPU.empty, self._outline.results)), spare)
        workspace.give_back(spare)
        return seconds

    def _recorded(self) -> Tape:
        self._record(recording := Recording(), *self._outline.bases())
        self._tape = tape = Tape.of(recording)
        self._tape_bytes = 8 * len(recording.entries)
        return tape

    def _record(self, recording: Recording, arrays: Sequence[Any], results: Sequence[Any], spare: Place) -> None:
        for (step, places), plan in zip(self._outline.placed(arrays, results, spare), self._plans, strict=True):
            if not plan.record(recording, places, step.note):
                recording.pause(functools.partial(step.run, plan), places, step.note)

    def holdings(self) -> dict[int, int]:
        own = sum(plan.nbytes for plan in set(self._plans)) + self._tape_bytes + STEP_BYTES * len(self._steps)
        return {id(self): own, **self._constants}

    def explanation(self) -> Explanation:
        """A step whose op has no letters for its axes takes those of an input."""
        letters: dict[int, str] = {}
        steps = []
        for step, plan in zip(self._steps, self._plans, strict=True):
            rank = len(plan.results[0].shape if plan.results[0] else ())
            inherited = (letters[slot] for slot in step.inputs if len(letters.get(slot, "")) == rank > 0)
            letters[step.results[0]] = layout = plan.layout or next(inherited, "")
            steps.append(dataclasses.replace(step_of(plan, str(step.source), layout), op=step.name))
        return Explanation(steps, list(self._outline.constants.attempts), [self._sizes] if self._sizes else [])
