import os
import shutil
from collections import Counter

import pytest
from hypothesis import HealthCheck, settings
from support import ROOT
from support.sampling import left_out

from numkern.benchmarks import peers
from numkern.dispatch.registry import OPS, Op
from numkern.fusion.rewrites import custom

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reads it at its import

# A first example may have to compile its kernel, so time limits would only make the tests flaky.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=150, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("seeded"), derandomize=False, max_examples=5000)
settings.load_profile("seeded")


@pytest.fixture
def registry(monkeypatch):
    """Forget the kernels and rewrites that a test registers."""
    monkeypatch.setattr(custom, "_registered", ())
    before = {op: op.kernels for op in OPS.values()}
    yield
    for op, kernels in before.items():
        op.kernels, op.version = kernels, op.version + 1
    Op.edits += 1


@pytest.fixture
def installed(tmp_path):
    """A copy of the package, to edit or to lock."""
    shutil.copytree(ROOT / "api", package := tmp_path / "site/numkern")
    for part in ("dispatch", "fusion", "kernels"):
        shutil.copytree(ROOT / part, package / part)
    return package


def pytest_collection_modifyitems(config, items):
    """The longest tests start first, so that the others run beside them."""
    if not os.environ.get("EXHAUSTIVE"):
        skipped = left_out(items) | {item for item in items if item.get_closest_marker("slow")}
        config.hook.pytest_deselected(items=[item for item in items if item in skipped])
        items[:] = [item for item in items if item not in skipped]
    items.sort(key=lambda item: item.path.name != "test_targets.py")


def pytest_terminal_summary(terminalreporter):
    """A run that passes has not checked what it skipped, so it ends by naming that."""
    reasons = Counter(
        report.longrepr[2].removeprefix("Skipped: ") for report in terminalreporter.stats.get("skipped", [])
    )
    lines = [f"{count} skipped: {reason}" for reason, count in reasons.most_common()]
    if missing := [name for name in peers.NAMES if name not in peers.installed()]:
        lines.append(f"No benchmark was compared with {', '.join(missing)}: not installed. .ci/run installs them.")
    if not os.environ.get("EXHAUSTIVE"):
        lines.append("The slow tests were left out, and the large tables were sampled. make test-all runs them all.")
    if lines:
        terminalreporter.section("not checked")
        terminalreporter.write_line("\n".join(lines))
