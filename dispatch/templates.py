"""Finds, among the templates for calls that differ only in their sizes, the one whose guards a call passes."""

import contextvars
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from numkern.dispatch.plan import is_trial
from numkern.kernels.core.sizes import Size, Symbols
from numkern.kernels.runtime.cpu.stamps import Stamp

FIRST_TEMPLATE = 3  # Where nothing declares sizes open, two shapes do not yet show that more will come.
_PLANS_IN_TEMPLATE = 6  # That many plain plans take as long to make, roughly.
MOST_TEMPLATES = 32  # of one kind. A call that fits none has tried them all.


class Template(Protocol):
    @property
    def stamp(self) -> Stamp: ...


Kind = TypeVar("Kind", bound=Template)
Result = TypeVar("Result")


class Match(NamedTuple, Generic[Kind]):
    template: Kind
    values: np.ndarray  # of its terms
    words: np.ndarray


class Templates(Generic[Kind]):
    """Threads may share it, since the list is replaced and never changed."""

    def __init__(self, allowance: int = 0) -> None:
        """So many templates are made before any has had to pay off."""
        self.all: list[Kind] = []  # the one that was used last comes first
        self._misses = 0
        self._hits = 0
        self._made = -allowance

    def match(self, inputs: np.ndarray) -> Match[Kind] | None:
        templates = self.all
        for template in templates:
            values, words = template.stamp(inputs)
            if not values[0]:
                if template is not templates[0]:
                    self.all = [template, *(other for other in templates if other is not template)]
                self._hits += 1
                return Match(template, values, words)
        self._misses += 1
        return None

    def count_hits_among(self, calls: int) -> None:
        """This is for a caller that also uses the templates without `match`. All its calls but the misses are hits."""
        self._hits = calls - self._misses

    def repays_another(self) -> bool:
        """Earlier templates must have saved what a new one costs. If they have not, ever fewer misses get one."""
        if len(self.all) >= MOST_TEMPLATES:
            return self._misses.bit_count() == 1
        return self._made <= self._hits // _PLANS_IN_TEMPLATE + self._misses.bit_length() // 2

    def add(self, template: Kind) -> None:
        self.all = [template, *self.all][:MOST_TEMPLATES]
        self._made += 1


def symbol(symbols: Symbols, position: int, value: int, name: str = "") -> Any:
    """Returns the size for an input. 0 and 1 broadcast and vanish, so each of them has templates of its own."""
    size = Size(symbols.input(position, value, name))
    return size if size >= 2 else size.pinned()


def require(symbols: Symbols, position: int, value: int, expected: Any) -> bool:
    """Returns whether an input is the expected number or size, and leaves that as a guard."""
    return Size(symbols.input(position, value)) == expected


class History:
    """Learns which of a call's numbers change, and which of them have always been equal."""

    def __init__(self, count: int) -> None:
        self._first: Sequence[int] = ()
        self._classes: Sequence[int] = [0] * count
        self._has_changed = [False] * count
        self.calls = 0

    def note(self, numbers: Sequence[int]) -> None:
        self._first = self._first or numbers
        labels: dict[tuple[int, int], int] = {}
        self._classes = [labels.setdefault(pair, len(labels)) for pair in zip(self._classes, numbers, strict=True)]
        self._has_changed = [
            known or old != new for known, old, new in zip(self._has_changed, self._first, numbers, strict=True)
        ]
        self.calls += 1

    def sizes(self, symbols: Symbols, numbers: Sequence[int], names: Sequence[str] = ()) -> list[Any]:
        """Returns the numbers, with a symbol for each class of those that change. The guards hold all to that."""
        sizes: list[Any] = []
        known: dict[tuple[int, int], Any] = {}
        for position, number in enumerate(numbers):
            label = (self._classes[position], number)
            if self._has_changed[position] and label not in known:
                known[label] = symbol(symbols, position, number, names[position] if position < len(names) else "")
            else:
                require(symbols, position, number, known.get(label, number))
            sizes.append(known.get(label, number))
        return sizes


def attempted(make: Callable[[], Result]) -> Result | None:
    """Returns None if it fails on sizes. Plain numbers will then succeed, or give the error or warning that is due."""

    def trial() -> Result:
        is_trial.set(True)
        return make()

    try:
        return contextvars.copy_context().run(trial)
    except MemoryError:
        raise
    except Exception:
        return None
