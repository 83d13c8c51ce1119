"""The same calls in PyTorch, CuPy and cupyx.scipy, on the current GPU."""

import importlib.util
from typing import Any

from numkern.benchmarks import network_peers, peers
from numkern.benchmarks.families import Case, Network
from numkern.benchmarks.pytorch_peer import pytorch_run
from numkern.benchmarks.timing import Run
from numkern.kernels.cuda import launch


def why_no_pytorch() -> str | None:
    if importlib.util.find_spec("torch") is None:
        return "PyTorch is not installed"
    import torch

    return None if torch.cuda.is_available() else "this build of PyTorch cannot use the GPU"


def pytorch_runs(case: Case | Network, host_arrays: list[Any], device: str) -> dict[str, Run | None]:
    import torch

    torch.backends.cudnn.benchmark = True  # it tries its algorithms on the first call
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    if isinstance(case, Case):
        return {"PyTorch": pytorch_run(case, host_arrays, device)}
    return {
        name: network_peers.pytorch_run(case, host_arrays, device, channels_last=name.endswith("NHWC"))
        for name in ("PyTorch", "PyTorch NHWC")
    }


def runs_of(case: Case | Network, host_arrays: list[Any], arrays: list[Any]) -> dict[str, Run]:
    runs = {} if why_no_pytorch() else pytorch_runs(case, host_arrays, f"cuda:{launch.current_gpu().number}")
    if isinstance(case, Case):
        runs["CuPy"] = peers.numpy_run(case, arrays, launch.cupy())
        runs["cupyx"] = peers.scipy_run(case, arrays, "cupyx.scipy")
    return {name: run for name, run in runs.items() if run}
