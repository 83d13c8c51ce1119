"""`numkern bench --device cuda`. Nothing here depends on a time."""

import dataclasses
import json
import sys

import pytest
from gpu_support import is_emulated

from numkern.benchmarks.cli import main
from numkern.benchmarks.cuda import cases, machine, measure, peers
from numkern.benchmarks.families import Case, convs, filtering, gradient, on_images, product

SMALL = [
    *convs("resnet", (2, 16, 16, 8, 3, 1)),
    gradient("conv_backward", 2, 16, 16, 8, 3, 2),
    dataclasses.replace(product("gemm", (32, 48), (48, 16)), dtype="float16"),
    filtering(20, 3),
    *on_images("pool", "", (2, 8, 8), window=3, stride=2, padding=1),
    *on_images("batch_norm", "", (2, 8, 8), *[(8,)] * 4),
    Case("pieces", "concat", "concat", ((2, 3), (2, 3)), {"axis": 1}),
    *(Case("pointwise", op, op, ((9, 30),)) for op in ("relu", "gelu", "softmax")),
]


@pytest.fixture
def small(cp, monkeypatch):
    monkeypatch.setattr(cases, "CASES", SMALL)
    monkeypatch.setattr(measure, "_PEAK_SIDE", 64)
    if is_emulated(cp):
        monkeypatch.setattr(peers, "why_no_pytorch", lambda: "it cannot be emulated")


def test_json(small, capsys):
    assert main(["bench", "--device", "cuda", "--json", "--rounds", "1"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["device"] == "cuda" and "cuda:0" in report["machine"]["devices"]
    assert [result["name"] for result in report["results"]] == [case.name for case in SMALL]
    assert all(result["kernel"].startswith("cuda") and result["seconds"] > 0 for result in report["results"])
    assert {"CuPy", "cupyx"} <= {peer for result in report["results"] for peer in result["times_faster"]}


def test_table(small, capsys):
    assert main(["bench", "relu", "--device", "cuda", "--rounds", "1"]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert all(word in text for word in ("pointwise/relu", "GB/s", "CuPy", "TF32 off"))


def test_what_is_missing_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert main(["bench", "--device", "cuda"]) == 1
    assert "numkern[cuda13]" in capsys.readouterr().err
    assert main(["info"]) == main(["bench", "--device", "cuda", "--list"]) == 0
    text = capsys.readouterr().out
    assert machine.missing() in text and "resnet/nchw-n64-c64-f64-56px-k3s1" in text
    assert main(["bench", "--device", "cuda", "--memory"]) == 1


def test_every_case_has_a_name_of_its_own():
    assert len({case.name for case in cases.CASES}) == len(cases.CASES)


@pytest.mark.parametrize(
    "case", {case.op: case for case in cases.CASES if isinstance(case, Case)}.values(), ids=lambda case: case.op
)
def test_pytorch_keeps_every_tensor_on_the_device(case):
    """Its meta device computes nothing, but refuses tensors from the CPU."""
    pytest.importorskip("torch")
    if run := peers.pytorch_runs(case, case.arrays(), "meta")["PyTorch"]:
        result = run()
        assert (result[0] if isinstance(result, tuple) else result).is_meta
