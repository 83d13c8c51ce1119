"""An outline with sizes and guards, and the programs that are stamped from it."""

import functools
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from numkern.dispatch.explain import Explanation, Guard, TemplateSizes
from numkern.dispatch.options import current
from numkern.fusion.running.groups import PAUSES_IN_STEP, Group, Member, reader_of
from numkern.fusion.running.outline import Outline, Request
from numkern.fusion.running.program import Program, makers_of
from numkern.fusion.running.workspace import Workspace
from numkern.kernels.core.devices import CPU
from numkern.kernels.core.sharing import holdings_of
from numkern.kernels.core.sizes import Size, Symbols, Term, sizes_in, with_terms
from numkern.kernels.core.sizes.words import words_of
from numkern.kernels.runtime.cpu.recording import Needs, Pause
from numkern.kernels.runtime.cpu.stamps import Stamp
from numkern.kernels.runtime.cpu.tape import Tape, table_through

_STEP_BYTES, _TERM_BYTES = 4 << 10, 400  # of their Python objects, roughly


class Template:
    """Without an outline it has only guards. They then cover sizes for which its owner has no program, or no template.

    Its words are the bytes of the workspace, and then each result's shape and strides.
    """

    def __init__(self, symbols: Symbols, outline: Outline | None, made_because: Guard | None = None) -> None:
        self.symbols = symbols
        self._made_because = made_because
        self.outline: Outline | None = outline and with_terms(outline, self.unless_pinned)
        self._groups: list[Group] = []
        self._places: list[tuple[slice, slice, np.dtype]] = []
        self._numbers: list[int] = []
        if self.outline:
            self._place_results(self.outline)
            self._form_groups(self.outline)

    @staticmethod
    def unless_pinned(term: Term) -> Any:
        return term.value if term.is_pinned else Size(term)

    def guard(self, number: int) -> Guard:
        source = self.symbols.terms[number].source
        return Guard(self.symbols.guard_text(number), None if source is None else str(source))

    def sizes(self) -> TemplateSizes:
        terms = [self.symbols.terms[number] for number in self.symbols.names]
        pinned = [self.guard(term.number) for term in terms if term.is_pinned and term.source]
        return TemplateSizes(self.symbols.open_inputs(), pinned, self._made_because)

    def _place_results(self, outline: Outline) -> None:
        self._numbers.append(outline.nbytes)
        for shape, strides, dtype in outline.results:
            start, rank = len(self._numbers), len(shape)
            self._places.append((slice(start, start + rank), slice(start + rank, start + 2 * rank), dtype))
            self._numbers += (*shape, *strides)

    def _form_groups(self, outline: Outline) -> None:
        members = defaultdict[Request | None, list[Member]](list)
        placed = outline.placed(*outline.bases()) if outline.device is CPU else []
        for number, (step, arrays) in enumerate(placed):
            members[step.request if sizes_in(step.request) else None].append(Member(number, step, arrays))
        self._groups = list(map(Group, members.values()))
        self._members = {member.number: (group, member) for group in self._groups for member in group.members}

        # These say where each group's needs and each step's address are, once the groups' headings are joined.
        starts = np.cumsum([0, *(group.heading for group in self._groups)])[:-1]
        self._needs = np.add.outer(starts, np.arange(len(Needs._fields)))
        self._addresses = np.zeros(len(placed), np.intp)
        for start, group in zip(starts + len(Needs._fields), self._groups, strict=True):
            self._addresses[[member.number for member in group.members]] = start + np.arange(len(group.members))

    @functools.cached_property
    def stamp(self) -> Stamp:
        """A process that meets only one shape never needs it."""
        return Stamp(self.symbols, words_of(self._numbers))

    def example(self) -> np.ndarray:
        """Returns the terms' values in the call that it was made for."""
        return np.array([term.value for term in self.symbols.terms], np.float64)

    def holdings(self) -> dict[int, int]:
        held = {id(self): _TERM_BYTES * len(self.symbols.terms)}
        if self.outline:
            held[id(self)] += _STEP_BYTES * len(self.outline.actions)
            held |= holdings_of(self.outline.constants.slots)
        for group in self._groups:
            held |= {id(each): each.stamp.nbytes for each in group.holdings()}
        return held

    def planned(self, values: np.ndarray) -> Program:
        """Returns the program whose steps are planned in Python."""
        return Program(with_terms(self.outline, reader_of(values)), self.sizes)

    def first_program(self) -> Program:
        """Kernels plan for sizes only once a second shape has come."""
        return self.planned(self.example())

    def program(self, values: np.ndarray, words: np.ndarray) -> "Program | StampedProgram":
        """Takes what its stamp has given."""
        if not self._groups or current().autotune:
            return self.planned(values)
        stamped = [group.stamped(values) for group in self._groups]
        headings = np.concatenate([own[: group.heading] for (own, _), group in zip(stamped, self._groups, strict=True)])
        needs = Needs(*headings[self._needs].max(0).tolist())
        pause_at = functools.cache(functools.partial(self._pause_at, values))
        table = table_through(headings[self._addresses].tolist(), needs, has_threads=needs.workers > 1)
        tape = Tape.with_table(table, needs, pause_at, stamped)

        numbers = tuple(words.tolist())
        results = [(numbers[shape], numbers[strides], dtype) for shape, strides, dtype in self._places]
        nbytes = values.nbytes + 8 * len(table) + sum([own.nbytes for own, _ in stamped])
        return StampedProgram(functools.partial(self.planned, values), tape, numbers[0], results, nbytes)

    def _pause_at(self, values: np.ndarray, number: int) -> Pause:
        group, member = self._members[number // PAUSES_IN_STEP]
        return group.pause_at(member, number % PAUSES_IN_STEP, values)


class StampedProgram:
    """It runs as a `Program` does on the CPU, but has only a tape."""

    def __init__(self, planned: Any, tape: Tape, workspace_bytes: int, results: Sequence[Any], nbytes: int) -> None:
        self._planned = functools.cache(planned)
        self._tape = tape
        self._workspace_bytes = workspace_bytes
        self._new_results = makers_of(results)
        self.nbytes = _STEP_BYTES + nbytes

    def run(self, arrays: Sequence[np.ndarray], workspace: Workspace) -> list[np.ndarray]:
        results = list(map(operator.call, self._new_results))
        spare = workspace.borrow(self._workspace_bytes, CPU)
        self._tape.replay(spare, *results, *arrays)
        workspace.give_back(spare)
        return results

    def holdings(self) -> dict[int, int]:
        return {id(self): self.nbytes}

    def seconds_of_steps(self, arrays: Sequence[np.ndarray], workspace: Workspace) -> list[float]:
        return self._planned().seconds_of_steps(arrays, workspace)

    def explanation(self) -> Explanation:
        return self._planned().explanation()


AnyProgram = Program | StampedProgram
