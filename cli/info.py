"""`numkern info`."""

import argparse
import functools
import json
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from numkern.benchmarks.cuda import builds
from numkern.benchmarks.cuda import machine as gpu_machine
from numkern.benchmarks.harness import machine, report


def _cuda_kernels(as_json: bool, ptx_folder: Path | None) -> None:
    with Progress(console=Console(stderr=True), transient=True) as progress:
        rows = builds.rows(ptx_folder, functools.partial(progress.track, description="Compiling"))
    if as_json:
        print(json.dumps(rows, indent=2))
        return
    caption = f"Each figure is the larger for {' and '.join(f'sm_{each}' for each in builds.ARCHITECTURES)}."
    table = report.table_of(["op", "kernel", "dtype"], [name.replace("_", "\n") for name in builds.FIGURES], caption)
    for row in rows:
        table.add_row(*map(str, row.values()))
    report.console().print(table)


def run(arguments: argparse.Namespace) -> None:
    if arguments.cuda_kernels or arguments.ptx:
        _cuda_kernels(arguments.json, arguments.ptx)
        return
    facts = gpu_machine.with_gpus(machine.describe())
    if arguments.json:
        print(report.as_json(**facts))
        return
    rows = {
        **facts["versions"],
        "devices": ", ".join(f"{device}: {name}" for device, name in facts["devices"].items()),
        **({"no CUDA": facts["cuda_missing"]} if "cuda_missing" in facts else {}),
        "vector width": "{bits} bits ({shape})".format(**facts["vector_width"]),
        "threads": f"{facts['threads']} ({facts['runner']} runner)",
        "kernels": "built ahead, from the wheel" if facts["prebuilt"] else "compiled on first use",
        "cache folder": facts["cache_folder"],
    }
    for name, value in rows.items():
        print(f"{name:14}{value}")
