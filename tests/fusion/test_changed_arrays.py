"""A function that changes a plain array while it is traced gives the plain function's value, or is refused."""

import dataclasses
import functools
import queue
import sys
import tracemalloc
import types

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from support import assert_close, random

import numkern as nk
from numkern.fusion.tracing.contents import are_equal


def first_result(f):
    return lambda *args: f(*args)[0]


SIZE = 100_000
TRANSFORMS = {
    "fuse": nk.fuse,
    "value_and_grad": lambda f: first_result(nk.value_and_grad(f)),
    "vjp": lambda f: first_result(functools.partial(nk.vjp, f)),
}
each_transform = pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
CHANGES = "test_changed_arrays.py:.*changes before the function returns"


def peak_bytes(f, *args):
    f(*args)
    tracemalloc.start()
    try:
        f(*args)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@each_transform
@pytest.mark.parametrize("fill", [0.0, 1.0])
def test_a_captured_array_that_is_set_and_restored_through_an_earlier_view(transform, fill):
    keep = np.full(SIZE, fill)
    view = keep[1:]

    def occluded(x, places):
        view[places] = 5
        total = (x * keep).sum()
        view[places] = fill
        return total + (x * keep).sum()

    f, x = transform(occluded), np.ones(SIZE)
    for places in ([], [], [7], [9, 3], []):
        assert f(x, places) == occluded(x, places)


def test_a_gradient_has_the_captured_values_of_its_use():
    w = np.ones(SIZE)

    def loss(x, value):
        w[7] = value
        total = (x * w).sum()
        w[7] = 1
        return total

    f = nk.value_and_grad(loss)
    assert [f(np.ones(SIZE), value)[1][7] for value in (1, 1, 4)] == [1, 1, 4]


def test_weights_that_stay_the_same_are_not_copied_again():
    w = random((1000, 1000))
    assert peak_bytes(nk.fuse(lambda x: x @ w), random(1000)) < w.nbytes / 10


def test_read_only_weights_are_copied_only_if_they_can_still_be_changed():
    w, x = np.ones((1000, 1000), np.float32), np.ones(1000, np.float32)
    earlier = w[0]
    w.setflags(write=False)
    assert peak_bytes(lambda: nk.fuse(lambda x: x @ w)(x)) < w.nbytes / 10

    def through_the_view(x):
        earlier[7] = 0
        y = x @ w
        earlier[7] = 1
        return y

    def by_unlocking(x):
        y = x @ w
        w.setflags(write=True)
        w[0, 7] = 0
        return y

    assert [nk.fuse(f)(x)[7] for f in (through_the_view, by_unlocking)] == [999, 1000]


@dataclasses.dataclass
class Weights:
    w: np.ndarray


def test_arguments_that_have_no_other_name_are_not_copied():
    w, other = random((1000, 1000)), random(1000)
    assert peak_bytes(nk.fuse(lambda w: other @ w), w) < w.nbytes / 10
    step = nk.value_and_grad(lambda p: (p.w * other).sum())
    assert peak_bytes(lambda: step(Weights(np.add(w, 1, out=w)))) < 1.5 * w.nbytes


class Holder:
    __slots__ = ("_array",)

    def __init__(self, array):
        self._array = array

    def __call__(self):
        return self._array


def closing_over(value):
    return lambda: value


def in_containers(array):
    box = types.SimpleNamespace(a={"b": [array]})
    return lambda: box.a["b"][0]


def in_a_queue(array):
    (waiting := queue.Queue()).put(array)
    return lambda: waiting.put(first := waiting.get()) or first


def in_a_module(array):
    sys.modules["holds_an_array"] = module = types.ModuleType("holds_an_array")
    module.array = array

    def imported():
        import holds_an_array

        return holds_an_array.array

    return imported


# Each gives a function that returns the array's memory.
OTHER_WAYS = {
    "closure": closing_over,
    "earlier_view": lambda array: lambda view=array[:]: view,
    "as_strided": lambda array: closing_over(as_strided(array)),
    "memoryview": lambda array: closing_over(memoryview(array)),
    "flat": lambda array: closing_over(array.flat),
    "nested": in_containers,
    "slots": Holder,
    "queue": in_a_queue,
    "module": in_a_module,
}


@each_transform
@pytest.mark.parametrize("size", [10, SIZE])
@pytest.mark.parametrize("way", OTHER_WAYS.values(), ids=OTHER_WAYS)
def test_an_argument_that_is_set_and_restored_under_another_name(way, size, transform):
    x = np.ones(size)
    memory = way(x)

    def occluded(given, value):
        part = given[5:]
        memory()[7] = value
        total = part.sum()
        memory()[7] = 1
        return total

    f = transform(occluded)
    assert f(x, 1) == size - 5
    with pytest.raises(TypeError, match=CHANGES):
        f(x, 0)


@pytest.mark.parametrize("size", [10, SIZE])
def test_an_argument_that_changes_after_its_use(size):
    x = np.ones(size)
    with pytest.raises(TypeError, match=CHANGES):
        nk.fuse(lambda given: (given * 2, x.put(7, 0)))(x)


def test_an_argument_that_changes_while_a_reshape_copies_it():
    x = np.ones((300, 300))

    def f(given):
        x[0, 7] = 0
        flat = given.T.reshape(-1)
        x[0, 7] = 1
        return flat.sum()

    with pytest.raises(TypeError, match=CHANGES):
        nk.fuse(f)(x)


def test_weights_in_a_dataclass_that_change_under_another_name():
    weights = Weights(np.ones(SIZE))

    def loss(p, value):
        weights.w[7] = value
        total = p.w.sum()
        weights.w[7] = 1
        return total

    assert nk.value_and_grad(loss)(weights, 1)[0] == SIZE
    with pytest.raises(TypeError, match=CHANGES):
        nk.value_and_grad(loss)(weights, 0)


def test_a_traced_array_that_changes_while_it_is_differentiated_for():
    def f(x):
        y = x * 2
        return nk.vjp(lambda a: (y.fill(0), a + 1), y)[0]

    with pytest.raises(TypeError, match="changed under another name"):
        nk.fuse(f)(np.ones(3))


@pytest.fixture
def path(tmp_path):
    np.ones((2000, 1000), np.float32).tofile(tmp_path / "table")
    return tmp_path / "table"


def mapped(path, mode):
    return np.memmap(path, np.float32, mode, shape=(2000, 1000))


@pytest.mark.parametrize("mode", ["r", "r+", "c"])
def test_a_mapped_file_is_not_copied(path, mode):
    table, x = mapped(path, mode), np.ones(2000, np.float32)
    for f, args in [(lambda x: x @ table, [x]), (lambda x, given: x @ given + table[0], [x, table])]:
        assert_close(nk.fuse(f)(*args), np.asarray(f(*args)))
        assert peak_bytes(lambda f=f, args=args: nk.fuse(f)(*args)) < table.nbytes / 4


def test_a_file_that_is_mapped_for_reading_is_not_read_through(path, monkeypatch):
    monkeypatch.delattr("numkern.fusion.tracing.watches.checksum")
    table = mapped(path, "r")
    assert nk.fuse(lambda ids: nk.take(table, ids))(np.array([3, 1999])).sum() == 2000


def through_a_mapping(mapping):
    return lambda value: mapping.put(7, value)


def through_the_file(path):
    def write(value):
        with open(path, "r+b") as file:
            file.seek(28)
            file.write(np.float32(value).tobytes())

    return write


@each_transform
@pytest.mark.parametrize("is_argument", [False, True])
@pytest.mark.parametrize("way", ["view", "private_view", "second_mapping", "file"])
def test_a_mapped_file_that_is_set_and_restored(path, way, is_argument, transform):
    table = mapped(path, {"view": "r+", "private_view": "c"}.get(way, "r"))
    other = mapped(path, "r+") if way == "second_mapping" else table[:1]
    write = through_the_file(path) if way == "file" else through_a_mapping(other)

    def occluded(x, given):
        write(0)
        total = (x * (given if is_argument else table)).sum()
        write(1)
        return total

    with pytest.raises(TypeError, match=CHANGES):
        transform(occluded)(np.ones(1000, np.float32), table if is_argument else None)


@pytest.mark.parametrize("view", [lambda a: a, lambda a: a.transpose(1, 2, 0), lambda a: a[::-1], lambda a: a[:, ::2]])
def test_large_arrays_are_compared_by_their_bits_in_any_layout(view):
    array = view(np.zeros((20, 30, 40), "f"))
    array[1, 2, 3] = np.nan
    for copy in (array.copy("K"), array.copy("C"), array.copy("F")):
        assert are_equal(array, copy)
        for corner in ((0, 0, 0), (-1, -1, -1)):
            copy[corner] = -0.0
            assert not are_equal(array, copy)
            copy[corner] = 0.0
