"""A frozen function gives the plain function's values when something beside its arguments changes."""

import contextvars
import copy
import dataclasses
import functools
import itertools
import math
import multiprocessing
import queue
import random
import sys
import threading
import types
import typing
import weakref

import hypothesis.strategies
import numpy as np
import pytest
from numpy.testing import assert_allclose

import numkern as nk
from numkern.fusion.tracing.reach import Reach

X = np.arange(1.0, 4.0)
RATE = y = 1.0
SETTING = contextvars.ContextVar("setting", default=1.0)
settings = types.ModuleType("settings")


class Layer:
    factor = 1.0

    def __init__(self):
        self.training, self.w = True, np.ones(3)

    @property
    def sign(self):
        return -1 if self.training else 1

    def __call__(self, x):
        return x * self.w * self.sign * self.factor


class Inner(Layer):
    pass


class Slotted:
    __slots__ = ("rate",)


class Net:
    def __init__(self):
        self.layers, self.options, self.names = [Layer(), Inner()], {"shift": 0}, {"a"}
        self.slotted, self.local, self.count = Slotted(), threading.local(), np.array(1.0)
        self.slotted.rate = self.local.rate = self.rate_0 = 1.0
        self.activation, self.steps = np.positive, 0

    def __call__(self, x):
        for layer in self.layers:
            x = layer(x)
        rate = self.slotted.rate * self.local.rate * self.count * RATE * settings.rate * SETTING.get()
        return self.activation(x) * rate + self.options["shift"] + len(self.names)


CHANGES = {
    "flag": lambda net, patch: setattr(net.layers[0], "training", False),
    "array": lambda net, patch: setattr(net.layers[1], "w", X),
    "array_without_axes": lambda net, patch: net.count.fill(2),
    "function": lambda net, patch: setattr(net, "activation", np.negative),
    "list": lambda net, patch: net.layers.pop(),
    "dict": lambda net, patch: net.options.update(shift=2),
    "set": lambda net, patch: net.names.add("b"),
    "slot": lambda net, patch: setattr(net.slotted, "rate", 2.0),
    "thread": lambda net, patch: setattr(net.local, "rate", 2.0),
    "new_attribute": lambda net, patch: setattr(net.layers[0], "factor", 2.0),
    "class": lambda net, patch: patch.setattr(Layer, "factor", 2.0),
    "subclass": lambda net, patch: patch.setattr(Inner, "factor", 2.0, raising=False),
    "global": lambda net, patch: patch.setitem(globals(), "RATE", 2.0),
    "module": lambda net, patch: patch.setattr(settings, "rate", 2.0),
    "context": lambda net, patch: SETTING.set(2.0),
}
WAYS = {
    "self": lambda net: types.MethodType(nk.fuse(Net.__call__, freeze=True), net),
    "closure": lambda net: nk.fuse(lambda x: net(x), freeze=True),
    "proxy": lambda net: nk.fuse(functools.partial(Net.__call__, weakref.proxy(net)), freeze=True),
    "nested": lambda net: nk.fuse(nk.fuse(net.__call__), freeze=True),
}


@pytest.fixture(autouse=True)
def _module_setting():
    settings.rate = 1.0


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_is_seen(change, way, monkeypatch):
    def check():
        f = way(net := Net())
        assert_allclose([f(X), f(X)], [before := net(X)] * 2)
        change(net, monkeypatch)
        assert_allclose([f(X), f(X)], [net(X)] * 2)
        assert not np.array_equal(net(X), before)

    contextvars.copy_context().run(check)


def test_a_variable_of_a_closure_and_an_attribute_without_a_name():
    holder, rate = Layer(), 1
    f = nk.fuse(plain := lambda x, i: x.astype(int) * rate * getattr(holder, f"rate_{i}", 1), freeze=True)
    for rate, holder.rate_0 in [(1, 1), (1.0, 1), (1.0, 3), (0.0, 3), (-0.0, 3)]:  # noqa: B007
        assert f(X, 0).tobytes() == plain(X, 0).tobytes()


def test_only_what_the_function_reads_costs_a_trace(monkeypatch):
    net, traces = Net(), []

    def f(x):
        traces.append(None)
        return net(x) + types.SimpleNamespace(y=1).y if isinstance(net, Net) else x

    frozen = nk.fuse(f, freeze=True)
    for step in range(20):
        net.steps, net.slotted.rate, net.layers[0].training = step, float("1"), step % 2 == 0
        monkeypatch.setitem(globals(), "y", step)
        assert_allclose(frozen(X), net(X) + 1)
    assert len(traces) == 2


def seeded_state():
    np.random.seed(0)
    random.seed(0)
    generators = {"rng": np.random.default_rng(0), "python": random.Random(0), "numbers": itertools.count()}
    return types.SimpleNamespace(calls=0, history=[], total=np.zeros(3), w=None, **generators)


def counting(s):
    s.calls += 1
    return s.calls


def lazily(s):
    if s.w is None:
        s.w = s.rng.random(3)
    return s.w


def summing(s):
    s.total[1] += 1
    return s.total


EFFECTS = {
    "generator": lambda s: s.rng.random(3),
    "python_generator": lambda s: s.python.random(),
    "spawned": lambda s: s.rng.spawn(1)[0].random(),
    "np_random": lambda s: np.random.rand(3),
    "random": lambda s: random.random(),
    "iterator": lambda s: next(s.numbers),
    "history": lambda s: s.history.append(0) or len(s.history),
    "counter": counting,
    "lazy": lazily,
    "array": summing,
}


class State:
    pass


@pytest.mark.parametrize("is_argument", [False, True])
@pytest.mark.parametrize("effect", EFFECTS.values(), ids=EFFECTS)
def test_what_the_function_changes_is_changed_in_every_call(effect, is_argument):
    def results(transform):
        vars(state := State()).update(vars(seeded_state()))
        if is_argument:
            f = transform(lambda x, t, state: x * effect(state) + t)
            return [f(X, t, state) for t in (1, 1, 2, 3, 3)]
        f = transform(lambda x: x * effect(state))
        return [f(X) for _ in range(5)]

    assert_allclose(results(nk.fuse(freeze=True)), results(lambda f: f))


@pytest.mark.parametrize("make", [lambda seed: np.random.default_rng(seed), lambda seed: random.Random(seed)])
def test_a_new_generator_repeats_only_if_it_has_a_seed(make):
    traces = []
    f = nk.fuse(lambda x, seed: traces.append(None) or x * make(seed).random(), freeze=True)
    assert len({f(X, 0)[0] for _ in range(3)}) == 1 and len(traces) == 1
    assert len({f(X, None)[0] for _ in range(3)}) == 3 and sys.getprofile() is None


def test_a_warning_names_what_keeps_changing():
    rng = np.random.default_rng(0)
    f = nk.fuse(lambda x: x * rng.random(), freeze=True)
    with pytest.warns(RuntimeWarning, match="because rng keeps changing"):
        for _ in range(20):
            f(X)


def test_a_change_that_depends_on_a_changing_number_is_refused():
    f = nk.fuse(lambda x, t, layer: x * (counting(layer) if t > 2 else t), freeze=True)
    (layer := Layer()).calls = 0
    assert_allclose([f(X, 1, layer), f(X, 2, layer)], [X, 2 * X])
    with pytest.raises(TypeError, match="changes calls for some values"):
        f(X, 3, layer)


@dataclasses.dataclass(eq=False)
class Weights:
    w: np.ndarray


def loss(p, x):
    return ((p.w * x) ** 2).sum()


def test_weights_in_a_dataclass_that_can_be_hashed_are_inputs():
    traces = []

    def step(p, x):
        traces.append(None)
        p.w = p.w - 0.01 * nk.value_and_grad(loss)(p, x)[1].w

    f, p, expected = nk.fuse(step, freeze=True), Weights(np.ones(3)), np.ones(3)
    for _ in range(3):
        f(p := copy.copy(p), X)
        p.w *= 2
        expected = 2 * (expected - 0.02 * expected * X * X)
        assert_allclose(p.w, expected)
    assert len(traces) == 1


def test_such_weights_are_compared_if_their_values_are_needed():
    f, p = nk.fuse(plain := lambda p, x: x[p.w > 0] * float(p.w.sum()), freeze=True), Weights(np.ones(3))
    for p.w[0] in (1, 1, 0, 2):
        assert_allclose(f(p, X), plain(p, X))


def test_captured_weights_that_get_gradients_are_no_snapshot():
    p = Weights(np.ones(3))
    f = nk.fuse(lambda x: nk.value_and_grad(loss)(p, x)[1].w, freeze=True)
    for _ in range(3):
        assert_allclose(gradient := f(X), 2 * p.w * X * X)
        p.w -= 0.01 * gradient


def test_large_arrays_of_other_things_than_numbers_are_within_reach():
    labels, days = np.full(9000, "cat"), np.zeros(9000, "M8[D]")
    assert_allclose(nk.fuse(lambda x: x * len(labels[0]) + len(days), freeze=True)(X), 3 * X + 9000)


def test_objects_that_cannot_be_looked_into_are_within_reach():
    others = [typing.TypeVar("T"), weakref.proxy(Layer()), threading.Lock()]
    assert_allclose(nk.fuse(lambda x: x * len(others), freeze=True)(X), 3 * X)


def test_a_number_in_a_gradient_of_the_users():
    factor = 1
    op = nk.define_op("reversed", lambda x: x, gradient=lambda dy, x: -factor * dy)
    f = nk.fuse(nk.value_and_grad(lambda x: op(x).sum()), freeze=True)
    for factor in (1, 2):
        assert_allclose(f(X)[1], -factor)


def test_the_state_of_a_librarys_objects_is_checked():
    event, shared, waiting = threading.Event(), multiprocessing.Value("d", 1.0), queue.SimpleQueue()

    @functools.cache
    def options():
        return {"rate": 1}

    def f(x):
        return x * options()["rate"] * shared.value + event.is_set()

    frozen = nk.fuse(f, freeze=True)
    for change in (int, int, event.set, lambda: options().update(rate=2), lambda: setattr(shared, "value", 3)):
        change()
        assert_allclose(frozen(X), f(X))
    taking = nk.fuse(lambda x: x * waiting.get(), freeze=True)
    for number in range(3):
        waiting.put(number)
        assert_allclose(taking(X), X * number)


def test_a_write_into_a_mapped_file_is_repeated(tmp_path):
    counts = np.memmap(tmp_path / "counts", float, "w+", shape=100_000)

    def f(x):
        y = x + counts[:1]
        counts[:1] += 1
        return y

    frozen = nk.fuse(f, freeze=True)
    assert [frozen(X)[0] for _ in range(3)] == [1, 2, 3]


def test_the_code_of_an_installed_package_is_not_searched():
    """All of it would be checked on every call."""
    strategy = hypothesis.strategies.just(2)
    reach = Reach([lambda x: x * getattr(strategy, "value", pytest.approx)], most=math.inf)
    assert len(reach.variables) < 100
