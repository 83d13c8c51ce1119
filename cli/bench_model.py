"""`numkern bench --model`."""

import argparse
import dataclasses
import math
from collections import Counter, defaultdict

from rich.table import Table
from rich.text import Text

import numkern as nk
from numkern.benchmarks import peers
from numkern.benchmarks.harness import machine, report
from numkern.benchmarks.harness.measure import Disagreement
from numkern.benchmarks.harness.models import OURS, TOLERANCE, ModelResult, feeds_for, measure_model
from numkern.benchmarks.harness.timing import keep_freed_memory
from numkern.dispatch.options import current
from numkern.onnx import load
from numkern.onnx.limits import quoted
from numkern.onnx.reading.reference import TAG

_SLOWEST = 20
_NAMED_NODES = 4


def _contestants(result: ModelResult) -> Table:
    table = report.table_of(["runtime"], ["time", "numkern's speed", "largest difference"])
    table.add_row(OURS, report.duration(result.seconds))
    for peer, seconds in result.peer_seconds.items():
        difference = result.differences[peer]
        shown = (
            "not compared" if result.is_random else "other shapes or NaN" if difference is None else f"{difference:.1e}"
        )
        table.add_row(peer, report.duration(seconds), f"{seconds / result.seconds:.2f}x", shown)
    return table


def _profiles(result: ModelResult) -> list[Table]:
    total, counts = sum(step.seconds for step in result.steps) or 1, Counter(step[:2] for step in result.steps)
    sums = {kind: sum(step.seconds for step in result.steps if step[:2] == kind) for kind in counts}
    kinds = report.table_of(["op", "kernel"], ["steps", "time", "share"])
    for kind in sorted(sums, key=sums.__getitem__, reverse=True):
        kinds.add_row(*map(Text, kind), str(counts[kind]), report.duration(sums[kind]), f"{sums[kind] / total:.1%}")
    caption = "Each step is timed on its own."
    if len(result.steps) > _SLOWEST:
        caption += f" These are the slowest of {len(result.steps)}, and --json has them all, in order."
    steps = report.table_of(["op", "kernel", "from"], ["time", "share"], caption)
    for *names, seconds in sorted(result.steps, key=lambda step: -step.seconds)[:_SLOWEST]:
        steps.add_row(*map(Text, names), report.duration(seconds), f"{seconds / total:.1%}")
    return [kinds, steps]


def _through_the_reference(result: ModelResult) -> list[Table]:
    table = report.table_of(["runs through onnx.reference"], ["time"], "load(..., operators=) can replace these.")
    for step in result.steps:
        if step.kernel == TAG:
            table.add_row(Text(step.source, overflow="fold"), report.duration(step.seconds))
    return [table] if table.row_count else []


def _near_misses(result: ModelResult) -> list[Text]:
    """Returns a paragraph for each rewrite and each of its reasons."""
    nodes = defaultdict[tuple[str, str | None], list[str]](list)
    for attempt in result.declined_rewrites:
        nodes[attempt.rewrite, attempt.declined].append(attempt.source)
    lines = []
    for (rewrite, reason), own in nodes.items():
        lines += [f"  {rewrite}: {reason}", *(f"    at {source}" for source in own[:_NAMED_NODES])]
        if len(own) > _NAMED_NODES:
            lines.append(f"    and at {len(own) - _NAMED_NODES} more, which --json names")
    return [Text("\n".join(["Rewrites that nearly matched:", *lines]))] if lines else []


def _show(result: ModelResult) -> None:
    notes = [f"{quoted(name)}: {'x'.join(map(str, shape)) or 'one number'}" for name, shape in result.shapes.items()]
    notes += [f"{peer} cannot run it: {reason}" for peer, reason in result.failures.items()]
    notes += ["The model draws random numbers, so its results cannot be compared."] * result.is_random
    if result.is_quantised:
        notes.append("The model is quantised, so runtimes may differ by as much as each does from its float original.")
    notes += ["Nothing has checked the results: pip install onnxruntime"] * (
        not result.differences and not result.failures
    )
    tables = [_contestants(result), *_profiles(result), *_through_the_reference(result)]
    report.console().print(Text("\n".join(notes)), *tables, *_near_misses(result))


def run(arguments: argparse.Namespace) -> None:
    keep_freed_memory()
    model = load(arguments.model)
    feeds = feeds_for(model, dict(arguments.shape), dict(arguments.value))
    with nk.options(threads=arguments.threads), peers.limited_to(current().threads):
        try:
            result = measure_model(model, str(arguments.model), feeds, arguments.rounds)
        except (IndexError, TypeError) as error:
            raise ValueError(error) from None
        facts = machine.describe()
    if arguments.json:
        fields = result._asdict() | {
            "steps": [step._asdict() for step in result.steps],
            "reference_steps": [step.source for step in result.steps if step.kernel == TAG],
            "declined_rewrites": list(map(dataclasses.asdict, result.declined_rewrites)),
        }
        print(report.as_json(machine=facts, model=str(arguments.model), **fields))
    else:
        _show(result)
    most = math.inf if result.is_quantised else TOLERANCE
    wrong = [peer for peer, difference in result.differences.items() if difference is None or difference > most]
    if wrong and len(wrong) == len(result.differences) and not result.is_random:
        raise Disagreement(f"numkern's results differ from those of {' and '.join(wrong)}")
