"""Ops that only move, pick or add integers keep all their digits."""

import numba
import numpy as np
import pytest
from support.integers import CASES, case_of

import numkern as nk


@pytest.mark.parametrize("name, dtype", CASES)
def test_plain_and_fused(name, dtype):
    f, x, expected = case_of(name, dtype)
    fused = nk.fuse(f)
    for result in (f(x), f(x.astype(x.dtype.newbyteorder())), fused(x), fused(x)):
        np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize("name", ["concat", "add_a_number", "relu", "resize"])
def test_in_njit_code(name):
    f, x, expected = case_of(name, "i8")
    np.testing.assert_array_equal(numba.njit(f)(x), expected, strict=True)


def test_a_changing_number_keeps_its_digits():
    add = nk.fuse(nk.add, freeze=True)
    for number in range(2**60, 2**60 + 4):
        assert add(np.arange(2), number).tolist() == [number, number + 1]


def test_mixed_dtypes_promote_as_in_numpy():
    small, large = np.int8([-1, 2]), np.uint32([2**32 - 1, 0])
    for join in (lambda a, b: nk.concat([a, b], 0), nk.fuse(lambda a, b: nk.concat([a + a - a, b], 0))):
        np.testing.assert_array_equal(join(small, large), np.concatenate([small, large]), strict=True)
    np.testing.assert_array_equal(nk.add(small, large), small + large, strict=True)
    np.testing.assert_array_equal(nk.add(small, 0.5), small + 0.5, strict=True)
    assert nk.add(2**62, 1) == 2**62 + 1


@pytest.mark.parametrize("number", [2**64, -1, 10**30])
def test_a_number_beyond_the_dtype_is_refused(number):
    with pytest.raises(ValueError, match="b is beyond the range of uint64"):
        nk.add(np.uint64([1]), number)


def test_narrow_integers_do_not_wrap_around():
    pixels = np.uint8([200, 100])
    np.testing.assert_array_equal(nk.add(pixels, pixels), [400.0, 200.0], strict=True)
    np.testing.assert_array_equal(nk.concat([pixels], 0), [200.0, 100.0], strict=True)
