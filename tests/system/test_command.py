"""The `numkern` command and the benchmarks. Nothing here depends on a time."""

import dataclasses
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from rich.console import Console
from support import ROOT

import numkern as nk
from numkern.benchmarks import peers
from numkern.benchmarks.cases import CASES, TRAINING, filters, new_shapes, packages, select
from numkern.benchmarks.cases.families import Case, Network
from numkern.benchmarks.harness import measure, report, timing
from numkern.cli.main import main


def test_info(capsys):
    assert main(["info"]) == 0
    text = capsys.readouterr().out
    assert all(word in text for word in (nk.__version__, "numba", "vector width", "threads", "cpu", "cache folder"))
    assert main(["info", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["vector_width"]["bits"] in (128, 256, 512)


def test_list(capsys):
    assert main(["bench", "--list"]) == 0
    assert len(set(capsys.readouterr().out.split())) == len(CASES) + len(
        [*new_shapes.CASES, *new_shapes.OPTIMISED, *packages.CASES]
    )
    assert main(["bench", "conv3x3/*-n32-", "--list"]) == 0
    assert all(name.startswith("conv3x3/") and "-n32-" in name for name in capsys.readouterr().out.split())
    assert 0 < len(select("demo")) < 12


def test_table_and_chart(capsys, tmp_path):
    assert main(["bench", "softmax/1024", "--rounds", "1", "--plot", str(tmp_path / "chart.png")]) == 0
    text = capsys.readouterr().out
    assert all(word in text for word in ("softmax/1024x1000", "simd", "GB/s", "of peak", "SciPy"))
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_json(capsys):
    assert main(["bench", "conv-tiny", "--json", "--threads", "1", "--rounds", "1"]) == 0
    report = json.loads(capsys.readouterr().out)
    (result,) = report["results"]
    assert (report["version"], report["machine"]["threads"], result["unit"]) == (1, 1, "GFLOP/s")
    assert result["times_faster"]["NumPy"] == pytest.approx(result["peer_seconds"]["NumPy"] / result["seconds"])


def test_unknown_pattern(capsys):
    assert main(["bench", "nonsense"]) == 1
    assert "no case matches 'nonsense'" in capsys.readouterr().err


@pytest.mark.parametrize("flags", [["--threads", "0"], ["--plot", "chart.txt"], ["--plot", "no/such/folder/chart.png"]])
def test_bad_flags_are_refused_before_timing(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *flags])
    assert flags[1] in capsys.readouterr().err


def test_a_wrong_result_is_not_timed(registry, capsys):
    nk.register("relu", priority=0)(np.abs)
    assert main(["bench", "pointwise/relu", "--rounds", "1"]) == 1
    assert "differs" in capsys.readouterr().err


SMALL = [case for case in CASES if isinstance(case, Case) and (case.flops or 0) < 2e10 and "ndimage" not in case.group]
ONE_OF_EACH_KIND = [
    *{(case.op, case.group, case.settings.get("layout")): case for case in SMALL}.values(),
    *(dataclasses.replace(case, side=64) for case in CASES if isinstance(case, Network) and case.batch > 1),
]


@pytest.mark.parametrize("case", ONE_OF_EACH_KIND, ids=lambda case: case.name)
@pytest.mark.sampled(2)
def test_peers_compute_the_same(case):
    arrays = case.arrays()
    ours = measure.our_run(case, arrays)()
    for peer, run in peers.runs_of(case, arrays).items():
        measure.check_agreement(case, ours, peer, run())


@pytest.mark.parametrize("case", filters.CASES[::2], ids=lambda case: case.name)
def test_filters_are_timed_beside_their_peers(case, monkeypatch):
    monkeypatch.setattr(timing, "TURN_SECONDS", 0)
    small = dataclasses.replace(case, shapes=(tuple(size // 8 for size in case.shapes[0]), *case.shapes[1:]))
    result = measure.measure(small, 2, 1)
    assert result.kernel == "simd" and {"SciPy"} <= set(result.times_faster) <= {"SciPy", "OpenCV"}


def test_a_network_is_timed_beside_every_installed_runtime(capsys):
    assert main(["bench", "network/inference-resnet18-n1", "--json", "--rounds", "1"]) == 0
    (result,) = json.loads(capsys.readouterr().out)["results"]
    assert set(result["times_faster"]) == set(peers.installed()) - {"NumPy", "NumPy loop", "OpenCV", "SciPy"}


def test_tables_fit_a_narrow_terminal():
    def result(name, kernel, *peers):
        return measure.Result(name, "group", kernel, 0.12, 228.3, "GFLOP/s", 190, 1.2, {}, dict.fromkeys(peers, 12.25))

    op = result(max((case.name for case in CASES), key=len), "winograd", "PyTorch", "NumPy", "SciPy")
    network = result(TRAINING.name, "fused", "PyTorch", "PyTorch NHWC", "ONNX Runtime", "OpenVINO")
    console = Console(width=80, record=True)
    console.print(*report.tables([op, network], "float32.", report.PEAKS["cpu"], 80))
    text = console.export_text()
    assert "…" not in text and TRAINING.name in text and text.count("12.25x") == 3 + 6 + 4


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.slow
def test_memory(capsys):
    assert main(["bench", "--memory", "--json"]) == 0
    peaks = json.loads(capsys.readouterr().out)["peak_bytes"]
    gradients = sum(weight.nbytes for weight in TRAINING.arrays()[0].values())
    assert gradients < peaks["numkern"] <= peaks.get("PyTorch", np.inf)


def test_cases_run_under_pytest_benchmark():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "benchmarks",
        "-k",
        "tiny",
        "--benchmark-max-time=0.01",
        "-p",
        "no:cacheprovider",
    ]
    alone = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_XDIST")}
    done = subprocess.run(command, cwd=ROOT, env=alone, capture_output=True, text=True, check=False)
    assert done.returncode == 0 and "benchmark 'conv-tiny" in done.stdout, done.stdout
