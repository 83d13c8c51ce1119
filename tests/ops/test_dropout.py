"""Dropout's masks: how random they are, and what they depend on."""

import numpy as np
import pytest
from support import FORMS, random

import numkern as nk

ONES = np.ones((512, 1024), np.float32)


def kept(seed, p=0.5):
    return nk.dropout(ONES, p, seed) != 0


def assert_independent(a, b):
    assert abs((a == b).mean() - 0.5) < 2.5 / np.sqrt(a.size)  # five standard deviations


@pytest.mark.parametrize("p", [0, 1e-3, 0.1, 0.5, 0.99, 1])
def test_the_share_that_is_dropped(p):
    assert abs(kept(3, p).mean() - (1 - p)) <= 5 * np.sqrt(p * (1 - p) / ONES.size)


@pytest.mark.parametrize("seed", [0, 1, -1, 2**32, 2**70])
def test_neighbours_and_neighbouring_seeds_are_independent(seed):
    mask = kept(seed).ravel()
    for lag in (1, 2, 3, 32, 1024, 65536, 65537):
        assert_independent(mask[lag:], mask[:-lag])
    for other in (seed + 1, seed + 2**32, ~seed):
        assert_independent(mask, kept(other).ravel())


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_the_mask_depends_on_the_index_alone(form):
    expected = nk.dropout(np.ones(6 * 7 * 80), 0.5, 9).reshape(6, 7, 80) != 0
    assert ((nk.dropout(form(np.ones((6, 7, 80), np.float16)), 0.5, np.uint8(9)) != 0) == expected).all()


@pytest.mark.parametrize("kind, most_traces", [(np.asarray, 1), (int, 2), (np.int32, 2)])
def test_a_new_seed_is_an_input_and_the_gradient_has_its_mask(kind, most_traces):
    traces, x = [], random((30, 40))

    def loss(x, seed):
        traces.append(None)
        return nk.dropout(x, 0.25, 2 * seed + 1).sum()

    step = nk.fuse(nk.value_and_grad(loss), freeze=True)
    for seed in range(6):
        assert (step(x, kind(seed))[1] == nk.dropout(np.ones_like(x), 0.25, 2 * seed + 1)).all()
    assert len(traces) <= most_traces
