"""The functions of chains, map-reduce, gather, scatter-add and scan on GPU arrays."""

import numpy as np
import pytest
from support import assert_close, random
from support.gpu import DEVICE_FORMS, check_fused_on_gpu, threads_backwards, to_device, to_host, with_gradients
from support.primitives import (
    DOMAINS,
    EXACT,
    GATHERS,
    INEXACT,
    MAP_REDUCES,
    OF_INTEGERS,
    SCANS,
    arguments_of,
    check_exact,
    check_inexact,
    expected_scatter,
    integer_arguments,
    layer_norm,
    with_gradient,
)

import numkern as nk

each_float = pytest.mark.parametrize("dtype", ["float32", "float64"])


def each(functions):
    return pytest.mark.parametrize("function", functions, ids=lambda function: function.__name__)


def on_cuda(cp, f):
    """Fails if any step would run on the reference kernel."""
    fused = nk.options(exclude="reference")(nk.fuse(lambda *args: f(*args)))
    return lambda *args: to_host(cp, fused(*to_device(cp, args)))


@each(INEXACT)
@each_float
def test_rounded_functions(cp, function, dtype):
    check_inexact(function, dtype, on_cuda(cp, function), 300)


@each(EXACT)
@each_float
def test_exact_functions(cp, function, dtype):
    check_exact(function, arguments_of(function, dtype, 40), on_cuda(cp, function))


@each(OF_INTEGERS)
@pytest.mark.parametrize("dtype", ["i1", "u2", "i4", "u4", "i8", "u8"])
@pytest.mark.sampled(3)
def test_integer_functions(cp, function, dtype):
    check_exact(function, integer_arguments(function, dtype), on_cuda(cp, function))


def test_a_chain_that_mixes_dtypes(cp):
    def f(x, n):
        return np.where(n << 2 > 5, np.floor(x * 9).astype(np.int16), n) // 2 + (x * 3).astype(np.float16)

    check_exact(f, (random((33, 70)), random(70, "int16", 1)), on_cuda(cp, f))


@pytest.mark.parametrize("f", MAP_REDUCES.values(), ids=MAP_REDUCES)
@pytest.mark.parametrize("shape, axes", DOMAINS, ids=str)
@each_float
@pytest.mark.sampled(2)
def test_map_reduce(cp, f, shape, axes, dtype):
    x, y = random(shape, dtype) + 1, random(shape[-1], dtype, 1) + 2
    with nk.options(exclude=["reference", "layers"]):  # or else the softmax goes to its own op
        (step,) = check_fused_on_gpu(
            cp, lambda x, y: f(x, y, axes), x, y, tolerance=1e-4 if "32" in dtype else 1e-12
        ).steps
    assert step.op == "map_reduce"


@pytest.mark.parametrize("norm", [layer_norm, nk.layer_norm, lambda x, *affine: nk.group_norm(x, 4, *affine)])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_norms_with_their_gradients(cp, norm, dtype):
    args = random((3, 24, 24), dtype), *(random((2, 24), dtype, 1) / 2)
    with nk.options(exclude="reference"):
        check_fused_on_gpu(cp, with_gradients(norm), *args, tolerance=1e-5 if dtype == "float32" else 1e-2)


@pytest.mark.parametrize("f, shape, ids", GATHERS.values(), ids=GATHERS)
@pytest.mark.parametrize("form", ["channels_last", "reversed"])
@each_float
def test_gather_and_scatter_add_repeat_numpys_bits(cp, f, shape, ids, form, dtype):
    x = random(shape, dtype)
    dy, dx = expected_scatter(f, x, ids)
    args = [DEVICE_FORMS[form](each) for each in (x, dy, ids)]
    assert_close(on_cuda(cp, with_gradient(f))(*args), (f(x, ids), dx), None if shape[0] == 1 else 0)
    with nk.options(require="reference"):
        assert_close(to_host(cp, nk.fuse(with_gradient(f))(*to_device(cp, args))), (f(x, ids), dx))


@pytest.mark.parametrize("dtype", ["float16", "int32", "uint64"])
def test_gather_in_other_dtypes(cp, dtype):
    f, shape, ids = GATHERS["embedding"]
    check_exact(f, (~random(shape, dtype) if "int" in dtype else random(shape, dtype), ids), on_cuda(cp, f))
    with pytest.raises(IndexError, match="index 50 is out of bounds"):
        on_cuda(cp, f)(random(shape, dtype), np.array([50]))


@pytest.mark.parametrize("shape, axis", [*SCANS, ((70_000, 3), 1)], ids=str)
@each_float
def test_scan(cp, shape, axis, dtype):
    x, scan = DEVICE_FORMS["cropped"](random(shape, dtype)), on_cuda(cp, lambda x: x.cumsum(axis))
    assert_close(result := scan(x), x.cumsum(axis, "float64"))
    with threads_backwards(cp):
        np.testing.assert_array_equal(scan(x), result)


@pytest.mark.parametrize("kernel", ["cuda", "reference"])
def test_a_fold_of_a_number(cp, kernel):
    """The shift's gradient is a sum of ones."""
    step = nk.value_and_grad(lambda *args: layer_norm(*args).sum(), (1, 2))
    with nk.options(require=kernel):
        check_fused_on_gpu(cp, step, random((5, 9)), *random((2, 9), seed=1))
