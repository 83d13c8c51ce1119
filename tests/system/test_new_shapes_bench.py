"""`numkern bench new-shapes`, and the models of `--startup`. Nothing here depends on a time or downloads anything."""

import dataclasses
import json
import sys

import huggingface_hub
import numpy as np
import pytest

import numkern as nk
from numkern.benchmarks.cases import new_shapes
from numkern.benchmarks.cases.new_shapes import UNTIMED_CALLS
from numkern.benchmarks.harness import startup
from numkern.benchmarks.harness.new_shapes import measure_series
from numkern.benchmarks.peers.runtimes import onnx_runtime_session
from numkern.cli import bench
from numkern.cli.main import main

CASES = {case.label: case for case in new_shapes.CASES}


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    def refuse(*place):
        raise OSError("offline")

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *place: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)


def test_the_cases_are_listed_but_run_only_on_request(capsys, monkeypatch):
    assert main(["bench", "new-shapes", "--list"]) == 0
    assert capsys.readouterr().out.split() == [case.name for case in CASES.values()]
    monkeypatch.setattr(bench, "CASES", bench.select("conv-tiny"))
    assert main(["bench", "--json", "--rounds", "1"]) == 0
    assert [result["group"] for result in json.loads(capsys.readouterr().out)["results"]] == ["conv-tiny"]


@pytest.mark.parametrize("label", sorted(CASES.keys() - {"decoder"}))
def test_no_shape_comes_twice(label):
    case = CASES[label]
    rounds = case.inputs(4) if isinstance(case, new_shapes.FilterSeries) else [case.inputs()]
    shapes = {tuple(each.shape for each in feeds.values()) for inputs in rounds for feeds in inputs}
    assert len(shapes) == len(rounds) * (UNTIMED_CALLS + case.calls)


def test_rounds_that_would_repeat_a_crop_are_refused(capsys):
    assert main(["bench", "new-shapes/laplace", "--rounds", "100"]) == 1
    assert "too few shapes" in capsys.readouterr().err


@pytest.mark.parametrize("label", ["detector", "recogniser", "crnn"])
def test_the_built_models_have_open_axes(label):
    case = dataclasses.replace(CASES[label], calls=0)
    session = onnx_runtime_session(case.source())
    first, second = (session.run(None, feeds)[0] for feeds in case.inputs()[:2])
    assert first.shape != second.shape
    assert np.isfinite(first).all()


def test_each_load_of_the_decoder_sees_its_cache_grow(monkeypatch):
    lengths = []
    run = nk.onnx.Model.run

    def noting(model, names, feeds):
        lengths.append(feeds["past_v3"].shape[2])
        return run(model, names, feeds)

    monkeypatch.setattr(nk.onnx.Model, "run", noting)
    result = measure_series(dataclasses.replace(CASES["decoder"], calls=2), rounds=1)
    assert lengths == 2 * list(range(UNTIMED_CALLS + 2))
    assert set(result.times_faster) == {"ONNX Runtime"}


def test_json_and_chart(capsys, tmp_path):
    assert main(["bench", "new-shapes/laplace", "--json", "--rounds", "1", "--plot", str(tmp_path / "chart.png")]) == 0
    report = json.loads(capsys.readouterr().out)
    (result,) = report["results"]
    assert (report["version"], list(report["summary"])) == (1, ["new-shapes"])
    assert result["times_faster"]["SciPy"] == pytest.approx(result["peer_seconds"]["SciPy"] / result["seconds"])


def test_a_wrong_result_is_an_error(capsys, monkeypatch):
    monkeypatch.setattr(nk.ndimage, "laplace", np.abs)
    assert main(["bench", "new-shapes/laplace", "--rounds", "1"]) == 1
    assert "differs from SciPy's" in capsys.readouterr().err


@pytest.mark.parametrize("package", [None, "huggingface_hub", "onnx", "onnxruntime"])
def test_a_case_that_cannot_run_is_left_out(package, capsys, monkeypatch):
    if package:
        monkeypatch.setitem(sys.modules, package, None)
    assert main(["bench", "new-shapes/piper", "--json"]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["results"] == []
    assert f"new-shapes/piper is left out: {f'pip install {package}' if package else 'cannot download'}" in printed.err


def test_startup_shows_the_models_that_can_run(capsys, monkeypatch):
    monkeypatch.setattr(startup, "_seconds", lambda code, *_, **__: 2.0 if "onnxruntime" in code else 3.0)
    assert main(["bench", "--startup"]) == 0
    printed = capsys.readouterr()
    (row,) = (line for line in printed.out.splitlines() if "ResNet-18" in line)
    assert row.split() == ["ResNet-18", "3.00", "s", "2.00", "s", "1.5x"]
    assert "MiniLM is left out" in printed.err

    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert startup.model_seconds() == {}


def test_startup_does_not_time_python_compiling_the_source(monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    assert startup._seconds("import sys; assert not sys.dont_write_bytecode") > 0
