"""An outline with sizes and guards, and the programs that are stamped from it."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numkern.dispatch.explain import Explanation, Guard, TemplateSizes
from numkern.dispatch.options import current
from numkern.dispatch.stamped import numbers_of, places_of
from numkern.fusion.running.groups import Groups, reader_of
from numkern.fusion.running.outline import Outline
from numkern.fusion.running.program import STEP_BYTES, Program, makers_of
from numkern.fusion.running.workspace import Workspace
from numkern.kernels.core.devices import CPU
from numkern.kernels.core.sharing import holdings_of
from numkern.kernels.core.sizes import Size, Symbols, Term, with_terms
from numkern.kernels.core.sizes.words import words_of
from numkern.kernels.runtime.cpu.stamps import Stamp
from numkern.kernels.runtime.cpu.tape import Tape

_TERM_BYTES = 400  # of its Python objects, roughly


class Template:
    """Without an outline it has only guards. They then cover sizes for which its owner has no program, or no template.

    Its words are the bytes of the workspace, and then each result's shape and strides.
    """

    def __init__(self, symbols: Symbols, outline: Outline | None, made_because: Guard | None = None) -> None:
        self.symbols = symbols
        self.made_because = made_because
        self.outline: Outline | None = outline and with_terms(outline, self.unless_pinned)
        self._groups: Groups | None = None
        self._places: list[tuple[slice, slice, np.dtype]] = []
        self._numbers: list[int] = []
        if self.outline:
            self._places = places_of(self.outline.results, 1)
            self._numbers = [self.outline.nbytes, *numbers_of(self.outline.results)]
            self._groups = Groups(self.outline) if self.outline.device is CPU and self.outline.actions else None

    @staticmethod
    def unless_pinned(term: Term) -> Any:
        return term.value if term.is_pinned else Size(term)

    def guard(self, number: int) -> Guard:
        source = self.symbols.terms[number].source
        return Guard(self.symbols.guard_text(number), None if source is None else str(source))

    @functools.cached_property
    def sizes(self) -> TemplateSizes:
        terms = [self.symbols.terms[number] for number in self.symbols.names]
        pinned = [self.guard(term.number) for term in terms if term.is_pinned and term.source]
        return TemplateSizes(self.symbols.open_inputs(), pinned, self.made_because)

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
            held[id(self)] += STEP_BYTES * len(self.outline.actions)
            held |= holdings_of(self.outline.constants.slots)
        return held | self._groups.holdings() if self._groups else held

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
        tape, nbytes = self._groups.tape_for(values)
        numbers = tuple(words.tolist())
        results = [(numbers[shape], numbers[strides], dtype) for shape, strides, dtype in self._places]
        return StampedProgram(functools.partial(self.planned, values), tape, numbers[0], results, nbytes)


class StampedProgram:
    """It runs as a `Program` does on the CPU, but has only a tape."""

    def __init__(
        self, planned: Callable[[], Program], tape: Tape, workspace_bytes: int, results: Sequence[Any], nbytes: int
    ) -> None:
        self._planned = planned
        self._tape = tape
        self._workspace_bytes = workspace_bytes
        self._new_results = makers_of(results)
        self.nbytes = STEP_BYTES + nbytes

    @functools.cached_property
    def _twin(self) -> Program:
        return self._planned()

    def run(self, arrays: Sequence[np.ndarray], workspace: Workspace) -> list[np.ndarray]:
        results = list(map(operator.call, self._new_results))
        spare = workspace.borrow(self._workspace_bytes, CPU)
        self._tape.replay(spare, *results, *arrays)
        workspace.give_back(spare)
        return results

    def holdings(self) -> dict[int, int]:
        return {id(self): self.nbytes}

    def seconds_of_steps(self, arrays: Sequence[np.ndarray], workspace: Workspace) -> list[float]:
        return self._twin.seconds_of_steps(arrays, workspace)

    def explanation(self) -> Explanation:
        return self._twin.explanation()


AnyProgram = Program | StampedProgram
