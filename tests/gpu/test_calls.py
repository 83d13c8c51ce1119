"""What surrounds a kernel on a GPU: devices, streams, waits, limits and the choice of kernel."""

import functools
import sys
import types
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from emulator import forget_plans
from support import assert_close, blocks_in, expected_of, random, run_python
from support.gpu import check_on_gpu, on_reference, step_of, to_device, to_host
from support.op_table import CASES

import numkern as nk
from numkern.dispatch import registry
from numkern.kernels.compiler import toolchain
from numkern.kernels.runtime.cpu import routines
from numkern.kernels.runtime.cuda import launch

X, W, B = random((2, 16, 6, 6)), random((16, 16, 3, 3), seed=1) / 12, random(16, seed=2)
ONE_OF_EACH_OP = list({case.op: case for case in reversed(CASES)}.values())


def block(x, w):
    return nk.pool(nk.relu(nk.conv(x, w, padding=1) + x), 2).sum()


@pytest.mark.parametrize("case", ONE_OF_EACH_OP, ids=repr)
def test_a_call_runs_on_its_arrays_gpu_and_the_current_stream_without_waiting(emulated, case):
    with emulated.cuda.Device(1):
        args, kwargs = to_device(emulated, (case.args("float32"), case.kwargs))
    if case.op in ("resize", "dropout", "ctc_loss", "ctc_decode"):  # a first call waits for its plan's tables
        getattr(nk, case.op)(*args, **kwargs)
    emulated.state.launches, waits = [], emulated.state.waits
    with emulated.cuda.Stream() as stream:
        result = getattr(nk, case.op)(*args, **kwargs)
    checks = case.op in ("cross_entropy", "take", "ctc_decode") or "lengths" in kwargs or "sizes" in kwargs
    checks += 2 * case.op.startswith("block") + 3 * (case.op == "ctc_loss")
    assert emulated.state.waits - waits == checks, "only the check of labels, lengths, sizes or indices waits"
    assert {(each.device, each.stream) for each in emulated.state.launches} == {(1, stream)}
    assert (result[0] if isinstance(result, tuple) else result).device.id == 1 and emulated.state.device == 0


def test_a_fused_function_follows_its_arrays_and_the_stream_without_waiting(emulated):
    f, expected = nk.value_and_grad(block), on_reference(nk.value_and_grad(block), X, W)
    for number in (1, 0, 1):
        with emulated.cuda.Device(number):
            args = to_device(emulated, (X, W))
        emulated.state.launches, waits = [], emulated.state.waits
        with emulated.cuda.Stream() as stream:
            result = f(*args)
        assert emulated.state.waits == waits
        assert {(each.device, each.stream) for each in emulated.state.launches} == {(number, stream)}
        assert_close(to_host(emulated, result), expected)


@pytest.mark.parametrize("wrap", [lambda f: f, nk.fuse], ids=["plain", "fused"])
def test_streams_keep_their_work_in_order_and_apart(cp, wrap):
    f, streams, results = wrap(block), [cp.cuda.Stream(non_blocking=True) for _ in range(3)], []
    for i in range(9):
        with streams[i % 3]:
            results.append(f(cp.asarray(X) * i, cp.asarray(W)) + 1)
    for stream in streams:
        stream.synchronize()
    for i, result in enumerate(results):
        assert_close(result.get(), np.asarray(on_reference(block, X * i, W) + 1))


def test_arrays_on_the_cpu_and_a_gpu_are_refused_by_name(cp):
    x, w = cp.asarray(X), cp.asarray(W)
    with pytest.raises(TypeError, match="x on a GPU and w, b on the CPU"):
        nk.conv(x, W, B)
    with pytest.raises(TypeError, match="x, w on a GPU and out on the CPU"):
        nk.conv(x, w, out=np.empty((2, 16, 4, 4), np.float32))
    with pytest.raises(TypeError, match="out on a GPU and x on the CPU"):
        nk.relu(X, out=x)
    with pytest.raises(TypeError, match=r"\[1\] on a GPU and \w+\[0\] on the CPU"):
        nk.concat([X, x], 1)
    for f in (nk.fuse(block), nk.value_and_grad(block), functools.partial(nk.vjp, block)):
        with pytest.raises(TypeError, match=r"x on GPU 0 and w on the CPU"):
            f(x, W)
    with pytest.raises(TypeError, match=r"on GPU 0 and .* on the CPU"):
        nk.fuse(lambda x: block(x, W))(x)


def test_arrays_on_two_gpus_are_refused_by_name(emulated):
    with emulated.cuda.Device(1):
        w = emulated.asarray(W)
    for f in (nk.conv, nk.fuse(block)):
        with pytest.raises(TypeError, match="x on GPU 0 and w on GPU 1"):
            f(emulated.asarray(X), w)


def test_numbers_go_with_gpu_arrays(cp):
    for number in (2, 0.5, np.float32(3)):
        result = nk.add(cp.asarray(X), number).get()
        assert result.dtype == np.float32 and np.array_equal(result, X + number)
    assert_close(nk.cross_entropy(cp.asarray(B), 3).get(), expected_of("cross_entropy", B, np.asarray(3)))


def test_another_librarys_gpu_array_is_taken_through_dlpack(emulated):
    class Tensor(SimpleNamespace):
        def __dlpack__(self):
            raise AssertionError("only CuPy reads it")

        def __dlpack_device__(self):
            return 2, 0

    assert_close(nk.relu(Tensor(array=emulated.asarray(X))).get(), np.maximum(X, 0))


def test_out_may_overlap_an_input(cp):
    x = cp.asarray(X)
    assert nk.conv(x, cp.asarray(W), padding=1, beta=2, out=x) is x
    assert_close(x.get(), expected_of("conv", X, W, padding=1) + 2 * X)
    row = cp.asarray(values := random(9000))
    nk.relu(row[:-1], out=row[1:])
    np.testing.assert_array_equal(row.get()[1:], np.maximum(values[:-1], 0))
    nk.tanh(x := cp.asarray(X), out=x)
    assert_close(x.get(), np.tanh(X))


def test_arrays_beyond_32_bit_offsets_are_declined_with_the_reason(cp):
    def huge(*shape):
        return cp.lib.stride_tricks.as_strided(cp.asarray(B), shape, (0,) * len(shape))

    image = huge(4096, 16, 256, 256)
    for f, *args in [(nk.relu, image), (nk.conv, image, cp.asarray(W)), (nk.pool, image, 1), (nk.softmax, image)]:
        step = step_of(f, *args)
        assert step.kernel == "reference" and "elements" in step.declined["cuda_gemm" if f is nk.conv else "cuda"]
    assert step_of(nk.relu, huge(2047, 16, 256, 256)).kernel == "cuda"


def test_too_large_a_grid_is_declined(emulated, monkeypatch):
    monkeypatch.setattr(launch, "MOST_BLOCKS", 9)
    assert "but a grid holds 9" in step_of(nk.relu, emulated.empty((1234, 567))).declined["cuda"]


@pytest.mark.gpu
@pytest.mark.parametrize("cp", ["real"], indirect=True)
def test_grids_of_over_65535_blocks(cp):
    x, rows = cp.random.default_rng(0).standard_normal((300_000, 1500), np.float32), slice(None, None, 9999)
    for op in ("softmax", "relu"):
        assert_close(getattr(nk, op)(x)[rows].get(), expected_of(op, x[rows].get()))


def test_tf32_is_opt_in(cp):
    x, w, exact = cp.asarray(X), cp.asarray(W), expected_of("conv", X, W)
    assert step_of(nk.conv, x, w).kernel == "cuda_gemm"
    with nk.options(require="cuda"):
        assert step_of(nk.conv, x, w).kernel == "cuda_gemm"
    with nk.options(include="tf32"):
        assert step_of(nk.conv, x, w).kernel == "tf32" and 1e-4 < abs(nk.conv(x, w).get() - exact).max() < 1e-2
        assert step_of(nk.conv, x.astype(float), w).kernel == "cuda_gemm"
        assert step_of(nk.conv, X, W).kernel != "tf32"


def test_depthwise_layers_get_the_direct_kernel(cp):
    assert step_of(nk.conv, cp.asarray(X), cp.asarray(W[:, :1]), groups=16).kernel == "cuda_direct"


def test_a_gpu_without_these_tensor_cores_still_computes(emulated, monkeypatch):
    monkeypatch.setattr(emulated.state, "capability", "75")
    forget_plans(monkeypatch)
    x, w = X.astype(np.float16), W.astype(np.float16)
    step = step_of(nk.conv, *to_device(emulated, (x, w)))
    assert step.declined["cuda_gemm"] == "needs compute capability 8.0, got 7.5"
    check_on_gpu(emulated, "conv", x, w)
    check_on_gpu(emulated, "conv", X, W)


def test_without_numba_cuda_the_reference_kernels_run_after_one_warning(emulated, monkeypatch):
    monkeypatch.setattr(toolchain, "missing", lambda: f"numba-cuda is not installed: {toolchain.EXTRAS}")
    forget_plans(monkeypatch)
    args = to_device(emulated, (X, W))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = block(*args), nk.value_and_grad(block)(*args)
    (warning,) = caught
    assert ".[cuda13]" in str(warning.message) and warning.filename == __file__
    assert not emulated.state.launches
    assert_close(to_host(emulated, results[1]), on_reference(nk.value_and_grad(block), X, W))


def test_calls_on_the_cpu_import_neither_cupy_nor_numba_cuda():
    run_python("import sys; nk.relu(np.ones(3, 'f')); assert not {'cupy', 'numba.cuda'} & set(sys.modules)")


def test_autotune(cp):
    with nk.options(autotune=True):
        assert_close(nk.conv(cp.asarray(X), cp.asarray(W[:4])).get(), expected_of("conv", X, W[:4]))


def test_a_users_kernel_is_told_the_device(cp, registry):
    @nk.register(nk.tanh, priority=0, declines=lambda call: None if call.device == "cuda" else "GPU only")
    def cupy_tanh(x):
        return cp.tanh(x)

    assert step_of(nk.tanh, X).declined["cupy_tanh"] == "GPU only"
    assert step_of(nk.tanh, cp.asarray(X)).kernel == "cupy_tanh"
    assert_close(nk.tanh(cp.asarray(X)).get(), np.tanh(X))


def test_code_in_the_docs_runs(cp):
    exec("\n".join(blocks_in("docs/gpu.md", "python")), names := {})
    assert isinstance(names["y"], cp.ndarray) and names["y"].get().max() == 16 * 9


def test_the_contributors_walk_through(cp, monkeypatch):
    monkeypatch.setattr(registry, "OPS", dict(registry.OPS))
    monkeypatch.setattr(routines, "ROUTINES", dict(routines.ROUTINES))
    page, names = "docs/contributing.md", {"__name__": "walk_through"}
    monkeypatch.setitem(sys.modules, "walk_through", types.ModuleType("walk_through"))
    exec("\n".join([*blocks_in(page, "python"), *blocks_in(page, "py")]), names)
    x = random((30, 50))
    assert_close(names["softsign"](cp.asarray(x)).get(), x / (1 + abs(x)))
    assert names["squash_on_gpu"][x.dtype]._loaded


def test_an_argument_that_f_can_reach_is_compared_on_its_own_gpu(emulated):
    with emulated.cuda.Device(1):
        x = emulated.asarray(X)
    assert nk.fuse(lambda given: given * len(x))(x).device.id == 1
