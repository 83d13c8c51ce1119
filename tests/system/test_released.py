"""What has been released is still there. More may be added."""

import io
import json
import pickle

import numpy as np
import pytest
from support import ROOT, arrays_in, interface
from support.pickled import FUNCTIONS, PUBLIC, result_tuples

from numkern import onnx

RELEASES = {path.stem: json.loads(path.read_text("utf-8")) for path in sorted(ROOT.glob("tests/released/*.json"))}
each_release = pytest.mark.parametrize("release", RELEASES.values(), ids=RELEASES)


def test_the_releases_are_on_record():
    assert {"e36cc87", "5583163"} <= RELEASES.keys() & PICKLES.keys()


@each_release
@pytest.mark.parametrize("part", ["flags", "json_keys", "tags", "variables"])
def test_names(release, part):
    assert release[part] and not set(release[part]) - set(interface.PARTS[part]())


@each_release
def test_signatures(release):
    """A new parameter has a default, and moves no other."""
    now = interface.signatures()
    for name, parameters in release["signatures"].items():
        by_position = [each for each in parameters if each[1] != "KEYWORD_ONLY" and each[1] != "VAR_KEYWORD"]
        assert now[name][: len(by_position)] == by_position and all(each in now[name] for each in parameters), name
        assert all(each in parameters or each[2] != "required" for each in now[name]), name


@each_release
def test_fields(release):
    """A tuple is unpacked, so it cannot grow."""
    for name, fields in interface.fields().items():
        released = release["fields"].get(name, fields)
        assert fields[: len(released) if name in ("explanation", "step", "rewrite") else None] == released, name


PICKLES = {path.stem: json.loads(path.read_text("utf-8")) for path in ROOT.glob("tests/released/pickles/*.json")}
X = np.array([[1.0, -2], [3, 4]])


def check_works_like(loaded, function):
    assert type(loaded) is type(function)
    np.testing.assert_equal(loaded(X), function(X))


def check_results(loaded):
    now = result_tuples()
    for name, result in loaded.items():
        assert type(result) is type(now[name])
        for stored, fresh in zip(arrays_in(result), arrays_in(now[name]), strict=True):
            np.testing.assert_allclose(stored, fresh, atol=1e-12)


def check_models(loaded):
    product, bias = X @ [[1, 2], [3, 4]], np.array([5, 6])
    np.testing.assert_equal(loaded["whole"](X), -(product + bias))
    np.testing.assert_equal(loaded["inner"](X), product + bias)
    np.testing.assert_equal(onnx.load(loaded["saved"])(X), -(product + 2 * bias))
    assert loaded["inputs"] == loaded["whole"].inputs and set(loaded["whole"].weights) == {"w", "b"}


@pytest.mark.parametrize("release", PICKLES)
def test_pickles_load(release):
    for name, text in PICKLES[release].items():
        loaded = pickle.loads(text.encode("latin-1"))
        if name.startswith("numkern."):
            assert loaded is PUBLIC[name.removeprefix("numkern.")]
        elif name == "results":
            check_results(loaded)
        elif name == "models":
            check_models(loaded)
        else:
            check_works_like(loaded, FUNCTIONS[name])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_new_pickles_name_only_public_places(name):
    modules = set()

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module)
            return super().find_class(module, name)

    loaded, _ = Noting(io.BytesIO(pickle.dumps((FUNCTIONS[name], PUBLIC)))).load()
    assert {module for module in modules if module.startswith("numkern")} <= {
        "numkern",
        "numkern.linalg",
        "numkern.ndimage",
    }
    check_works_like(loaded, FUNCTIONS[name])
