"""The benchmark cases under pytest-benchmark: `pytest benchmarks -k conv3x3`."""

from collections.abc import Iterator
from typing import Any

import pytest

import numkern as nk
from numkern.benchmarks import peers
from numkern.benchmarks.cases import CASES, Case
from numkern.benchmarks.measure import check_agreement, contestants
from numkern.benchmarks.timing import keep_freed_memory
from numkern.dispatch.options import current


@pytest.fixture(autouse=True, scope="module")
def _equal_terms() -> Iterator[None]:
    keep_freed_memory()
    with peers.limited_to(current().threads):
        yield


@pytest.mark.parametrize("who", ["numkern", *peers.installed()])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_speed(benchmark: Any, case: Case, who: str) -> None:
    runs = contestants(case, case.arrays())
    if who not in runs:
        pytest.skip(f"{who} has no {case.op}")
    benchmark.group = case.name
    with nk.options(include=case.include):
        for peer in list(runs)[1:2] if who == "numkern" else [who]:
            check_agreement(case, runs["numkern"](), peer, runs[peer]())
        benchmark(runs[who])
