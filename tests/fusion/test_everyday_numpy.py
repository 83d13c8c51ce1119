"""NumPy's functions in a trace give NumPy's values and dtypes, and true gradients."""

import numpy as np
import pytest
from support import FORMS, check_fused, check_gradients, ops_of, random
from support.numpy_cases import EVERYDAY, FOR_FLOATS, IDS

import numkern as nk

each_function = pytest.mark.parametrize("name", EVERYDAY)


def arguments(dtype):
    return random((4, 5, 6), dtype), random((5, 6), dtype, 1), IDS


@each_function
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int32", "uint8"])
@pytest.mark.sampled(2)
def test_values(name, dtype):
    if name in FOR_FLOATS and not dtype.startswith("float"):
        pytest.skip("it is for floats")
    check_fused(EVERYDAY[name], *arguments(dtype), tolerance=1e-2 if dtype == "float16" else None)


@each_function
@pytest.mark.parametrize("form", ["fortran", "reversed", "swapped"])
@pytest.mark.sampled(3)
def test_frozen_on_any_form(name, form):
    check_fused(EVERYDAY[name], *map(FORMS[form], arguments("float64")), freeze=True)


@each_function
def test_gradients(name):
    check_gradients(EVERYDAY[name], *arguments("float64"))


@pytest.mark.parametrize(
    "f", [lambda x, i: x[i], lambda x, i: x[0, i, -i], lambda x, i: np.take_along_axis(x[0, 0], i)]
)
def test_an_index_out_of_range_raises(f):
    with pytest.raises(IndexError, match="out of bounds"):
        nk.fuse(f)(random((4, 5, 6)), np.array([0, 6]))


def test_prod_has_a_gradient_beside_zeros():
    x = np.array([[2.0, 0, 3], [0, 0, 5], [1, 2, 3]])
    assert nk.value_and_grad(lambda x: x.prod(1).sum())(x)[1].tolist() == [[0, 6, 0], [0, 0, 0], [6, 3, 2]]


def test_the_gradients_of_rows_go_into_one_array():
    steps = nk.explain(nk.value_and_grad(lambda x: sum(np.sin(row).sum() for row in x)), random((50, 9))).steps
    assert [step.op for step in steps].count("slice_grad") == 1 and "reference" not in {step.kernel for step in steps}


@pytest.mark.parametrize("mode", ["constant", "reflect"])
def test_padding_and_its_gradient_have_tuned_kernels(mode):
    steps = nk.explain(nk.value_and_grad(lambda x: np.sin(np.pad(x, 2, mode)).sum()), random((50, 9))).steps
    assert "reference" not in {step.kernel for step in steps}


def test_stop_gradient():
    def straight_through(x):
        return (x + nk.stop_gradient({"a": np.round(x) - x})["a"]).sum() + (nk.stop_gradient(x) * x).sum()

    x = np.array([0.25, 1.75])
    value, gradient = nk.value_and_grad(straight_through)(x)
    assert value == straight_through(x) == 5.125 and gradient.tolist() == [1.25, 2.75]


@pytest.mark.parametrize(
    "wrap", [lambda f: f, nk.fuse, nk.fuse(freeze=True), nk.value_and_grad, lambda f: lambda *a: nk.vjp(f, *a)]
)
def test_debug_print_shows_each_calls_values_in_order(wrap, capsys):
    def f(x, step):
        nk.debug_print("{} {:03d}: {:.1f}", "step", step, (x * 2).sum())
        nk.debug_print("again")
        nk.debug_print("again")
        nk.debug_print("{}", x)
        return x.sum()

    wrapped = wrap(f)
    for step in range(4):
        wrapped(np.full(2, step + 0.5), step)
        assert capsys.readouterr().out == f"step {step:03d}: {4 * step + 2}.0\nagain\nagain\n[{step}.5 {step}.5]\n"


def test_explain_prints_nothing(capsys):
    assert "debug_print" in ops_of(nk.explain(nk.fuse(lambda x: nk.debug_print("{}", x)), np.ones(2)))
    assert not capsys.readouterr().out


@pytest.mark.parametrize("mode", ["reflect", "symmetric", "wrap"])
@pytest.mark.parametrize("shape", [(3, 4), (1, 2)])
def test_padding_of_many_periods(mode, shape):
    check_fused(lambda x: np.pad(x, ((50, 7), (1, 101)), mode), random(shape))


VIEWS = {
    "traced_row": lambda y: y[y[:, 0].argmax()],
    "einsum_diagonal": lambda y: np.einsum("ii->i", y),
    "einsum_transpose": lambda y: np.einsum("ij->ji", y),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("written", [0, 1])
def test_a_write_across_a_view_that_cannot_be_followed_is_never_lost(view, written):
    def f(x):
        pair = (y := x * 1), view(y)
        pair[written][...] += 100
        return pair[1 - written]

    with pytest.raises(TypeError, match=r"shares memory with one that was changed at .*test_everyday_numpy.py"):
        nk.fuse(f)(random((3, 3)))


def test_stop_gradient_copies():
    x = np.ones(3)
    assert not np.shares_memory(nk.stop_gradient(x), x)
