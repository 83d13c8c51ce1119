"""Choosing kernels: options, explain, register, fallback, autotuning and the plan cache."""

import asyncio
import inspect
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_close, expected_of, random, run_python

import numkern as nk
from numkern.dispatch.call import plans
from numkern.dispatch.registry import OPS, Kernel
from numkern.kernels.core.specs import Prepared

pytestmark = pytest.mark.usefixtures("registry")
X, W = random((2, 32, 20, 20)), random((32, 32, 3, 3), seed=1)


def step(f=nk.conv, *args, **kwargs):
    (only,) = nk.explain(f, *(args or (X, W)), **kwargs).steps
    return only


def test_explain_describes_the_call():
    explanation, line = nk.explain(nk.conv, X, W, stride=3), inspect.currentframe().f_lineno
    (only,) = explanation.steps
    assert (only.op, only.kernel, only.layout, only.source) == ("conv", "gemm", "NCHW", f"{__file__}:{line}")
    assert only.declined["winograd"].startswith("needs more taps than its stride") and "gemm" in only.tags
    assert all(text in str(explanation) for text in ("kernel", "gemm", "winograd declined: needs more taps"))


def test_explain_gives_the_order_in_memory():
    assert step(nk.conv, X.transpose(0, 2, 3, 1), W, layout="NHWC").layout == "NCHW"
    assert step(nk.conv, X.transpose(0, 2, 3, 1).copy(), W, layout="NHWC").layout == "NHWC"
    assert step(nk.conv, X[:1, :1], W[:, :1]).layout == step(nk.relu, X[:, :1, :, :1].copy()).layout == "NCHW"


def test_explain_runs_nothing_and_takes_only_ops():
    out = np.full_like(X, 7)
    nk.explain(nk.relu, X, out=out)
    assert np.all(out == 7)
    with pytest.raises(TypeError, match="one of numkern's ops"):
        nk.explain(np.tanh, X)


def test_exclude_and_nesting():
    with nk.options(exclude="winograd"):
        assert step().kernel == "gemm" and "excluded" in step().declined["winograd"]
        with nk.options(exclude=["gemm"]):
            assert step().kernel == "reference"
        with nk.options(include=["winograd"]):
            assert step().kernel == "winograd"
    assert step().kernel == "winograd"


def test_require():
    with nk.options(require=["winograd"]):
        assert step(nk.conv, X[:, :1, :4, :4], W[:1, :1]).kernel == "winograd"
        assert step(nk.relu, X).kernel == "simd"
        with pytest.raises(ValueError, match=r"winograd: needs .* no axis with both a stride and a dilation"):
            nk.conv(X, W, stride=2, dilation=2)


@pytest.mark.parametrize(
    "settings, error, message",
    [
        ({"exclude": ["winnograd"]}, ValueError, "'winnograd'.*fft.*winograd"),
        ({"include": 3}, TypeError, "include is 3"),
        ({"threads": 0}, ValueError, "threads is 0"),
        ({"threads": 1.5}, TypeError, "threads is 1.5"),
        ({"autotune": "yes"}, TypeError, "autotune"),
    ],
)
def test_bad_options(settings, error, message):
    with pytest.raises(error, match=message):
        nk.options(**settings)


def test_options_belong_to_one_thread_and_one_task():
    with nk.options(exclude="winograd"), ThreadPoolExecutor(1) as other:
        assert other.submit(step).result().kernel == "winograd"

    async def chosen(exclude):
        with nk.options(exclude=exclude):
            await asyncio.sleep(0)
            return step().kernel

    async def both():
        return await asyncio.gather(chosen("winograd"), chosen(()))

    assert asyncio.run(both()) == ["gemm", "winograd"]


def test_environment_sets_the_defaults():
    code = "print(nk.explain(nk.conv, np.ones((2, 32, 20, 20), 'f'), np.ones((32, 32, 3, 3), 'f')).steps[0].kernel)"
    assert run_python(code, NUMKERN_EXCLUDE="winograd, gemm,direct").stdout.strip() == "reference"
    for variable in ("NUMKERN_INCLUDE", "NUMKERN_THREADS", "NUMKERN_RUNNER"):
        assert f"ValueError: {variable}" in run_python(code, check=False, **{variable: "nonsense"}).stderr


def test_registered_kernel_runs_where_it_accepts():
    nk.conv(X, W, stride=2)
    calls = []

    @nk.register(
        nk.conv,
        priority=0,
        tags=["mine"],
        declines=lambda call: calls.append(call) or (call.dtype == "f8" and "too wide"),
    )
    def doubled(x, w, b=None, **settings):
        return 2 * nk.conv(x, w, b, **settings)

    assert_close(nk.conv(X, W, stride=2), 2 * expected_of("conv", X, W, stride=2))
    assert (calls[0].device, calls[0].shapes, calls[0].attrs["stride"]) == ("cpu", (X.shape, W.shape), 2)
    assert step().tags == {"doubled", "mine"}
    assert step(nk.conv, X.astype("f8"), W).declined["doubled"] == "too wide"


def test_priority_replacement_and_opt_in():
    def mine(x):
        return x + 1

    for settings, chosen in [
        ({"priority": 0}, "mine"),
        ({"priority": 500}, "simd"),
        ({"priority": 0, "opt_in": True}, "simd"),
    ]:
        assert nk.register("tanh", **settings)(mine) is mine
        assert step(nk.tanh, X).kernel == chosen
    with nk.options(include="mine"):
        assert_close(nk.tanh(X, out=np.empty_like(X)), X + 1)
    assert [kernel.name for kernel in OPS["tanh"].kernels].count("mine") == 1


def test_kernel_is_passed_over_for_arguments_it_lacks():
    @nk.register("relu", priority=0)
    def plain(x):
        return np.maximum(x, 0)

    assert step(nk.relu, X).kernel == "plain"
    assert step(nk.relu, X, 0.1).declined["plain"] == "does not take slope"


@pytest.mark.parametrize(
    "op, settings", [("convolve", {}), (print, {}), ("conv", {"priority": "high"}), ("conv", {"declines": 1})]
)
def test_bad_registration(op, settings):
    with pytest.raises((TypeError, ValueError), match="but must be"):
        nk.register(op, **{"priority": 0} | settings)


def spoils_out(x, slope=0.0, *, out=None):
    out[...] = 99
    raise RuntimeError("no luck")


def spoils_x(x, slope=0.0, *, out=None):
    x[...] = 99


def wrong_shape(x, slope=0.0, *, out=None):
    return x[0]


@pytest.mark.parametrize("kernel", [spoils_out, spoils_x, wrong_shape])
def test_failing_kernel_warns_once_and_the_next_runs_on_intact_inputs(kernel):
    nk.register("relu", priority=0)(kernel)
    x = X.copy()
    with pytest.warns(nk.FallbackWarning, match=kernel.__name__) as caught:
        nk.relu(x, out=x)
        nk.relu(x, out=x)
    assert len(caught) == 1 and caught[0].filename == __file__
    assert_close(x, np.maximum(X, 0))


def test_failing_precondition_falls_back():
    nk.register("relu", priority=0, declines=lambda call: 1 / 0)(wrong_shape)
    with pytest.warns(nk.FallbackWarning, match="ZeroDivisionError"):
        assert_close(nk.relu(X), np.maximum(X, 0))


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_memory_errors_and_interrupts_pass_through(error):
    @nk.register("relu", priority=0)
    def stopped(x):
        raise error

    with pytest.raises(error):
        nk.relu(X)


def test_built_in_kernel_that_may_have_spoiled_a_read_out_raises():
    OPS["relu"].add(Kernel("broken", 0, lambda call: Prepared(lambda y, x: 1 / 0)))
    x = X.copy()
    with pytest.raises(RuntimeError, match="may have changed `out`"):
        nk.relu(x, out=x)
    with pytest.warns(nk.FallbackWarning):
        assert_close(nk.relu(X), np.maximum(X, 0))


def test_autotune_times_once_and_applies_beta_once():
    runs = []

    @nk.register("gemm", priority=0)
    def slow(a, b, bias=None, **settings):
        runs.append(time.sleep(0.05))
        return nk.gemm(a, b, bias, **settings)

    a, out = random((20, 20)), np.ones((20, 20), np.float32)
    with nk.options(autotune=True):
        nk.gemm(a, a, beta=1, out=out)
        timed = len(runs)
        nk.gemm(a, a, beta=1, out=out)
        assert step(nk.gemm, a, a, beta=1, out=out).kernel != "slow"
    assert 0 < timed == len(runs)
    assert_close(out, 1 + 2 * expected_of("gemm", a, a))


def test_plan_is_reused_when_out_overlaps_an_input():
    seen = []
    nk.register("relu", priority=0, declines=lambda call: seen.append(call) or "never")(wrong_shape)
    x = np.ones(20, np.float32)
    nk.relu(x[:10], out=x[::2])
    planned = len(seen)
    nk.relu(x[:10], out=x[::2])
    assert len(seen) == planned > 0


def test_plans_are_reused_and_bounded(monkeypatch):
    seen = []
    nk.register("relu", priority=0, declines=lambda call: seen.append(call) or "never")(wrong_shape)
    nk.relu(X)
    nk.relu(X + 1)
    assert len(seen) == 1
    monkeypatch.setattr(plans, "limit", 100_000 - plans._heaviest)
    for size in range(1, 100):
        nk.relu(np.ones(size))
    nk.relu(X)
    assert plans.nbytes <= 100_000 and len(seen) == 101


def test_fft_is_opt_in_and_declines_non_finite_values():
    image, w = random((90, 100)), random((21, 21))
    spoiled = image.copy()
    spoiled[40, 50] = np.inf
    assert step(nk.conv, image, w, layout="HW").kernel == "direct"
    with nk.options(include="fft"):
        assert step(nk.conv, image, w, layout="HW").kernel == "fft"
        assert step(nk.conv, image, w[:3, :3], layout="HW").kernel == "direct"
        assert "infinity" in step(nk.conv, spoiled, w, layout="HW").declined["fft"]
        assert "overflow" in step(nk.conv, image * 1e36, w, layout="HW").declined["fft"]
        assert_close(nk.conv(spoiled, w, layout="HW"), expected_of("conv", spoiled, w, layout="HW"))
        assert step(nk.conv, image, w, layout="HW").kernel == "fft"
    with nk.options(require="fft"), pytest.raises(ValueError, match="fft: needs finite values"):
        nk.conv(spoiled, w, layout="HW")


def test_default_kernels_of_the_gradients():
    assert step(nk.conv_backward, X, X, W, padding=1).kernel == "winograd"
    assert step(nk.conv_backward, X, X, W[:, :1], padding=1, groups=32).kernel == "direct"
    assert step(nk.conv_transpose, X, W, stride=3).kernel == "gemm"


def test_registered_kernels_with_several_inputs_or_results():
    @nk.register(nk.concat, priority=0)
    def backwards(arrays, axis):
        return np.concatenate(arrays[::-1], axis)

    @nk.register(nk.batch_norm_train, priority=0)
    def of_doubled(x, scale, shift, **settings):
        return nk.batch_norm_train(2 * x, scale, shift, **settings)

    assert nk.concat([[1.0], [2.0]], 0).tolist() == [2, 1]
    with nk.options(autotune=True):
        assert nk.split([1.0, 2.0], 1, 0)[1] == 2
    result = nk.batch_norm_train([[1.0], [3.0]], [1.0], [0.0])
    assert result.mean == 4 and result.running_mean is None
