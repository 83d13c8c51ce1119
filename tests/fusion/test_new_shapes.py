"""A plain call or a fused function at a new shape gives the very result that it would give as the first."""

import numpy as np
import pytest
from support import check_fused, random
from support.changing import CALLS, FUNCTIONS, assert_same_bits, pairs_of_sizes
from support.numpy_cases import EVERYDAY, IDS

import numkern as nk
from numkern.dispatch import call, planning, stamped, templates
from numkern.dispatch.byte_cache import ByteCache, Recent
from numkern.fusion.running import cache
from numkern.kernels.core.specs import Spec


@pytest.fixture
def no_plans(monkeypatch):
    def forget():
        monkeypatch.setattr(call, "plans", ByteCache(1 << 24))
        monkeypatch.setattr(call, "_stamped", Recent(1 << 24))

    monkeypatch.setattr(call, "_templates", ByteCache(1 << 24))
    forget()
    return forget


def plain_plan(op, looks, settings, options, device):
    return planning.new_plan(op, [look and Spec(*look) for look in looks], settings, options, device)


@pytest.mark.parametrize("name", CALLS)
def test_a_stamped_plan_gives_the_bits_of_a_plain_one(name, no_plans, monkeypatch):
    function, arguments_for = CALLS[name]
    calls = [arguments_for(*sizes) for sizes in pairs_of_sizes(24, most=64 if "conv" in name else 200)]
    with monkeypatch.context() as patch:
        patch.setattr(call, "_plan_for", plain_plan)
        expected = [function(*arguments) for arguments in calls]
    no_plans()
    for arguments, result in zip(calls, expected, strict=True):
        assert_same_bits(function(*arguments), result)
    assert call._stamped._entries


@pytest.mark.parametrize("name", ["gaussian", "laplace", "conv, 1x1", "planar", "linear"])
def test_new_shapes_are_not_planned_again(name, no_plans, monkeypatch):
    function, arguments_for = CALLS[name]
    planned = []
    for module in (call, stamped):
        monkeypatch.setattr(module, "new_plan", lambda *args: planned.append(1) or planning.new_plan(*args))
    for size in range(20, 80):
        function(*arguments_for(3 * (size // 3) + 1, 101 - size))
    assert len(planned) < 10


def test_a_stamped_call_refuses_what_a_plain_one_does(no_plans):
    for size in range(4, 10):
        nk.gemm(random((size, size + 1)), random((size + 1, 3)))
        nk.take(random((size, 2)), np.arange(size))
    with pytest.raises(ValueError, match="b needs 21 rows"):
        nk.gemm(random((20, 21)), random((22, 3)))
    with pytest.raises(IndexError, match="index 20 is out of bounds for an axis of size 20"):
        nk.take(random((20, 2)), np.arange(1, 21))
    assert nk.explain(nk.gemm, random((9, 10)), random((10, 3))).steps[0].op == "gemm"


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_gives_the_bits_of_a_fresh_one(name, freeze):
    function, arguments_for = FUNCTIONS[name]
    fused = nk.fuse(function, freeze=freeze)
    for sizes in pairs_of_sizes(14, seed=1, most=49):
        arguments = arguments_for(*sizes)
        assert_same_bits(fused(*arguments), nk.fuse(function, freeze=freeze)(*arguments))


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_sees_ints_and_is_not_rewritten_again(name, freeze, monkeypatch):
    function, arguments_for = FUNCTIONS[name]
    rewritten, outlined = [], cache.outlined
    monkeypatch.setattr(cache, "outlined", lambda *args: rewritten.append(1) or outlined(*args))

    def watched(*arrays):
        assert all(type(size) is int for array in arrays for size in array.shape)
        return function(*arrays)

    fused = nk.fuse(watched, freeze=freeze)
    for step in range(16):
        arguments = arguments_for(41 + step, 61 + 4 * step)
        fused(*arguments)
    assert len(rewritten) <= 5
    assert nk.explain(fused, *arguments).templates[0].symbolic


@pytest.mark.parametrize("name", EVERYDAY)
def test_a_template_is_right_even_if_every_size_is_a_symbol(name, monkeypatch):
    def sizes(history, symbols, numbers, names=()):
        return [templates.symbol(symbols, position, number) for position, number in enumerate(numbers)]

    monkeypatch.setattr(cache, "FIRST_TEMPLATE", 0)
    monkeypatch.setattr(templates.History, "sizes", sizes)
    check_fused(EVERYDAY[name], random((4, 5, 6), "float64"), random((5, 6), "float64", 1), IDS, freeze=True)


def test_a_users_op_sees_ints_at_every_shape():
    def result_like(x):
        assert all(type(size) is int for size in x.shape)
        return x * 2

    double = nk.define_op("double_at_any_size", result_like)
    fused = nk.fuse(lambda x: double(x) + 1)
    for size in range(2, 9):
        assert_same_bits(fused(np.ones(size)), np.full(size, 3.0))
