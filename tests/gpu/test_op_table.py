"""Every case of the op table on GPU arrays, on every kernel that accepts it."""

import numpy as np
import pytest
from support import accepting_kernels, expected_of, random
from support.gpu import DEVICE_FORMS, check_on_gpu, on_reference, to_device
from support.hard_data import harden, infinity, nan, spike
from support.op_table import CASES, REFUSALS, TAKE_BETA, TAKE_COMPLEX, TAKE_OUT

import numkern as nk

each_case = pytest.mark.parametrize("case", CASES, ids=repr)
each_form = pytest.mark.parametrize("form", DEVICE_FORMS.values(), ids=DEVICE_FORMS)


def exact_kernels(cp, case, args):
    """TF32 shares all but its arithmetic with float32, and the other kernels have tests of their own."""
    names = accepting_kernels(case.op, *to_device(cp, args), **to_device(cp, case.kwargs))
    return [name for name in names if name not in ("tf32", "reference", "cublas", "cudnn")] or names


def on_cpu(case, args):
    """The first result."""
    result = on_reference(getattr(nk, case.op), *args, **case.kwargs)
    return result[0] if isinstance(result, tuple) else result


@each_case
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.sampled(3)
def test_floats(cp, case, dtype):
    args = case.args(dtype)
    assert check_on_gpu(cp, case.op, *args, **case.kwargs).dtype == case.dtype_for(dtype)
    is_empty = case.name in ("empty_batch", "no_channels", "only_padding") and case.op != "conv"
    (step,) = nk.explain(getattr(nk, case.op), *to_device(cp, args), **to_device(cp, case.kwargs)).steps
    assert is_empty or ("cuda" in step.tags and step.kernel != "tf32")


@each_case
@pytest.mark.sampled(3)
def test_integers(cp, case):
    args = case.args("uint8")
    result = check_on_gpu(cp, case.op, *args, kernels=exact_kernels(cp, case, args)[:1], **case.kwargs)
    assert result.dtype == on_cpu(case, args).dtype


@pytest.mark.parametrize("case", [c for c in CASES if c.op in TAKE_COMPLEX and "activation" not in c.kwargs], ids=repr)
@pytest.mark.sampled(3)
def test_complex(cp, case):
    args = case.args("complex64")
    kernels = [exact_kernels(cp, case, args)[0], "reference"]
    assert check_on_gpu(cp, case.op, *args, kernels=kernels, **case.kwargs).dtype == np.complex64


@each_case
@each_form
@pytest.mark.sampled(5)
def test_inputs_in_any_form(cp, case, form):
    args = case.args("float32", form)
    result = check_on_gpu(cp, case.op, *args, kernels=exact_kernels(cp, case, args), **case.kwargs)
    assert not result.size or result.strides == on_cpu(case, args).strides


@each_case
@pytest.mark.sampled(3)
def test_float16_with_channels_last(cp, case):
    args = case.args("float16", DEVICE_FORMS["channels_last"])
    check_on_gpu(cp, case.op, *args, kernels=exact_kernels(cp, case, args), **case.kwargs)


@pytest.mark.parametrize("case", [case for case in CASES if case.op in TAKE_OUT], ids=repr)
@pytest.mark.parametrize("form", ["channels_last", "reversed", "cropped"])
@pytest.mark.sampled(5)
def test_out_in_any_form(cp, case, form):
    args = case.args("float32")
    shape, beta = expected_of(case.op, *args, **case.kwargs).shape, {"beta": -0.5} if case.op in TAKE_BETA else {}
    old = random(shape, seed=9) if beta else np.full(shape, np.nan, np.float32)
    kernels = exact_kernels(cp, case, args)
    out = check_on_gpu(cp, case.op, *args, kernels=kernels, **case.kwargs, **beta, out=DEVICE_FORMS[form](old))
    if form == "cropped" and out.size:
        canvas = cp.ndarray([n + 2 for n in shape], out.dtype, out.data + -sum(out.strides), out.strides).get()
        assert np.isnan(canvas).sum() == canvas.size - out.size


@each_case
@pytest.mark.parametrize("change", [nan, infinity, spike])
@pytest.mark.sampled(5)
def test_hard_data(cp, case, change):
    """A value that is not finite reaches its outputs and no others."""
    args = harden(change, case.op, case.args("float32"))
    check_on_gpu(cp, case.op, *args, kernels=exact_kernels(cp, case, args), **case.kwargs)


NUMERIC_REFUSALS = [each for each in REFUSALS if each[0].name not in ("text", "ragged")]


@pytest.mark.parametrize("case, error, message", NUMERIC_REFUSALS, ids=[repr(case) for case, _, _ in NUMERIC_REFUSALS])
def test_refusals(cp, case, error, message):
    with pytest.raises(error, match=message):
        getattr(nk, case.op)(*to_device(cp, case.args("float32")), **to_device(cp, case.kwargs))
