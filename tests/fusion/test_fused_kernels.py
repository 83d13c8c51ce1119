"""The op table inside fused functions, with every epilogue on every kernel, and the kernel of pointwise chains."""

import numpy as np
import pytest
from support import FORMS, accepting_kernels, assert_close, check_fused, expected_of, fired, only, ops_of, random
from support.fused_cases import EPILOGUES, PRODUCTS, UFUNCS, check_at_every_magnitude
from support.op_table import ACTIVATIONS, CASES, REFUSALS, TAKE_COMPLEX

import numkern as nk
from numkern.kernels.conv.cpu.winograd import blocking as winograd_blocking
from numkern.kernels.conv.cpu.winograd.weights import PACKED, RAW

WINOGRAD = [c for c in PRODUCTS if "winograd" in accepting_kernels(c.op, *c.args("float32"), **c.kwargs)]


def function_of(case, dtype, form=lambda array: array):
    """The case as a function of its first argument."""
    first, *rest = case.args(dtype, form)
    return lambda x: getattr(nk, case.op)(x, *rest, **case.kwargs), first


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
@pytest.mark.parametrize("case", CASES, ids=repr)
def test_every_op(case, dtype):
    check_fused(*function_of(case, dtype), freeze=dtype == "float32")


@pytest.mark.parametrize("case, error, message", REFUSALS, ids=[repr(each[0]) for each in REFUSALS])
def test_refusals_are_the_same(case, error, message):
    with pytest.raises(error, match=f"{message}|must hold numbers"):  # fuse sees its arguments before the op does
        nk.fuse(getattr(nk, case.op))(*case.args("float32"), **case.kwargs)


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("form", ["c_order", "channels_last"])
@pytest.mark.parametrize("case", PRODUCTS, ids=repr)
@pytest.mark.sampled(3)
def test_epilogues_on_every_kernel(case, form, freeze):
    product, x = function_of(case, "float32", FORMS[form])
    residual = FORMS[form](random(product(x).shape, seed=9))
    for kernel in accepting_kernels(case.op, *case.args("float32", FORMS[form]), **case.kwargs):
        for epilogue in EPILOGUES.values():
            with only(case.op, kernel):
                check_fused(lambda x, r, then=epilogue: then(product(x), r), x, residual, freeze=freeze, tolerance=2e-5)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("case", [case for case in PRODUCTS if case.op in ("conv", "conv_transpose")], ids=repr)
def test_batch_norm_in_the_epilogue(case, freeze, dtype):
    (product, x), layout = function_of(case, dtype), case.kwargs.get("layout")
    if "C" not in (layout or "C"):
        pytest.skip("batch norm needs channels")
    y = product(x)
    norm = [abs(random(y.shape[layout.index("C") if layout else 1], dtype, seed)) + 0.5 for seed in range(4)]

    def block(x, residual):
        return nk.relu(nk.batch_norm(product(x), *norm, layout=layout) + residual)

    for kernel in accepting_kernels(case.op, *case.args(dtype), **case.kwargs):
        with only(case.op, kernel):
            check_fused(block, x, y, freeze=freeze, tolerance=2e-5 if dtype == "float32" else 4e-3)


@pytest.mark.parametrize(
    "case", [c for c in PRODUCTS if c.op in TAKE_COMPLEX and "activation" not in c.kwargs], ids=repr
)
def test_complex_epilogues(case):
    product, x = function_of(case, "complex128")
    residual = random(product(x).shape, "complex128", 9)
    check_fused(lambda x, r: (2 - 1j) * product(x) + 0.5j * r, x, residual, freeze=True)


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("batch, channels, side", [(1, 200, 4), (1, 300, 7), (3, 272, 7), (2, 136, 14), (2, 40, 30)])
def test_winograd_with_large_weights_in_float32(batch, channels, side, freeze):
    x, w = random((batch, channels, side, side)), random((channels + 9, channels, 3, 3), seed=1)
    with only("conv", "winograd"):
        f = nk.fuse(lambda x: nk.relu(nk.conv(x, w, padding=1)), freeze=freeze)
        assert_close(f(x), expected_of("conv", x, w, padding=1, activation="relu"))
        x[0, 0, 0, 0] = np.inf  # the guard needs the weights in their plain form too
        assert_close(f(x)[..., 2:, 2:], expected_of("conv", x, w, padding=1, activation="relu")[..., 2:, 2:])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("case", WINOGRAD, ids=repr)
def test_winograd_for_few_tiles(case, dtype, monkeypatch):
    """Only large weights come this way by themselves."""

    def storage(conv, tilings, _):
        return PACKED if conv.frozen and winograd_blocking.may_stay_packed(tilings) else RAW

    monkeypatch.setattr(winograd_blocking, "_storage", storage)
    with only(case.op, "winograd"):
        check_fused(*function_of(case, dtype), freeze=True)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_training_batch_norm_with_residual_and_relu_in_float32(layout, form):
    def block(x, residual, scale, shift):
        y, *statistics = nk.batch_norm_train(x, scale, shift, shift, abs(scale), layout=layout)
        return nk.relu(residual + y), statistics

    x, residual = (form(random((3, 19, 23, 19), seed=seed)) for seed in range(2))
    assert "batch_norm_relu" in fired(check_fused(block, x, residual, random(19), random(19, seed=1)))


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_chains_on_any_memory(form, dtype):
    def f(x, y, row, column):
        return np.where(x > column, x * y + row, nk.sigmoid(y) / (1 + abs(x)))

    x, y = (form(random((3, 70, 131), dtype, seed)) for seed in range(2))
    (step,) = check_fused(f, x, y, form(random(131, dtype)), random((70, 1), dtype)).steps
    assert step.kernel == "simd"


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("function", UFUNCS, ids=lambda function: function.__name__)
def test_accuracy_of_ufuncs_at_every_magnitude(function, dtype):
    check_at_every_magnitude(function, dtype, nk.fuse(lambda *args: function(*args)))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_in_chains(name):
    x = np.array([*np.linspace(-30, 30, 999), np.nan], np.float32)
    assert len(ops_of(check_fused(lambda x: getattr(nk, name)(x * 2) - 1, x))) == 1


def test_integers_stay_exact_in_chains():
    x = np.array([2**62 + 1, -7, 2**24 + 1])
    check_fused(lambda x: ((x + 1) // 2, x.astype(np.uint8) * 3, x > 2**62, x.sum()), x)
