"""Comparison with PyTorch's gradients."""

import numpy as np
import pytest

import numkern as nk
from numkern.fusion.tracing.trees import flatten, unflatten
from support import TOLERANCES, assert_close, random


def _tensor(array):
    torch, kind = pytest.importorskip("torch"), array.dtype.kind
    return torch.tensor(array.astype({"f": "f8", "c": "c16"}.get(kind, array.dtype), "C"), requires_grad=kind in "fc")


def check_against_pytorch(ours, theirs, *arrays, kernel="simd", looseness=1, least=0):
    """The values and all gradients. With `kernel="composite"` the tuned kernels of composites are left out."""
    tensors = list(map(_tensor, arrays))
    expected = theirs(*tensors)
    expected = list(expected) if isinstance(expected, tuple | list) else [expected]
    with nk.options(require=[kernel] * (kernel != "simd")):
        result, pullback = nk.vjp(ours, *arrays)
        results, tree = flatten(result)
        cotangents = [random(y.shape, y.dtype, 90 + i) for i, y in enumerate(results)]
        gradients = pullback(unflatten(tree, cotangents))
    sum((y * _tensor(dy).detach().conj()).sum().real for y, dy in zip(expected, cotangents, strict=True)).backward()
    pairs = [*zip(results, expected, strict=True), *zip(gradients, (each.grad for each in tensors), strict=True)]
    for i, (mine, wanted) in enumerate(pairs):
        if wanted is None:
            assert mine is None or not mine.any()
            continue
        try:
            tolerance = looseness * TOLERANCES[mine.real.dtype.itemsize] if mine.real.dtype != np.float16 else 4e-3
            assert_close(mine, wanted.detach().resolve_conj().numpy(), tolerance, least)
        except AssertionError as error:
            error.add_note(f"number {i} of the results and gradients")
            raise
