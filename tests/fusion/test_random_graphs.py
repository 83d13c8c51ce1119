"""Seeded random functions give the same values and gradients fused as unfused."""

import os

import numpy as np
import pytest
from support import arrays_in, assert_close, check_fused, check_gradients
from support.random_graphs import TAGS, arguments, graph

import numkern as nk

SEEDS = range(int(os.environ.get("GRAPHS", "80")))


@pytest.mark.parametrize("dtype, tolerance", [("float64", 1e-11), ("float32", 2e-4)])
@pytest.mark.parametrize("seed", SEEDS)
def test_values(seed, dtype, tolerance):
    f, (x, y, weights) = graph(seed), arguments(seed, dtype)
    check_fused(f, x, y, weights, tolerance=tolerance)
    check_fused(lambda x: f(x, y, weights), x, tolerance=tolerance, freeze=True)
    with nk.options(exclude=np.random.default_rng(seed).choice(TAGS, 2).tolist()):
        check_fused(f, x, y, weights, tolerance=tolerance)


@pytest.mark.parametrize("seed", SEEDS)
def test_gradients(seed):
    f, args = graph(seed), arguments(seed, "float64")
    check_gradients(f, *args, step=1e-8, tolerance=1e-4)
    fused = nk.value_and_grad(lambda *args: sum(np.sin(y).sum() for y in f(*args)), (0, 1, 2))
    with nk.options(exclude=["fusion", "layout", "inplace"]):
        expected = fused(*args)
    largest = max(abs(each).max() for each in arrays_in(expected[1]))  # behind a batch norm, a bias's is 0
    for ours, theirs in zip(arrays_in(fused(*args)), arrays_in(expected), strict=True):
        assert_close(ours, theirs, 1e-9, terms=1e-3 * largest)
