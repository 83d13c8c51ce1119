"""Dask arrays: lazy results that equal those in memory for any chunks, and refusals that compute nothing."""

import os
import threading

import dask
import dask.array as da
import numpy as np
import pytest
import threadpoolctl
from distributed import Client, LocalCluster
from hypothesis import assume, given
from hypothesis import strategies as st
from support import assert_close, random
from support.op_table import ACTIVATIONS, CASES, PADDING_MODES, POINTWISE, POOL_MODES

import numkern as nk
from numkern.dispatch.options import current

LAZY_OPS = {"conv", "pool", "lrn", "batch_norm", "add", "relu_grad", "concat", *ACTIVATIONS, *POINTWISE}


def forbidden(*args, **kwargs):
    raise AssertionError("something was computed")


@pytest.fixture(autouse=True)
def nothing_is_computed_unasked():
    with dask.config.set(scheduler=forbidden):
        yield


def chunked(array, seed=0, cuts=2):
    """In uneven chunks, some of them empty."""
    rng = np.random.default_rng(seed)
    edges = [[0, *sorted(rng.integers(0, size + 1, rng.integers(cuts + 1))), size] for size in array.shape]
    return da.from_array(array, tuple(tuple(map(int, np.diff(each))) for each in edges))


def lazily(args, seed=0):
    return [
        lazily(arg, seed + 9) if isinstance(arg, list) else chunked(arg, seed + i) if type(arg) is np.ndarray else arg
        for i, arg in enumerate(args)
    ]


def check(lazy, expected, scheduler="synchronous"):
    """Also that each block has the shape and dtype that the lazy array says."""
    if isinstance(expected, tuple):
        assert type(lazy) is type(expected)
        for each in zip(lazy, expected, strict=True):
            check(*each, scheduler)
        return
    assert isinstance(lazy, da.Array) and (lazy.shape, lazy.dtype) == (expected.shape, expected.dtype)

    def checked(block, block_info):
        assert (block.shape, block.dtype) == (block_info[None]["chunk-shape"], expected.dtype)
        return block

    assert_close(np.asarray(lazy.map_blocks(checked, meta=expected).compute(scheduler=scheduler)), np.asarray(expected))


@pytest.mark.parametrize("case", [case for case in CASES if case.op in LAZY_OPS], ids=repr)
@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_cases_equal_those_in_memory(case, dtype):
    op, args = getattr(nk, case.op), case.args(dtype)
    expected = op(*args, **case.kwargs)
    check(op(*lazily(args, 1), **case.kwargs), expected)
    check(op(*lazily(args[:1], 2), *args[1:], **case.kwargs), expected)


@pytest.mark.parametrize("case", [case for case in CASES if case.op not in LAZY_OPS], ids=repr)
def test_other_ops_refuse(case):
    first, *rest = case.args("float32")
    with pytest.raises(TypeError, match=f"{case.op} does not take Dask arrays"):
        getattr(nk, case.op)(chunked(first), *rest, **case.kwargs)


@st.composite
def axes(draw):
    chunks = draw(st.lists(st.integers(0, 6), min_size=1, max_size=7).filter(any))
    taps, stride, dilation = draw(st.integers(1, 6)), draw(st.integers(1, 9)), draw(st.integers(1, 3))
    sides = st.integers(0, 3) | st.integers(0, 25)
    return tuple(chunks), taps, stride, dilation, (draw(sides), draw(sides))


def check_if_valid(op, chunks, *args, **kwargs):
    x = random((1, 2, *map(sum, chunks)))
    try:
        expected = op(x, *args, **kwargs)
    except ValueError:
        assume(False)
    check(op(da.from_array(x, (1, 1, *chunks)), *args, **kwargs), expected)


@given(st.lists(axes(), min_size=1, max_size=2), st.sampled_from(PADDING_MODES), st.sampled_from([None, "same"]))
def test_random_convolutions(spatial, mode, word):
    chunks, taps, stride, dilation, padding = zip(*spatial, strict=True)
    settings = {"stride": stride, "dilation": dilation, "padding": word or padding, "padding_mode": mode}
    check_if_valid(nk.conv, chunks, random((3, 2, *taps), seed=1), **settings)


@given(st.lists(axes(), min_size=1, max_size=2), st.sampled_from(POOL_MODES), st.booleans(), st.booleans())
def test_random_pools(spatial, mode, ceil_mode, count_include_pad):
    chunks, taps, stride, dilation, _ = zip(*spatial, strict=True)
    padding = [[side % ((taps - 1) * step + 1) for side in sides] for _, taps, _, step, sides in spatial]
    settings = {"mode": mode, "ceil_mode": ceil_mode, "count_include_pad": count_include_pad}
    check_if_valid(nk.pool, chunks, taps, stride=stride, dilation=dilation, padding=padding, **settings)


@pytest.mark.parametrize("mode", PADDING_MODES)
@pytest.mark.parametrize("taps", [4, 5])
def test_same_padding_keeps_the_chunks(mode, taps):
    x = da.zeros((40, 30), chunks=((7, 1, 20, 12), 10))
    assert nk.conv(x, np.ones((taps, taps)), padding="same", padding_mode=mode, layout="HW").chunks == x.chunks


def test_a_block_reads_only_its_neighbours():
    read = []

    def block(block_id):
        read.append(block_id[0])
        return np.ones(10)

    x = da.map_blocks(block, chunks=((10,) * 500,), meta=np.empty(0))
    y = nk.conv(x, np.ones(5), padding="same", padding_mode="circular", layout="W")
    assert (y[:10].compute(scheduler="synchronous") == 5).all() and sorted(read) == [0, 1, 499]


def test_weights_are_taken_as_they_are_at_the_call():
    x, w = random((30,)), np.ones(3, np.float32)
    expected, lazy = nk.conv(x, w, layout="W"), nk.conv(chunked(x), w, layout="W")
    w[:] = 2
    check(lazy - nk.conv(chunked(x), w, layout="W"), -expected)


def test_only_another_argument_is_lazy():
    x, w = random((2, 3, 9)), random((4, 3, 2))
    check(nk.conv(x, chunked(w)), nk.conv(x, w))
    check(nk.add(0.5, chunked(x)), nk.add(0.5, x))
    check(nk.concat([x.tolist(), chunked(x)], -1), nk.concat([x.tolist(), x], -1))


def positive(shape, dtype="f8"):
    a = random(shape, dtype)
    return a @ a.conj().mT + 3 * np.eye(shape[-1], dtype=dtype)


LINALG = {
    "cholesky": lambda a: nk.linalg.cholesky(a, upper=True),
    "inv": nk.linalg.inv,
    "slogdet": nk.linalg.slogdet,
    "eigh": nk.linalg.eigh,
    "eigvalsh": nk.linalg.eigvalsh,
    **{
        f"qr_{mode}": lambda a, mode=mode: nk.linalg.qr(a[..., 1:], mode)
        for mode in ("reduced", "complete", "r", "raw")
    },
    "svd": lambda a: nk.linalg.svd(a[..., 1:, :]),
    "singular_values": lambda a: nk.linalg.svd(a, compute_uv=False),
    "solve_vector": lambda a: nk.linalg.solve(a, np.arange(4)),
    "solve_broadcast": lambda a: nk.linalg.solve(a[..., None, :, :], random((3, 4, 2))),
    "solve_triangular": lambda a: nk.linalg.solve_triangular(a, a[..., :3], lower=True),
}


@pytest.mark.parametrize("f", LINALG.values(), ids=LINALG)
@pytest.mark.parametrize("stack, dtype", [((), "f8"), ((50,), "f8"), ((5, 7), "c16"), ((0,), "f8")])
def test_linalg(f, stack, dtype):
    a = positive((*stack, 4, 4), dtype)
    check(f(chunked(a, 3, cuts=3)), f(a))


def test_a_failing_matrix_is_named_by_its_index_in_the_whole():
    a = positive((6, 9, 3, 3))
    a[4, 7] = 0
    lazy = da.from_array(a, 2)
    with pytest.raises(np.linalg.LinAlgError, match=r"index \(4, 7\) is singular"):
        nk.linalg.inv(lazy).compute(scheduler="threads")
    check(nk.linalg.inv(lazy, on_error="nan"), nk.linalg.inv(a, on_error="nan"))


X = da.ones((2, 3, 8), chunks=2)


class Wrapper:
    """As xarray's objects are."""

    __dask_graph__, __array__ = staticmethod(X.__dask_graph__), staticmethod(X.__array__)


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: nk.conv(X, np.ones((4, 2, 3))), ValueError, "x has 3 channels"),
        (lambda: nk.conv(X, np.ones((4, 3, 3)), beta=1), ValueError, "beta"),
        (lambda: nk.relu(X, out=np.ones(X.shape)), TypeError, "store"),
        (lambda: nk.relu(np.ones(X.shape), out=X), TypeError, "store"),
        (lambda: nk.relu(X[X > 0]), ValueError, "compute_chunk_sizes"),
        (lambda: nk.relu(da.ma.masked_equal(X, 0)), TypeError, "mask would be lost"),
        (lambda: nk.relu([[X], [X]]), TypeError, "x is or holds a Dask collection"),
        (lambda: nk.relu(Wrapper()), TypeError, "x is or holds a Dask collection"),
        (lambda: nk.relu(dask.delayed(1.0)), TypeError, "x is or holds a Dask collection"),
        (lambda: nk.softmax(np.ones(3), X.argmax()), TypeError, "axis is or holds a Dask collection"),
        (lambda: nk.gemm(np.ones(3), X), TypeError, "gemm does not take Dask arrays"),
        (lambda: nk.explain(nk.relu, X), TypeError, "one block"),
        (lambda: nk.define_op("twice", lambda x: 2 * x)(X), TypeError, "twice does not take Dask arrays"),
        (lambda: nk.fuse(nk.relu)(X), TypeError, "Dask collection"),
        (lambda: nk.fuse(nk.relu, freeze=True)({"x": X}), TypeError, "Dask collection"),
        (lambda: nk.fuse(lambda x: x + X)(np.ones(8)), TypeError, "Dask collection"),
        (lambda: nk.fuse(lambda x: nk.add(X, x))(np.ones(8)), TypeError, "Dask collection"),
        (lambda: nk.fuse(lambda x: nk.relu(X))(np.ones(8)), TypeError, "Dask collection"),
        (lambda: nk.vjp(nk.relu, X), TypeError, "Dask collection"),
        (lambda: nk.lstm_custom(X, None, np.ones((8, 2)), None, forbidden), TypeError, "Dask collection"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


def blas_threads():
    return {each["num_threads"] for each in threadpoolctl.threadpool_info() if each["user_api"] == "blas"}


def test_tasks_take_one_thread_unless_told_and_keep_the_callers_options(registry):
    seen = set()

    @nk.register(nk.linalg.inv, priority=0, opt_in=True)
    def spy(a):
        seen.add((current().threads, *blas_threads()))
        return a

    a, before = da.ones((200, 2, 2), chunks=2), blas_threads()
    with nk.options(include="spy"):
        plain = nk.linalg.inv(a)
        with nk.options(threads=2):
            told = nk.linalg.inv(a)
    plain.compute(scheduler="threads")
    assert seen == {(1, 1)} and blas_threads() == before
    told.compute(scheduler="threads")
    assert seen == {(1, 1), (2, 2)} and blas_threads() == before


def test_on_a_cluster(monkeypatch):
    monkeypatch.delitem(dask.config.config, "scheduler")  # workers get a copy of the settings
    x, w, a = random((2, 16, 90, 80)), random((16, 16, 3, 3), seed=1) / 9, positive((300, 3, 3))
    statistics = abs(random((4, 16)))

    def network(x):
        y = nk.batch_norm(nk.conv(x, w, stride=2, padding=2, padding_mode="reflect"), *statistics)
        return nk.concat([nk.lrn(nk.pool(nk.relu(y), 3, stride=1, padding=1)), nk.add(y, y)], 1)

    def pool_threads():
        return [thread.name for thread in threading.enumerate() if thread.name.startswith("numkern")]

    # The variable would give each call four threads, if the tasks did not say otherwise.
    workers = {"n_workers": 2, "threads_per_worker": 2, "env": {"NUMKERN_THREADS": "4"}}
    with LocalCluster(host="127.0.0.1", dashboard_address=None, **workers) as cluster, Client(cluster) as client:
        lazy = da.from_array(x, (1, 9, (40, 1, 1, 48), 50))
        check(network(lazy), network(x), client)
        check(nk.linalg.eigh(da.from_array(a, 100)), nk.linalg.eigh(a), client)
        with pytest.raises(np.linalg.LinAlgError, match="index 300 is not positive definite"):
            nk.linalg.cholesky(da.concatenate([a, -a[:1]])).compute()
        assert not any(client.run(pool_threads).values())
        assert set(client.run(os.getenv, "OMP_NUM_THREADS").values()) == {"1"}

        fused = nk.fuse(network, freeze=True)
        assert_close(client.submit(fused, x).result(), network(x))
