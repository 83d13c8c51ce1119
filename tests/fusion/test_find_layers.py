"""The rewrites that find layers in their spelt-out forms, and the near misses that they must leave."""

import numpy as np
import pytest
from scipy.special import erf, expit
from support import check_fused, check_gradients, ops_of, random

import numkern as nk

X, A, MASK = 3 * random((2, 3, 20, 24)), random(24, seed=1), np.tri(20, dtype=bool)


def centred(x, axis=-1):
    return x - x.mean(axis, keepdims=True)


def softmax(x):
    terms = np.exp(x - x.max(-1, keepdims=True))
    return terms / terms.sum(-1, keepdims=True)


FOUND = [
    ("gelu", lambda x, a: x * (erf(x / 2**0.5) + 1) * 0.5),
    ("gelu", lambda x, a: 0.5 * x * (1 + erf(0.5**0.5 * x))),
    ("silu", lambda x, a: expit(x) * x),
    ("silu", lambda x, a: x / (1 + np.exp(-x))),
    ("hardswish", lambda x, a: x * np.clip(x + 3, 0, 6) / 6),
    ("hardswish", lambda x, a: x * nk.hardsigmoid(x)),
    ("hardswish", lambda x, a: np.minimum(np.maximum(3 + x, 0), 6) * (x * (1 / 6))),
    ("layer_norm", lambda x, a: (c := centred(x)) / np.sqrt((c**2).mean(-1, keepdims=True) + 1e-5) * a + a),
    ("layer_norm", lambda x, a: a * centred(x) / np.sqrt(x.var(-1, keepdims=True) + 0.5) + a),
    ("layer_norm", lambda x, a: centred(x, (2, 3)) * (x.var((2, 3), keepdims=True) + 1e-5) ** -0.5),
    ("rms_norm", lambda x, a: a * (x * (1 / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)))),
    ("softmax", lambda x, a: softmax(x)),
    ("log_softmax", lambda x, a: (s := x - x.max(1, keepdims=True)) - np.log(np.exp(s).sum(1, keepdims=True))),
    ("attention", lambda x, a: nk.softmax(x @ x.mT / 90 + a[:20]) @ x),
    ("attention", lambda x, a: softmax(np.where(MASK, (x * 0.1) @ (x[0].mT * 0.1), -np.inf)) @ x[:1]),
    ("attention", lambda x, a: softmax(np.where(~MASK, -3e38, x @ x.mT * -0.01)) @ x),
]
MISSED = [
    lambda x, a: x * (erf(x / 1.41) + 1) * 0.5,
    lambda x, a: x * (erf(x / 2**0.5) + 1) * 0.25,
    lambda x, a: x * (erf(x / 2**0.5) - 1) * 0.5,
    lambda x, a: x * (1 - erf(x / 2**0.5)) * 0.5,
    lambda x, a: (x + 1) * expit(x),
    lambda x, a: x / expit(x / 9),
    lambda x, a: x / (1 + np.exp(x)),
    lambda x, a: (1 + np.exp(-x)) / x,
    lambda x, a: x * np.clip(x + 3, 0, 5) / 6,
    lambda x, a: x * np.clip(x - 3, 0, 6) / 6,
    lambda x, a: centred(x) / np.sqrt(x.var(-1, ddof=1, keepdims=True) + 1e-5),
    lambda x, a: centred(x) * np.sqrt(x.var(-1, keepdims=True) + 1e-5),
    lambda x, a: centred(x) / np.sqrt(x.var(-2, keepdims=True) + 1e-5),
    lambda x, a: np.exp(x - x.max(-1, keepdims=True)) / np.exp(x - x.max(-1, keepdims=True)).sum(-2, keepdims=True),
    lambda x, a: nk.softmax(x @ x.mT / 90, -2) @ x,
    lambda x, a: nk.softmax(np.where(MASK, x @ x.mT / 90, -5)) @ x,
    lambda x, a: nk.softmax(a[:20] - x @ x.mT / 90) @ x,
    lambda x, a: ((p := nk.softmax(x @ x.mT / 90)) @ x, p),
]


@pytest.mark.parametrize("op, f", FOUND)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_found(op, f, dtype):
    steps = ops_of(check_fused(f, X.astype(dtype), A.astype(dtype), freeze=True))
    assert steps[-1] == op and len(steps) <= 2
    with nk.options(exclude="layers"):
        assert op not in ops_of(nk.explain(nk.fuse(f), X, A))


@pytest.mark.parametrize("f", [f for _, f in FOUND])
def test_their_gradients_hold(f):
    check_gradients(f, X[:1].astype(float) + 0.001, A.astype(float), tolerance=1e-5)


@pytest.mark.parametrize("f", MISSED)
def test_near_misses(f):
    assert not {op for op, _ in FOUND if op != "softmax"} & set(ops_of(check_fused(f, X, A)))


def test_a_weight_that_only_broadcasts_stays_outside_the_norm():
    check_fused(lambda x, a: nk.layer_norm(x) * a[:20, None] + a, X, A)
    check_fused(lambda x, a: (nk.layer_norm(x) + a) * a, X, A)
