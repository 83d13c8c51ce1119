"""Symbols, the arithmetic that has been done with them, and the guards that it has met."""

import math
from collections.abc import Callable, Hashable
from typing import Any

ADD, MULTIPLY, FLOOR_DIVIDE, DIVIDE, SMALLER, LARGER, LESS, EQUAL, INPUT, ADDRESS, SINGLE, ROOT = range(12)
EXACT = 1 << 52  # Terms are evaluated in float64, which holds the whole numbers up to here and their sums.

_FORMS = {
    ADD: "{} + {}",
    MULTIPLY: "{} * {}",
    FLOOR_DIVIDE: "{} // {}",
    DIVIDE: "{} / {}",
    SMALLER: "min({}, {})",
    LARGER: "max({}, {})",
    LESS: "{} < {}",
    EQUAL: "{} == {}",
    SINGLE: "float32({})",
    ROOT: "sqrt({})",
}
_DEEPEST_TEXT = 4

Operand = tuple[int, Any, Any]  # scale * term + offset, as the term's number, the scale and the offset


def constant(value: float) -> Operand:
    return 0, 0, value


class Term:
    """One operation. Its *guard* is that its result lies from `low` to `high`."""

    __slots__ = ("high", "left", "low", "number", "op", "right", "source", "symbols", "value")

    def __init__(self, symbols: "Symbols", op: int, left: Operand, right: Operand, value: Any) -> None:
        self.symbols = symbols
        self.number = len(symbols.terms)
        self.op = op
        self.left = left
        self.right = right
        self.value = value  # in the example
        self.low: float = -math.inf
        self.high: float = math.inf
        self.source: object = None  # what was under way when the guard was last narrowed

    def at_most(self, high: float) -> None:
        if high < self.high:
            self.high = high
            self.source = self.symbols.under_way()

    def at_least(self, low: float) -> None:
        if low > self.low:
            self.low = low
            self.source = self.symbols.under_way()

    def pin(self) -> None:
        self.at_least(self.value)
        self.at_most(self.value)

    @property
    def is_pinned(self) -> bool:
        return self.low == self.high


class Symbols:
    """The terms that follow from some inputs, in the order in which they can be evaluated.

    Code is run on one example of the inputs. It would have taken the same way for any others that pass all guards.
    """

    def __init__(self, under_way: Callable[[], object] = lambda: None) -> None:
        self.under_way = under_way
        self.terms: list[Term] = []
        self.names: dict[int, str] = {}  # of inputs, by their terms' numbers
        self._known: dict[Hashable, Term] = {}
        self.term(ADD, constant(0), constant(0), 0)  # so that a constant has a term to multiply by 0

    def term(self, op: int, left: Operand, right: Operand, value: Any) -> Term:
        key: Any = (op, left, right, type(value))
        term = self._known.get(key)
        if term is None:
            term = self._known[key] = Term(self, op, left, right, value)
            self.terms.append(term)
        return term

    def input(self, position: int, value: Any, name: str = "") -> Term:
        term = self.term(INPUT, constant(position), constant(0), value)
        if name:
            self.names[term.number] = name
        return term

    def open_inputs(self) -> list[str]:
        """Returns the names of those that may still differ from the example's."""
        return [name for number, name in self.names.items() if not self.terms[number].is_pinned]

    def address(self) -> Term:
        """Returns the address of the words that the terms go into."""
        return self.term(ADDRESS, constant(0), constant(0), 0)

    def release(self) -> None:
        """Lets go of the terms once a stamp has them. Memo tables may hold on to a few sizes for long."""
        self.terms.clear()
        self._known.clear()

    def guard_text(self, number: int) -> str:
        term = self.terms[number]
        if term.op in (LESS, EQUAL) and term.is_pinned:
            text = self._text(term, _DEEPEST_TEXT)
            return text if term.value else text.replace(" == ", " != ").replace(" < ", " >= ")
        text = self._text(term, _DEEPEST_TEXT)
        if term.is_pinned:
            return f"{text} == {term.low}"
        if term.high == math.inf:
            return f"{text} >= {term.low}"
        return f"{text} <= {term.high}" if term.low == -math.inf else f"{term.low} <= {text} <= {term.high}"

    def _text(self, term: Term, depth: int) -> str:
        if term.op == INPUT:
            return self.names.get(term.number, "a size")
        if not depth:
            return "..."
        operands = [self._operand_text(each, depth - 1) for each in (term.left, term.right)]
        return _FORMS[term.op].format(*operands).replace("+ -", "- ")

    def _operand_text(self, operand: Operand, depth: int) -> str:
        number, scale, offset = operand
        if not scale:
            return str(offset)
        text = self._text(self.terms[number], depth)
        if _FORMS.get(self.terms[number].op, "").startswith("{"):
            text = f"({text})"
        if scale != 1:
            text = f"-{text}" if scale == -1 else f"{scale} * {text}"
        return f"({text} + {offset})" if offset else text
