"""`numkern bench`."""

import argparse
import statistics
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import Progress

import numkern as nk
from numkern.benchmarks import peers
from numkern.benchmarks.cases import CASES, TRAINING, matches, new_shapes, packages, select
from numkern.benchmarks.cases.downloads import Unavailable
from numkern.benchmarks.cases.families import Case, Network
from numkern.benchmarks.cuda import cases as gpu_cases
from numkern.benchmarks.cuda import machine as gpu_machine
from numkern.benchmarks.cuda import measure as gpu_measure
from numkern.benchmarks.cuda import peers as gpu_peers
from numkern.benchmarks.harness import machine, report
from numkern.benchmarks.harness.measure import Disagreement, Result, measure
from numkern.benchmarks.harness.memory import peak_bytes
from numkern.benchmarks.harness.new_shapes import AnySeries, measure_series
from numkern.benchmarks.harness.shapes import new_sizes
from numkern.benchmarks.harness.startup import MODEL_KEYS, startup_seconds
from numkern.benchmarks.harness.timing import keep_freed_memory
from numkern.dispatch.options import current
from numkern.kernels.runtime.cuda.launch import current_gpu

AnyCase = TypeVar("AnyCase", bound=Case | Network | AnySeries)


def _startup(as_json: bool, wheel: Path | None) -> None:
    with Console(stderr=True).status("Compiling in new processes"):
        seconds = startup_seconds(wheel)
    if as_json:
        print(report.as_json(machine=machine.describe(), startup_seconds=seconds))
        return
    caption = "The cache is warm, and importing numba and onnx is not counted. 2.0x is twice the peer's time."
    models = report.table_of(["import, load and first call of"], ["time", "ONNX Runtime", "ratio"], caption)
    for name, (our_key, their_key) in MODEL_KEYS.items():
        if our_key in seconds:
            ours = seconds.pop(our_key)
            theirs = seconds.pop(their_key)
            models.add_row(name, f"{ours:.2f} s", f"{theirs:.2f} s", f"{ours / theirs:.1f}x")
    table = report.table_of(["a new process that runs"], ["time", "ratio"])
    baseline = next(iter(seconds.values()))
    for name, time in seconds.items():
        table.add_row(name, f"{time:.2f} s", f"{time / baseline:.1f}x")
    report.console().print(table)
    if models.row_count:
        report.console().print(models)


def _shapes(as_json: bool) -> None:
    first, *others = sizes = new_sizes()
    calls = statistics.median(size.first_seconds / size.later_seconds for size in others)
    growth = others[-1].held_bytes / first.held_bytes
    if as_json:
        figures = {"calls_for_a_new_size": calls, "memory_growth": growth}
        print(report.as_json(machine=machine.describe(), sizes=[size._asdict() for size in sizes], **figures))
        return
    caption = f"A new size takes the time of {calls:.1f} calls (median). All take {growth:.2f} times the memory of one."
    table = report.table_of(["frozen ResNet-50 at"], ["first call", "later calls", "ratio", "memory"], caption)
    for side, once, later, held in sizes:
        table.add_row(
            f"{side}x{side}",
            f"{once * 1e3:.0f} ms",
            f"{later * 1e3:.0f} ms",
            f"{once / later:.1f}x",
            f"{held / 1e6:.0f} MB",
        )
    report.console().print(table)


def _memory(as_json: bool) -> None:
    with Console(stderr=True).status("Training in new processes"):
        peaks = peak_bytes()
    if as_json:
        print(report.as_json(machine=machine.describe(), peak_bytes=peaks))
        return
    table = report.table_of([TRAINING.name], ["peak memory", "ratio"])
    for name, peak in peaks.items():
        table.add_row(name, f"{peak / 1e6:.0f} MB", f"{peak / peaks['numkern']:.2f}x")
    report.console().print(table)


def _measure_each(cases: Sequence[AnyCase], measure_one: Callable[[AnyCase], Result | None]) -> list[Result]:
    results: list[Result] = []
    # The bar is drawn between cases only: a thread that refreshed it would disturb the timing.
    with Progress(console=Console(stderr=True), auto_refresh=False, transient=True) as progress:
        bar = progress.add_task("", total=len(cases))
        for done, case in enumerate(cases):
            progress.update(bar, description=f"{case.name:48}", completed=done, refresh=True)
            if result := measure_one(case):
                results.append(result)
    return results


def _measure_all(
    cases: Sequence[Case | Network], measure_one: Callable[[Case | Network], Result | None]
) -> list[Result]:
    def with_its_kernels(case: Case | Network) -> Result | None:
        with nk.options(include=case.include):
            return measure_one(case)

    return _measure_each(cases, with_its_kernels)


def _series_for(arguments: argparse.Namespace) -> list[AnySeries]:
    """These cases take long and may download models, so they run only if a pattern asks for them."""
    if arguments.device == "cuda" or not (arguments.pattern or arguments.list):
        return []
    series: list[AnySeries] = [*new_shapes.CASES, *new_shapes.OPTIMISED, *packages.CASES]
    return [case for case in series if matches(case.name, arguments.pattern)]


def _try_series(case: AnySeries, rounds: int) -> Result | None:
    try:
        return measure_series(case, rounds)
    except Unavailable as reason:
        print(f"{case.name} is left out: {reason}", file=sys.stderr)
        return None


Measured = tuple[dict[str, Any], str, list[Result]]  # the machine, a caption and the results


def _on_cpu(cases: Sequence[Case | Network], arguments: argparse.Namespace) -> Measured:
    if arguments.threads and not peers.can_limit_blas():
        print("NumPy and SciPy keep their own number of threads: pip install threadpoolctl", file=sys.stderr)
    keep_freed_memory()
    with nk.options(threads=arguments.threads), peers.limited_to(threads := current().threads):
        results = _measure_all(cases, lambda case: measure(case, threads, arguments.rounds))
        caption = f"float32 unless named, float64 for linalg, threads: {threads}."
        if series := _series_for(arguments):
            results += _measure_each(series, lambda case: _try_series(case, arguments.rounds))
            caption += (
                " For new-shapes, optimised and packages, the time is the mean of calls that each have a new shape."
            )
        return machine.describe(), caption, results


def _try_on_gpu(case: Case | Network, rounds: int) -> Result | None:
    """Time on a card is dear, so one case's failure must not cost the results of the others."""
    try:
        return gpu_measure.measure(case, rounds)
    except Disagreement as error:
        print(error, file=sys.stderr)
    except Exception as error:
        print(f"{case.name}: numkern failed: {gpu_measure.in_one_line(error)}", file=sys.stderr)
    return None


def _on_gpu(cases: Sequence[Case | Network], arguments: argparse.Namespace) -> Measured:
    if reason := gpu_machine.missing():
        raise ValueError(reason)
    if reason := gpu_peers.why_no_pytorch():
        print(f"cuDNN is left out: {reason}", file=sys.stderr)
    facts = gpu_machine.with_gpus(machine.describe())
    caption = f"{facts['devices'][f'cuda:{current_gpu().number}']}, float32 unless named, TF32 off."
    return facts, caption, _measure_all(cases, lambda case: _try_on_gpu(case, arguments.rounds))


def run(arguments: argparse.Namespace) -> None:
    on_gpu = arguments.device == "cuda"
    if on_gpu and (arguments.startup or arguments.wheel or arguments.shapes or arguments.memory or arguments.threads):
        raise ValueError("--startup, --wheel, --shapes, --memory and --threads are for the CPU")
    if (arguments.shape or arguments.value) and not arguments.model:
        raise ValueError("--shape and --value are for the inputs of a --model")
    if arguments.model:
        if on_gpu or arguments.pattern or arguments.list or arguments.plot:
            raise ValueError("--model runs on the CPU, and takes no pattern, --list or --plot")
        from numkern.cli import bench_model  # which needs the onnx extra

        return bench_model.run(arguments)
    if arguments.startup or arguments.wheel:
        return _startup(arguments.json, arguments.wheel)
    if arguments.memory or arguments.shapes:
        with nk.options(threads=arguments.threads):
            return (_memory if arguments.memory else _shapes)(arguments.json)
    cases = select(arguments.pattern, gpu_cases.CASES if on_gpu else CASES)
    series_names = [case.name for case in _series_for(arguments)]
    if not cases and not series_names:
        raise ValueError(f"no case matches {arguments.pattern!r}; --list names them")
    if arguments.list:
        names = [case.name for case in cases] + series_names
        return print(report.as_json(cases=names) if arguments.json else "\n".join(names))
    facts, caption, results = (_on_gpu if on_gpu else _on_cpu)(cases, arguments)
    if arguments.json:
        print(report.as_json(machine=facts, device=arguments.device, results=results, summary=report.summary(results)))
    else:
        console = report.console()
        console.print(*report.tables(results, caption, report.PEAKS[arguments.device], console.width))
    if arguments.plot and results:
        titles = {case.name: case.title for case in cases} | {name: name for name in series_names}
        report.plot(results, titles, arguments.plot)
    if len(results) < len(cases):
        raise ValueError(f"{len(cases) - len(results)} of {len(cases)} cases failed")
    return None
