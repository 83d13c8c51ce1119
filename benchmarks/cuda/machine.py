"""Finds and describes the GPUs."""

from typing import Any

from numkern.dispatch.gpus import why_no_gpu
from numkern.kernels.compiler import toolchain
from numkern.kernels.runtime.cuda import launch

missing = why_no_gpu


def with_gpus(facts: dict[str, Any]) -> dict[str, Any]:
    """Adds to the machine's description."""
    if reason := missing():
        return facts | {"cuda_missing": reason}
    cupy = launch.cupy()
    numbers = range(cupy.cuda.runtime.getDeviceCount())
    gpus = {f"cuda:{number}": cupy.cuda.runtime.getDeviceProperties(number)["name"].decode() for number in numbers}
    versions = {"CuPy": cupy.__version__, **toolchain.versions()}
    return facts | {"devices": facts["devices"] | gpus, "versions": facts["versions"] | versions}
