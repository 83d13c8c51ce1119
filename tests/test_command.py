"""The `numkern` command and the benchmarks. Nothing here depends on a time."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from support import ROOT

import numkern as nk
from numkern.benchmarks import measure
from numkern.benchmarks.cases import CASES, select
from numkern.benchmarks.cli import main


def test_info(capsys):
    assert main(["info"]) == 0
    text = capsys.readouterr().out
    assert all(word in text for word in (nk.__version__, "numba", "vector width", "threads", "cpu", "cache folder"))
    assert main(["info", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["vector_width"]["bits"] in (128, 256, 512)


def test_list(capsys):
    assert main(["bench", "--list"]) == 0
    assert len(set(capsys.readouterr().out.split())) == len(CASES)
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


@pytest.mark.parametrize(
    "case",
    {(case.op, case.group, case.settings.get("layout")): case for case in CASES}.values(),
    ids=lambda case: case.name,
)
def test_peers_compute_the_same(case):
    ours, *theirs = measure.contestants(case, case.arrays()).items()
    for peer, run in theirs:
        measure.check_agreement(case, ours[1](), peer, run())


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
