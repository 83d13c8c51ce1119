"""What a fused function may do, what it refuses, and what it remembers between calls."""

import collections
import concurrent.futures
import gc
import tracemalloc

import numpy as np
import pytest
from support import FORMS, assert_close, check_fused, ops_of, random

import numkern as nk
from numkern.fusion.running import cache as programs

X, Y = random((3, 4, 5)), random((4, 5), seed=1)
IMAGES, W = random((2, 8, 9, 9)), random((8, 8, 3, 3), seed=1) / 8


def accumulating(x, y):
    total = x * 2
    total += y
    total /= 3
    return np.maximum(total, 0, out=total)


TRACEABLE = {
    "arithmetic": lambda x, y: (x + y) * (x - 2) / (3 + abs(y)) - -x,
    "reflected": lambda x, y: 1 - 2 / (4 + x**2) + 2**y + Y * x,
    "powers": lambda x, y: [abs(x) ** p for p in (0, 1, 2, 3, 0.5, -1, 1.7)],
    "whole_division": lambda x, y: (x // 0.3, x % y),
    "matmul": lambda x, y: (x @ y.T, x.mT @ x, y @ y[0], y[0] @ y[0]),
    "comparisons": lambda x, y: (x < y, x >= 0, (x == x) & ~(y != 1) | (x > y) ^ (x <= 1)),
    "masks_as_numbers": lambda x, y: ((x > 0) * y, (x > 0).sum(), (x > y).mean(0), (x > 0) + 1),
    "ufuncs": lambda x, y: np.sin(x) + np.exp(y) * np.log1p(np.square(x)) - np.minimum(np.sqrt(abs(x)), np.tanh(y)),
    "reshape": lambda x, y: (x.reshape(12, -1), np.reshape(x.T, (20, 3)), x.ravel(), y.T.flatten()),
    "axes": lambda x, y: (
        x.transpose(1, 2, 0),
        x.swapaxes(0, 2),
        np.moveaxis(x, 0, -1),
        np.expand_dims(y, 1).squeeze(),
    ),
    "indexing": lambda x, y: (x[1], x[..., ::-2], x[None, -1, 1:3, None], x[2, 3, 4], x[:, 4:], y[np.int64(1)]),
    "iteration": lambda x, y: sum(row * y for row in x),
    "astype": lambda x, y: ((x * 9).astype(np.int16), x.astype("f8") / 3, x.astype("f2").astype("f4"), y.astype(bool)),
    "sums": lambda x, y: (x.sum(), x.sum(1), np.mean(x, (0, -1), keepdims=True), x.sum(()), y.mean(dtype="f8")),
    "where": lambda x, y: (np.where(x > y, x, 0), np.where(Y > 0, 1.5, x), np.where(x, y, -y)),
    "clip": lambda x, y: (x.clip(-1, 1), np.clip(x, y, None)),
    "pad": lambda x, y: [np.pad(y, ((1, 6), (0, 2)), mode) for mode in ("edge", "reflect", "symmetric", "wrap")],
    "pad_constant": lambda x, y: (np.pad(x, 1), np.pad(y, (2, 0), constant_values=-1)),
    "concatenate": lambda x, y: np.concatenate([x[0], y * 2, Y], 1),
    "broadcast": lambda x, y: np.broadcast_to(y, x.shape) + np.zeros_like(x) + np.ones_like(y),
    "complex": lambda x, y: ((z := x + 1j * y).conj() * z, z.real, z.imag, abs(z)),
    "numpy_scalars": lambda x, y: (x * np.float64(2), x * np.float32(2), x * np.array(3, np.int8)),
    "in_place": accumulating,
    "out": lambda x, y: nk.gemm(x[0], y.T, beta=2, activation="relu", out=y @ y.T),
    "shapes_decide": lambda x, y: x if x.ndim == len(y) - 1 and y.size == 20 and x.dtype == np.float32 else y,
    "arguments_and_constants": lambda x, y: (x, x, Y, 3, None),
}


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("f", TRACEABLE.values(), ids=TRACEABLE)
def test_traceable(f, freeze):
    check_fused(f, X, Y, freeze=freeze)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_arguments_in_any_form(form):
    check_fused(lambda x, w: (nk.relu(nk.conv(x, w, padding=1) + x), x.reshape(2, -1) * 2), form(IMAGES), form(W))


@pytest.mark.parametrize("form", ["c_order", "channels_last", "fortran"])
def test_results_lie_as_unfused_ones_do(form):
    def f(x):
        return nk.pool(nk.relu(nk.conv(x, W)), 2)

    x = FORMS[form](IMAGES)
    assert nk.fuse(f)(x).strides == f(x).strides


UNTRACEABLE = {
    "branching": (lambda x: x if x.sum() > 0 else -x, "branching"),
    "float": (lambda x: float(x.sum()), "a Python number"),
    "asarray": (lambda x: np.asarray(x), "converting to a NumPy array"),
    "function": (lambda x: np.median(x), "median cannot be traced; use np.sort"),
    "method": (lambda x: x.nonzero(), "nonzero cannot be traced; .*np.where"),
    "ufunc_method": (lambda x: np.add.reduceat(x, [0]), "as .reduceat"),
    "ufunc_option": (lambda x: np.add(x, 1, where=True), "with where="),
    "mask": (lambda x: x[x > 0], "traced mask.*np.where"),
    "unique": (lambda x: np.unique(x), "depend on values; np.sort"),
    "plain_table": (lambda x: X[x.argmax(0)], r"nk.take\(table, ids\)"),
    "format": (lambda x: f"{x.sum():.2f}", "debug_print"),
    "inside_numpy": (lambda x: np.array([x, x]), "np.stack"),
    "solve": (lambda x: np.linalg.solve(x, x), "nk.linalg"),
    "pad_mode": (lambda x: np.pad(x, 1, "median"), "takes the modes"),
    "out_is_an_argument": (lambda x: nk.relu(x, out=x), "cannot write into an argument"),
    "out_views_an_argument": (lambda x: np.negative(x[0], out=x[1]), "cannot write into an argument"),
    "out_is_closed_over": (lambda x: nk.relu(x, out=X), "cannot write into an argument"),
}


@pytest.mark.parametrize("f, message", UNTRACEABLE.values(), ids=UNTRACEABLE)
def test_untraceable_code_is_named_by_its_line(f, message):
    with pytest.raises(TypeError, match=rf"test_tracing.py:{f.__code__.co_firstlineno}: .*{message}"):
        nk.fuse(f)(X.copy())


def test_a_set_cannot_be_returned():
    with pytest.raises(TypeError, match="returned a set"):
        nk.fuse(lambda x: {x.shape})(X)


def test_a_traced_array_dies_with_its_call():
    leaked = []
    nk.fuse(lambda x: leaked.append(x))(X)
    with pytest.raises(TypeError, match="a call that has ended"):
        leaked[0] + 1


def test_bad_arguments():
    with pytest.raises(TypeError, match="must be a function"):
        nk.fuse(X)
    with pytest.raises(TypeError, match="freeze"):
        nk.fuse(abs, freeze="yes")
    with pytest.raises(TypeError, match="must hold numbers"):
        nk.fuse(abs)(np.array(["a"]))
    with pytest.raises(TypeError, match="hashable"):
        nk.fuse(lambda x, names: x, freeze=True)(X, {"a"})


def test_an_error_in_the_values_names_its_line():
    loss = nk.fuse(f := lambda x, labels: nk.cross_entropy(x * 2, labels))
    with pytest.raises(ValueError, match=rf"(?s)labels holds 7.*test_tracing.py:{f.__code__.co_firstlineno}"):
        loss(Y, np.array([0, 1, 2, 7]))
    assert_close(loss(Y, np.arange(4)), f(Y, np.arange(4)))


def test_nested_arguments_results_and_keywords():
    pair = collections.namedtuple("pair", "x more")

    @nk.fuse
    def f(given, *, factor, name):
        """Its own words."""
        return {name: [pair(given.x * factor, given.more["y"][0] + 1)]}

    ((first, second),) = result = f(pair(X, {"y": [Y]}), factor=2, name="out")["out"]
    assert isinstance(result[0], pair) and (f.__name__, f.__doc__) == ("f", "Its own words.")
    assert_close((first, second), (X * 2, Y + 1))


def test_methods_and_fused_functions_inside_others():
    class Layer:
        w = W

        @nk.fuse(freeze=True)
        def __call__(self, x):
            return nk.conv(x, self.w)

    layer = Layer()
    assert_close(layer(IMAGES), nk.conv(IMAGES, W))
    assert ops_of(nk.explain(layer.__call__, IMAGES)) == ["conv"]
    assert ops_of(check_fused(lambda x: nk.relu(layer(x)), IMAGES)) == ["conv"]


@pytest.mark.parametrize("size", [3, 30_000])
def test_what_is_closed_over_never_goes_stale(size):
    state, x = {"w": np.ones(size, np.float32), "rate": 1.0, "op": np.add}, random(size)
    f = nk.fuse(plain := lambda x: state["op"](x * state["rate"], state["w"]))
    for change in [{}, {"rate": 2.0}, {"rate": 0.0}, {"w": x * 3}, {"rate": 1.0}, {"op": np.multiply}]:
        state |= change
        assert_close(f(x), plain(x))
        state["w"] += 1
        assert_close(f(x), plain(x))


def test_freeze_takes_a_snapshot_for_each_shape():
    w, traces = W.copy(), []
    f = nk.fuse(lambda x, factor: traces.append(x.shape) or factor * nk.conv(x, w), freeze=True)
    first = f(IMAGES, 1)
    w *= 2
    np.testing.assert_array_equal(f(IMAGES, 1), first)
    assert_close(f(np.asfortranarray(IMAGES), 1), first)
    assert len(traces) == 1
    assert_close(f(IMAGES[:1], 1), 2 * first[:1])
    assert_close(f(IMAGES, 3), 6 * first)


@pytest.mark.parametrize("freeze", [False, True])
def test_results_belong_to_the_caller(freeze):
    def f(x):
        y = nk.relu(nk.conv(x, W, padding=1))
        return y, y, y[0], nk.conv(y, W), x, W

    function = nk.fuse(f, freeze=freeze)
    first, second = function(IMAGES), function(IMAGES + 1)
    assert_close(first, f(IMAGES))
    for result in first:
        assert result.flags.writeable and not any(np.shares_memory(result, other) for other in (*second, IMAGES, W))
        result[...] = np.nan
    assert_close(function(IMAGES), f(IMAGES))


@pytest.mark.parametrize("freeze", [False, True])
def test_threads_share_a_function(freeze):
    def f(x):
        y = nk.relu(nk.conv(x, W, padding=1) + x)
        return nk.global_pool(nk.conv(y, W, padding=1) * np.tanh(y))

    function, batches = nk.fuse(f, freeze=freeze), [random((1 + i % 3, 8, 20, 20), seed=i) for i in range(200)]
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        for x, result in zip(batches, threads.map(function, batches), strict=True):
            assert_close(result, f(x))


@pytest.mark.filterwarnings("ignore:.*traced again and again")
@pytest.mark.parametrize("freeze", [False, True])
def test_the_cache_of_traces_is_bounded(freeze, monkeypatch):
    for name in ("MOST_BYTES", "_STAMPED_BYTES"):
        monkeypatch.setattr(programs, name, 50_000)
    w = random((200, 200))

    def traced_bytes():
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    def held_after(sizes):
        """What deleting the function frees, which leaves out kernels and the caches that all functions share."""
        f = nk.fuse(lambda x: nk.relu(x @ w), freeze=freeze)
        for size in sizes:
            f(np.ones((size, 200), np.float32))
        assert len(f._programs.cache._entries) < 20
        with_it = traced_bytes()
        del f
        return with_it - traced_bytes()

    nk.fuse(lambda x: nk.relu(x @ w), freeze=freeze)(w[:20])  # compiling is slow under tracemalloc
    tracemalloc.start()
    try:
        early, late = held_after(range(6, 16)), held_after(range(6, 76))
    finally:
        tracemalloc.stop()
    assert early > w.nbytes and late - early < 2 * w.nbytes


def test_a_changing_number_does_not_compile_each_time(monkeypatch):
    compiles, outlined = [], programs.outlined
    monkeypatch.setattr(programs, "outlined", lambda *args: compiles.append(1) or outlined(*args))
    f = nk.fuse(lambda x, rate: x - rate * x)
    for rate in np.linspace(0, 1, 20).tolist():
        assert_close(f(X, rate), X - rate * X)
    assert len(compiles) == 2


def test_a_long_function_needs_no_deep_recursion():
    def f(x):
        for _ in range(1500):
            x = (x * 0.999).T
        return x.sum()

    check_fused(f, Y.astype(np.float64))
    assert_close(nk.value_and_grad(f)(Y.astype(np.float64))[1], np.full(Y.shape, 0.999**1500))


@pytest.mark.parametrize(
    "f",
    [
        *(lambda x, mode=mode: np.pad(x, 10**8, mode) for mode in ("reflect", "symmetric", "wrap", "edge")),
        lambda x: np.diff(x, 10**7),
        lambda x: np.diff(np.tile(x, 10**6), 10**7),
        lambda x: np.repeat(x, 10**8),
        lambda x: np.roll(x, [1] * 1000, 0),
        lambda x: np.split(np.tile(x, 10**8), 2, 1),
        lambda x: np.maximum.accumulate(np.tile(x, 10**6), 1),
    ],
)
def test_the_work_of_tracing_does_not_grow_with_sizes(f):
    tracemalloc.start()
    try:
        nk.fuse(lambda x: f(x) is None)(Y)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("f", [lambda x: np.array_split(x, 10**7), lambda x: np.subtract.reduce(np.tile(x[0], 10**7))])
def test_millions_of_steps_are_refused(f):
    with pytest.raises(ValueError, match="1048576"):
        nk.fuse(f)(Y)


def test_long_accumulations_and_differences():
    x = random((2, 300), "float64")
    x[1, 200] = np.nan
    check_fused(lambda x: (np.maximum.accumulate(x, 1), np.fmin.accumulate(x.T), np.diff(x, 9, 0), np.diff(x, 0)), x)


@pytest.mark.parametrize("name", ["sum", "max", "min", "prod", "any", "all", "count_nonzero", "argmax"])
def test_a_scalar_is_reduced_along_axis_0_as_in_numpy(name):
    reduce = getattr(np, name)
    check_fused(lambda x: (reduce(x.sum(), 0), reduce(x.sum(), -1)), Y)
    with pytest.raises(np.exceptions.AxisError):
        nk.fuse(lambda x: reduce(x.sum(), 1))(Y)


def test_joining_does_not_truncate_floats():
    with pytest.raises(TypeError, match="float32 cannot be joined as int64"):
        nk.fuse(lambda x: np.concatenate([x, x], dtype=np.int64))(Y)
