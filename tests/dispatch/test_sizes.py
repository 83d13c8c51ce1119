"""Sizes compute as ints do, and a stamp accepts only inputs for which the code would have gone the same way."""

import math
import operator
import random

import numpy as np
import pytest

from numkern.kernels.core.sizes import (
    Size,
    Symbols,
    chosen,
    example,
    in_single,
    is_less,
    larger,
    length,
    part_of,
    replaced,
    smaller,
    words_of,
)
from numkern.kernels.runtime.cpu.stamps import Stamp


def as_python(number):
    return number if type(number) is Size else int(number)


OPERATIONS = [
    operator.add,
    operator.sub,
    operator.mul,
    operator.floordiv,
    operator.mod,
    min,
    max,
    smaller,
    larger,
    lambda a, b: a * b // b,
    lambda a, b: abs(a - b),
    lambda a, b: 3 if a == b else 5,
    lambda a, b: int(a >= b),
    lambda a, b: chosen(is_less(a, b), a + 1, 2 * b),
    lambda a, b: math.ceil(a / b),
    lambda a, b: math.floor(in_single(a * 0.3) + b),
    lambda a, b: as_python(np.int64(2) * a - b),
    lambda a, b: length(part_of(abs(a), slice(b, None, 2))),
    lambda a, b: part_of(abs(a), slice(b, -1 - b, -1))[::2].start * bool(part_of(abs(a), slice(b, -1 - b, -1))),
]


def calculated(seed, inputs):
    rng, numbers = random.Random(seed), [*inputs]
    for _ in range(6):
        operands = [rng.choice(numbers), rng.choice([*numbers, -3, 0, 1, 2, 4, 6])]
        rng.shuffle(operands)
        numbers.append(rng.choice(OPERATIONS)(*operands))
    return numbers


def test_a_stamp_gives_what_plain_ints_would_or_refuses():
    rng, accepted = np.random.default_rng(0), 0
    for seed in range(400):
        symbols, first = Symbols(), rng.integers(2, 12, 2).tolist()
        try:
            expected = calculated(seed, first)
        except ZeroDivisionError:
            continue
        sizes = calculated(seed, [Size(symbols.input(place, each)) for place, each in enumerate(first)])
        assert list(map(example, sizes)) == expected
        stamp = Stamp(symbols, words_of(sizes))
        assert not stamp(np.array(first, float))[0][0]
        for inputs in rng.integers(0, 14, (12, 2)).tolist():
            values, words = stamp(np.array(inputs, float))
            if not values[0]:
                accepted += 1
                assert words.tolist() == calculated(seed, inputs), (seed, first, inputs)
    assert accepted > 1000


@pytest.mark.parametrize(
    "use", [range, float, np.arange, np.sqrt, lambda n: np.array([n, 1]), lambda n: [0] * n, lambda n: n**2]
)
def test_code_that_needs_an_int_pins_the_size(use):
    symbols = Symbols()
    size = Size(symbols.input(0, 5))
    assert np.array_equal(use(size + 1), use(6))
    stamp = Stamp(symbols, words_of([size]))
    assert [bool(stamp(np.array([each]))[0][0]) for each in (4.0, 5.0, 6.0)] == [True, False, True]


def test_numbers_beyond_the_exact_floats_are_refused():
    symbols = Symbols()
    size = Size(symbols.input(0, 5))
    stamp = Stamp(symbols, words_of([(size * size * 1001 + 1) // 3]))
    assert not stamp(np.array([1e5]))[0][0] and stamp(np.array([1e7]))[0][0]


def test_an_object_that_could_hide_a_size_is_refused():
    with pytest.raises(TypeError, match="may hold sizes"):
        replaced((1, {"size": 2}), example)
