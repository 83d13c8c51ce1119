"""Calls that only move, pick or add integers, each beside NumPy's way to write it."""

import numpy as np

import numkern as nk

CALLS = {
    "take": (lambda x: nk.take(x, 1), lambda x: x[1]),
    "pool": (lambda x: nk.pool(x, (2,)), lambda x: np.maximum(x[..., ::2], x[..., 1::2])),
    "global_pool": (lambda x: nk.global_pool(x, mode="min"), lambda x: x.min(2)),
}
# These keep only the dtypes that float64 would round.
PICKS = {
    "concat": (lambda x: nk.concat((x, x[:1]), 0), lambda x: np.concatenate([x, x[:1]])),
    "split": (lambda x: nk.split(x, 3, 2)[1], lambda x: x[..., 3:]),
    "add": (lambda x: nk.add(x, x[0]), lambda x: x + x[0]),
    "add_a_number": (lambda x: nk.add(1, nk.add(x, 2)), lambda x: 1 + (x + 2)),
    "relu": (lambda x: nk.relu(x), lambda x: np.maximum(x, 0)),
    "relu_in_a_chain": (lambda x: nk.add(nk.relu(x), x), lambda x: np.maximum(x, 0) + x),
    "relu_grad": (lambda x: nk.relu_grad(x[0], x[1]), lambda x: np.where(x[1] > 0, x[0], 0)),
    "resize": (lambda x: nk.resize(x, 8), lambda x: x.repeat(2, 2)),
}
CASES = [(name, dtype) for name in CALLS for dtype in ("?", "u1", "i8", "u8")]
CASES += [(name, dtype) for name in PICKS for dtype in ("i8", "u8")]


def case_of(name, dtype):
    """The function, an argument from the dtype's whole range, and the result."""
    ours, theirs = (CALLS | PICKS)[name]
    x = np.random.default_rng(0).integers(0, 2**64, (2, 3, 4), "u8")
    x = x % 2 == 0 if dtype == "?" else x.astype(dtype)
    return ours, x, theirs(x)
