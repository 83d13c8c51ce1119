"""Inside other people's programs: their threads, forks, workers, limits on cores, and Ctrl-C."""

import os
import pickle
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import numpy as np
import pytest
from support import SUM, arrays_in, assert_close, random, run_python
from support.op_table import CASES

import numkern as nk
from numkern.dispatch.cores import memory_limits, quotas

runners = pytest.mark.parametrize("runner", ["pool", "prange"])
forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
IN_A_CHILD = f"""
        if not os.fork():
            signal.alarm(300)  # a child that hangs must not outlive the test
            {SUM}
            os._exit(0)
        assert os.wait()[1] == 0
"""


def test_import_compiles_nothing_starts_nothing_and_loads_no_extras(tmp_path):
    code = """
        import sys, threading
        assert threading.active_count() == 1
        assert not {"dask", "threadpoolctl", "torch", "rich", "matplotlib", "scipy.special"} & set(sys.modules)
    """
    run_python(code, NUMKERN_CACHE_DIR=str(tmp_path))
    assert not list(tmp_path.iterdir())


def test_one_call_from_eight_threads():
    x, w = random((2, 32, 30, 30)), random((32, 32, 3, 3))
    for f in (nk.conv, nk.fuse(lambda x, w: nk.conv(nk.tanh(x), w) + 1, freeze=True)):
        with ThreadPoolExecutor(8) as callers:
            results = list(callers.map(f, [x + i % 3 for i in range(150)], [w] * 150))
        assert all(np.array_equal(y, f(x + i % 3, w)) for i, y in enumerate(results))


def test_every_op_from_eight_threads():
    def call(case):
        return arrays_in(getattr(nk, case.op)(*case.args("float32"), **case.kwargs))

    cases = list({case.op: case for case in reversed(CASES)}.values())
    with ThreadPoolExecutor(8) as callers:
        results = list(callers.map(call, [case for case in cases for _ in range(8)]))
    for i, result in enumerate(results):
        assert all(map(np.array_equal, result, call(cases[i // 8]))), cases[i // 8]


@runners
@forks
def test_fork_after_use(runner):
    code = f"""
        import os, signal, threading
        {SUM}
        assert (threading.active_count() == 3) == ({runner!r} == "pool")
        {IN_A_CHILD}
        {SUM}
    """
    run_python(code, NUMKERN_RUNNER=runner, NUMKERN_THREADS="3")


@forks
def test_fork_while_another_thread_compiles(tmp_path):
    code = f"""
        import os, signal, threading
        from numkern.kernels.compiler.simd import compiler
        compiling, translate = threading.Event(), compiler.typed
        compiler.typed = lambda *args, **kwargs: (compiling.set(), translate(*args, **kwargs))[1]
        other = threading.Thread(target=nk.relu_grad, args=np.ones((2, 9), "f"))
        other.start()
        compiling.wait()
        {IN_A_CHILD}
        other.join()
    """
    run_python(code, NUMKERN_CACHE_DIR=str(tmp_path))


@forks
def test_fork_while_other_threads_call():
    code = f"""
        import os, signal, threading
        def busy():
            while True:
                {SUM}
        {SUM}
        for _ in range(2):
            threading.Thread(target=busy, daemon=True).start()
        for _ in range(10):{textwrap.indent(IN_A_CHILD, "    ")}
    """
    run_python(code, NUMKERN_THREADS="3")


@runners
@forks
def test_fork_after_pytorch_ran(runner):
    pytest.importorskip("torch")
    code = f"""
        import os, signal, torch
        torch.set_num_threads(2)
        torch.nn.functional.conv2d(torch.ones(8, 32, 64, 64), torch.ones(32, 32, 3, 3)).exp().sum()
        {IN_A_CHILD}
        {SUM}
        {IN_A_CHILD}
        assert torch.get_num_threads() == 2
    """
    run_python(code, NUMKERN_RUNNER=runner, NUMKERN_THREADS="2")


def test_spawned_workers_take_ops_and_fused_functions(tmp_path):
    script = """
        import multiprocessing
        import cloudpickle, numpy as np, numkern as nk

        W = np.arange(4.0, dtype="f")

        @nk.fuse(freeze=True)
        def frozen(x):
            return nk.relu(x * W)

        @nk.value_and_grad
        def decorated(x):
            return frozen(x).sum()

        def plain(x):
            return (x * x).sum()

        def unpickled(stored, x):
            return cloudpickle.loads(stored)(x)

        if __name__ == "__main__":
            x, functions = W - 1, [nk.tanh, frozen, decorated, nk.fuse(plain), nk.value_and_grad(plain)]
            with multiprocessing.get_context("spawn").Pool(2) as workers:
                for f in functions:
                    expected = f(x)
                    np.testing.assert_equal(workers.apply(f, [x]), expected)
                    np.testing.assert_equal(workers.apply(unpickled, [cloudpickle.dumps(f), x]), expected)
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script), encoding="utf-8")
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, timeout=600, check=False)
    assert done.returncode == 0, done.stderr.decode()


def test_cloudpickle_takes_fused_functions_to_a_process_without_their_code(tmp_path):
    x, w = random((1, 4, 8, 8)), random((4, 4, 3, 3))
    cube = nk.define_op("cube", lambda x: x**3, gradient=lambda dy, x: 3 * x * x * dy)
    frozen = nk.fuse(lambda x: cube(nk.conv(x, w, activation="tanh")), freeze=True)

    class Model:
        @nk.fuse
        def forward(self, x):
            return frozen(x) + 1

    functions = [frozen, cube, Model().forward, nk.value_and_grad(lambda x: frozen(x).mean())]
    expected = [f(x) for f in functions]
    (tmp_path / "sent").write_bytes(cloudpickle.dumps((functions, x)))
    code = """
        import pathlib, pickle, sys
        functions, x = pickle.loads((file := pathlib.Path(sys.argv[1])).read_bytes())
        file.write_bytes(pickle.dumps([f(x) for f in functions]))
    """
    run_python(code, tmp_path / "sent")
    assert_close(tuple(arrays_in(pickle.loads((tmp_path / "sent").read_bytes()))), tuple(arrays_in(expected)))


def test_one_thread_starts_no_other():
    run_python(f"import threading; {SUM}; assert threading.active_count() == 1", NUMKERN_THREADS="1")


def default_threads(before="", **environment):
    code = f"""
        import os
        from numkern.dispatch import cores, options
        os.sched_getaffinity, cores.quotas = lambda _: set(range(12)), lambda root: []
        {before}
        print(options.current().threads)
    """
    return int(run_python(code, **{"NUMKERN_THREADS": "", "OMP_NUM_THREADS": "", **environment}).stdout)


@pytest.mark.parametrize("value, threads", [("", 12), ("3", 3), (" 4,2", 4), ("64", 12), ("0", 12), ("all", 12)])
def test_default_threads_follow_openmp(value, threads):
    assert default_threads(OMP_NUM_THREADS=value) == threads


def test_default_threads_follow_the_quota_unless_told():
    assert default_threads("cores.quotas = lambda root: [8, 5]", OMP_NUM_THREADS="6") == 5
    assert default_threads("cores.quotas = lambda root: [5]", OMP_NUM_THREADS="1", NUMKERN_THREADS="7") == 7


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs affinities")
def test_default_threads_follow_the_affinity_of_a_forked_worker():
    code = f"""
        import os, threading
        {SUM}
        if not os.fork():
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
            {SUM}
            os._exit(threading.active_count() - 1)
        assert os.wait()[1] == 0
    """
    run_python(code, NUMKERN_THREADS="")


@pytest.mark.parametrize(
    "groups, files, cores",
    [
        ("0::/", {"cpu.max": "150000 100000\n"}, 2),
        ("0::/", {"cpu.max": "max 100000\n"}, None),
        ("0::/pod/app", {"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "800000 100000"}, 3),
        ("0::/seen/only/from/outside", {"cpu.max": "20000 100000"}, 1),
        ("3:cpuset:/\n2:cpu,acct:/a", {"cpu,acct/a/cpu.cfs_quota_us": 400, "cpu,acct/a/cpu.cfs_period_us": 100}, 4),
        ("1:cpu:/docker/f00", {"cpu/cpu.cfs_quota_us": 200, "cpu/cpu.cfs_period_us": 100}, 2),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100}, None),
        ("nonsense", {"cpu.max": ""}, None),
    ],
)
def test_quotas_are_read_from_either_version_of_control_groups(tmp_path, groups, files, cores):
    assert not list(quotas(tmp_path))
    assert min(quotas(with_control_groups(tmp_path, groups, files)), default=None) == cores


def with_control_groups(root, groups, files):
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{name}": files[name] for name in files}}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text), encoding="utf-8")
    return root


@pytest.mark.parametrize(
    "groups, files, limit",
    [
        ("0::/", {"memory.max": "max\n"}, None),
        ("0::/pod/app", {"pod/memory.max": "3000\n", "pod/app/memory.max": "max"}, 3000),
        ("2:cpu:/\n1:memory:/docker/f00", {"memory/memory.limit_in_bytes": 4096}, 4096),
    ],
)
def test_memory_limits_are_read_from_them_too(tmp_path, groups, files, limit):
    assert min(memory_limits(with_control_groups(tmp_path, groups, files)), default=None) == limit


# Each would take from ten seconds to hours. `same` is an array of one value, which takes no memory.
needs_signals = pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
LONG_CALLS = {
    "winograd": "nk.conv(same(16, 2048, 50, 50), ones(2048, 2048, 3, 3))",
    "large_filters": "nk.conv(same(1, 64, 600, 600), ones(64, 64, 61, 61))",
    "plain_image": "nk.conv(same(5000, 5000), ones(301, 301), layout='HW')",
    "weight_gradient": "nk.conv_grad_weight(same(99999, 99, 9, 9), same(99999, 99, 81, 81), (99, 99, 9, 9), stride=9)",
    "winograd_gradient": "nk.conv_grad_weight(same(9999, 64, 254, 254), same(9999, 64, 256, 256), (64, 64, 3, 3))",
    "plain_gradient": "nk.conv_grad_weight(same(9999, 1, 2042, 2042), same(9999, 1, 2048, 2048), (1, 1, 7, 7))",
    "long_sum": "nk.gemm(same(64, 200_000_000), same(200_000_000, 64))",
    "pool": "nk.pool(same(1, 4, 3000, 3000), 500, stride=1, dilation=2)",
    "channels_last_pool": "nk.pool(ones(1000, 1000, 32), 300, stride=1, dilation=2, layout='HWC')",
    "pool_grad": "nk.pool_grad(same(1, 4, 2501, 2501), same(1, 4, 5000, 5000), 2500, stride=1)",
    "running_pool": "nk.pool(same(10**5, 10**6), (30_000,), stride=10_000)",
    "global_pool": "nk.global_pool(same(1, 1, 10**7, 10**6))",
    "lrn": "nk.lrn(same(1, 10000, 100, 100), 9999)",
    "long_lrn": "nk.lrn(same(1, 400_000, 1, 1), 399_999)",
    "long_lrn_grad": "nk.lrn_grad(same(1, 400_000, 1, 1), same(1, 400_000, 1, 1), 399_999)",
    "many_large_filters": "nk.conv(same(1, 1, 530, 560), ones(200, 1, 500, 500))",
    "lstm": "nk.lstm(same(200_000, 1, 8), ones(2048, 8), ones(2048, 512))",
    "mdlstm": "nk.mdlstm(same(300, 300, 1, 8), same(4, 2560, 8), same(4, 2560, 512), same(4, 2560, 512), None)",
    "lanes": "nk.linalg.eigvalsh(np.broadcast_to(square[:64, :64], (400_000, 64, 64)))",
    "lapack": "nk.linalg.eigvalsh(np.broadcast_to(square, (40_000, 200, 200)))",
    "block_gemv": "nk.block_gemv(same(64, 999, 256), ones(1, 1, 256, 256), same(64, 999, 256), blocks, blocks)",
    "block_ger": "nk.block_ger(ones(1, 1, 256, 256), same(64, 999, 256), same(64, 999, 256), blocks, blocks)",
    "fused": "nk.fuse(lambda a: nk.tanh(a @ a).sum())(same(12000, 12000))",
}


@needs_signals
@pytest.mark.parametrize("call", LONG_CALLS.values(), ids=LONG_CALLS)
@pytest.mark.slow
def test_ctrl_c_stops_a_long_call(call):
    """The wait is the processor time of its one thread, so that a busy machine does not count."""
    code = f"""
        import os, signal, threading, time
        from numba.core.compiler_lock import global_compiler_lock
        signal.signal(signal.SIGINT, signal.default_int_handler)
        same, ones = lambda *shape: np.broadcast_to(np.float32(1e-3), shape), lambda *shape: same(*shape).copy()
        square, blocks = np.random.default_rng(0).random((200, 200)), np.zeros((64, 999), int)

        def interrupt():
            start = time.process_time()
            while (now := time.process_time()) < start + 0.7:
                if global_compiler_lock._lock.acquire(blocking=False):
                    global_compiler_lock._lock.release()
                else:
                    start = now
                time.sleep(0.02)
            sent.append(now)
            os.kill(os.getpid(), signal.SIGINT)

        sent = []
        threading.Thread(target=interrupt, daemon=True).start()
        try:
            {call}
        except KeyboardInterrupt:
            time.sleep(0.2)  # work that went on behind the caller's back would count too
            print(time.process_time() - sent[0])
        with nk.options(threads=2):
            {SUM}
    """
    assert float(run_python(code, NUMKERN_THREADS="1", OPENBLAS_NUM_THREADS="1").stdout) < 1


@runners
@needs_signals
def test_after_ctrl_c_out_is_left_alone_and_the_same_call_works(runner):
    code = """
        import _thread, signal, threading, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        a, out = np.ones((6000, 6000), "f"), np.zeros((6000, 6000), "f")

        def interrupt():
            while not out[0, 0]:
                time.sleep(0.001)
            _thread.interrupt_main()

        threading.Thread(target=interrupt, daemon=True).start()
        try:
            nk.gemm(a, a, out=out)
            time.sleep(9)
        except KeyboardInterrupt:
            seen = out.copy()
        time.sleep(0.3)
        assert (out == seen).all() and (seen == 6000).mean() < 0.9
        assert (nk.gemm(a, a, out=out) == 6000).all()
    """
    run_python(code, NUMKERN_RUNNER=runner, NUMKERN_THREADS="3")


def test_ctrl_c_while_a_kernel_compiles(tmp_path):
    """It lands in Numba's typing, in its lowering, and in the wait for machine code, with the lock held."""
    code = f"""
        import sys
        def interrupt(frame, event, arg):
            if frame.f_code.co_name == name:
                raise KeyboardInterrupt
        for name in ("propagate", "lower_assign", "_wait_for_llvm"):
            try:
                sys.settrace(interrupt)
                {SUM}
            except KeyboardInterrupt:
                print(name)
        {SUM}
    """
    done = run_python(code, NUMKERN_CACHE_DIR=str(tmp_path))
    assert len(done.stdout.split()) == 3 and not done.stderr


STATEFUL_CALLS = {
    "fused": "double(x)",
    "new_gradient": "nk.value_and_grad(lambda x: (x * x).sum())(x)",
    "options": "with nk.options(threads=7, exclude='simd'): pass",
    "explain": "nk.explain(nk.relu, x)",
}


@needs_signals
@pytest.mark.parametrize("call", STATEFUL_CALLS.values(), ids=STATEFUL_CALLS)
def test_ctrl_c_leaves_no_state_behind(call):
    """The exceptions are kept, as a notebook keeps its last one, so no finaliser can tidy up."""
    code = f"""
        import contextvars, random, signal
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        x, double, kept = np.ones(4, "f"), nk.fuse(lambda x: x * 2), []
        {call}
        for _ in range(3000):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, 2e-3))
                for _ in range(9999):
                    {call}
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt as error:
                kept.append(error)
        assert len(kept) > 1000
        assert not [v.name for v, value in contextvars.copy_context().items() if "numkern" in v.name and value]
        assert nk.relu(double(x)).tolist() == [2] * 4
    """
    run_python(code)


def test_options_decorate_a_function():
    @nk.options(exclude="simd")
    def kernels(depth):
        return [nk.explain(nk.relu, np.ones(3)).steps[0].kernel, *(kernels(depth - 1) if depth else [])]

    assert kernels(1) == ["reference"] * 2 and nk.explain(nk.relu, np.ones(3)).steps[0].kernel == "simd"


def test_without_new_threads_the_kernel_runs_on_fewer():
    code = f"""
        import threading
        def refuse(thread):
            raise RuntimeError("can't start new thread")
        start, threading.Thread.start = threading.Thread.start, refuse
        {SUM}
        threading.Thread.start = start
        {SUM}
        assert threading.active_count() == 3
    """
    run_python(code, NUMKERN_THREADS="3")
