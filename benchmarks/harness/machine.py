"""Describes the installation and the machine."""

import importlib.metadata
import platform
from typing import Any

import numkern as nk
from numkern.benchmarks import peers
from numkern.dispatch.options import current
from numkern.kernels.compiler import cache, prebuilt
from numkern.kernels.compiler.simd import host
from numkern.kernels.runtime.cpu.launcher import runner_name


def describe() -> dict[str, Any]:
    libraries = {name: importlib.metadata.version(name) for name in ("numba", "llvmlite")}
    return {
        "versions": {"numkern": nk.__version__, "Python": platform.python_version(), **libraries, **peers.installed()},
        "devices": {"cpu": f"{host.CPU_NAME} ({host.TRIPLE})"},
        "vector_width": {"bits": 8 * host.VECTOR_BYTES, "shape": host.SHAPE},
        "threads": current().threads,
        "runner": runner_name(),
        "prebuilt": prebuilt.is_in_use(),
        "cache_folder": str(cache.folder()),
    }
