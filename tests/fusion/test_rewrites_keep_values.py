"""Every rewrite beside the unrewritten graph, on the values that random data never has."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.special import erf, expit
from support import arrays_in, fired, random

import numkern as nk
from numkern.fusion.rewrites.engine import Rewrite

LEAST = np.finfo(np.float32).min
IMAGES = random((2, 16, 6, 6)), random((2, 16, 6, 6), seed=1)
W, B = random((16, 16, 3, 3), seed=2) / 12, random(16, seed=3)
NORM = [abs(random(16, seed=seed)) + 0.5 for seed in range(4)]
ROWS = 3 * random((2, 3, 20, 24)), random(24, seed=1)
QKV = tuple(random((2, 2, 12, 8), seed=seed) for seed in range(3))
BIAS = random((2, 1, 12, 12), seed=4)
CAUSAL, REAL = np.tri(12, dtype=bool), np.arange(12) >= np.array([0, 4])[:, None, None, None]
SEQUENCE = random((5, 2, 4)), random((12, 4), seed=1), random((12, 3), seed=2), random(12, seed=3)


def conv(x):
    return nk.conv(x, W, padding=1)


def centred(x):
    return x - x.mean(-1, keepdims=True)


def softmax(x):
    terms = np.exp(x - x.max(-1, keepdims=True))
    return terms / terms.sum(-1, keepdims=True)


def attention(masked, guard):
    def f(q, k, v, bias):
        weights = nk.softmax(masked(q @ k.mT * 0.35, bias))
        return (np.where(np.isnan(weights), 0, weights) if guard else weights) @ v

    return f


def gradients(x, r):
    def layer(x, w, b):
        return ((nk.relu(nk.conv(x, w, b, padding=1)) + x) * r).sum()

    return nk.value_and_grad(layer, (0, 1, 2))(x, W, B)[1]


def training_block(x, r):
    return nk.relu(r + nk.batch_norm_train(x, *NORM[:2]).y)


def last_state(x, w, r, b):
    return nk.lstm_custom(x, w, r, b, lambda h, state, _: (h @ r.T, state + h), state=x[0, :, :3]).h


MASKS = {
    "none": lambda s, bias: s,
    "added": lambda s, bias: s + bias,
    "added_twice": lambda s, bias: np.where(REAL, 0, LEAST).astype(s.dtype) + (s + bias),
    "chosen": lambda s, bias: np.where(CAUSAL & REAL, s, -np.inf),
    "filled": lambda s, bias: np.where(~(CAUSAL & REAL), LEAST, s),
    "bert": lambda s, bias: np.where(CAUSAL & REAL, s, -1e4),
    "twice": lambda s, bias: np.where(REAL, np.where(CAUSAL, s, LEAST), LEAST),
    "two_fills": lambda s, bias: np.where(REAL, np.where(CAUSAL, s, -1e9), -np.inf),
    "chosen_then_added": lambda s, bias: np.where(CAUSAL, s, LEAST) + bias,
    "added_then_chosen": lambda s, bias: np.where(CAUSAL & REAL, s + bias, LEAST),
}
# For each rewrite, functions in which it fires and their arguments.
CASES = {
    "fold_constants": [(lambda x, r: (x * np.exp(x.imag + 100), r / -x.imag), IMAGES)],
    "common_nodes": [(lambda x, r: (conv(x) * conv(x), 1 / (r * 0.0) - 1 / (r * -0.0)), IMAGES)],
    "neutral_operands": [(lambda x, r: (1 / (x * 1), 1 / (r / 1), x**1, np.where(True, x, r)), IMAGES)],
    "small_powers": [(lambda x, r, n=n: 1 / np.power(x, n), IMAGES) for n in (2, 3, 0.5, -1)],
    "split_into_views": [(lambda x, r: np.multiply(*nk.split(x, 8, 1)), IMAGES)],
    "inline_composite": [(lambda x, r: (nk.elu(x) * r, nk.mish(x) + r, nk.softplus(x) - r), IMAGES)],
    "channels_last": [(lambda x, r: conv(nk.pool(conv(x), 3, stride=1, padding=1)), IMAGES)],
    "into_concat": [(lambda x, r: nk.concat([conv(x), nk.relu(r)], 1), IMAGES)],
    "merge_sum": [(lambda x, r: r - (conv(x) + B[:, None, None]), IMAGES), (lambda x, r: x @ r + 2 * r, IMAGES)],
    "merge_factor": [(lambda x, r: (conv(x) + r) * -3, IMAGES), (lambda x, r: x @ r / 4, IMAGES)],
    "merge_activation": [
        (lambda x, r, f=f: f(conv(x) + r), IMAGES)
        for f in (lambda y: np.maximum(y, 0), np.tanh, nk.relu6, nk.sigmoid, nk.gelu, nk.silu, nk.hardswish)
    ],
    "merge_batch_norm": [(lambda x, *rest: nk.batch_norm(conv(x), NORM[0], *rest), (IMAGES[0], *NORM[1:]))],
    "fold_batch_norm": [(lambda x, r: nk.batch_norm(conv(x), NORM[0] * (B > 0), *NORM[1:]), IMAGES)],
    "pack_weights": [(lambda x, r: (conv(x), r @ W[0, :6].reshape(6, 9)), IMAGES)],
    "batch_norm_residual": [(training_block, IMAGES)],
    "batch_norm_relu": [(training_block, IMAGES)],
    "gradient_chain": [(gradients, IMAGES)],
    "accumulate_gradient": [(gradients, IMAGES)],
    "pointwise_chain": [(lambda x, r: (np.sqrt(x * r - r * x * 1.0), np.where(x > r, x / r, -r)), IMAGES)],
    "map_reduce": [(lambda x, a: (x * a - x.max(1, keepdims=True)) / abs(x).sum(1, keepdims=True), ROWS)],
    "overwrite": [(lambda x, r: nk.softmax(nk.softmax(x) * r), IMAGES)],
    "reuse_buffers": [(lambda x, r: conv(conv(conv(conv(x)))), IMAGES)],
    "unread_gates": [(lambda q, k, v: nk.vjp(nk.attention, q, k, v)[0], QKV)],
    "unread_loop_results": [(last_state, SEQUENCE)],
    "find_activation": [
        (lambda x, a: x * (erf(x / 2**0.5) + 1) * 0.5, ROWS),
        (lambda x, a: expit(x) * x, ROWS),
        (lambda x, a: x / (1 + np.exp(-x)), ROWS),
        (lambda x, a: x * np.clip(x + 3, 0, 6) / 6, ROWS),
    ],
    "find_norm": [
        (lambda x, a: (c := centred(x)) / np.sqrt((c**2).mean(-1, keepdims=True) + 1e-5), ROWS),
        (lambda x, a: x * (1 / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)), ROWS),
        (lambda x, a: x / np.sqrt((x * x).mean(-1, keepdims=True) + 0), ROWS),
    ],
    "merge_scale_and_shift": [(lambda x, a: (nk.layer_norm(x) * a + a, a * nk.rms_norm(x)), ROWS)],
    "find_softmax": [
        (lambda x, a: softmax(x + a), ROWS),
        (lambda x, a: (s := x - x.max(1, keepdims=True)) - np.log(np.exp(s).sum(1, keepdims=True)), ROWS),
    ],
    "find_attention": [
        (attention(masked, guard), (*QKV, BIAS)) for masked in MASKS.values() for guard in (False, True)
    ],
}


def _at(index, value):
    def change(x):
        x.reshape(-1, x.shape[-1])[index] = value

    return change


ONE, ROW = (0, 2), (0, slice(None))
CHANGES = {
    "plain": lambda x: None,
    "whole_numbers": lambda x: np.round(x, out=x),
    "zeros": lambda x: x.fill(0),
    "negative_zeros": lambda x: x.fill(-0.0),
    "flat": lambda x: x.fill(2),
    **{f"one_{value}": _at(ONE, value) for value in (np.nan, np.inf, -np.inf, 1e12)},
    **{f"row_of_{value}": _at(ROW, value) for value in (0, np.nan, -np.inf)},
    "last_nan": _at((-1, -1), np.nan),
}
EXTREME_MASKS = {
    "least_row": _at(ROW, LEAST),
    "least_columns": _at((slice(None), slice(5)), LEAST),
    "never": lambda x: x.fill(-np.inf),
}


def hard_arguments(arguments):
    for place, argument in enumerate(arguments):
        for name, change in (CHANGES | EXTREME_MASKS if argument is BIAS else CHANGES).items():
            change(changed := argument.copy())
            yield f"{name} in argument {place}", (*arguments[:place], changed, *arguments[place + 1 :])


def assert_same(results, wanted, message):
    for y, right in zip(arrays_in(results), arrays_in(wanted), strict=True):
        is_finite = np.isfinite(right)
        assert_array_equal(np.where(np.isfinite(y), 0, y), np.where(is_finite, 0, right), message, strict=True)
        largest = abs(right).max(initial=0, where=is_finite)
        np.testing.assert_allclose(y[is_finite], right[is_finite], 0, 1e-5 * largest, err_msg=message)


def test_every_rewrite_has_a_case():
    modules = [module for name, module in sys.modules.items() if name.startswith("numkern.fusion.")]
    names = {each.name for module in modules for each in vars(module).values() if isinstance(each, Rewrite)}
    assert names == set(CASES)


@pytest.mark.parametrize("name, case", [(name, i) for name, cases in CASES.items() for i in range(len(cases))])
def test_a_rewrite_fires_and_keeps_the_values(name, case):
    f, arguments = CASES[name][case]
    fused = nk.fuse(f, freeze=True)
    assert name in fired(nk.explain(fused, *arguments))
    for message, given in hard_arguments(arguments):
        with nk.options(exclude=("fusion", "freeze", "layout", "inplace")):
            assert not fired(nk.explain(fused, *given))
            wanted = fused(*given)
        assert_same(fused(*given), wanted, message)


@pytest.mark.parametrize("masked", MASKS.values(), ids=MASKS)
@pytest.mark.parametrize("guard", [False, True])
def test_the_body_of_found_attention_keeps_the_values_too(masked, guard):
    """A GPU runs that body."""
    f = attention(masked, guard)
    fused = nk.fuse(f)
    for message, given in hard_arguments((*QKV, BIAS)):
        with nk.options(require="composite"):
            assert nk.explain(fused, *given).steps[-1].kernel == "composite"
            results = fused(*given)
        with np.errstate(all="ignore"):
            assert_same(results, f(*given), message)


def test_found_attention_keeps_nan_across_blocks_of_keys():
    q, k, v = (random((2, steps, 8), seed=seed) for seed, steps in enumerate((40, 300, 300)))
    bias = np.zeros((40, 300), np.float32)
    bias[0, 3], bias[1, 150], bias[2, :200], bias[3, 299], bias[4] = np.inf, np.nan, -np.inf, np.inf, -np.inf
    for guard in (False, True):
        f = attention(MASKS["added"], guard)
        assert "find_attention" in fired(nk.explain(nk.fuse(f), q, k, v, bias))
        with np.errstate(all="ignore"):
            assert_same(nk.fuse(f)(q, k, v, bias), f(q, k, v, bias), "")


def test_a_batch_norm_that_divides_by_zero_keeps_its_infinities():
    def f(x):
        return nk.batch_norm(conv(x), *NORM[:3], NORM[3] * (B > 0), eps=0)

    assert_same(nk.fuse(f, freeze=True)(IMAGES[0]), f(IMAGES[0]), "")


def test_a_users_op_runs_as_often_as_it_is_called():
    rng = np.random.default_rng(0)
    noisy = nk.define_op("noisy", lambda x: x + rng.random(x.shape))
    assert nk.fuse(lambda x: noisy(x) - noisy(x))(np.ones(9)).all()


def test_a_softmax_of_integers_that_wrap_stays_spelt_out():
    x = np.arange(40, dtype=np.uint32).reshape(2, 20)
    with np.errstate(all="ignore"):
        assert_same(nk.fuse(softmax)(x), softmax(x), "")


LOSSES = {
    "index": lambda w, i: w[i].sum(),
    "two_indices": lambda w, i: w[i, i].sum(),
    "take": lambda w, i: nk.take(w, i).sum(),
    "along_axis": lambda w, i: np.take_along_axis(w[:2], i[:, None], 1).sum(),
    "labels": lambda w, i: nk.cross_entropy(w[:2], i),
    "smoothed": lambda w, i: nk.cross_entropy(w[:2], i, label_smoothing=0.1),
    "weighted": lambda w, i: nk.cross_entropy(w[:2], i, weight=np.ones(3, np.float32), reduction="sum"),
    "ctc": lambda w, i: nk.ctc_loss(w[:, None], i[None, 1:], [4], [1]),
    "blocks": lambda w, i: nk.block_gemv(w[None, :1, :1], w[..., None, None], w[None, :2, :1], i[None], [[0]]).sum(),
}


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
@pytest.mark.parametrize("wrong", [4, -5, 10**9])
def test_a_step_that_drops_its_loss_keeps_its_checks(loss, wrong):
    step, w = nk.fuse(lambda w, i: w - nk.value_and_grad(loss)(w, i)[1], freeze=True), random((4, 3))
    for _ in range(3):
        with pytest.raises((IndexError, ValueError), match=str(wrong)):
            step(w, np.array([0, wrong]))
        step(w, np.array([0, 1]))


@pytest.mark.parametrize("view", [np.transpose, lambda x: x[None] if x.ndim == 2 else x.reshape(3, 3), np.flip])
def test_thousands_of_views(view):
    def f(x):
        x = np.exp(x)
        for _ in range(2000):
            x = view(x)
        return x, x.sum(-1) + 1

    assert_same(nk.fuse(f)(x := random((3, 3))), f(x), "")
