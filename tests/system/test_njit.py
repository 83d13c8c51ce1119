"""Calls from users' `@njit` functions."""

import sys
import textwrap
import threading
import time

import numba
import numpy as np
import pytest
from numba.core.errors import TypingError
from support import run_python
from support.op_table import CASES

import numkern as nk

ONLY_FUSED = {"split", "lstm", "lstm_cell", "lstm_custom", "gru", "mdlstm"}
rng = np.random.default_rng(0)


def random(*shape):
    return rng.standard_normal(shape, np.float32)


def assert_same(ours, expected):
    if isinstance(expected, tuple | list):
        assert getattr(ours, "_fields", None) == getattr(expected, "_fields", None)
        for pair in zip(ours, expected, strict=True):
            assert_same(*pair)
    else:
        np.testing.assert_array_equal(ours, expected, strict=np.ndim(expected) > 0)


def jitted_call(function, args, kwargs, **options):
    """Arrays are arguments, and all else is written as a constant."""
    arrays = {}

    def written(value):
        if isinstance(value, np.ndarray):
            arrays[name := f"a{len(arrays)}"] = value
            return name
        return f"({''.join(written(each) + ',' for each in value)})" if isinstance(value, tuple | list) else repr(value)

    given = [*map(written, args), *(f"{name}={written(value)}" for name, value in kwargs.items())]
    return numba.njit(eval(f"lambda {','.join(arrays)}: f({','.join(given)})", {"f": function}), **options)(
        *arrays.values()
    )


TABLE = [case for case in CASES if case.op not in ONLY_FUSED]


@pytest.mark.sampled(8)
@pytest.mark.parametrize("case", TABLE, ids=str)
def test_the_op_table(case):
    op, args = getattr(nk, case.op), case.args("float32")
    assert_same(jitted_call(op, args, case.kwargs), op(*args, **case.kwargs))


@pytest.mark.parametrize(
    "name, kwargs",
    [(name, {}) for name in sorted(set(nk.linalg.__all__) - {"LinAlgError"})]
    + [("svd", {"compute_uv": False}), ("qr", {"mode": "r"})],
)
def test_linalg(name, kwargs):
    a = random(5, 3, 3).astype(float)
    args, op = [a @ a.mT + np.eye(3), a][: 1 + name.startswith("solve")], getattr(nk.linalg, name)
    assert_same(jitted_call(op, args, kwargs), op(*args, **kwargs))


def test_settings_that_are_known_only_at_run_time():
    @numba.njit
    def layer(x, w, b, stride, padding, activation, out):
        y = nk.conv(x[:, ::2], w, b, stride=stride, padding=padding, activation=activation, groups=len(b) // 2)
        nk.pool(y, y.shape[2:], mode="mean", out=out[1:])
        return (
            y.reshape(len(y), -1),
            nk.cross_entropy(y[:, :, 0, 0], np.arange(len(y))) * np.float32(2),
            nk.linalg.slogdet(w[0, 0]).sign,
        )

    x, w, out = random(2, 8, 9, 9), random(4, 2, 3, 3), np.zeros((3, 4, 1, 1), np.float32)
    for b, *settings in [(random(4), 2, "same", "gelu"), (random(4), (1, 2), 1, None)]:
        expected = layer.py_func(x, w, b, *settings, expected_out := out.copy())
        assert_same((layer(x, w, b, *settings, out), out), (expected, expected_out))


def test_errors_are_the_usual_ones_and_can_be_caught():
    product = numba.njit(lambda a, b: nk.gemm(a, b))
    for b in (random(4, 2), np.ones((), np.float32)):
        with pytest.raises(ValueError) as usual:
            nk.gemm(random(2, 3), b)
        with pytest.raises(ValueError) as ours:
            product(random(2, 3), b)
        assert ours.value.args == usual.value.args

    @numba.njit
    def inverse_or_nothing(a):
        try:
            return nk.linalg.inv(product(a, a))
        except Exception:
            return np.zeros((0, 0))

    assert [inverse_or_nothing(a).size for a in (np.eye(2), np.ones((2, 2)), np.ones((2, 3)))] == [4, 0, 0]


def test_a_result_of_another_type_than_was_compiled_for_is_refused():
    decompose = numba.njit(lambda a, flag: nk.linalg.svd(a, compute_uv=flag))
    assert len(decompose(np.eye(2), True)) == 3
    with pytest.raises(TypeError, match="as a constant"):
        decompose(np.eye(2), False)


W1, W2, W3 = random(8, 3, 3, 3), random(8, 2, 3, 3), random(10, 8 * 3 * 5)
WQKV, POSITIONS, WH = random(12, 36), random(7, 12), random(16, 4)


def convnet(x):
    y = nk.conv(nk.pool(nk.relu(nk.conv(x, W1, padding=1)), 2), W2, padding=1, groups=4)
    return nk.softmax(nk.linear(y.reshape(len(y), -1), W3))


def encoder(table, ids):
    x = np.take(table, ids, axis=0) + POSITIONS
    q, k, v = (each.reshape(*ids.shape, 3, 4).transpose(0, 2, 1, 3) for each in nk.split(x @ WQKV, 12, -1))
    return (nk.softmax(q @ k.mT) @ v).mean((1, 2)), x.max(-1) > 0


FUNCTIONS = {
    "convnet": (convnet, [random(2, 3, 6, 10)]),
    "flat_images": (lambda x: convnet(x.reshape(-1, 3, 6, 10)), [random(2, 180)]),
    "encoder": (encoder, [random(50, 12), rng.integers(0, 50, (2, 7))]),
    "lstm": (lambda x: nk.lstm(x, WH, WH), [random(5, 2, 4)]),
    "gradient": (
        nk.value_and_grad(lambda p, x: ((x @ p[0] + p[1]) ** 2).mean()),
        [(random(3, 2), random(2)), random(4, 3)],
    ),
    "numbers": (lambda x, rate, step: (x * rate, step + 1), [random(3), 0.5, 7]),
}


@pytest.mark.parametrize("function, args", FUNCTIONS.values(), ids=FUNCTIONS)
def test_a_frozen_function_that_has_never_been_called(function, args):
    frozen = nk.fuse(function, freeze=True)
    assert_same(jitted_call(frozen, args, {}), frozen(*args))


def test_a_fused_function_as_an_argument():
    apply, x = numba.njit(lambda f, x: -f(x)), random(3)
    assert_same([apply(nk.fuse(f), x) for f in (np.negative, np.sum)], [x, -nk.fuse(np.sum)(x)])


def test_a_function_that_insists_on_its_sizes_needs_one_call_first():
    @nk.fuse(freeze=True)
    def picky(x):
        assert x.shape == (7, 9)
        return x.sum(0)

    x = random(7, 9)
    with pytest.raises(TypingError, match="call it once from Python"):
        jitted_call(picky, [x], {})
    assert_same(picky(x), jitted_call(picky, [x], {}))


def test_no_array_is_leaked():
    x = random(9)
    loop = numba.njit(lambda x: sum([nk.relu(x, out=x)[0] + nk.add(x, x[::-1])[0] for _ in range(99)]))
    loop(x)
    before = sys.getrefcount(x), sys.getallocatedblocks()
    loop(x)
    assert sys.getrefcount(x) == before[0] and sys.getallocatedblocks() < before[1] + 50


def test_other_threads_run_while_a_kernel_does():
    a, ticks, product = np.ones((2000, 2000), np.float32), [], numba.njit(lambda a: nk.gemm(a, a))
    product(a)
    other = threading.Thread(target=product, args=(a,))
    other.start()
    while other.is_alive():
        ticks.append(time.sleep(0))
    assert len(ticks) > 100  # it would be 1 or 2 if the GIL were held


@pytest.mark.parametrize("layer", ["workqueue", pytest.param("default", marks=pytest.mark.slow)])
def test_prange_gives_all_results_or_the_error_of_any_thread(layer):
    """In a process of its own, since Numba's threads would make later forks unsafe."""
    code = """
        import numba, pytest
        w = np.eye(3) * 2
        frozen = nk.fuse(lambda a: a @ w, freeze=True)
        inverse = numba.njit(lambda a: nk.linalg.inv(frozen(a)))

        @numba.njit(parallel=True)
        def inverses(stack):
            result, total = np.empty_like(stack), 0.0
            for i in numba.prange(len(stack)):
                result[i] = inverse(stack[i])
                total += nk.softmax(stack[i]).sum()
            return result, total

        stack = np.random.default_rng(0).standard_normal((400, 3, 3))
        for place in (0, 200, 399):
            result, total = inverses(stack)
            assert np.allclose(result, np.linalg.inv(2 * stack)) and np.isclose(total, 1200)
            broken = stack.copy()
            broken[place] = 0
            with pytest.raises(np.linalg.LinAlgError, match="inv"):
                inverses(broken)
    """
    run_python(code, NUMBA_THREADING_LAYER=layer, NUMBA_NUM_THREADS="3")


def test_a_caller_can_be_cached(tmp_path):
    module = """
        import numba, numkern as nk

        @numba.njit(cache=True)
        def inner(x):
            return nk.linalg.eigh(x).eigenvalues

        @numba.njit(cache=True, nogil=True)
        def outer(x):
            return nk.relu(inner(x), slope=0.5)
    """
    (tmp_path / "cached.py").write_text(textwrap.dedent(module))
    code = """
        import sys
        sys.path.append(sys.argv[1])
        from cached import outer
        print(*outer(np.diag([-2.0, 3])), len(outer.stats.cache_hits))
    """
    assert [run_python(code, tmp_path).stdout for _ in range(2)] == ["-1.0 3.0 0\n", "-1.0 3.0 1\n"]


def test_keywords_hold_inside_try():
    frozen = nk.fuse(lambda x, scale=1.0, shift=0.0: x * scale + shift, freeze=True)

    def both(x, c):
        try:
            return nk.layer_norm(x, shift=c), frozen(x, shift=10.0), nk.gemm(x, x.T, alpha=2.0)
        except Exception:
            return x, x, x

    x, c = random(2, 3), random(3)
    assert_same(numba.njit(both)(x, c), both(x, c))


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.float32])
def test_scalars_keep_their_dtypes(dtype):
    frozen = nk.fuse(lambda x, n, pair: (x * (n * n), x * pair[1]), freeze=True)

    def call(x, numbers):
        return frozen(x, numbers[0], (1, numbers[0]))

    x, numbers = np.arange(3, dtype=np.int8), np.array([200], dtype)
    with np.errstate(over="ignore"):
        expected = call(x, numbers)
        assert_same(numba.njit(call)(x, numbers), expected)
