import os
import zlib

import pytest
from hypothesis import HealthCheck, settings

from numkern.dispatch.registry import OPS
from numkern.fusion.rewrites import custom

# A first example may have to compile its kernel, so time limits would only make the tests flaky.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=250, suppress_health_check=list(HealthCheck)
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


def _is_in_sample(item):
    """The same cases on every run. A real GPU is quick enough for all."""
    mark = item.get_closest_marker("sampled")
    return not mark or item.get_closest_marker("gpu") or zlib.crc32(item.name.encode()) % mark.args[0] == 0


def pytest_collection_modifyitems(config, items):
    """The longest tests start first, so that the others run beside them."""
    if not os.environ.get("EXHAUSTIVE"):
        config.hook.pytest_deselected(items=[item for item in items if not _is_in_sample(item)])
        items[:] = filter(_is_in_sample, items)
    items.sort(key=lambda item: item.path.name != "test_targets.py")
