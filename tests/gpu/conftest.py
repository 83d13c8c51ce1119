"""Each test that takes `cp` runs twice: on the stand-in for CuPy, and, marked `gpu`, on CuPy itself."""

import functools
import importlib
import sys

import pytest

from numkern.benchmarks.cuda import machine
from numkern.kernels.cuda import launch, toolchain


@pytest.fixture
def emulated(monkeypatch):
    if reason := toolchain.missing():
        pytest.skip(reason)
    pytest.importorskip("cupy", reason=f"CuPy is not installed: {toolchain.EXTRAS}")
    from emulator import cupy

    from numkern.kernels.cuda.language import Build

    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setitem(sys.modules, "cupyx.scipy.special", cupy.special)
    monkeypatch.setitem(sys.modules, "cupyx.scipy.ndimage", cupy.ndimage)
    monkeypatch.setitem(sys.modules, "cupyx.scipy.linalg", cupy.scipy_linalg)
    monkeypatch.setattr(Build, "machine_code", lambda build, capability: build.ptx(capability).encode())
    monkeypatch.setattr(launch, "gpu_numbered", _emulated_gpu)
    monkeypatch.setattr(cupy.state, "launches", [])
    monkeypatch.setattr(cupy.state, "backwards", False)
    return cupy


_emulated_gpu = functools.cache(launch.Gpu)  # so that no plan or loaded kernel is shared with a real one


@pytest.fixture(params=["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def cp(request):
    if request.param == "emulated":
        return request.getfixturevalue("emulated")
    if reason := machine.missing():
        pytest.skip(reason)
    return importlib.import_module("cupy")
