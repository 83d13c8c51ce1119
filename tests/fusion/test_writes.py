"""A fused function that writes somewhere does what the plain one does, or names the line at which it cannot."""

import collections
import copy
import dataclasses
import inspect
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import scipy.ndimage
from support import assert_close, check_fused, check_gradients, random

import numkern as nk

X = random((3, 4), "float64")
each_mode = pytest.mark.parametrize("freeze", [False, True])
MAKERS = {"zeros": lambda like: np.zeros(like.shape, like.dtype), "zeros_like": np.zeros_like}


@each_mode
@pytest.mark.parametrize("size", [3, 5000, 200_000])
@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_a_scratch_array_that_is_refilled(make, size, freeze):
    def f(x):
        level, total = make(x), x * 0
        for step in range(3):
            level[size // 2] += step + 1
            total = total + x * level + x[1:] @ level[1:]
        level.fill(np.nan)
        return total

    check_fused(f, random(size), freeze=freeze)


@pytest.mark.parametrize("size", [3, 5000, 200_000])
def test_a_scratch_array_from_outside(size):
    scratch = np.zeros(size)

    def f(x):
        scratch[1] = 2
        y = x * scratch
        scratch[1] = 5
        return y + x * scratch

    check_fused(f, random(size, "float64"))


def by_name(make, x):
    total = make(x[0])
    for row in x:
        total += row * total + row
    return total / 3


def after_plain_use(make, x):
    total = make(x)
    total += 2
    y = x * total
    total *= x
    return y, total


def in_containers(make, x):
    totals, box = {"rows": [make(x[0])]}, SimpleNamespace(sum=make(x.sum()))
    for row in x:
        totals["rows"][0] -= row
        box.sum += row.sum()
    return totals, box.sum


def in_a_closure(make, x):
    total = make(x[0])

    def add(rows):
        nonlocal total
        total += rows[0]
        return add(rows[1:]) if len(rows) > 1 else total

    return add(x)


def handed_to_a_helper(make, x):
    def added(total):
        total += x
        return total

    totals = collections.UserDict(a=make(x))
    totals["a"] += x
    return added(make(x)) * totals["a"]


@each_mode
@pytest.mark.parametrize("shape", [(3, 4), (3, 40_000)])
@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
@pytest.mark.parametrize("f", [by_name, after_plain_use, in_containers, in_a_closure, handed_to_a_helper])
def test_accumulating(f, make, shape, freeze):
    x = random(shape, "float64")
    check_fused(lambda x: f(make, x), x, freeze=freeze)
    check_gradients(lambda x: f(make, x), x)


def test_an_accumulator_keeps_its_dtype():
    def f(x):
        total = np.zeros(12, np.float32).reshape(3, 4)
        total += x
        return total

    check_fused(f, X)


def under_two_names(make, x):
    total = other = make(x)
    total += x  # here
    return other * 2


def in_a_helper(make, x):
    def add(into):
        into += x  # here

    add(total := make(x))
    return total.sum()


def through_out(make, x):
    np.add(total := make(x), x, out=total)  # here
    return total / 2


def through_an_op(make, x):
    total = make(x @ x.T)
    for _ in range(2):
        nk.gemm(x, x.T, beta=1, out=total)  # here
    return total


def through_a_method(make, x):
    total = make(x)
    total.__iadd__(x)  # here
    return total + 1


def read_and_dropped(make, x):
    total = other = make(x)
    total += x  # here
    other = other * 2
    return total + other


def read_and_dropped_in_one_line(make, x):
    total = make(x)
    _, total = np.add(total, x, out=total), total * 2  # here
    return total + x


def shared_with_a_container(make, x):
    totals = {"a": make(x)}
    listed = [totals["a"]]
    totals["a"] += x  # here
    return listed.pop() + x


def assert_refused_there(f, *args):
    lines, first = inspect.getsourcelines(f)
    line = first + next(i for i, text in enumerate(lines) if text.endswith("# here\n"))
    with pytest.raises(TypeError, match=rf"test_writes.py:{line}: "):
        nk.fuse(f)(*args)


@pytest.mark.parametrize(
    "f",
    [
        *(under_two_names, in_a_helper, through_out, through_an_op, through_a_method),
        *(read_and_dropped, read_and_dropped_in_one_line, shared_with_a_container),
    ],
)
def test_only_zeros_like_can_be_written_without_binding_its_one_name(f):
    check_fused(lambda x: f(np.zeros_like, x), X)
    assert_refused_there(f, MAKERS["zeros"], X)


def beside_a_view(make, x):
    total = make(x)
    first = total[0]
    total += x  # here
    return first * 2


def into_a_row(make, x):
    total = make(x)
    total[0] += x[0]  # here
    return total


@pytest.mark.parametrize("name", MAKERS)
@pytest.mark.parametrize("f", [beside_a_view, into_a_row])
def test_an_accumulator_with_views_works_or_is_refused(f, name):
    if name == "zeros_like":
        check_fused(lambda x: f(MAKERS[name], x), X)
    else:
        assert_refused_there(f, MAKERS[name], X)


def test_zeros_like_is_an_array_until_it_takes_traced_values():
    def f(x):
        mask = np.ones_like(x)
        mask[0], mask.flat[5] = 0, 7
        np.fill_diagonal(mask, 2)
        mask *= 3
        nk.relu(mask - 4, out=mask)
        smooth = scipy.ndimage.uniform_filter(mask)
        known = float(mask.max()), len(mask), nk.relu(mask).argmax(), np.sort(mask).tolist(), bool(mask[0, 0])
        return x * np.triu(mask) + mask * x + np.where(x > 0, mask, smooth) + nk.add(mask, x), mask, known

    check_fused(f, X)


def test_zeros_like_with_a_plain_view_is_not_written():
    def f(x):
        total = np.zeros_like(x)
        flat = total.reshape(-1)
        total += x  # here
        return flat

    assert_refused_there(f, X)


def test_ones_like_may_be_kept_for_later_calls():
    kept = []

    @nk.fuse
    def f(x):
        kept[:] = kept or [np.ones_like(x)]
        return kept[0] * x + kept[0].sum()

    for _ in range(2):
        assert_close(f(X), X + 12)


OUTSIDE = np.ones(4)


def test_an_accumulator_from_outside_is_refused_and_left_as_it_was():
    cell, entries, box = np.ones(4), {"a": [np.ones(4)]}, SimpleNamespace(a=np.ones(4))

    def into_cell(x):
        nonlocal cell
        cell += x  # here

    def into_global(x):
        global OUTSIDE
        OUTSIDE += x  # here

    def into_entry(x):
        entries["a"][0] += x  # here

    def into_attribute(x):
        box.a += x  # here

    def then_failing(x):
        box.a += x
        float(x[0])  # here

    for f in (into_cell, into_global, into_entry, into_attribute, then_failing):
        assert_refused_there(f, X[0])
    for array in (cell, OUTSIDE, entries["a"][0], box.a):
        assert type(array) is np.ndarray and array.tolist() == [1] * 4


# Each makes a second array of the first. Adding to one of them may or may not change the other in NumPy.
SECOND_ARRAYS = {
    "real": lambda y: y.real,
    "imag": lambda y: y.imag,
    "conj": lambda y: y.conj(),
    "astype": lambda y: y.astype(y.dtype),
    "astype_without_copy": lambda y: y.astype(y.dtype, copy=False),
    "np_astype": lambda y: np.astype(y, y.dtype, copy=False),
    "copy": lambda y: y.copy(),
    "np_copy": np.copy,
    "shallow_copy": copy.copy,
    "deep_copy": lambda y: copy.deepcopy({"y": y})["y"],
    "clip": lambda y: y.clip(),
    "positive": lambda y: +y,
    "flatten": lambda y: y.flatten(),
    "ravel": lambda y: y.ravel(),
    "transpose": lambda y: y.T,
    "sum": lambda y: y.sum(()),
    "element": lambda y: y[(0,) * y.ndim],
    "element_as_array": lambda y: y[(0,) * y.ndim + (...,)],
    "itself": lambda y: y,
    "broadcast": lambda y: np.broadcast_to(y, y.shape),
    "pad": lambda y: np.pad(y[None], 0),
    "fused": nk.fuse(lambda y: y),
    "vjp": lambda y: nk.vjp(lambda _: y, 1.0)[0],
}
COPIES = {"astype", "copy", "np_copy", "shallow_copy", "deep_copy", "clip", "positive", "flatten", "sum", "element"}
FIRST_ARRAYS = {
    "matrix": lambda x: x * 2,
    "complex": lambda x: x * (2 + 1j),
    "scalar": lambda x: x.sum(),
    "no_axes": lambda x: np.where(x[0, 0] > 0, x[0, 1], 3.0),
    "op_without_axes": lambda x: nk.relu(x.sum()),
}


@pytest.mark.parametrize("changes_first", [False, True])
@pytest.mark.parametrize("first", FIRST_ARRAYS.values(), ids=FIRST_ARRAYS)
@pytest.mark.parametrize("name", SECOND_ARRAYS)
def test_an_update_reaches_the_arrays_that_it_reaches_in_numpy(name, first, changes_first):
    if name in ("clip", "np_astype") and np.__version__.startswith("2.0."):
        pytest.skip("these came with NumPy 2.1")

    def f(x):
        pair = [y := first(x), SECOND_ARRAYS[name](y)]
        pair[not changes_first] += 10
        return pair

    try:
        f(X)
    except (TypeError, ValueError):  # it is read-only
        with pytest.raises(TypeError):
            nk.fuse(f)(X)
        return
    try:
        check_fused(f, X)
    except TypeError as error:
        assert name not in COPIES | {"itself", "pad", "fused", "vjp"} and "test_writes.py:" in str(error)


def test_an_argument_without_axes_is_not_written():
    def f(count):
        count += 1  # here
        return count

    assert_refused_there(f, np.array(1.0))
    assert nk.value_and_grad(f)(2.0) == (3, 1)


def test_a_transform_cannot_write_outside_its_step():
    def f(x):
        count = x.sum(0)

        def transform(h, state, params):
            np.add(count, 1, out=count)  # here
            return 0.0, state

        return nk.lstm_custom(x[:, None], None, np.ones((4, 1)), None, transform).y, count

    assert_refused_there(f, X)


@dataclasses.dataclass
class Statistics:
    entries: dict
    calls: int = 0


def update(state, x):
    entries = state.entries
    entries["mean"] = 0.5 * entries["mean"] + x.mean(0)
    entries["log"].append((x.sum(), np.zeros_like(x[0]), "step"))
    entries["moved"] = entries.pop("w", None)
    state.last, state.calls = x * 2, state.calls + 1
    return x.sum()


class Model:
    calls = 0

    def __init__(self, entries):
        self.entries = entries


CALLS = {
    "fused": nk.fuse(update),
    "frozen": nk.fuse(update, freeze=True),
    "value_and_grad": nk.value_and_grad(update, 1),
    "for_the_state": nk.value_and_grad(update),
    "vjp": lambda *args: nk.vjp(update, *args),
}


@pytest.mark.parametrize("kind", [Statistics, lambda entries: SimpleNamespace(entries=entries, calls=0), Model])
@pytest.mark.parametrize("call", CALLS)
def test_what_is_stored_in_an_argument_arrives(call, kind):
    def new():
        return kind({"mean": np.ones(4), "log": [], "w": X, "kept": X})

    if kind is Model and call in ("frozen", "for_the_state", "vjp"):
        with pytest.raises(TypeError, match="Model"):
            CALLS[call](state := new(), X)
        assert type(state.entries["mean"]) is np.ndarray
        return
    for _ in range(2):  # the second time from a frozen function's cache
        ours, plain = new(), new()
        entries, log = ours.entries, ours.entries["log"]
        for _ in range(2):
            CALLS[call](ours, X), update(plain, X)
            np.testing.assert_equal(ours.calls, plain.calls)
            assert_close(
                (ours.last, entries["mean"], *log[-1][:2]),
                (plain.last, plain.entries["mean"], *plain.entries["log"][-1][:2]),
            )
            assert ours.entries is entries and entries["log"] is log and list(entries) == list(plain.entries)
            assert (
                entries["kept"] is X and entries["moved"] is plain.entries["moved"] and type(log[-1][1]) is np.ndarray
            )


@each_mode
def test_plain_containers_get_their_edits(freeze):
    def f(counts, items, x):
        counts["calls"] += x.sum()
        items.reverse()
        del items[0]

    counts, items = collections.defaultdict(float), [1, inner := [X], X]
    nk.fuse(f, freeze=freeze)(counts, items, X)
    assert counts["calls"] == pytest.approx(X.sum()) and items[0] is inner and items[1] == 1 and len(items) == 2


def test_a_call_that_fails_stores_nothing():
    def f(box, entries, x):
        box.y = entries["y"] = x * 2
        return nk.cross_entropy(x, entries["labels"])

    box, entries = SimpleNamespace(y=1), {"labels": np.array([0, 1, 9])}
    with pytest.raises(ValueError, match="labels holds 9"):
        nk.fuse(f)(box, entries, X)
    assert box.y == 1 and "y" not in entries


def test_edits_that_cannot_arrive_are_refused():
    with pytest.raises(TypeError, match="among its arguments twice"):
        nk.fuse(lambda a, b: a.append(len(b)))(*[[X]] * 2)
    with pytest.raises(TypeError, match="read-only"):
        nk.fuse(lambda a: a.update(b=1), freeze=True)(MappingProxyType({"a": X}))


def test_a_scratch_array_that_is_differentiated_inside_a_fused_function():
    def f(x):
        scratch = np.ones(200_000)
        _, pullback = nk.vjp(lambda a: a * a * x, scratch)
        (gradient,) = pullback(scratch)
        scratch[1] = 5
        return gradient

    check_fused(f, np.array(3.0))


def test_a_container_with_a_second_way_to_it_is_not_edited():
    class Layer:
        def __init__(self):
            self.state = {"mean": np.zeros(4)}

        def step(self, x, state):
            state["mean"] = x.mean(0)
            return x - self.state["mean"]

    layer = Layer()
    for f in (nk.fuse(layer.step), nk.value_and_grad(lambda x, state: layer.step(x, state).sum())):
        with pytest.raises(TypeError, match="can also reach from outside"):
            f(X, layer.state)
    assert not layer.state["mean"].any()
    with pytest.raises(TypeError, match="can also reach from outside"):
        nk.fuse(lambda x, state: (layer.state.update(mean=2), x - state["mean"]))(X, layer.state)
    log = []
    with pytest.raises(TypeError, match="can also reach from outside"):
        nk.fuse(lambda x, given: log.append(1) or x * len(given))(X, log)
