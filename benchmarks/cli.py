"""The `numkern` command."""

import argparse
import functools
import importlib.util
import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress

import numkern as nk
from numkern.benchmarks import machine, peers, report
from numkern.benchmarks.cases import CASES, TRAINING, Case, Network, select
from numkern.benchmarks.cuda import builds
from numkern.benchmarks.cuda import cases as gpu_cases
from numkern.benchmarks.cuda import machine as gpu_machine
from numkern.benchmarks.cuda import measure as gpu_measure
from numkern.benchmarks.cuda import peers as gpu_peers
from numkern.benchmarks.measure import Disagreement, Result, measure
from numkern.benchmarks.memory import peak_bytes
from numkern.benchmarks.startup import startup_seconds
from numkern.benchmarks.timing import keep_freed_memory
from numkern.dispatch.options import current
from numkern.kernels.cuda.launch import current_gpu


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def _chart_path(text: str) -> Path:
    """Refuse now what would otherwise fail after all the timing."""
    path = Path(text)
    if importlib.util.find_spec("matplotlib") is None:
        raise argparse.ArgumentTypeError("charts need matplotlib: pip install matplotlib")
    if path.suffix.lower() not in (".png", ".svg", ".pdf", ".jpg", ".jpeg"):
        raise argparse.ArgumentTypeError(f"{text!r} must end in .png, .svg, .pdf or .jpg")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write {text!r}")
    return path


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="numkern", description=nk.__doc__)
    parser.add_argument("--version", action="version", version=f"numkern {nk.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    bench = commands.add_parser("bench", help="time the kernels beside the installed peers")
    bench.set_defaults(command=_bench)
    bench.add_argument(
        "pattern", nargs="?", default="", metavar="PATTERN", help="part of a case's name, with * and ?; or 'demo'"
    )
    bench.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="each has its own cases and peers")
    bench.add_argument("--list", action="store_true", help="name the cases without running them")
    bench.add_argument("--json", action="store_true", help="print JSON in place of the table")
    bench.add_argument("--threads", type=_positive, metavar="N", help="for numkern and the peers alike")
    bench.add_argument(
        "--rounds", type=_positive, default=3, metavar="N", help="turns that each contestant gets (default: 3)"
    )
    bench.add_argument("--plot", type=_chart_path, metavar="FILE", help="also draw the ratios")
    bench.add_argument("--startup", action="store_true", help="time a new process's first call instead")
    bench.add_argument("--memory", action="store_true", help="measure the peak memory of a training step instead")

    info = commands.add_parser("info", help="show versions, vector width, threads, devices and the cache folder")
    info.set_defaults(command=_info)
    info.add_argument("--json", action="store_true", help="print JSON")
    info.add_argument(
        "--cuda-kernels", action="store_true", help="compile the CUDA kernels, and show what each needs instead"
    )
    info.add_argument(
        "--ptx", type=Path, metavar="DIR", help="as --cuda-kernels, and write each KERNEL.DTYPE.ptx there"
    )
    return parser


def _console() -> Console:
    return Console(width=None if sys.stdout.isatty() else 130)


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
    _console().print(table)


def _info(arguments: argparse.Namespace) -> None:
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
        "cache folder": facts["cache_folder"],
    }
    for name, value in rows.items():
        print(f"{name:14}{value}")


def _startup(as_json: bool) -> None:
    with Console(stderr=True).status("Compiling in new processes"):
        seconds = startup_seconds()
    if as_json:
        print(report.as_json(machine=machine.describe(), startup_seconds=seconds))
        return
    table = report.table_of(["a new process that runs"], ["time", "ratio"])
    baseline = next(iter(seconds.values()))
    for name, time in seconds.items():
        table.add_row(name, f"{time:.2f} s", f"{time / baseline:.1f}x")
    _console().print(table)


def _memory(as_json: bool) -> None:
    with Console(stderr=True).status("Training in new processes"):
        peaks = peak_bytes()
    if as_json:
        print(report.as_json(machine=machine.describe(), peak_bytes=peaks))
        return
    table = report.table_of([TRAINING.name], ["peak memory", "ratio"])
    for name, peak in peaks.items():
        table.add_row(name, f"{peak / 1e6:.0f} MB", f"{peak / peaks['numkern']:.2f}x")
    _console().print(table)


def _measure_all(cases: Sequence[Case | Network], measure_one: Callable[[Case | Network], Result]) -> list[Result]:
    results: list[Result] = []
    # The bar is drawn between cases only: a thread that refreshed it would disturb the timing.
    with Progress(console=Console(stderr=True), auto_refresh=False, transient=True) as progress:
        bar = progress.add_task("", total=len(cases))
        for case in cases:
            progress.update(bar, description=f"{case.name:48}", completed=len(results), refresh=True)
            with nk.options(include=case.include):
                results.append(measure_one(case))
    return results


Measured = tuple[dict[str, Any], str, list[Result]]  # the machine, a caption and the results


def _on_cpu(cases: Sequence[Case | Network], arguments: argparse.Namespace) -> Measured:
    if arguments.threads and not peers.can_limit_blas():
        print("NumPy and SciPy keep their own number of threads: pip install threadpoolctl", file=sys.stderr)
    keep_freed_memory()
    with nk.options(threads=arguments.threads), peers.limited_to(threads := current().threads):
        results = _measure_all(cases, lambda case: measure(case, threads, arguments.rounds))
        return machine.describe(), f"float32, threads: {threads}.", results


def _on_gpu(cases: Sequence[Case | Network], arguments: argparse.Namespace) -> Measured:
    if reason := gpu_machine.missing():
        raise ValueError(reason)
    if reason := gpu_peers.why_no_pytorch():
        print(f"cuDNN is left out: {reason}", file=sys.stderr)
    facts = gpu_machine.with_gpus(machine.describe())
    caption = f"{facts['devices'][f'cuda:{current_gpu().number}']}, float32 unless named, TF32 off."
    return facts, caption, _measure_all(cases, lambda case: gpu_measure.measure(case, arguments.rounds))


def _bench(arguments: argparse.Namespace) -> None:
    on_gpu = arguments.device == "cuda"
    if on_gpu and (arguments.startup or arguments.memory or arguments.threads):
        raise ValueError("--startup, --memory and --threads are for the CPU")
    if arguments.startup:
        return _startup(arguments.json)
    if arguments.memory:
        with nk.options(threads=arguments.threads):
            return _memory(arguments.json)
    cases = select(arguments.pattern, gpu_cases.CASES if on_gpu else CASES)
    if not cases:
        raise ValueError(f"no case matches {arguments.pattern!r}; --list names them")
    if arguments.list:
        names = [case.name for case in cases]
        return print(report.as_json(cases=names) if arguments.json else "\n".join(names))
    facts, caption, results = (_on_gpu if on_gpu else _on_cpu)(cases, arguments)
    if arguments.json:
        print(report.as_json(machine=facts, device=arguments.device, results=results, summary=report.summary(results)))
    else:
        console = _console()
        console.print(*report.tables(results, caption, report.PEAKS[arguments.device], console.width))
    if arguments.plot:
        report.plot(results, arguments.plot)
    return None


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        arguments.command(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (Disagreement, ImportError, OSError, ValueError) as error:
        print(f"numkern: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
