"""Times a new process's first calls, beside a *start*: a process that compiles one empty Numba function.

ONNX models are timed beside a process that runs them in ONNX Runtime.
"""

import compileall
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

from numkern.benchmarks.cases.downloads import MINILM, Unavailable, downloaded, require
from numkern.benchmarks.cases.families import Network
from numkern.benchmarks.peers.networks import onnx_model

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
# Pip writes a package's bytecode when it installs it. A checkout has none until Python is allowed to write it.
_WITH_BYTECODE = {"PYTHONDONTWRITEBYTECODE": ""}

# The script prints how long it took to import the two packages that numkern cannot make any faster.
_IN_NUMKERN = """
import time
start = time.perf_counter()
import numba, onnx
print(time.perf_counter() - start)
import numpy as np, numkern.onnx
numkern.onnx.load({path!r}).run(None, {feeds})
"""
_IN_ONNX_RUNTIME = """
import numpy as np, onnxruntime
onnxruntime.disable_telemetry_events()
onnxruntime.InferenceSession({path!r}, providers=["CPUExecutionProvider"]).run(None, {feeds})
"""
_FEEDS = {
    "ResNet-18": "{'images': np.ones((1, 3, 224, 224), 'f')}",
    "MiniLM": "dict.fromkeys(['input_ids', 'attention_mask', 'token_type_ids'], np.ones((1, 20), np.int64))",
}
# Each model has two keys among the times: that of numkern, and that of ONNX Runtime.
MODEL_KEYS = {
    name: (f"{name}, warm cache, less importing numba and onnx", f"{name} in ONNX Runtime") for name in _FEEDS
}


def _seconds(code: str, cache: str = "", **environment: str) -> float:
    """With an empty cache, unless one is given. If the code prints a time, that time is taken off."""
    with tempfile.TemporaryDirectory() as empty:
        settings = os.environ | _WITH_BYTECODE | environment | {"NUMKERN_CACHE_DIR": cache or empty}
        start = time.perf_counter()
        done = subprocess.run([sys.executable, "-c", code], env=settings, check=True, stdout=subprocess.PIPE)
        return time.perf_counter() - start - float(done.stdout or 0)


def _from_wheel(wheel: Path) -> float:
    if not zipfile.is_zipfile(wheel):
        raise ValueError(f"{wheel} is no wheel; `make wheel` puts one in dist/")
    with tempfile.TemporaryDirectory() as site, zipfile.ZipFile(wheel) as contents:
        contents.extractall(site)
        compileall.compile_dir(site, quiet=1)  # as pip does
        return min(_seconds(_IMPORTS + _STEP, PYTHONPATH=site) for _ in range(_TRIES))


def _model_file(name: str, folder: Path) -> Path:
    if name == "MiniLM":
        return downloaded(*MINILM)
    case = Network(18, 1)
    weights, images, _ = case.arrays()
    path = folder / "resnet18.onnx"
    path.write_bytes(onnx_model(case, weights, images))
    return path


def _first_call_seconds(path: Path, feeds: str, cache: str) -> tuple[float, float]:
    """Returns the times of numkern and of ONNX Runtime to import, load the model and call it once."""
    ours = _IN_NUMKERN.format(path=str(path), feeds=feeds)
    theirs = _IN_ONNX_RUNTIME.format(path=str(path), feeds=feeds)
    _seconds(ours, cache)  # This run fills the cache.
    tries = [(_seconds(ours, cache), _seconds(theirs, ORT_DISABLE_TELEMETRY="1")) for _ in range(_TRIES)]
    return min(each[0] for each in tries), min(each[1] for each in tries)


def model_seconds() -> dict[str, float]:
    """Returns the times under `MODEL_KEYS`. A model that cannot be run here is left out, with a note."""
    seconds: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache:
        for name, feeds in _FEEDS.items():
            try:
                require("onnx", "onnxruntime")
                path = _model_file(name, Path(folder))
            except Unavailable as reason:
                print(f"{name} is left out: {reason}", file=sys.stderr)
                continue
            seconds.update(zip(MODEL_KEYS[name], _first_call_seconds(path, feeds, cache), strict=True))
    return seconds


def startup_seconds(wheel: Path | None = None) -> dict[str, float]:
    """The start comes first."""
    from_wheel = {"training step, empty cache, from the wheel": _from_wheel(wheel)} if wheel else {}
    _seconds(_IMPORTS)  # This run writes the bytecode.
    seconds = {"an empty Numba function": min(_seconds(_START) for _ in range(_TRIES))}
    for name, work in _WORK.items():
        with tempfile.TemporaryDirectory() as cache:
            seconds[f"{name}, empty cache"] = _seconds(f"{_IMPORTS}\n{work}", cache)
            seconds[f"{name}, warm cache"] = min(_seconds(f"{_IMPORTS}\n{work}", cache) for _ in range(_TRIES))
    return seconds | from_wheel | model_seconds()
