"""Threads, scratch memory, bounds checks and the disk cache."""

import os
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import ROOT, random, run_python

import numkern as nk
from numkern.kernels.cpu.runtime import scratch

SUM = "assert (nk.global_pool(np.ones((64, 64, 999), 'f'), mode='sum') == 999).all()"
runners = pytest.mark.parametrize("runner", ["pool", "prange"])


def scratch_of(function, *args, **kwargs):
    """The most bytes that a call holds beyond its results."""
    with nk.options(threads=4):
        function(*args, **kwargs)
        scratch._spare.clear()
        tracemalloc.start()
        results = function(*args, **kwargs)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak - sum(
        each.nbytes for each in (results if isinstance(results, tuple) else [results]) if each is not None
    )


def test_import_compiles_nothing_starts_nothing_and_loads_no_extras(tmp_path):
    code = """
        import sys, threading
        assert threading.active_count() == 1
        assert not {"torch", "rich", "matplotlib", "scipy.special"} & set(sys.modules)
    """
    run_python(code, NUMKERN_CACHE_DIR=str(tmp_path))
    assert not list(tmp_path.iterdir())


def test_calls_from_many_threads():
    x, w = random((2, 32, 30, 30)), random((32, 32, 3, 3))
    expected = nk.conv(x, w)
    with ThreadPoolExecutor(8) as callers:
        assert all(callers.map(lambda _: np.array_equal(nk.conv(x, w), expected), range(300)))


@runners
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_fork_after_use(runner):
    code = f"""
        import os, threading
        {SUM}
        assert (threading.active_count() == 3) == ({runner!r} == "pool")
        if not os.fork():
            {SUM}
            os._exit(0)
        assert os.wait()[1] == 0
        {SUM}
    """
    run_python(code, NUMKERN_RUNNER=runner, NUMKERN_THREADS="3")


def test_one_thread_starts_no_other():
    run_python(f"import threading; {SUM}; assert threading.active_count() == 1", NUMKERN_THREADS="1")


@pytest.mark.parametrize(
    "shape, dtype, taps, settings",
    [
        ((1, 32, 900, 900), "f4", 3, {"padding": 1}),
        ((1, 900, 900, 32), ">f4", 3, {"padding": 1, "layout": "NHWC", "padding_mode": "reflect"}),
        ((1, 32, 3, 300_000), "u1", 3, {"padding": 1}),
        ((1, 32, 900, 900), "f2", 2, {"dilation": 700, "padding": 9}),
    ],
)
def test_scratch_does_not_grow_with_the_image(shape, dtype, taps, settings):
    x, w = np.ones(shape, dtype), np.ones((32, 32, taps, taps), np.float32)
    y = nk.conv(x, w, **settings)
    assert scratch_of(nk.conv, x, w, **settings) < 16 << 20
    assert scratch_of(nk.conv_backward, y, x, w, **settings) < 24 << 20


def test_scratch_of_the_other_kernels():
    x, ones = np.ones((2, 16, 1000, 1000), np.float32), np.ones(16, np.float32)
    calls = [(nk.pool_grad, x[..., ::2, ::2], x, 2), (nk.lrn_grad, x, x), (nk.batch_norm_train, x, ones, ones)]
    assert all(scratch_of(*call) < 16 << 20 for call in calls)
    assert scratch_of(nk.conv_backward, x, x, x[0, :, None, :3, :3], padding=1, groups=16) < 16 << 20
    with nk.options(require="fft"):
        assert scratch_of(nk.conv, x.reshape(4000, -1), x[0, 0, :63, :63], layout="HW") < 48 << 20


@runners
def test_bounds_checks_catch_a_vector_past_the_end(runner):
    code = """
        from numkern.kernels.cpu.reduce import prepare
        from numkern.kernels.problems import Reduce, Spec
        x, y = np.ones((64, 4096), 'f'), np.ones(64, 'f')
        prepare(Reduce(Spec.of(x), Spec.of(y), "sum"), 2).run(y, x.ravel()[:-1])
    """
    assert "outside an array" in run_python(code, check=False, NUMBA_BOUNDSCHECK="1", NUMKERN_RUNNER=runner).stderr


def test_cache_is_reused_and_survives_damage(tmp_path):
    def files():
        run_python(SUM, NUMKERN_CACHE_DIR=str(tmp_path), NUMKERN_THREADS="1")
        return {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}

    first = files()
    assert first and files() == first
    damaged = next(tmp_path.glob("launch*"))
    damaged.write_bytes(damaged.read_bytes()[:-9])
    assert {path for path, time in files().items() if time != first[path]} == {damaged}


def test_unwritable_cache_only_costs_time(tmp_path):
    (tmp_path / "file").touch()
    run_python(SUM, NUMKERN_CACHE_DIR=str(tmp_path / "file" / "cache"), NUMKERN_THREADS="1")


def test_an_edit_changes_the_keys_of_the_kernels_that_import_it(tmp_path):
    shutil.copytree(ROOT / "api", tmp_path / "numkern")
    for part in ("dispatch", "fusion", "kernels"):
        shutil.copytree(ROOT / part, tmp_path / "numkern" / part)
    code = """
        from numkern.kernels.cache import source_digest
        print(*(source_digest(f"numkern.kernels.cpu.{name}").hex() for name in ("conv.gemm", "reduce")))
    """
    conv, reduce = run_python(code, PYTHONPATH=str(tmp_path)).stdout.split()
    with (tmp_path / "numkern/kernels/cpu/activations.py").open("a") as file:
        file.write("# edited\n")
    conv_after, reduce_after = run_python(code, PYTHONPATH=str(tmp_path)).stdout.split()
    assert conv != conv_after and reduce == reduce_after
