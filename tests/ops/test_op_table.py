"""Every case of the op table, on every kernel that accepts it."""

import numpy as np
import pytest
from support import FORMS, WEIGHT_FORMS, check_every_kernel, expected_of, linalg_cases, random
from support.hard_data import HARD_DATA, harden
from support.op_table import CASES, REFUSALS, TAKE_BETA, TAKE_COMPLEX, TAKE_OUT

import numkern as nk
from numkern.dispatch.registry import OPS

each_case = pytest.mark.parametrize("case", CASES, ids=repr)
each_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
each_float = pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
each_change = pytest.mark.parametrize("change", HARD_DATA)


def test_every_op_has_cases():
    assert {case.op for case in CASES} | set(linalg_cases.OPS) == set(OPS)


@each_case
@each_float
def test_floats(case, dtype):
    assert check_every_kernel(case.op, *case.args(dtype), **case.kwargs).dtype == case.dtype_for(dtype)
    is_empty = case.name in ("empty_batch", "no_channels", "only_padding") and case.op != "conv"
    assert nk.explain(getattr(nk, case.op), *case.args(dtype), **case.kwargs).steps[0].kernel != "reference" or is_empty


@each_case
@pytest.mark.parametrize("dtype", ["bool", "uint8", ">i4"])
@pytest.mark.sampled(3)
def test_integers(case, dtype):
    assert check_every_kernel(case.op, *case.args(dtype), **case.kwargs).dtype == case.dtype_for(dtype)


@pytest.mark.parametrize("case", [c for c in CASES if c.op in TAKE_COMPLEX and "activation" not in c.kwargs], ids=repr)
@pytest.mark.parametrize("dtype", ["complex64", ">c16"])
@pytest.mark.sampled(3)
def test_complex(case, dtype):
    assert check_every_kernel(case.op, *case.args(dtype), **case.kwargs).dtype == np.dtype(dtype).newbyteorder("=")


@each_case
@each_form
@pytest.mark.sampled(6)
def test_inputs_in_any_form(case, form):
    result = check_every_kernel(case.op, *case.args("float32", form), **case.kwargs)
    assert type(result) is np.ndarray and result.dtype == case.dtype_for("float32") and result.flags.owndata


@pytest.mark.parametrize("case", [case for case in CASES if case.op in TAKE_OUT], ids=repr)
@each_form
@pytest.mark.sampled(6)
def test_out_in_any_form(case, form):
    args = case.args("float32")
    shape = expected_of(case.op, *args, **case.kwargs).shape
    out = form(np.full(shape, np.nan, np.float32))
    around = None if out.base is None else out.base.copy()
    check_every_kernel(case.op, *args, **case.kwargs, out=out)
    if around is not None:
        out[...] = np.nan
        assert out.base.tobytes() == around.tobytes()
    if case.op in TAKE_BETA:
        check_every_kernel(case.op, *args, **case.kwargs, beta=-0.5, out=form(random(shape, seed=9)))


@each_case
@pytest.mark.parametrize("threads", [1, 5])
@pytest.mark.sampled(2)
def test_results_repeat_on_any_number_of_threads(case, threads):
    function, args = getattr(nk, case.op), case.args("float32")
    with nk.options(threads=threads):
        check_every_kernel(case.op, *args, **case.kwargs)
        np.testing.assert_equal(function(*args, **case.kwargs), function(*args, **case.kwargs))


@each_case
@each_change
@each_float
@pytest.mark.sampled(6)
def test_hard_data(case, change, dtype):
    """A value that is not finite reaches its outputs and no others."""
    check_every_kernel(case.op, *harden(change, case.op, case.args(dtype)), **case.kwargs)


@pytest.mark.parametrize(
    "case", [c for c in CASES if c.op.startswith("conv") and "3x3" in c.name and "groups" in c.kwargs], ids=repr
)
@each_change
@each_float
@pytest.mark.parametrize("form", WEIGHT_FORMS.values(), ids=WEIGHT_FORMS)
@pytest.mark.sampled(3)
def test_hard_data_in_groups_with_weights_in_any_order(case, change, dtype, form):
    args = harden(change, case.op, case.args(dtype))
    if case.op == "conv_grad_weight":
        check_every_kernel(case.op, *args, **case.kwargs, beta=1, out=form(random(args[2], dtype)))
    else:
        args[1 + (case.op == "conv_backward")] = form(args[1 + (case.op == "conv_backward")])
        check_every_kernel(case.op, *args, **case.kwargs)


@pytest.mark.parametrize("case, error, message", REFUSALS, ids=[repr(case) for case, _, _ in REFUSALS])
def test_refusals(case, error, message):
    with pytest.raises(error, match=message):
        getattr(nk, case.op)(*case.args("float32"), **case.kwargs)
