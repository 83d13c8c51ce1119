"""The containers that weights come in, and the arguments that frozen functions can tell apart."""

import argparse
import collections
import configparser
import dataclasses
import decimal
import enum
import functools
import io
import itertools
import math
import random as python_random
import types
import typing
import warnings

import numpy as np
import pytest
from support import assert_close, random

import numkern as nk

X, W, B = random(3, "float64"), random(3, "float64", 1), random(3, "float64", 2)


@dataclasses.dataclass
class Weights:
    w: np.ndarray
    b: np.ndarray


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Checked:
    w: np.ndarray
    b: np.ndarray

    def __post_init__(self):
        assert np.isfinite(self.w).all()


class Pair(typing.NamedTuple):
    w: np.ndarray
    b: np.ndarray


class NamedDict(dict):
    def __init__(self, name, **entries):
        super().__init__(entries)
        self.name = name


class NamedList(list):
    __slots__ = ("name",)

    def __init__(self, name, *entries):
        super().__init__(entries)
        self.name = name


class Spread(tuple):
    def __new__(cls, *entries):
        return super().__new__(cls, entries)


class OwnDict(dict):
    def __init__(self, **entries):
        super().__init__(entries)
        self.__dict__ = self


class Mirrored(collections.OrderedDict):
    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        setattr(self, key, value)


class Lookup(collections.abc.Mapping):
    def __init__(self, **entries):
        self._entries = entries

    __getitem__ = lambda self, key: self._entries[key.lower()]  # noqa: E731
    __iter__ = lambda self: iter(self._entries)  # noqa: E731
    __len__ = lambda self: len(self._entries)  # noqa: E731


def loaded(**arrays):
    np.savez(file := io.BytesIO(), **arrays)
    file.seek(0)
    return np.load(file)


def by_attribute(p):
    return p.w, p.b


def by_key(p):
    return p["w"], p["b"]


# How each is made of w and b, and how they are read.
KINDS = {
    **{kind.__name__: (kind, by_attribute) for kind in (Weights, Checked, Pair, OwnDict, Mirrored)},
    "SimpleNamespace": (types.SimpleNamespace, by_attribute),
    "Namespace": (argparse.Namespace, by_attribute),
    **{kind.__name__: (kind, by_key) for kind in (collections.OrderedDict, collections.UserDict, collections.Counter)},
    "defaultdict": (functools.partial(collections.defaultdict, list), by_key),
    "ChainMap": (lambda w, b: collections.ChainMap({"w": w}, {"b": b}), by_key),
    "NamedDict": (functools.partial(NamedDict, "layer"), by_key),
    "NamedList": (lambda w, b: NamedList("layer", w, b), tuple),
    "Spread": (lambda w, b: Spread(w, b), tuple),
    "deque": (lambda w, b: collections.deque([w, b], 2), tuple),
    "UserList": (lambda w, b: collections.UserList([w, b]), tuple),
    "mappingproxy": (lambda **entries: types.MappingProxyType(entries), by_key),
    "Lookup": (Lookup, lambda p: (p["W"], p.get("B"))),
    "npz": (loaded, by_key),
}
AS_DICTS = {"mappingproxy", "npz"}


@pytest.mark.parametrize("name", KINDS)
def test_gradients_come_in_their_arguments_container(name):
    make, read = KINDS[name]

    def loss(p, x):
        w, b = read(p)
        return (w * x + b * b).sum()

    p = make(w=W, b=B)
    frozen = nk.fuse(nk.value_and_grad(loss), freeze=True)
    frozen(make(w=B, b=W), X)
    for gradient in (nk.value_and_grad(loss)(p, X)[1], nk.vjp(loss, p, X)[1](1.0)[0], frozen(p, X)[1]):
        assert type(gradient) is (dict if name in AS_DICTS else type(p))
        assert_close(read(gradient), (X, 2 * B))
        for extra in ("name", "default_factory", "maxlen"):
            assert getattr(gradient, extra, None) == getattr(p, extra, None)


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("name", KINDS)
def test_containers_go_in_and_out(name, freeze):
    make, read = KINDS[name]
    f = nk.fuse(lambda p, x: (p, x * read(p)[0], getattr(p, "name", None)), freeze=freeze)
    for w in (W, 2 * W):
        same, product, label = f(p := make(w=w, b=B), X)
        assert_close((*read(same), product), (w, B, X * w))
        assert type(same) is (dict if name in AS_DICTS else type(p)) and label == getattr(p, "name", None)


def test_a_cotangent_may_be_the_results_container_or_a_dict():
    y, pullback = nk.vjp(lambda x: Weights(x * 2, x * 3), X)
    assert_close(pullback(y) + pullback({"b": W}), (13 * X, 3 * W))
    with pytest.raises(ValueError, match="nested like the result"):
        pullback([X, X])


def test_missing_keys_work_as_in_the_original():
    counts, lists = collections.Counter(cats=3), collections.defaultdict(list)
    assert_close(nk.fuse(lambda x, c, d: x * (c["cats"] + c["dogs"] + len(d["none"])))(X, counts, lists), 3 * X)


def test_arrays_in_a_dataclass_keep_their_values_unless_they_are_differentiated():
    assert_close(nk.fuse(lambda p, x: x * p.w.max() if p.b.any() else x)(Weights(W, B), X), X * W.max())


class Model:
    def __init__(self, w):
        self.w = w

    def __call__(self, x):
        return (self.w * x).sum()


@pytest.mark.parametrize("holder", [Model(W), Model(W).__call__, functools.partial(np.multiply, W), {0.5}])
def test_other_objects_cannot_be_differentiated(holder):
    with pytest.raises(TypeError, match=rf"cannot differentiate .* argument\['model'\], a {type(holder).__name__}"):
        nk.value_and_grad(lambda p: p["w"].sum())({"w": W, "model": holder})
    with pytest.raises(TypeError, match="cannot differentiate"):
        nk.vjp(lambda holder, x: x, holder, X)


def test_settings_have_no_gradient():
    settings = [3, "same", None, nk.relu, np.tanh, np.sum, np.float32, enum.Enum("Mode", "a").a, slice(2), {"a"}]
    assert nk.vjp(lambda x, settings, rng: x, X, settings, np.random.default_rng())[1](X)[1:] == ([None] * 10, None)


def test_an_object_that_holds_weights_is_a_snapshot():
    model, f = Model(W.copy()), nk.fuse(Model.__call__, freeze=True)
    first = f(model, X)
    model.w += 1
    assert f(model, X) == first != f(Model(model.w), X)


@pytest.mark.parametrize(
    "source",
    [
        np.random.default_rng(0),
        np.random.default_rng(0).random,
        np.random.RandomState(0),
        np.random.PCG64(0),
        np.random,
        np.random.rand,
        python_random,
        python_random.Random(0),
        itertools.count(),
        functools.partial(np.random.default_rng(0).normal, 0),
        Checked(w=0, b=np.random.default_rng(0)),
        [{"inside": types.SimpleNamespace(rng=np.random.default_rng(0))}],
    ],
    ids=lambda source: type(source).__name__,
)
def test_a_frozen_function_refuses_what_gives_new_values_each_time(source):
    with pytest.raises(TypeError, match=r"test_containers.py:\d+: .*would repeat"):
        nk.fuse(lambda x, source: x, freeze=True)(X, source)


@dataclasses.dataclass(frozen=True)
class Setting:
    value: object


class OwnEquality:
    def __init__(self, value):
        self.value = value

    __eq__ = lambda self, other: self.value == other.value  # noqa: E731
    __hash__ = lambda self: hash(self.value)  # noqa: E731
    __repr__ = lambda self: repr(self.value)  # noqa: E731


@pytest.mark.parametrize(
    "wrap",
    [
        lambda v: v,
        lambda v: [(v,)],
        lambda v: {v: "key"},
        lambda v: frozenset([v]),
        Setting,
        lambda v: Setting((v,)),
        OwnEquality,
    ],
)
def test_equal_settings_of_different_types_have_their_own_traces(wrap):
    f = nk.fuse(lambda setting: repr(setting), freeze=True)
    for value in (1, 1.0, True, np.float32(1), np.int8(1), 1 + 0j, decimal.Decimal(1), 0.0, -0.0):
        assert f(wrap(value)) == repr(wrap(value))


@pytest.mark.parametrize(
    "arguments, culprit",
    [
        (lambda i: (X, {"rate": 1 / i, "decay": 0.5}), r"settings\['rate'\] keeps"),
        (lambda i: (X, Model(W)), "because settings keeps"),
        (lambda i: (X, [1] * i), "what settings holds keeps"),
    ],
)
def test_a_function_that_keeps_being_traced_warns_once(arguments, culprit):
    f = nk.fuse(lambda x, settings: (x, repr(settings)), freeze=True)
    with pytest.warns(RuntimeWarning, match=culprit) as caught:
        for i in range(1, 50):
            f(*arguments(i))
    assert [warning.filename for warning in caught] == [__file__]


def test_a_few_shapes_in_turn_do_not_warn():
    f = nk.fuse(lambda x, unknown: x, freeze=True)
    with warnings.catch_warnings(action="error"):
        for i in range(100):
            assert f(np.ones(i % 16), float("nan")).size == i % 16


def test_a_float_in_a_dataclass_is_a_weight_unless_it_is_used_as_a_number():
    def f(x, p):
        y = nk.relu(x, p.slope) * math.sqrt(2 * p.size)
        return y * p.gain if p.gain > 0 else y

    p = types.SimpleNamespace(slope=0.5, size=8.0, gain=3.0)
    y, pullback = nk.vjp(f, X, p)
    dx, dp = pullback(np.ones(3))
    assert_close((y, dx, dp.gain), (f(X, p), np.where(X > 0, 12, 6.0), y.sum() / 3))
    assert dp.slope is dp.size is None
    with pytest.raises(TypeError, match=r"test_containers.py:\d+: a Python number"):
        nk.vjp(lambda x, p: nk.relu(x, p["slope"]), X, {"slope": 0.5})


def test_a_mapping_of_settings_keeps_its_methods():
    (settings := configparser.ConfigParser()).read_dict({"layer": {"gain": 2}})
    dx, *others = nk.vjp(
        lambda x, c, f: f(x * c.getint("layer", "gain")), X, settings, functools.partial(nk.relu, slope=1.0)
    )[1](X)
    assert_close(dx, 2 * X)
    assert others == [None, None]


def test_a_cached_property_passes_its_gradient_on():
    @dataclasses.dataclass
    class Doubling:
        w: np.ndarray
        twice = functools.cached_property(lambda self: 2 * self.w)

    p, f = Doubling(W), nk.value_and_grad(lambda p: (p.twice * X).sum())
    for _ in range(2):
        assert_close((f(p)[1].w, p.twice), (2 * X, 2 * W))


def test_a_frozen_function_takes_a_file_to_write_to():
    nk.fuse(lambda x, log: print("traced", file=log), freeze=True)(X, log := io.StringIO())
    assert log.getvalue() == "traced\n"
