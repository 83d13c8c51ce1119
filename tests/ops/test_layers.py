"""The layers and losses, with their gradients on every kernel, against PyTorch in float64."""

import numpy as np
import pytest
from support import FORMS, assert_close, only, ops_of, random, scratch_of
from support.autograd import check_against_pytorch

import numkern as nk

torch = pytest.importorskip("torch")
F = torch.nn.functional
each_dtype = pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
each_kernel = pytest.mark.parametrize("kernel", ["simd", "composite"])

NORMS = {
    "layer": (nk.layer_norm, lambda x, a, b: F.layer_norm(x, x.shape[-1:], a, b), -1),
    "rms": (lambda x, a, b: nk.rms_norm(x, a), lambda x, a, b: F.rms_norm(x, x.shape[-1:], a, 1e-6) + 0 * b, -1),
    "group": (lambda x, a, b: nk.group_norm(x, 3, a, b), lambda x, a, b: F.group_norm(x, 3, a, b), 1),
    "instance": (nk.instance_norm, lambda x, a, b: F.instance_norm(x, weight=a, bias=b), 1),
}


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("form", ["c_order", "channels_last", "cropped"])
@pytest.mark.parametrize("shape", [(3, 12, 9, 13), (1, 51, 2500), (40, 6, 3)])
@each_dtype
@each_kernel
@pytest.mark.sampled(3)
def test_norms(name, form, shape, dtype, kernel):
    ours, theirs, axis = NORMS[name]
    x = FORMS[form](random(shape, dtype) * 3 + 1)
    check_against_pytorch(ours, theirs, x, *random((2, shape[axis]), dtype, 1), kernel=kernel, looseness=20)


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("form", ["c_order", "channels_last"])
@pytest.mark.parametrize("level, first", [(1e4, 0), (-3e6, 0), (0, 1e4), (1e5, -1e5)])
def test_norms_keep_their_digits_beside_a_large_mean_or_an_odd_first_value(name, form, level, first):
    ours, theirs, axis = NORMS[name]
    x = FORMS[form](random((2, 12, 40, 500)) + np.float32(level))
    x[..., 0, 0] += first
    check_against_pytorch(ours, theirs, x, *random((2, x.shape[axis]), seed=1))


@pytest.mark.parametrize("seed", range(60))
@each_kernel
def test_resize(seed, kernel):
    rng, rank = np.random.default_rng(seed), 1 + seed % 3
    mode = ["nearest", "linear", "cubic" if rank == 2 else "linear"][seed // 3 % 3]
    x = random((2, rng.choice([1, 3, 20]), *rng.integers(2, 14, rank)), ["float32", "float64"][seed % 2], seed)
    size, scale = tuple(rng.integers(1, 25, rank).tolist()), tuple(rng.choice([0.5, 0.7, 1.5, 2, 3.3], rank).tolist())
    size, scale = (size, None) if rng.random() < 0.5 else (None, scale)
    aligned = None if mode == "nearest" else bool(rng.integers(2))
    name = mode if mode == "nearest" else ["", "bi", "tri"][rank - 1] + mode
    check_against_pytorch(
        lambda x: nk.resize(x, size, scale=scale, mode=mode, align_corners=bool(aligned)),
        lambda x: F.interpolate(x, size, scale, name, aligned),
        FORMS[rng.choice(["c_order", "channels_last", "fortran"])](x),
        kernel=kernel,
    )


def test_nearest_breaks_ties_as_pytorch_does():
    for before, after in [(2, 82), (6, 74), (14, 46), (26, 22), (28, 46)]:
        x = np.arange(before, dtype=np.float32).reshape(1, 1, 1, -1)
        assert (nk.resize(x, (1, after)) == F.interpolate(torch.tensor(x), (1, after)).numpy()).all()


ATTENTIONS = {
    "plain": ((2, 3, 37, 16), (2, 3, 50, 16), 24, None, False),
    "long": ((1, 2, 300, 9), (1, 2, 333, 9), 70, None, False),
    "causal": ((1, 2, 300, 20), (1, 2, 300, 20), 5, None, True),
    "few_queries": ((2, 1, 3, 8), (2, 1, 200, 8), 8, None, True),
    "few_keys": ((2, 1, 200, 8), (2, 1, 3, 8), 8, None, True),
    "grouped": ((2, 6, 20, 8), (2, 2, 21, 8), 8, (2, 6, 20, 21), False),
    "one_head_for_all": ((2, 4, 20, 8), (1, 1, 21, 8), 8, (20, 1), False),
    "padded_keys": ((2, 3, 270, 8), (2, 3, 130, 8), 8, (2, 1, 1, 130), False),
    "bias": ((2, 3, 270, 8), (2, 3, 110, 8), 8, (3, 270, 110), False),
}


@pytest.mark.parametrize("name", ATTENTIONS)
@pytest.mark.parametrize("is_added", [False, True])
@each_dtype
@each_kernel
@pytest.mark.sampled(2)
def test_attention(name, is_added, dtype, kernel):
    queries, keys, values, masks, causal = ATTENTIONS[name]
    arrays = [random(shape, dtype, i) for i, shape in enumerate((queries, keys, (*keys[:-1], values)))]
    arrays[0] = arrays[0].swapaxes(1, 2).copy().swapaxes(1, 2)  # as when heads are cut from a projection
    if masks:
        arrays.append(random(masks, dtype, 5) if is_added else random(masks, dtype, 5) > -0.5)

    def theirs(q, k, v, *mask):
        k, v = (each.expand(len(q), -1, -1, -1) for each in (k, v))
        return F.scaled_dot_product_attention(q, k, v, *mask, is_causal=causal, enable_gqa=True)

    check_against_pytorch(lambda *a: nk.attention(*a, causal=causal), theirs, *arrays, kernel=kernel, least=1)


@each_kernel
def test_attention_with_rising_huge_scores_and_rows_masked_whole(kernel):
    q, k, v = random((3, 1, 1, 250, 4), "float64")
    k, mask = k * np.linspace(0, 3000, 250)[:, None], np.tri(250, k=-9, dtype=bool)[:, ::-1].copy()
    check_against_pytorch(nk.attention, F.scaled_dot_product_attention, q, k, v, mask, kernel=kernel, looseness=1e4)
    assert not nk.attention(q, k, v, mask)[..., :9, :].any()


@each_kernel
def test_attentions_memory_grows_with_the_steps(kernel):
    def backward(q):
        return nk.value_and_grad(lambda q: nk.attention(q, q, q, causal=True).sum())(q)

    with only("attention", kernel):
        assert scratch_of(backward, random((1, 4000, 8))) < 4000 * 4000 * 4 / 2


def ctc_arguments(seed, dtype):
    rng = np.random.default_rng(seed)
    (steps, longest), classes, blank = [(30, 9), (12, 11), (150, 40), (5, 0)][seed % 4], 2 + seed % 7, seed % 2
    targets = (blank + rng.integers(1, classes, (5, longest))) % classes
    lengths = rng.integers(steps // 2, steps + 1, 5), rng.integers(0, longest + 1, 5)
    return 3 * random((steps, 5, classes), dtype, seed), (targets, *lengths), blank


@pytest.mark.parametrize("seed", range(12))
@each_kernel
def test_ctc(seed, kernel):
    logits, rest, blank = ctc_arguments(seed, ["float64", "float32", "float64"][seed % 3])
    settings = {"blank": blank, "reduction": ["mean", "sum", "none"][seed // 4], "zero_infinity": True}
    check_against_pytorch(
        lambda x, *rest: nk.ctc_loss(nk.log_softmax(x), *rest, **settings),
        lambda x, *rest: F.ctc_loss(x.log_softmax(2), *rest, **settings),
        logits,
        *rest,
        kernel=kernel,
        looseness=10,
    )


@each_kernel
def test_ctcs_gradient_is_the_true_one_and_an_impossible_target_spoils_only_its_own(kernel):
    x, rest = random((6, 3, 4), "float64"), ([[1, 1], [2, 3], [3, 3]], [6, 4, 2], [2, 2, 2])
    x[2, 0, 1] = x[:, 1, 1] = -np.inf
    with nk.options(exclude="composite") if kernel == "simd" else only("ctc_loss", kernel):
        losses, pullback = nk.vjp(lambda x: nk.ctc_loss(x, *rest, reduction="none"), x)
        (dx,), change = pullback(np.ones(3)), 1e-6 * random(x.shape, "float64", 1)
    after, before = (nk.ctc_loss(each, *rest, reduction="none")[:2] for each in (x + change, x - change))
    assert np.allclose((dx * change).sum((0, 2))[:2], (after - before) / 2, rtol=1e-6, atol=0)
    assert losses[2] == np.inf and np.isnan(dx[:2, 2]).all() and not dx[2:, 2].any() and not dx[4:, 1].any()


LABELS, WEIGHT = np.array([[0, 4, 2], [-100, 1, 1]]), np.arange(1.0, 6.0)
SHARES, TRUTHS = nk.softmax(random((2, 5, 3), "float64", 3), 1), random((2, 5, 3), "float64", 4).clip(0, 1)
LOSSES = {
    "weighted": ("cross_entropy", LABELS, {"weight": WEIGHT}),
    "smoothed": ("cross_entropy", LABELS, {"weight": WEIGHT, "label_smoothing": 0.2}),
    "only_smoothed": ("cross_entropy", LABELS, {"label_smoothing": 1.0}),
    "probabilities": ("cross_entropy", SHARES, {}),
    "all": ("cross_entropy", SHARES, {"weight": WEIGHT, "label_smoothing": 0.2}),
    "binary": ("binary_cross_entropy", TRUTHS, {}),
    "positives": ("binary_cross_entropy", TRUTHS, {"pos_weight": WEIGHT[:3]}),
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("dtype, size", [("float64", 1), ("float64", 1e4), ("float32", 1e4)])
def test_losses(name, reduction, dtype, size):
    op, labels, settings = LOSSES[name]
    axis, theirs = ({"axis": 1}, F.cross_entropy) if op == "cross_entropy" else ({}, F.binary_cross_entropy_with_logits)
    tensors = {key: torch.tensor(each) if np.ndim(each) else each for key, each in settings.items()}
    check_against_pytorch(
        lambda *arrays: getattr(nk, op)(*arrays, **settings, **axis, reduction=reduction),
        lambda *arrays: theirs(*arrays, **tensors, reduction=reduction),
        size * random((2, 5, 3), dtype).round(),
        labels.astype(dtype) if labels.dtype.kind == "f" else labels,
    )


def test_ctc_survives_huge_logits():
    logits, rest, _ = ctc_arguments(2, "float32")
    ours, theirs = (lambda x, *rest, m=m: m.ctc_loss(m.log_softmax(x, 2), *rest) for m in (nk, F))
    check_against_pytorch(ours, theirs, 1e4 * np.sign(logits), *rest, looseness=100)


ACTIVATIONS = {
    "erf": (nk.erf, torch.erf),
    "softplus": (nk.softplus, F.softplus),
    "elu": (nk.elu, F.elu),
    "hardsigmoid": (nk.hardsigmoid, lambda x: F.relu6(x + 3) / 6),  # its own gradient has float32's 1 / 6
    "mish": (nk.mish, F.mish),
    "gelu": (lambda x: nk.gelu(x, approximate=True), lambda x: F.gelu(x, approximate="tanh")),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
@each_dtype
def test_activations(name, dtype):
    ours, theirs = ACTIVATIONS[name]
    for x in (np.linspace(-6, 6, 49), np.array([-1e4, -100, -21, 19, 21, 100, 1e4])):
        check_against_pytorch(ours, theirs, x.astype(dtype), least=1)
    assert len(nk.explain(nk.fuse(lambda x: ours(2 * x) + x), x).steps) == 1


def test_an_embedding():
    ids = np.random.default_rng(0).integers(0, 30, (7, 50))
    for ours in (nk.take, lambda table, ids: table[ids]):
        check_against_pytorch(ours, lambda table, ids: F.embedding(ids, table), random((40, 33)), ids)
    table = random((40, 33))
    assert_close(nk.fuse(lambda ids: nk.take(table, ids) * 2)(ids), table[ids] * 2)


def test_a_norms_gradient_is_one_step():
    loss = nk.value_and_grad(lambda x, a: (nk.group_norm(x, 2, a, a) * x).sum(), (0, 1))
    assert ops_of(nk.explain(loss, random((3, 4, 5)), random(4))).count("norm_grad") == 1
