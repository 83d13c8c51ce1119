"""Shows benchmark results as tables, as JSON and as a chart."""

import dataclasses
import itertools
import json
import statistics
import sys
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from numkern.benchmarks.harness.measure import FUSED, OURS, Result

JSON_VERSION = 1
PEAKS = {
    "cpu": "The peak is that of bare multiply-adds, or for GB/s of a copy of the same size. "
    "Winograd can pass it, since a direct convolution's operations are counted.",
    "cuda": "The peak is that of a large product in cuBLAS, or for GB/s of a copy of the same size.",
}
_RATIOS = "2.00x is twice the peer's speed."


def console() -> Console:
    return Console(width=None if sys.stdout.isatty() else 130)


def _peers_in(results: Sequence[Result]) -> list[str]:
    peers = {peer for result in results for peer in result.times_faster}
    return sorted(peers, key=lambda peer: (not peer.startswith("PyTorch"), peer))


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-4 else f"{seconds * 1e3:.2f} ms"


def table_of(text: Sequence[str], numbers: Sequence[str], caption: str | None = None) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, caption=caption, caption_justify="left")
    for header in text:
        table.add_column(header, overflow="fold")
    for header in numbers:
        table.add_column(header, justify="right", no_wrap=True)
    return table


def _wrapped(name: str, room: int) -> str:
    """In a narrow terminal a name takes several lines, broken where it has a hyphen or a slash."""
    return "\n".join(textwrap.wrap(name.replace("/", "/ "), max(room, 11))).replace("/ ", "/")


def _ratios(result: Result, peers: Sequence[str]) -> list[str]:
    return [f"{result.times_faster[peer]:.2f}x" if peer in result.times_faster else "" for peer in peers]


def tables(results: Sequence[Result], setting: str, peak: str, width: int) -> list[Table]:
    """Networks have other peers than single ops, and so a table of their own. The two texts go into the captions."""
    ops, networks = ([result for result in results if (result.kernel == FUSED) == fused] for fused in (False, True))
    of_ops = [_op_table(ops, f"{setting} {peak}", width), _summary_table(ops)] if ops else []
    return [*of_ops, _network_table(networks, setting, width)] if networks else of_ops


def _network_table(results: Sequence[Result], setting: str, width: int) -> Table:
    peers = _peers_in(results)
    caption = f"{setting} {_RATIOS}"
    table = table_of(["case"], ["time", *(peer.replace(" ", "\n") for peer in peers)], caption)
    for r in results:
        table.add_row(_wrapped(r.name, width - 13 - 9 * len(peers)), duration(r.seconds), *_ratios(r, peers))
    return table


def _op_table(results: Sequence[Result], setting: str, width: int) -> Table:
    peers = _peers_in(results)
    caption = f"{setting} {_RATIOS}"
    table = table_of(["case", "kernel"], ["time", "rate", "of peak", *peers], caption)
    for r in results:
        name, ratios = _wrapped(r.name, width - 45 - 8 * len(peers)), _ratios(r, peers)
        table.add_row(
            name,
            r.kernel,
            duration(r.seconds),
            f"{r.rate:.{int(r.rate < 1000)}f} {r.unit}",
            "" if r.share_of_peak is None else f"{r.share_of_peak:.0%}",
            *ratios,
        )
    return table


def summary(results: Sequence[Result]) -> dict[str, dict[str, dict[str, float]]]:
    """For each group and peer, the geometric mean and the lowest of the ratios."""
    ratios: dict[str, dict[str, list[float]]] = {}
    for result in results:
        for peer, ratio in result.times_faster.items():
            ratios.setdefault(result.group, {}).setdefault(peer, []).append(ratio)
    return {
        group: {
            peer: {"geometric_mean": statistics.geometric_mean(each), "lowest": min(each)}
            for peer, each in peers.items()
        }
        for group, peers in ratios.items()
    }


def _summary_table(results: Sequence[Result]) -> Table:
    peers = _peers_in(results)
    table = table_of(["geometric mean (lowest)"], peers)
    for group, figures in summary(results).items():
        table.add_row(
            group,
            *("{geometric_mean:.2f}x ({lowest:.2f}x)".format(**figures[p]) if p in figures else "" for p in peers),
        )
    return table


def as_json(**content: Any) -> str:
    return json.dumps({"version": JSON_VERSION, **content}, indent=2, default=dataclasses.asdict)


def plot(results: Sequence[Result], titles: Mapping[str, str], path: Path) -> None:
    """A bar for each contestant's speed, with the fastest in a case at 100%. The titles go by the cases' names."""
    from matplotlib.figure import Figure

    rows = [{OURS: result.seconds, **result.peer_seconds} for result in results]
    starts = list(itertools.accumulate((len(row) + 0.8 for row in rows), initial=0.0))
    figure = Figure(figsize=(9, 1.2 + 0.15 * starts[-1]), layout="constrained")
    axes, contestants = figure.subplots(), [OURS, *_peers_in(results)]
    for number, name in enumerate(contestants):
        own = [(start + list(row).index(name), row) for start, row in zip(starts, rows, strict=False) if name in row]
        speeds = [100 * min(row.values()) / row[name] for _, row in own]
        bars = axes.barh(
            [place for place, _ in own], speeds, 0.9, label=name, color=f"C{number}", alpha=0.45 if number else 1
        )
        axes.bar_label(bars, [f"{name}, {duration(row[name])}" for _, row in own], padding=3, fontsize=7)
    middles = [start + (len(row) - 1) / 2 for start, row in zip(starts, rows, strict=False)]
    axes.set_yticks(middles, [titles[result.name] for result in results], fontsize=9)
    axes.set(
        xlim=(0, 128),
        xticks=range(0, 101, 25),
        ylim=(starts[-1] - 0.8, -1),
        xlabel="Speed, in % of the fastest. Longer is better",
    )
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=120)
