"""Calls whose temporary arrays would be large run in slabs, with the same values and in little memory."""

import numpy as np
import pytest
from support import FORMS, assert_close, check_every_kernel, expected_of, random, scratch_of
from support.op_table import CASES

import numkern as nk
from numkern.dispatch import call
from numkern.dispatch.byte_cache import ByteCache
from numkern.kernels.core import slabs

SLABBED = {
    "resize",
    "pool",
    "pool_grad",
    "global_pool",
    "take",
    "cross_entropy",
    "layer_norm",
    "rms_norm",
    "group_norm",
}
SLABBED |= {"instance_norm", "batch_norm", "batch_norm_train", "batch_norm_grad"}


@pytest.fixture
def slabs_of(monkeypatch):
    def limit(nbytes):
        monkeypatch.setattr(slabs, "_MOST_BYTES", nbytes)
        monkeypatch.setattr(call, "plans", ByteCache(1 << 20))

    return limit


@pytest.mark.parametrize("case", [case for case in CASES if case.op in SLABBED], ids=repr)
@pytest.mark.parametrize("dtype, form", [("float16", "c_order"), ("uint8", "reversed"), ("float32", "gapped")])
@pytest.mark.sampled(3)
def test_the_op_table(slabs_of, case, dtype, form):
    slabs_of(6000)
    args = case.args(dtype, FORMS[form])
    assert_close(getattr(nk, case.op)(*args, **case.kwargs), expected_of(case.op, *args, **case.kwargs), terms=1)


WIDE_POOLS = {
    "overlapping": {"window": (5, 17), "stride": 1, "padding": ((2, 4), (9, 3))},
    "apart": {"window": (2, 16), "stride": (7, 21), "padding": 1, "ceil_mode": True},
    "dilated_rows": {"window": (3, 19), "stride": (2, 3), "dilation": (3, 1), "padding": (4, 0)},
    "square": {"window": (17, 17), "stride": (1, 2), "padding": 3, "ceil_mode": True, "count_include_pad": False},
}


@pytest.mark.parametrize("settings", WIDE_POOLS.values(), ids=WIDE_POOLS)
@pytest.mark.parametrize("mode, ties", [("max", "first"), ("min", "first"), ("max", "all"), ("mean", "first")])
@pytest.mark.parametrize("in_slabs", [False, True])
def test_wide_pools_with_ties_and_nan(slabs_of, settings, mode, ties, in_slabs):
    if in_slabs:
        slabs_of(4000)
    x, settings = random((2, 45, 83), "u1").astype(">f4") // 4, settings | {"mode": mode, "ties": ties}
    x[1, :20], x[1, 30, 7], x[1, 28, 9], x[0, 10:, :40] = -np.inf, np.nan, np.nan, 1
    dy = random(check_every_kernel("pool", x, **settings).shape)
    check_every_kernel("pool_grad", dy, x, **settings)
    check_every_kernel("pool_grad", dy, x, **settings, beta=2, out=random(x.shape))


def test_a_wide_pools_gradient_does_not_read_each_window_of_a_flat_image():
    """That would be 10¹² values, and take minutes."""
    dx = nk.pool_grad(np.ones((1001, 1001), "f"), np.zeros((2000, 2000), "f"), (1000, 1000), stride=1)
    assert (dx[:1001, :1001] == 1).all() and dx.sum() == 1001**2


def with_residual(x, w):
    return nk.relu(nk.batch_norm_train(x, x[0] * w[0], x[1], mode="per-activation").y + w[:, None, None])


DIFFERENTIATED = {
    "layer_norm": lambda x, w: nk.layer_norm(x, w, w, axis=1),
    "group_norm": lambda x, w: nk.group_norm(x, 3, w, w),
    "batch_norm": with_residual,
    "larger": lambda x, w: nk.resize(x[:1, :1, :5], (9, 47), mode="cubic") * w[0],
    "smaller": lambda x, w: nk.resize(x[:2, :1], (2, 5), mode="linear") * w[0],
    "nearest": lambda x, w: nk.resize(x[:1, :2], scale=(0.4, 2.5)) * w[0],
}


@pytest.mark.parametrize("f", DIFFERENTIATED.values(), ids=DIFFERENTIATED)
def test_gradients_and_replays(slabs_of, f):
    x, w = FORMS["gapped"](random((5, 6, 13, 21))), random(6, seed=1)
    weights = random(f(x, w).shape, seed=2)
    expected = nk.value_and_grad(lambda pair: (f(*pair) * weights).sum())((x, w))[1]
    slabs_of(6000)
    step = nk.value_and_grad(lambda pair: (f(*pair) * weights).sum())
    for _ in range(3):
        assert_close(step((x, w))[1], expected)


def test_a_wrong_label_is_found_in_any_slab(slabs_of):
    slabs_of(2000)
    labels = np.full((1, 3000), -100)
    labels[0, -1] = 7
    with pytest.raises(ValueError, match="labels holds 7"):
        nk.cross_entropy(np.zeros((1, 3000, 2), "f"), labels)


LARGE = {
    "resize": ("u1", lambda x: nk.resize(x, (224, 224), mode="linear")),
    "resize_signal": ("f4", lambda x: nk.resize(x.ravel()[: 10**6], scale=0.7, mode="linear", layout="W")),
    "layer_norm": ("f2", nk.layer_norm),
    "one_long_set": (">f4", lambda x: nk.layer_norm(x, axis=(2, 3))),
    "instance_norm": ("f2", lambda x: nk.instance_norm(x.reshape(1, 16, 1000, 1000))),
    "per_activation": ("f4", lambda x: nk.batch_norm(x[..., :400, :], *[x[0, :, :400]] * 4, mode="per-activation")),
    "softmax": ("f2", lambda x: nk.softmax(x.ravel())),
    "cross_entropy": ("f4", lambda x: nk.cross_entropy(x.reshape(4, -1), np.broadcast_to(0, x.size // 4), axis=0)),
    "take": ("u1", lambda x: nk.take(x, np.arange(1500), 2)),
    "global_pool": ("f2", lambda x: nk.global_pool(x.reshape(4000, 2000, 2))),
    "integer_pool": ("u1", lambda x: nk.pool(x, 2, stride=1)),
    "wide_pool": ("f4", lambda x: nk.pool(x, 101, stride=1)),
    "wide_pool_grad": ("f2", lambda x: nk.pool_grad(x[..., :78, :78], x, 101, stride=50)),
}


@pytest.mark.parametrize("dtype, f", LARGE.values(), ids=LARGE)
def test_scratch_stays_within_the_promise(dtype, f):
    assert scratch_of(f, np.ones((1, 1, 4000, 4000), dtype)) < 48 << 20


def test_scratch_of_a_norms_gradient():
    x = np.ones((4000, 2000), "f2")
    assert scratch_of(nk.vjp(nk.layer_norm, x)[1], x) < 48 << 20
