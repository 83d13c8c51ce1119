"""A pytest plugin that puts numkern's filters in the place of SciPy's, and counts the tests that call them."""

import functools

import pytest
import scipy.ndimage
from scipy._lib._array_api import xp_capabilities_table

from numkern import ndimage

calls, callers = [], set()


def _counted(name):
    @functools.wraps(getattr(ndimage, name))
    def call(*args, **kwargs):
        calls.append(name)
        return getattr(ndimage, name)(*args, **kwargs)

    xp_capabilities_table[call] = xp_capabilities_table[getattr(scipy.ndimage, name)]  # their tests look it up
    return call


for _name in ndimage.__all__:
    setattr(scipy.ndimage, _name, _counted(_name))


@pytest.fixture(autouse=True)
def _counting(request):
    calls.clear()
    yield
    if calls:
        callers.add(request.node.nodeid)


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"{len(callers)} tests called numkern")
