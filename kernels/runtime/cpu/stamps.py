"""Evaluates the terms of some symbols in one compiled loop, checks their guards, and writes the words that follow."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numkern.kernels.compiler.simd import Floats, Table, address, cast, inline, lane_max, splat
from numkern.kernels.compiler.simd.last_bits import rounded_to_single
from numkern.kernels.core.places import Place
from numkern.kernels.core.sizes import Symbols
from numkern.kernels.core.sizes.terms import (
    ADD,
    ADDRESS,
    DIVIDE,
    EQUAL,
    EXACT,
    FLOOR_DIVIDE,
    INPUT,
    LARGER,
    LESS,
    MULTIPLY,
    SINGLE,
    SMALLER,
)
from numkern.kernels.core.sizes.words import AnyWords, Words
from numkern.kernels.core.specs import Spec
from numkern.kernels.runtime.cpu.job import Job, Kernel
from numkern.kernels.runtime.cpu.recording import Recording
from numkern.kernels.runtime.cpu.tape import Tape
from numkern.kernels.runtime.cpu.tasks import Tasks

# A term's row. The first three are integers, and the others floats.
_OP, _LEFT, _RIGHT, _LEFT_SCALE, _LEFT_OFFSET, _RIGHT_SCALE, _RIGHT_OFFSET, _LOW, _HIGH, _TERM_WORDS = range(10)
_POSITION, _TERM, _SCALE, _OFFSET, _FIRST, _COUNT, _ADDEND_WORDS = range(7)
_REAL = -1  # in place of an addend's count
_DOUBLE = np.dtype(np.float64)
_LARGEST = float(np.finfo(np.float64).max)


class StampPlan(NamedTuple):
    terms: int
    rows: Table
    words: int
    fixed: Table
    addends: int
    addend_rows: Table
    factors: Table


@inline
def _floor(x: float) -> float:
    if not -EXACT <= x <= EXACT:  # The guard will refuse it.
        return x
    nearer_zero = 1.0 * int(x)
    return nearer_zero - 1.0 if nearer_zero > x else nearer_zero


@inline
def _result(op: int, a: float, b: float, inputs: Floats, words: Table) -> float:
    if op == ADD:
        return a + b
    if op == MULTIPLY:
        return a * b
    if op == FLOOR_DIVIDE:
        return _floor(a / b)
    if op == DIVIDE:
        return a / b
    if op == SMALLER:
        return min(a, b)
    if op == LARGER:
        return max(a, b)
    if op == LESS:
        return 1.0 if a < b else 0.0
    if op == EQUAL:
        return 1.0 if a == b else 0.0
    if op == INPUT:
        return inputs[int(a)]
    if op == ADDRESS:
        return 1.0 * address(words)
    return lane_max(rounded_to_single(splat(a, inputs))) if op == SINGLE else math.sqrt(a)


@inline
def _first_refusal(plan: StampPlan, inputs: Floats, values: Floats, words: Table) -> int:
    """Returns the number of the first term that fails its guard, or 0."""
    values[0] = 0.0
    for number in range(1, plan.terms):
        row = plan.rows + number * _TERM_WORDS
        reals = cast(row, values)
        a = reals[_LEFT_SCALE] * values[row[_LEFT]] + reals[_LEFT_OFFSET]
        b = reals[_RIGHT_SCALE] * values[row[_RIGHT]] + reals[_RIGHT_OFFSET]
        result = _result(row[_OP], a, b, inputs, words)
        values[number] = result
        if not reals[_LOW] <= result <= reals[_HIGH]:
            return number
    return 0


@inline
def _write(plan: StampPlan, values: Floats, words: Table) -> None:
    for i in range(plan.words):
        words[i] = plan.fixed[i]
    for number in range(plan.addends):
        row = plan.addend_rows + number * _ADDEND_WORDS
        target, factors, value = words + row[_POSITION], plan.factors + row[_FIRST], values[row[_TERM]]
        if row[_COUNT] == _REAL:
            cast(target, values)[0] = value
            continue
        size = row[_SCALE] * int(value) + row[_OFFSET]
        for i in range(row[_COUNT]):
            target[i] += size * factors[i]


def _stamp(tasks: Tasks, scratch: Floats, plan: StampPlan, inputs: Floats, values: Floats, words: Table) -> None:
    for _ in tasks:
        refusal = _first_refusal(plan, inputs, values, words)
        if refusal:
            values[0] = refusal
        else:
            _write(plan, values, words)


_STAMP = Kernel(_stamp, dtypes=(_DOUBLE,))


def _rows_of(symbols: Symbols) -> np.ndarray:
    terms = symbols.terms
    rows = np.array([(t.op, t.left[0], t.right[0], *t.left[1:], *t.right[1:], t.low, t.high) for t in terms], _DOUBLE)
    integers = rows[:, :_LEFT_SCALE].astype(np.int64)

    # Each whole number must stay exact when it is scaled as an operand.
    scales = np.ones(len(terms))
    for operand, scale in ((_LEFT, _LEFT_SCALE), (_RIGHT, _RIGHT_SCALE)):
        np.maximum.at(scales, integers[:, operand], abs(rows[:, scale]))
    limits = np.where([type(term.value) is int for term in terms], EXACT / scales, _LARGEST)
    rows[:, _LOW] = np.maximum(rows[:, _LOW], -limits)
    rows[:, _HIGH] = np.minimum(rows[:, _HIGH], limits)

    rows.view(np.int64)[:, :_LEFT_SCALE] = integers
    return rows.view(np.int64)


class Stamp:
    """It makes some words for any inputs that pass the guards. Later arithmetic on the symbols does not count."""

    def __init__(self, symbols: Symbols, words: AnyWords) -> None:
        words = words if isinstance(words, Words) else Words(words, [])
        factors = [np.ones(1, np.int64)]
        addends = []
        first = 1
        for position, size, own in words.addends:
            if own.size == 1 and own[0] == 1:
                addends.append((position, *size.operand, 0, _REAL if type(size.value) is float else 1))
            else:
                addends.append((position, *size.operand, first, own.size))
                factors.append(own)
                first += own.size

        self.terms = len(symbols.terms)
        self.words = words.size
        rows, all_factors = _rows_of(symbols), np.concatenate(factors)
        plan = StampPlan(self.terms, rows, words.size, words.fixed, len(addends), np.array(addends), all_factors)
        self.job = Job(_STAMP, _DOUBLE, plan, tasks=1, cycles=0, threads=1)
        self.nbytes = self.job.nbytes

    def __call__(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the terms' values, and the words. The first value is 0, or else the number of a term that failed."""
        values, words = np.empty(self.terms), np.empty(self.words, np.int64)
        self.job(inputs, values, words)
        return values, words


class Stamps:
    """It runs several stamps on the same inputs in one launch, and puts their words one after the other."""

    def __init__(self, stamps: Sequence[Stamp], inputs: int) -> None:
        terms = np.cumsum([0, *(stamp.terms for stamp in stamps)])
        words = np.cumsum([0, *(stamp.words for stamp in stamps)])
        self.starts = words[:-1]
        self._verdicts = terms[:-1]
        self._terms = int(terms[-1])
        self._words = int(words[-1])

        def place(base: int, start: int, count: int) -> Place:
            return Place(base, 8 * int(start), Spec.dense((count,), _DOUBLE))

        recording = Recording()
        for stamp, term, word in zip(stamps, terms, words, strict=False):
            recording.launch(stamp.job, [place(1, 0, inputs), place(2, term, stamp.terms), place(3, word, stamp.words)])
        self._tape = Tape.of(recording)

    def __call__(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the words, and the places of the stamps whose guards have failed. Those have written nothing."""
        values, words = np.empty(self._terms), np.empty(self._words, np.int64)
        self._tape.replay(inputs, values, words)
        return words, values[self._verdicts].nonzero()[0]
