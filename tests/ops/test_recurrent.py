"""LSTM, GRU and the 2-D LSTM: their gradients, skipped steps, and what they keep in memory."""

import re
import tracemalloc

import numpy as np
import pytest
from support import (
    FORMS,
    ROOT,
    arrays_in,
    assert_close,
    check_every_kernel,
    check_fused,
    check_gradients,
    fired,
    ops_of,
    oracles,
    random,
)
from support.recurrent_cases import GATES, arrays, grid, layer, sequence

import numkern as nk
from numkern.fusion.tracing.trees import mapped

each_cell = pytest.mark.parametrize("cell", GATES)
LENGTHS, MASK = np.array([5, 0, 2, 4]), random((5, 4), seed=3) > -0.3
STEPS = {"whole": {}, "lengths": {"lengths": LENGTHS}, "mask": {"mask": MASK}, "float_mask": {"mask": MASK * 2.0}}


@pytest.fixture(params=["simd", "stepwise", "reference"])
def kernel(request):
    others = {"simd": "stepwise", "reference": ["simd", "stepwise"]}
    with nk.options(exclude=others[request.param]) if request.param in others else nk.options(require="stepwise"):
        yield request.param


def pulled_back(f, given):
    result, pullback = nk.vjp(f, given)
    cotangent = mapped(lambda y: random(y.shape, y.dtype, y.size), result)
    return result, pullback(cotangent)[0], cotangent


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_packed_batches_match_pytorch(cell, seed):
    torch = pytest.importorskip("torch")
    rng, directions, dtype = np.random.default_rng(seed), 1 + seed % 2, "f4" if seed % 3 else "f8"
    steps, batch, features, units = (int(rng.integers(1, most)) for most in (20, 70, 30, 90))
    given, lengths = (
        sequence(cell, steps, batch, features, units, (directions,), dtype),
        rng.integers(1, steps + 1, batch),
    )
    with nk.options(threads=1 + seed % 5):
        result, gradients, cotangent = pulled_back(layer(cell, lengths=lengths), given)

    tensors = {name: torch.tensor(array, dtype=torch.float64, requires_grad=True) for name, array in given.items()}
    biases = [tensors["b"], 0 * tensors["b"]] if cell == "lstm" else [tensors["b_ih"], tensors["b_hh"]]
    named = zip(
        ["weight_ih", "weight_hh", "bias_ih", "bias_hh"], [tensors["w_ih"], tensors["w_hh"], *biases], strict=True
    )
    weights = {f"{name}_l0{'_reverse' * d}": stack[d] for name, stack in named for d in range(directions)}
    module = getattr(torch.nn, cell.upper())(features, units, bidirectional=directions == 2, dtype=torch.float64)
    packed = torch.nn.utils.rnn.pack_padded_sequence(tensors["x"], lengths, enforce_sorted=False)
    initial = (tensors["h0"], tensors["c0"]) if cell == "lstm" else tensors["h0"]
    y, last = torch.func.functional_call(module, weights, (packed, initial))
    expected = [torch.nn.utils.rnn.pad_packed_sequence(y, total_length=steps)[0], *(last if cell == "lstm" else [last])]
    torch.autograd.backward(expected, [torch.tensor(each, dtype=torch.float64) for each in cotangent])
    assert_close(result, tuple(each.detach().numpy() for each in expected))
    assert_close(tuple(gradients.values()), tuple(each.grad.numpy() for each in tensors.values()))


@each_cell
@pytest.mark.parametrize("steps", STEPS.values(), ids=STEPS)
@pytest.mark.parametrize(
    "features, stack, reverse", [(3, (), False), (0, (), True), (3, (2,), False), (0, (2,), False)]
)
def test_sequence_gradients(kernel, cell, steps, features, stack, reverse):
    given = sequence(cell, 5, 4, features, 11, stack)
    check_gradients(layer(cell, reverse=reverse, **steps), given)
    assert_close(layer(cell, reverse=reverse, **steps)(given), layer(cell, oracles, reverse=reverse, **steps)(given))


@each_cell
def test_both_directions_may_share_one_projection(cell):
    given = sequence(cell, 4, 2, 0, 3, (2,))
    half = given["x"][..., : 3 * GATES[cell]]
    assert_close(layer(cell)(given | {"x": half}), tuple(layer(cell)(given | {"x": np.tile(half, 2)})))
    check_gradients(layer(cell), given | {"x": half})


@pytest.mark.parametrize("position", range(3))
def test_gradients_through_one_result_alone(position):
    check_gradients(lambda given: layer("lstm", lengths=LENGTHS)(given)[position], sequence("lstm", 5, 4, 3, 2, (2,)))


@pytest.mark.parametrize("results", [slice(None), slice(1), slice(1, 2)])
def test_cell_gradients(kernel, results):
    given = arrays("f8", x=(5, 3), h=(5, 7), c=(5, 7), w_ih=(28, 3), w_hh=(28, 7), b=(28,))
    check_gradients(lambda given: tuple(nk.lstm_cell(**given))[results], given)


@pytest.mark.parametrize("directions", [1, 2, 4])
@pytest.mark.parametrize("shape", [(3, 5), (5, 2), (1, 4), (4, 1)], ids=str)
@pytest.mark.parametrize("ragged", [False, True])
def test_grid_gradients(kernel, directions, shape, ragged):
    sizes = np.minimum([(9, 9), (2, 3), (0, 2), (3, 1)], shape) if ragged else None
    check_gradients(lambda given: nk.mdlstm(**given, sizes=sizes), grid(*shape, 4, 3, 9, directions))


@pytest.mark.parametrize("seed", range(12))
def test_grids_of_random_sizes(seed):
    rng = np.random.default_rng(seed)
    height, width, batch, features, units = (int(rng.integers(1, most)) for most in (14, 14, 12, 9, 40))
    given = grid(height, width, batch, features, units, (1, 2, 4)[seed % 3], "f4")
    sizes = rng.integers(0, (height + 1, width + 1), (batch, 2)) if seed % 2 else None
    with nk.options(threads=1 + seed % 5):
        check_every_kernel("mdlstm", *given.values(), sizes=sizes)


@each_cell
@pytest.mark.parametrize("steps", ["lengths", "mask"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_skipped_steps_reach_no_result_and_no_gradient(kernel, cell, steps, bad):
    given, f = sequence(cell, 5, 4, 3, 19, (2,), "f4"), layer(cell, **STEPS[steps])
    skipped = ~MASK if steps == "mask" else np.arange(5)[:, None] >= LENGTHS
    result, gradients, cotangent = pulled_back(f, given)
    given["x"][skipped] = cotangent.y[skipped] = bad
    spoiled, pullback = nk.vjp(f, given)
    np.testing.assert_equal((spoiled, pullback(cotangent)[0], f(given)), (result, gradients, result))
    assert not result.y[skipped].any() and not gradients["x"][skipped].any()


def test_pixels_outside_an_image_reach_no_result_and_no_gradient(kernel):
    given = grid(4, 5, 2, 3, 6, 4, "f4")

    def f(given):
        return nk.mdlstm(**given, sizes=[[4, 2], [3, 5]])

    y, gradients, dy = pulled_back(f, given)
    given["x"][:, 2:, 0] = given["x"][3:, :, 1] = dy[:, :, 2:, 0] = dy[:, 3:, :, 1] = np.nan
    spoiled, pullback = nk.vjp(f, given)
    np.testing.assert_equal((spoiled, pullback(dy)[0]), (y, gradients))
    assert not y[np.isnan(dy)].any() and not gradients["x"][np.isnan(given["x"])].any()


@pytest.mark.parametrize("cell", [*GATES, "mdlstm"])
@pytest.mark.parametrize("dtype, scale", [("f2", 1e4), ("f4", 1e3), ("f4", 1e30), ("f8", 1e200)])
def test_saturated_gates_give_no_nan(kernel, cell, dtype, scale):
    is_grid = cell == "mdlstm"
    given = grid(3, 4, 2, 3, 5, 4, dtype) if is_grid else sequence(cell, 6, 3, 3, 5, (2,), dtype)
    given["x"] *= scale
    result, gradients, _ = pulled_back((lambda given: nk.mdlstm(**given)) if is_grid else layer(cell), given)
    assert all(np.isfinite(each).all() and each.dtype == dtype for each in arrays_in((result, gradients)))


@each_cell
@pytest.mark.parametrize("shape", [(0, 2, 3, 4), (3, 0, 3, 4), (3, 2, 3, 0)], ids=str)
def test_empty_sequences(kernel, cell, shape):
    given = sequence(cell, *shape, (2,))
    result, gradients, cotangent = pulled_back(layer(cell, lengths=[0] * shape[1]), given)
    assert result.y.shape == (*shape[:2], 2 * shape[3])
    np.testing.assert_equal((result.h, gradients.pop("h0")), (given["h0"], cotangent.h))
    assert not any(gradients[name].any() for name in gradients if name != "c0")


@pytest.mark.parametrize("shape", [(0, 3, 2, 2, 3), (3, 0, 2, 2, 3), (3, 2, 0, 2, 3), (3, 2, 2, 0, 3), (3, 2, 2, 2, 0)])
def test_empty_grids(shape):
    check_every_kernel("mdlstm", *grid(*shape, 2).values())
    check_gradients(lambda given: nk.mdlstm(**given), grid(*shape, 2))


@each_cell
@pytest.mark.parametrize("features", [0, 7])
def test_long_sequences_go_in_stretches(cell, features):
    given, f = sequence(cell, 403, 45, features, 70, (2,), "f4"), layer(cell, lengths=np.arange(45) * 9)
    result, gradients, _ = pulled_back(f, given)
    with nk.options(require="stepwise"):
        expected = pulled_back(f, given)
    assert_close((*f(given), *result, *gradients.values()), (*expected[0], *expected[0], *expected[1].values()))


@each_cell
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_gradients_of_arrays_in_any_form(cell, form):
    given, f = sequence(cell, 5, 4, 3, 19, (2,), "f4"), layer(cell, mask=form(MASK))
    _, expected, cotangent = pulled_back(f, given)
    gradients = nk.vjp(f, mapped(form, given))[1](mapped(form, cotangent))[0]
    assert_close(tuple(gradients.values()), tuple(expected.values()))


@each_cell
def test_a_pullback_can_be_called_twice(kernel, cell):
    result, pullback = nk.vjp(layer(cell), sequence(cell, 5, 4, 3, 6, (2,)))
    first = pullback(result)
    pullback(mapped(np.ones_like, result))
    np.testing.assert_equal(pullback(result), first)


@pytest.mark.parametrize("cell", [*GATES, "mdlstm"])
def test_the_backward_pass_overwrites_the_gates(kernel, cell):
    given = grid(3, 4, 2, 3, 5, 4) if cell == "mdlstm" else sequence(cell, 5, 4, 3, 6, (2,))
    f = (lambda given: nk.mdlstm(**given)) if cell == "mdlstm" else (lambda given: layer(cell, mask=MASK)(given).y)
    step = nk.value_and_grad(lambda given: (f(given) ** 2).sum())
    program = step._prepared(((given,), {}))[0]
    ((back, plan),) = [
        (s, plan)
        for s, plan in zip(program._steps, program._plans, strict=True)
        if s.name.endswith(("m_grad", "u_grad"))
    ]
    assert back.in_place and plan.kernels[0].name == kernel
    y, pullback = nk.vjp(f, given)
    assert_close(tuple(step(given)[1].values()), tuple(pullback(2 * y)[0].values()))


def test_a_call_without_gradients_saves_nothing():
    given = sequence("lstm", 4000, 16, 4, 64, (2,), "f4")
    scaled = nk.value_and_grad(lambda scale, given: (scale * layer("lstm")(given).h).sum())
    assert "unread_gates" in fired(nk.explain(scaled, np.float32(2), given))
    for f in (layer("lstm"), nk.fuse(layer("lstm")), lambda given: scaled(np.float32(2), given)):
        f(given)
        tracemalloc.start()
        f(given)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 1.4 * 4000 * 16 * 128 * 4  # little more than y; the gates alone are four times as much


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_the_manual_loads_pytorch_layers(kind):
    torch, manual = pytest.importorskip("torch"), {"np": np, "nk": nk}
    exec(
        re.search(r"def from_pytorch.*?(?=```)", (ROOT / "docs/recurrent.md").read_text("utf-8"), re.DOTALL)[0], manual
    )
    module, x = getattr(torch.nn, kind)(3, 5, num_layers=2, bidirectional=True), random((6, 2, 3), "f4")
    assert_close(manual["run_like"](module, x), module(torch.from_numpy(x))[0].detach().numpy())


@each_cell
def test_batch_first_data_stays_batch_first(cell):
    given = sequence(cell, 5, 4, 3, 6, (2,))
    y = layer(cell)(given | {"x": given["x"].swapaxes(0, 1).copy().swapaxes(0, 1)}).y
    assert y.swapaxes(0, 1).flags.c_contiguous
    assert_close(y, layer(cell)(given).y)


def test_stacked_layers_fuse():
    def network(x, first, second, lengths):
        hidden = nk.lstm(nk.relu(x).transpose(1, 0, 2), first["w_ih"], first["w_hh"], lengths=lengths).y
        joined = nk.concat([hidden, nk.gru(hidden, second["w_ih"], second["w_hh"], lengths=lengths).y], 2)
        return joined.transpose(2, 0, 1), nk.lstm_cell(
            x[0], hidden[:, 0, :6], hidden[:, 1, 6:], first["w_ih"][0], first["w_hh"][0]
        )

    args = random((4, 5, 3), "f8"), sequence("lstm", 5, 4, 3, 6, (2,)), sequence("gru", 5, 4, 12, 2), LENGTHS
    for freeze in (False, True):
        assert {"lstm", "gru", "lstm_cell"} < set(ops_of(check_fused(network, *args, freeze=freeze)))
    check_gradients(network, *args)


def test_lengths_are_checked_on_every_call_of_a_fused_function():
    given = sequence("lstm", 5, 4, 3, 2)
    step = nk.value_and_grad(lambda given, lengths: layer("lstm", lengths=lengths)(given).y.sum())
    step(given, LENGTHS)
    with pytest.raises(ValueError, match=r"lstm: lengths\[0\] is 6"):
        step(given, LENGTHS + 1)


def test_gradients_are_first_order():
    inner = nk.value_and_grad(lambda given: layer("gru")(given).y.sum())
    with pytest.raises(TypeError, match="first order"):
        nk.value_and_grad(lambda given: inner(given)[1]["x"].sum())(sequence("gru", 3, 2, 3, 2))


def test_a_registered_kernel_runs_the_forward_pass_of_a_gradient(registry):
    given, calls = sequence("lstm", 5, 4, 3, 2), []
    expected = pulled_back(layer("lstm"), given)[1]

    @nk.register("lstm", priority=0)
    def counted(x, w_ih, w_hh, b, *, h0, c0):
        calls.append(x.shape)
        return nk.lstm(x, w_ih, w_hh, b, h0=h0, c0=c0)

    assert_close(tuple(pulled_back(layer("lstm"), given)[1].values()), tuple(expected.values()))
    assert calls == [(5, 4, 3)]
