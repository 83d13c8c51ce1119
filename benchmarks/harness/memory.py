"""The memory that a training step needs, measured in a new process for each contestant."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

from numkern.benchmarks import peers
from numkern.benchmarks.cases import TRAINING
from numkern.benchmarks.harness.measure import our_run
from numkern.benchmarks.harness.timing import release_freed_memory
from numkern.dispatch.options import current

_STATUS = Path("/proc/self/status")
_STEPS = 3


def peak_bytes() -> dict[str, int]:
    if not _STATUS.exists():
        raise ValueError("--memory reads the peak from /proc, which only Linux has")
    contestants = ["numkern", *(name for name in peers.installed() if name.startswith("PyTorch"))]
    command = [sys.executable, "-c", f"import sys, {__name__} as memory; memory.report(sys.argv[1])"]
    environment = os.environ | {"NUMKERN_THREADS": str(current().threads)}
    return {who: int(subprocess.check_output([*command, who], env=environment)) for who in contestants}


def _status(field: str) -> int:
    return int(_STATUS.read_text().partition(f"{field}:")[2].split()[0]) * 1024


def resident_bytes() -> int:
    if not _STATUS.exists():
        raise ValueError("memory is read from /proc, which only Linux has")
    release_freed_memory()
    return _status("VmRSS")


def report(who: str) -> None:
    """Print how far the resident memory rises over what the code, the weights and the images take."""
    tiny, arrays = dataclasses.replace(TRAINING, batch=2, side=32), TRAINING.arrays()
    with peers.limited_to(current().threads):
        warm_up, step = (
            our_run(case, given) if who == "numkern" else peers.runs_of(case, given, [who])[who]
            for case, given in ((tiny, [arrays[0], *tiny.arrays()[1:]]), (TRAINING, arrays))
        )
        warm_up()
        del warm_up
        release_freed_memory()
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        before = _status("VmRSS")
        for _ in range(_STEPS):
            step()
    print(_status("VmHWM") - before)
