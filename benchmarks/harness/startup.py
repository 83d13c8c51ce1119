"""Times a new process's first calls, beside a *start*: a process that compiles one empty Numba function."""

import compileall
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

_START = "import numba; numba.njit(lambda: None)()"
_IMPORTS = "import numpy as np, numkern as nk; ones = lambda *shape: np.ones(shape, 'f')"
_CONV = "nk.conv(ones(8, 64, 56, 56), ones(64, 64, {0}, {0}))"
_STEP = """
def loss(weights, images, labels):
    strided, plain, scale, shift, w, b = weights
    x = nk.relu(nk.conv(images, strided, stride=2, padding=3))
    x = nk.relu(nk.batch_norm_train(nk.conv(x, plain, padding=1), scale, shift).y)
    return nk.cross_entropy(nk.linear(nk.global_pool(nk.pool(x, 2)), w, b), labels)

random = np.random.default_rng(0).standard_normal
shapes = (32, 3, 7, 7), (32, 32, 3, 3), 32, 32, (10, 32), 10
nk.value_and_grad(loss)([random(shape, 'f') for shape in shapes], random((8, 3, 64, 64), 'f'), np.arange(8))
"""
_WORK = {"3x3 conv": _CONV.format(3), "1x1 conv": _CONV.format(1), "training step": _STEP}
_TRIES = 3  # the fastest counts


def _seconds(code: str, cache: str = "", **environment: str) -> float:
    """With an empty cache, unless one is given."""
    with tempfile.TemporaryDirectory() as empty:
        start, settings = time.perf_counter(), os.environ | environment | {"NUMKERN_CACHE_DIR": cache or empty}
        subprocess.run([sys.executable, "-c", code], env=settings, check=True)
        return time.perf_counter() - start


def _from_wheel(wheel: Path) -> float:
    if not zipfile.is_zipfile(wheel):
        raise ValueError(f"{wheel} is no wheel; `make wheel` puts one in dist/")
    with tempfile.TemporaryDirectory() as site, zipfile.ZipFile(wheel) as contents:
        contents.extractall(site)
        compileall.compile_dir(site, quiet=1)  # as pip does
        return min(_seconds(_IMPORTS + _STEP, PYTHONPATH=site) for _ in range(_TRIES))


def startup_seconds(wheel: Path | None = None) -> dict[str, float]:
    """The start comes first."""
    from_wheel = {"training step, empty cache, from the wheel": _from_wheel(wheel)} if wheel else {}
    seconds = {"an empty Numba function": min(_seconds(_START) for _ in range(_TRIES))}
    for name, work in _WORK.items():
        with tempfile.TemporaryDirectory() as cache:
            seconds[f"{name}, empty cache"] = _seconds(f"{_IMPORTS}\n{work}", cache)
            seconds[f"{name}, warm cache"] = min(_seconds(f"{_IMPORTS}\n{work}", cache) for _ in range(_TRIES))
    return seconds | from_wheel
