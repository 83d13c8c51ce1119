"""Shows benchmark results as tables, as JSON and as a chart."""

import dataclasses
import json
import statistics
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from numkern.benchmarks.harness.measure import FUSED, Result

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


def plot(results: Sequence[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    peers = _peers_in(results)
    figure = Figure(figsize=(10, 1.5 + 0.14 * len(results) * (len(peers) + 0.5)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / max(len(peers), 1)
    for slot, peer in enumerate(peers):
        rows, ratios = zip(
            *((i, r.times_faster[peer]) for i, r in enumerate(results) if peer in r.times_faster), strict=True
        )
        places = [row - 0.4 + (slot + 0.5) * height for row in rows]
        bars = axes.barh(places, [ratio - 1 for ratio in ratios], height, left=1, label=peer)
        axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios], padding=2, fontsize=7)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(results)), [result.name for result in results], fontsize=8)
    axes.set(ylim=(len(results) - 0.5, -0.5), xlabel="numkern's speed over the peer's")
    if peers:
        figure.legend(loc="outside upper right", ncols=len(peers))
    figure.savefig(path, dpi=120)
