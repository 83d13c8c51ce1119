"""Frozen functions over many calls: shared weights, changing numbers, and replay from compiled code."""

import gc
import math
import sys
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import FORMS, arrays_in, assert_close, random
from support.fused_cases import PRODUCTS

import numkern as nk
from numkern.fusion.running import cache as programs

X = random((3, 5))


def counted(function):
    """Frozen, with a list that gets an item for each trace."""
    traces = []
    return nk.fuse(lambda *args: (traces.append(None), function(*args))[1], freeze=True), traces


def assert_equal(ours, expected):
    for a, b in zip(arrays_in(ours), arrays_in(expected), strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


def weights():
    return random((128, 128, 3, 3)) / 30, random((500, 128)), [abs(random(128, seed=i)) + 0.5 for i in range(4)]


def network(w, head, norm):
    return lambda x: nk.global_pool(nk.relu(nk.batch_norm(nk.conv(x, w, padding=1), *norm))) @ (0.5 * head).T


def test_traces_share_their_weights_in_every_form():
    plain = network(*(given := weights()))
    f, images = nk.fuse(plain, freeze=True), [random((1, 128, side, side)) for side in range(20, 32)]
    expected = list(map(plain, images))
    nk.fuse(plain, freeze=True)(images[0])  # so that nothing compiles below
    gc.collect()
    tracemalloc.start()
    try:
        held = []
        for x, y in zip(images, expected, strict=True):
            assert_close(f(x), y, 2e-5)
            held.append(tracemalloc.get_traced_memory()[0])
        del f
        gc.collect()
        left = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held[0] > 4 * given[0].nbytes and held[-1] < 1.6 * held[0] and left < held[0] / 3


@pytest.mark.parametrize("edited", ["w", "head", "var"])
def test_a_new_trace_finds_an_edit_that_no_sample_would(edited):
    plain = network(w := (given := weights())[0], *given[1:])
    f, small, large = nk.fuse(plain, freeze=True), random((1, 128, 12, 12)), random((1, 128, 13, 13))
    before = f(small)
    {"w": w, "head": given[1], "var": given[2][3]}[edited].flat[77] += 50
    assert_close(f(large), plain(large), 2e-5)
    assert_equal(f(small), before)


def test_layers_that_are_alike_keep_their_own_weights():
    layers = [random((32, 32, 3, 3), seed=seed) / 17 for seed in (0, 1, 0)]
    layers.append(layers[1].transpose(1, 0, 3, 2))

    def plain(x):
        for flip in (False, True):
            for w in layers:
                x = nk.conv(x, w, padding=1, flip=flip)
        return x

    f = nk.fuse(plain, freeze=True)
    for side in (16, 16, 2, 17):
        assert_close(f(x := random((2, 32, side, side))), plain(x), 5e-5)


def test_hundreds_of_shapes_stay_warm_and_silent():
    w = random((5, 5))
    f, traces = counted(lambda x: nk.softmax(x @ w))
    with warnings.catch_warnings(action="error"):
        for length in [*range(1, 301)] * 2:
            f(np.ones((length, 5), np.float32))
    assert len(traces) == 300


def test_a_full_cache_keeps_what_is_in_use_and_says_so(monkeypatch):
    monkeypatch.setattr(programs, "MOST_BYTES", 1 << 20)
    f, traces = counted(lambda x: x + np.arange(x.size * 1.0))  # a constant of its own for each size
    with pytest.warns(RuntimeWarning, match="the shape or dtype of args.0. keeps") as caught:
        for size in range(20_000, 20_040):
            assert f(np.zeros(size))[-1] == size - 1 and f(np.zeros(3))[-1] == 2
    assert len(caught) == 1 and len(traces) == 41 and f._traces.cache.nbytes < 1.3 * 2**20


def adam(x, rate, step):
    return x - rate * (x / (1 - 0.9**step)) / (np.sqrt(x * x / (1 - 0.999**step)) + 1e-8), step + 1


AS_INPUTS = {
    "adam": (adam, lambda i: (0.1 / i, i)),
    "ufuncs": (lambda x, t: x * np.cos(t / 9) + np.sqrt(t), lambda i: (i,)),
    "warm_up": (lambda x, t: x * min(1.0, t / 10), lambda i: (i,)),
    "numpy_scalars": (lambda x, a, b: (x * a, x * b), lambda i: (np.float64(i), np.float32(i))),
    "in_a_dict": (lambda x, s: x * s["rate"] + nk.relu(x, s["slope"]), lambda i: ({"rate": i / 7, "slope": 0.5},)),
    "isinstance": (lambda x, a: x * a if isinstance(a, float) and a != None else x, lambda i: (i / 3,)),  # noqa: E711
    "closed_over": (lambda x, a: x + X * a + a * X, lambda i: (i / 3,)),
    "choices": (lambda x, a, n: np.where(x > a, n, x.clip(-a, a)), lambda i: (i / 20, i)),
    "integers": (lambda x, n: (x.astype(np.int16) + n, x.astype(np.int16) < n), lambda i: (i,)),
    "half": (lambda x, a: x.astype(np.float16) * a, lambda i: (i / 3,)),
    "complex": (lambda x, a: x * a, lambda i: (i + 1j,)),
    "large_ints": (lambda x, n: x * (n * 10**30 % 7), lambda i: (i,)),
    "gradient": (lambda x, a: nk.value_and_grad(lambda x: (a * x**2).sum())(x), lambda i: (i / 3,)),
}
AS_SETTINGS = {
    "slope": (lambda x, a: nk.relu(x, a), lambda i: (i / 8,)),
    "math": (lambda x, a: x * math.sqrt(a), lambda i: (i,)),
    "index": (lambda x, n: x[:, :n], lambda i: (i,)),
    "loop": (lambda x, n: sum(x for _ in range(n)), lambda i: (i,)),
    "key": (lambda x, n: x * {1: 5}.get(n, 7), lambda i: (i,)),
    "text": (lambda x, a: (x, len(f"{a}")), lambda i: (10**i,)),
    "type": (lambda x, a: x * a if type(a) is float else -x, lambda i: (i / 3,)),
    "swallowed": (lambda x, a: x * _float_or_zero(a), lambda i: (i / 3,)),
    "other_type": (lambda x, n: x.astype(int) * 2 ** (3 - n), lambda i: (i,)),
    "out_of_range": (lambda x, n: x.astype(np.uint8) < 100 * n, lambda i: (i,)),
}


def _float_or_zero(number):
    try:
        return float(number)
    except BaseException:
        return 0


def check_calls(function, numbers, steps):
    f, traces = counted(function)
    for step in steps:
        ours, expected = f(X, *numbers(step)), function(X, *numbers(step))
        for a, b in zip(arrays_in(ours), arrays_in(expected), strict=True):
            assert a.dtype == b.dtype
            assert_close(a, b)
    return len(traces)


@pytest.mark.parametrize("function, numbers", AS_INPUTS.values(), ids=AS_INPUTS)
def test_a_changing_number_becomes_an_input(function, numbers):
    assert check_calls(function, numbers, [*range(1, 30), 1]) <= 2 + 2 * (function is AS_INPUTS["warm_up"][0])


@pytest.mark.parametrize("function, numbers", AS_SETTINGS.values(), ids=AS_SETTINGS)
def test_a_number_whose_value_is_needed_gets_a_trace_for_each(function, numbers):
    check_calls(function, numbers, [*range(1, 7)] * 2)


def test_a_changing_number_keeps_pythons_errors_and_types():
    f, state = nk.fuse(lambda x, s: s.update(t=s["t"] - 1) or x * (1 / s["t"]), freeze=True), {"t": 5}
    for t in (4, 3, 2, 1):
        assert_close(f(X, state), X / t)
        assert state == {"t": t} and type(state["t"]) is int
    with pytest.raises(ZeroDivisionError):
        f(X, state)


def test_a_stand_in_that_is_left_behind_is_a_number():
    seen = []
    f = nk.fuse(lambda x, a: seen.append(a) or x * a, freeze=True)
    assert_equal([f(X, 2.0), f(X, 4.0)], [2 * X, 4 * X])
    assert f"{seen[-1]:.1f} {seen[-1] + 1} {seen}" == "4.0 5.0 [2.0, 4.0]"
    assert_equal(X * seen[-1], X * 4)


def python_calls(f, *args):
    calls = []
    sys.setprofile(lambda frame, event, _: calls.append(frame.f_code.co_name) if event == "call" else None)
    try:
        f(*args)
    finally:
        sys.setprofile(None)
    return calls


def test_no_python_runs_between_the_steps():
    w, depthwise, up, dense = (
        random((32, 32, 3, 3)) / 17,
        random((32, 1, 3, 3)),
        random((32, 32, 2, 2)),
        random((16, 16)),
    )
    norm = [abs(random(32, seed=i)) + 0.5 for i in range(4)]

    def block(x):
        y = nk.relu(nk.batch_norm(nk.conv(x, w, padding=1), *norm) + x)
        y = nk.conv_transpose(nk.pool(nk.gelu(nk.conv(y, depthwise, padding=1, groups=32)), 2), up, stride=2)
        y = nk.layer_norm(nk.softmax(nk.batch_norm(y, *norm) @ dense) @ y.mT)
        return nk.concat([y[:, ::2], x[:, 16:] - x.mean()], 1) * nk.global_pool(y)[..., None, None]

    def calls_for(blocks):
        def plain(x):
            for _ in range(blocks):
                x = block(x)
            return x

        f, x = nk.fuse(plain, freeze=True), random((2, 32, 16, 16))
        assert_equal(f(x), f(x))
        return python_calls(f, x)

    assert calls_for(1) == calls_for(3)


def spoiled(x):
    """It takes Winograd's guard."""
    x = x.copy("K")
    x[(slice(1),) * x.ndim] = 1e9
    return x


@pytest.mark.parametrize("form", ["c_order", "channels_last", "reversed"])
@pytest.mark.parametrize("case", PRODUCTS, ids=repr)
@pytest.mark.sampled(4)
def test_a_replay_gives_what_the_first_run_does_on_any_data(case, form):
    x, w, *rest = case.args("float32", FORMS[form])
    tiny = FORMS[form](np.where(random(w.shape, seed=3) > 0, w, w * 1e-41).astype(w.dtype))

    def product(x, w):
        y = getattr(nk, case.op)(x, w, *rest, **case.kwargs)
        return nk.relu(getattr(nk, case.op)(x[...], w * 2, *rest, **case.kwargs) + y)

    f = nk.fuse(product, freeze=True)
    for arrays in [(x, w), (x, w), (FORMS[form](spoiled(x)), w), (x, tiny), (x, w)]:
        assert_equal(f(*arrays), nk.fuse(product)(*arrays))


def test_steps_that_stay_in_python_see_views_and_raise_as_usual():
    twice = nk.define_op("twice", lambda x: 2 * x)
    f = nk.fuse(lambda x, i: np.take(twice(x[::-1, 1:].T) + 1, i, axis=0) * twice((x + 1)[1:2, :3]), freeze=True)
    x = FORMS["reversed"](X)
    for i in np.array([[0, 1], [3, 2], [1, 1]]):
        assert_close(f(x, i), (2 * x[::-1, 1:].T + 1)[i] * (2 * (x + 1)[1, :3]))
    with pytest.raises(IndexError) as caught:
        f(x, np.array([0, 4]))
    assert __file__ in caught.value.__notes__[0]


def test_threads_share_a_function_that_meets_new_shapes():
    plain = network(*weights())
    f, images = nk.fuse(plain, freeze=True), [random((1, 128, 6 + i % 5, 9), seed=i) for i in range(40)]
    with ThreadPoolExecutor(4) as threads:
        assert_equal(list(threads.map(f, images)), list(map(f, images)))


MANY_READERS = {
    "sum": lambda x, n: sum(np.sin(x * i) for i in range(n)).sum(),
    "outputs": lambda x, n: [x + i for i in range(n)],
    "concat": lambda x, n: nk.concat([x @ x + i for i in range(n)], 0),
}


@pytest.mark.parametrize("function", MANY_READERS.values(), ids=MANY_READERS)
def test_compiling_takes_steps_in_proportion_to_a_values_readers(function):
    """They are counted, since a time would depend on the machine."""
    few, many = (len(python_calls(nk.explain, nk.fuse(function), X[:, :3], n)) for n in (170, 510))
    assert many < 3.5 * few


@pytest.mark.parametrize(
    "function",
    [
        lambda x, t: x + 1 if (t > 2) is True else x - 1,
        lambda x, t: x * (2 if type(t) is int else 3),
        lambda x, t: x.var(ddof=np.int64(t)),
    ],
)
def test_code_that_can_tell_a_stand_in_gets_the_number(function):
    frozen = nk.fuse(function, freeze=True)
    for t in range(1, 6):
        assert_close(frozen(X, t), function(X, t))


def test_a_changing_number_that_does_not_fit_is_not_wrapped():
    def f(x, n):
        y = x.astype(np.uint8)
        y[0] = n
        return y[0, 0]

    frozen = nk.fuse(f, freeze=True)
    assert [frozen(abs(X), n) for n in (1, 2, 3)] == [1, 2, 3]
    with pytest.raises(OverflowError):
        frozen(abs(X), 300)
