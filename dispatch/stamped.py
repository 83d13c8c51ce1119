"""Plain calls at a new shape. Their plans are stamped from templates, so no rule or `prepare` runs again."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from numkern.dispatch.options import Options
from numkern.dispatch.plan import Arrays, Plan
from numkern.dispatch.planning import new_plan
from numkern.dispatch.registry import Op
from numkern.dispatch.templates import FIRST_TEMPLATE, History, Templates, attempted
from numkern.kernels.core.devices import CPU
from numkern.kernels.core.places import Place
from numkern.kernels.core.sizes import Symbols
from numkern.kernels.core.specs import Spec
from numkern.kernels.runtime.cpu.recording import Needs, Pause, Recording
from numkern.kernels.runtime.cpu.stamps import Stamp
from numkern.kernels.runtime.cpu.tape import Tape, table_through

Looks = Sequence[tuple[tuple[int, ...], tuple[int, ...], np.dtype] | None]  # of the arrays, and last of `out`
_TABLE_WORDS, _TAPE_NUMBERS = len(table_through([0], Needs(), has_threads=False)), 3
_OBJECT_BYTES = 2 << 10  # of the Python objects around some words, roughly


class _Request(NamedTuple):
    op: Op
    settings: Any
    options: Options

    def plan(self, looks: Looks) -> Plan:
        return new_plan(self.op, [look and Spec(*look) for look in looks], self.settings, self.options, CPU)


def _recorded(plan: Plan, recording: Recording) -> bool:
    """The tape's bases are the results, and then the arrays."""
    specs = (*plan.results, *plan.call.specs)
    return plan.record(recording, [spec and Place(base, 0, spec) for base, spec in enumerate(specs, 1)])


class _CallTemplate(NamedTuple):
    """Its words start with a tape's table. The numbers for that tape follow, and each result's shape and strides."""

    stamp: Stamp
    results: list[tuple[slice, slice, np.dtype] | None]  # where those are
    heading: int
    kept: list[Any]


def _template(request: _Request, symbols: Symbols, looks: Looks) -> _CallTemplate | None:
    plan = request.plan(looks)
    numbers = numbers_of(plan.results)
    heading = _TABLE_WORDS + _TAPE_NUMBERS + len(numbers)
    recording = Recording(symbols, heading)
    if not plan.has_work or not _recorded(plan, recording):
        return None
    recording.end()
    needs = recording.needs
    table = table_through([recording.address_of(0)], needs, has_threads=request.options.threads > 1)
    words = recording.words([*table, recording.address, needs.workers, needs.nbytes, *numbers])
    return _CallTemplate(Stamp(symbols, words), places_of(plan.results, _TAPE_NUMBERS), heading, recording.kept)


def _pause_at(request: _Request, looks: Looks, pauses: list[Pause], number: int) -> Pause:
    """A pause is rare, and needs a plain plan. That makes the same pauses in the same order."""
    if not pauses:
        _recorded(request.plan(looks), recording := Recording())
        pauses[:] = recording.pauses
    return pauses[number]


class StampedPlan:
    """It runs as a `Plan` does whose kernel is settled."""

    has_work = True

    def __init__(self, request: _Request, looks: Looks, template: _CallTemplate, words: np.ndarray) -> None:
        self._request = request
        self._looks = looks
        numbers = tuple(words[_TABLE_WORDS : template.heading].tolist())
        self.results = specs_at(template.results, numbers)
        pause_at = functools.partial(_pause_at, request, looks, [])
        self._tape = Tape(numbers[0], numbers[1], numbers[2], pause_at, (words, template))
        self.nbytes = _OBJECT_BYTES + words.nbytes

    def planned(self) -> Plan:
        return self._request.plan(self._looks)

    def for_values(self, arrays: Arrays) -> "StampedPlan":
        return self

    def run(self, results: Arrays, arrays: Arrays, reads_result: bool) -> None:
        self._tape.replay(*results, *arrays)


def numbers_of(looks: Looks) -> list[int]:
    numbers: list[int] = []
    for look in looks:
        if look:
            numbers += look[0]
            numbers += look[1]
    return numbers


def places_of(looks: Looks, start: int = 0) -> list[Any]:
    """Returns where each one's shape and strides are among `numbers_of` them, and its dtype."""
    places: list[Any] = []
    for look in looks:
        rank = len(look[0]) if look else 0
        places.append(look and (slice(start, start + rank), slice(start + rank, start + 2 * rank), look[2]))
        start += 2 * rank
    return places


def specs_at(places: Sequence[Any], numbers: tuple[int, ...]) -> list[Any]:
    """It is the inverse of `numbers_of`."""
    return [each and Spec(numbers[each[0]], numbers[each[1]], each[2]) for each in places]


class CallTemplates:
    """These are for the calls of one op that differ only in their shapes and strides."""

    def __init__(self, op: Op, settings: Any, options: Options, looks: Looks) -> None:
        self._request = _Request(op, settings, options)
        self._history = History(len(numbers := numbers_of(looks)))
        self._history.note(numbers)
        self._templates = Templates[_CallTemplate]()
        self._failures = 0

    def holdings(self) -> dict[int, int]:
        return {id(self): _OBJECT_BYTES + sum(each.stamp.nbytes for each in self._templates.all)}

    def plan_for(self, looks: Looks) -> StampedPlan | None:
        numbers = numbers_of(looks)
        match = self._templates.match(inputs := np.array(numbers, np.float64))
        if match is None and self._adds_template(looks, numbers):
            match = self._templates.match(inputs)
        return match and StampedPlan(self._request, looks, match.template, match.words)

    def _adds_template(self, looks: Looks, numbers: list[int]) -> bool:
        self._history.note(numbers)
        if self._request.op.has_user_code:
            return False
        # Most kernels that cannot be recorded never can, so each failure doubles the wait.
        if self._history.calls < FIRST_TEMPLATE << self._failures or not self._templates.repays_another():
            return False
        symbols = Symbols()
        sized = specs_at(places_of(looks), tuple(self._history.sizes(symbols, numbers)))
        template = attempted(lambda: _template(self._request, symbols, sized))
        symbols.release()
        if template is None:
            self._failures += 1
        else:
            self._templates.add(template)
        return template is not None
