"""The steps of a template that share a plan, and their entries on a tape for any sizes.

A kernel's choice and its plan have guards of their own, which fail far more often than those of the graph. So each
group has its own templates, and a failure plans only that group again.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numkern.dispatch.plan import Plan
from numkern.dispatch.templates import Templates, attempted
from numkern.fusion.running.collector import uncollected
from numkern.fusion.running.outline import Outline, Request, Step
from numkern.kernels.core.devices import CPU
from numkern.kernels.core.sizes import Size, Symbols, Term, sizes_in, with_terms
from numkern.kernels.runtime.cpu.recording import Needs, Pause, Recording
from numkern.kernels.runtime.cpu.stamps import Stamp, Stamps
from numkern.kernels.runtime.cpu.tape import Tape, slot_of, table_through

TermValue = Callable[[Term], Any]

# A pause's number is its step's times this, plus its own number within the step.
_PAUSES_IN_STEP = 1 << 20
_WHOLE_STEP = _PAUSES_IN_STEP - 1  # for a step that could not be recorded
_THRESHOLDS = 4  # that a growing size is expected to cross, among kernels and within them
_STAMPS_IN_JOINING = 3  # Joining a group takes as long as stamping it alone so many times.
_PLAIN_PLANS = 4  # that a group keeps for its pauses


def reader_of(values: np.ndarray) -> TermValue:
    """Returns what gives each term's number, from the values that a stamp has found."""
    return lambda term: type(term.value)(values[term.number])


def _plan_of(request: Request) -> Plan:
    return request.plan(CPU)


class _Member(NamedTuple):
    number: int  # among all steps
    step: Step
    arrays: list[Any]

    def arrays_for(self, term_value: TermValue) -> list[Any]:
        """A step in place has one object for both its arrays, and must keep that."""
        changed = {id(each): with_terms(each, term_value) for each in self.arrays}
        return [changed[id(each)] for each in self.arrays]


class _Entries(NamedTuple):
    """Its words start with the tape's needs, and the address of each member's first entry."""

    stamp: Stamp
    kept: list[Any]


class _Group:
    """Its members have one request that holds sizes, or else any requests that hold none."""

    def __init__(self, members: Sequence[_Member]) -> None:
        self.members = members
        self.heading = len(Needs._fields) + len(members)
        self._templates = Templates[_Entries](allowance=_THRESHOLDS)
        self._plain_plan = functools.lru_cache(_PLAIN_PLANS + len(members))(_plan_of)

    def templates(self) -> list[_Entries]:
        """The one that was used last comes first."""
        return self._templates.all

    def stamped(self, values: np.ndarray, calls: int) -> tuple[np.ndarray, _Entries]:
        """Takes the values of the graph's terms. Returns the words, and what must live as long as they do."""
        self._templates.count_hits_among(calls - 1)
        if match := self._templates.match(values):
            return match.words, match.template
        return self._planned_and_stamped(values)

    @uncollected
    def _planned_and_stamped(self, values: np.ndarray) -> tuple[np.ndarray, _Entries]:
        plain = reader_of(values)
        entries = attempted(lambda: self._for_any_sizes(plain)) if self._templates.repays_another() else None
        if entries:
            found, words = entries.stamp(values)
            if not found[0]:
                self._templates.add(entries)
                return words, entries
        entries = self._entries(self._plain_plan, Symbols(), plain)
        return entries.stamp(values)[1], entries

    def _for_any_sizes(self, plain: TermValue) -> _Entries:
        symbols = Symbols()
        sized = functools.cache(lambda term: Size(symbols.input(term.number, plain(term))))
        return self._entries(_plan_of, symbols, sized)

    def _entries(self, plan_of: Callable[[Request], Plan], symbols: Symbols, term_value: TermValue) -> _Entries:
        plan_for = functools.cache(lambda request: plan_of(with_terms(request, term_value)))
        recording, starts = Recording(symbols, self.heading), []
        for member in self.members:
            starts.append(len(recording.entries))
            recording.first_pause, recording.pauses = member.number * _PAUSES_IN_STEP, []
            if not plan_for(member.step.request).record(recording, member.arrays_for(term_value)):
                recording.pause_for(recording.first_pause + _WHOLE_STEP)
            recording.go_on(slot_of(member.number + 1))
        words = recording.words([*recording.needs, *map(recording.address_of, starts)])
        stamp = Stamp(symbols, words)
        symbols.release()
        return _Entries(stamp, recording.kept)

    def pause_at(self, member: _Member, number: int, values: np.ndarray) -> Pause:
        """Python needs a plain plan to go on with. That makes the same pauses in the same order."""
        plain = reader_of(values)
        plan, arrays = self._plain_plan(with_terms(member.step.request, plain)), member.arrays_for(plain)
        if number == _WHOLE_STEP:
            return Pause(functools.partial(member.step.run, plan), arrays, member.step.note)
        plan.record(recording := Recording(), arrays, member.step.note)
        return recording.pauses[number]


class _Together:
    """It stamps each group's latest template, all in one launch."""

    def __init__(self, groups: Sequence[_Group], starts: np.ndarray, inputs: int) -> None:
        """The groups' headings are joined, and `starts` says where each begins and where the last ends."""
        latest = {number: each for number, group in enumerate(groups) for each in group.templates()[:1]}
        self.entries = list(latest.values())
        self._numbers = np.array(list(latest), np.intp)
        self._without = [number for number in range(len(groups)) if number not in latest]
        self._stamps = Stamps([each.stamp for each in self.entries], inputs)
        self._headings = np.zeros(starts[-1], np.intp)  # It says where they are among the words.
        for number, start in zip(latest, self._stamps.starts, strict=True):
            self._headings[starts[number] : starts[number + 1]] = start + np.arange(groups[number].heading)

    def __call__(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, list[int]]:
        """Returns the words, the joined headings, and the numbers of the groups that these do not hold for."""
        words, refused = self._stamps(values)
        return words, words[self._headings], self._without + self._numbers[refused].tolist()


class Groups:
    """These are all the steps of an outline."""

    def __init__(self, outline: Outline) -> None:
        members = defaultdict[Request | None, list[_Member]](list)
        placed = outline.placed(*outline.bases())
        for number, (step, arrays) in enumerate(placed):
            members[step.request if sizes_in(step.request) else None].append(_Member(number, step, arrays))
        self._groups = list(map(_Group, members.values()))
        self._members = {member.number: (group, member) for group in self._groups for member in group.members}
        self._calls = 0
        self._alone = 0  # So many groups have been stamped alone since they were joined.
        self._together: _Together | None = None

        # These say where each group's needs and each step's address are, once the groups' headings are joined.
        self._starts = np.cumsum([0, *(group.heading for group in self._groups)])
        starts = self._starts[:-1]
        self._needs = np.add.outer(starts, np.arange(len(Needs._fields)))
        self._addresses = np.zeros(len(placed), np.intp)
        for start, group in zip(starts + len(Needs._fields), self._groups, strict=True):
            self._addresses[[member.number for member in group.members]] = start + np.arange(len(group.members))

    def holdings(self) -> dict[int, int]:
        return {id(each): each.stamp.nbytes for group in self._groups for each in group.templates()}

    def tape_for(self, values: np.ndarray) -> tuple[Tape, int]:
        """Takes the values of the graph's terms. Returns the tape, and the bytes that it holds."""
        self._calls += 1
        if together := self._together:
            joined, headings, left = together(values)
            words, kept = [joined], list[Any]([together.entries])
        else:
            headings, left = np.empty(self._starts[-1], np.int64), list(range(len(self._groups)))
            words, kept = [], []
        for number in left:
            group, start = self._groups[number], self._starts[number]
            own, entries = group.stamped(values, self._calls)
            headings[start : start + group.heading] = own[: group.heading]
            words.append(own)
            kept.append(entries)
        if left:
            self._join_if_due(len(left), len(values))

        needs = Needs(*np.maximum.reduce(headings[self._needs]).tolist())
        table = table_through(headings[self._addresses].tolist(), needs, has_threads=needs.workers > 1)
        tape = Tape.with_table(table, needs, functools.partial(self._pause_at, values, {}), (words, kept))
        return tape, values.nbytes + 8 * len(table) + sum([each.nbytes for each in words])

    def _join_if_due(self, alone: int, inputs: int) -> None:
        """The groups are joined again once those that were stamped alone have cost as much as that does."""
        self._alone += alone
        if self._alone >= _STAMPS_IN_JOINING * len(self._groups) and any(each.templates() for each in self._groups):
            self._alone, self._together = 0, _Together(self._groups, self._starts, inputs)

    def _pause_at(self, values: np.ndarray, known: dict[int, Pause], number: int) -> Pause:
        if number not in known:
            group, member = self._members[number // _PAUSES_IN_STEP]
            known[number] = group.pause_at(member, number % _PAUSES_IN_STEP, values)
        return known[number]
