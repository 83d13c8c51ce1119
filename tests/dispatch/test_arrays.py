"""What counts as an array, what the result looks like, and `out`."""

import numpy as np
import pytest
from support import FORMS, assert_close, check_every_kernel, expected_of, random
from support.op_table import CASES, TAKE_OUT

import numkern as nk

X, W = random((2, 4, 8, 8)), random((4, 4, 3, 3), seed=1)


class OnlyArray:
    def __array__(self, dtype=None, copy=None):
        return X


class OnlyDLPack:
    __dlpack__, __dlpack_device__ = staticmethod(X.__dlpack__), staticmethod(X.__dlpack_device__)


class OnGpu:
    __cuda_array_interface__ = None


@pytest.mark.parametrize("x", [X.tolist(), OnlyArray(), OnlyDLPack(), memoryview(X), np.broadcast_to(X, X.shape)])
def test_array_likes(x):
    assert_close(nk.conv(x, W), expected_of("conv", X, W))


def test_memory_mapped_input_and_out(tmp_path):
    np.save(tmp_path / "x.npy", X)
    x = np.load(tmp_path / "x.npy", mmap_mode="r")
    assert type(nk.relu(x)) is np.ndarray
    check_every_kernel("conv", x, W, padding=1, out=np.memmap(tmp_path / "y", np.float32, "w+", shape=X.shape))


def test_broadcast_inputs():
    x, w = np.broadcast_to(X[:1, :1, :, :1], X.shape), np.broadcast_to(W[:1, :, :1], W.shape)
    check_every_kernel("conv", x, w, np.broadcast_to(np.float32(2), 4), padding=1)
    for op, *rest in [("pool", 2), ("global_pool",), ("softmax",), ("tanh",), ("gemm", x)]:
        check_every_kernel(op, x, *rest)


def test_masked_arrays_are_refused():
    with pytest.raises(TypeError, match="w is a masked array"):
        nk.conv(X, np.ma.masked_array(W))
    with pytest.raises(TypeError, match="out is a MaskedArray"):
        nk.relu(X, out=np.ma.masked_array(X.copy()))


def test_mixed_devices_are_refused_by_name():
    with pytest.raises(TypeError, match="w on a GPU and x on the CPU"):
        nk.conv(X, OnGpu())


@pytest.mark.parametrize(
    "x, w, result",
    [("f2", "f2", "f2"), ("f2", "f4", "f4"), ("u1", "f4", "f4"), ("i4", "f4", "f8"), ("i1", "f2", "f2"),
     ("u1", "i8", "f8"), ("f8", "c8", "c16"), ("c8", "f4", "c8")],
)  # fmt: skip
def test_promotion(x, w, result):
    assert check_every_kernel("conv", random(X.shape, x), random(W.shape, w)).dtype == result


def test_python_numbers_take_the_arrays_precision():
    assert check_every_kernel("add", X, 0.1).dtype == check_every_kernel("gemm", X, X, 2).dtype == np.float32
    assert nk.add(1, 2) == 3 and nk.add(np.uint8([200]), 300) == 500


def test_batch_norm_keeps_a_floating_dtype_and_a_precise_mean():
    x, ones = np.float32([[30000.0], [30000.5]]), np.ones(1)
    y = nk.batch_norm(x, ones, 0 * ones, np.array([30000.0007]), 1e-6 * ones, eps=0)
    assert y.dtype == np.float32
    np.testing.assert_allclose(y, [[-0.7], [499.3]], rtol=1e-6)


def test_max_pool_is_exact_on_long_integers():
    assert nk.pool(np.array([2**62 + 1, 2**62, -(2**63)]), (2,), padding=1).tolist() == [2**62 + 1, 2**62]


def test_numpy_values_as_settings():
    y = nk.conv(X, W, stride=np.int8(2), padding=np.array([[1, 0], [2, 1]]), alpha=np.float32(2), flip=np.True_)
    assert_close(y, expected_of("conv", X, W, stride=2, padding=((1, 0), (2, 1)), alpha=2, flip=True))


def test_a_valid_call_does_not_let_an_equal_invalid_one_pass():
    nk.conv(X, W, stride=(1, 1))
    with pytest.raises(TypeError, match="stride"):
        nk.conv(X, W, stride=(1.0, 1))


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1), (3, 2, 1, 0), (2, 3, 0, 1)])
def test_result_follows_the_memory_order_of_a_dense_x(order):
    x = X.transpose(order).copy().transpose(np.argsort(order))
    for y in (nk.conv(x, W), nk.pool(x, 2), nk.relu(x), nk.softmax(x, 1), nk.add(1.0, x)):
        assert y.transpose(order).flags.c_contiguous
    assert nk.relu(x[:, :, ::2]).flags.c_contiguous


@pytest.mark.parametrize("case", [case for case in CASES if case.op in TAKE_OUT], ids=repr)
@pytest.mark.parametrize("shift", [0, 3])
def test_out_overlapping_x(case, shift):
    x, *rest = case.args("float32")
    expected = expected_of(case.op, x, *rest, **case.kwargs)
    memory = np.zeros(max(x.size, expected.size) + shift, np.float32)
    memory[: x.size] = x.ravel()
    out = memory[shift : shift + expected.size].reshape(expected.shape)
    assert getattr(nk, case.op)(memory[: x.size].reshape(x.shape), *rest, **case.kwargs, out=out) is out
    assert_close(out, expected)


def test_out_that_is_also_read():
    x, square = X.copy(), random((50, 50))
    check_every_kernel("conv", x, W, padding=1, beta=2, out=x)
    check_every_kernel("gemm", square, square.T, square[0], beta=-1, out=square)
    check_every_kernel("add", square.T, square[:1], out=square)


@pytest.mark.parametrize(
    "out, error, message",
    [
        (np.ones((2, 4, 8, 8), np.float32), ValueError, r"out has shape \(2, 4, 8, 8\).*\(2, 4, 6, 6\)"),
        (np.ones((2, 4, 6, 6)), TypeError, "out has dtype float64.*float32"),
        (np.broadcast_to(np.float32(1), (2, 4, 6, 6)), ValueError, "read-only"),
        (np.lib.stride_tricks.as_strided(np.ones(6, np.float32), (2, 4, 6, 6), (0, 0, 0, 4)), ValueError, "overlap"),
        ([1.0], TypeError, "out is a list"),
    ],
)
def test_unfit_out_is_refused_and_left_alone(out, error, message):
    with pytest.raises(error, match=message):
        nk.conv(X, W, out=out)
    assert np.all(np.equal(out, 1))


def from_fits(x):
    """A big-endian image behind its header, in a buffer that cannot be written."""
    return np.frombuffer(bytes(2880) + x.astype(">i2").tobytes(), ">i2", offset=2880).reshape(x.shape)


AS_USERS_HAVE_THEM = {
    "uint8": lambda x: x.astype(np.uint8),
    "uint16": lambda x: (x * 257).astype(np.uint16),
    "mask": lambda x: x > 127,
    "fortran": lambda x: np.asfortranarray(x, np.float32),
    "fits": from_fits,
    "unaligned": lambda x: FORMS["unaligned"](x.astype(np.float64)),
    "list": lambda x: x.tolist(),
    "tensor": lambda x: pytest.importorskip("torch").tensor(x).float().transpose(2, 3),
}


@pytest.mark.parametrize("convert", AS_USERS_HAVE_THEM.values(), ids=AS_USERS_HAVE_THEM)
def test_images_as_users_have_them(convert):
    x, two = convert(np.random.default_rng(0).integers(0, 256, X.shape)), np.uint8(2)
    calls = [
        lambda x: nk.conv(x, W, stride=two, padding=np.int64(1), groups=np.int16(1)),
        lambda x: nk.pool(x, (two, np.int32(3)), mode="sum"),
        lambda x: nk.add(x, x),
        lambda x: nk.gemm(x, x),
        lambda x: nk.lrn(x, np.int8(3)),
        lambda x: nk.linalg.svd(x, compute_uv=np.False_),
        lambda x: nk.concat(nk.split(x, two, np.intp(-1)), two),
    ]
    for call in calls:
        for f in (call,) if isinstance(x, list) else (call, nk.fuse(call)):
            assert_close(f(x), call(np.asarray(x).astype(np.float64)), 1e-5)


def test_tensors_that_numpy_cannot_view_are_refused_with_the_way_out():
    torch = pytest.importorskip("torch")
    with pytest.raises(TypeError, match=r"^w .*detach"):
        nk.conv(X, torch.nn.Conv2d(4, 4, 3).weight)
    with pytest.raises(TypeError, match=r"^x .*BFloat16"):
        nk.relu(torch.ones(3, dtype=torch.bfloat16))
    tensor = torch.zeros(X.shape)
    nk.relu(X, out=tensor.numpy())
    assert tensor.max() == X.max()


@pytest.mark.parametrize("device_type", [3, 11])
def test_pinned_memory_is_the_cpus(device_type):
    class Pinned:
        def __dlpack__(self, **options):
            return np.float32([-1, 2]).__dlpack__(**options)

        def __dlpack_device__(self):
            return device_type, 0

    assert nk.add(Pinned(), np.ones(2)).tolist() == nk.fuse(lambda x: x + 1)(Pinned()).tolist() == [0, 3]
