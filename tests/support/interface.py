"""The public interface as plain data.

At a release, run `python -m support.interface > released/COMMIT.json` in tests/.
"""

import argparse
import contextlib
import inspect
import io
import json
import re
from pathlib import Path
from unittest import mock

import numpy as np

import numkern as nk
import numkern.ndimage
import numkern.onnx
from numkern.cli import main as cli
from numkern.dispatch.registry import FIXED_TAGS, OPS, OTHER_TAGS
from support.pickled import result_tuples

_COMMANDS = ["info", "bench conv-tiny --list", "bench conv-tiny --rounds 1", "bench --startup", "bench --memory"]
_PEERS = {"versions", "peer_seconds", "times_faster", "peak_bytes", "startup_seconds"}  # keyed by what is installed


def _parameters(function):
    return [
        [p.name, p.kind.name, "required" if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def signatures():
    modules = {module.__name__: module for module in (nk, nk.linalg, nk.ndimage, nk.onnx, nk.onnx.backend)}
    public = {
        f"{prefix}.{name}": getattr(module, name) for prefix, module in modules.items() for name in module.__all__
    }
    methods = {name: getattr(nk.onnx.Model, name) for name in ("__call__", "apply", "run", "save", "weights")}
    public |= {f"numkern.onnx.Model.{name}": each for name, each in methods.items()}
    return {name: _parameters(each) if inspect.isfunction(each) else [] for name, each in public.items()}


def fields():
    """Of the objects that public functions return."""
    with nk.options(require="reference"):
        explanation = nk.explain(nk.fuse(lambda x: x * x + 1), np.ones((2, 2, 2)))
    named = {"explanation": explanation, "step": explanation.steps[0], "rewrite": explanation.rewrites[0]}
    tuples = result_tuples() | {"ValueInfo": nk.onnx.ValueInfo}
    return {name: list(each._fields) for name, each in tuples.items()} | {n: list(vars(v)) for n, v in named.items()}


def flags():
    def of(parser, prefix):
        for action in parser._actions:
            if isinstance(action, argparse._SubParsersAction):
                for name, command in action.choices.items():
                    yield from of(command, f"{prefix} {name}")
            else:
                for flag in action.option_strings or [action.metavar]:
                    yield f"{prefix} {flag} nargs={action.nargs} default={action.default!r}"
                    yield from (f"{prefix} {flag} {choice}" for choice in action.choices or ())

    return sorted(of(cli._parser(), "numkern"))


def _keys(value, path):
    if isinstance(value, list):
        return {key for item in value for key in _keys(item, f"{path}[]")}
    if not isinstance(value, dict) or path.rpartition(".")[2] in _PEERS:
        return {path}
    everywhere = {name: item for name, item in value.items() if "cuda" not in name and name != "PyTorch"}
    return {key for name, item in everywhere.items() for key in _keys(item, f"{path}.{name}")}


def json_keys():
    keys = set()
    for command in _COMMANDS:
        with (
            mock.patch("numkern.cli.bench.startup_seconds", return_value={"numba": 1.0}),
            mock.patch("numkern.cli.bench.peak_bytes", return_value={"numkern": 1}),
            contextlib.redirect_stdout(io.StringIO()) as printed,
        ):
            assert cli.main([*command.split(), "--json"]) == 0
        report = json.loads(printed.getvalue())
        keys |= {f"{command}: version {report['version']}", *_keys(report, f"{command}: ")}
    return sorted(keys)


def tags():
    of_kernels = (f"{op.name}: {tag}" for op in OPS.values() for kernel in op.kernels for tag in kernel.all_tags)
    return sorted({*FIXED_TAGS, *OTHER_TAGS, *of_kernels})


def variables():
    folders = ("", "cli", "benchmarks", "dispatch", "kernels")
    sources = (path for name in folders for path in _folder(name).rglob("*.py"))
    return sorted({name for path in sources for name in re.findall(r'"(NUMKERN_[A-Z_]+)"', path.read_text("utf-8"))})


def _folder(name):
    return Path(getattr(nk, name, nk).__file__).parent


PARTS = {part.__name__: part for part in (signatures, fields, flags, json_keys, tags, variables)}

if __name__ == "__main__":
    found = {name: part() for name, part in PARTS.items()}
    print(re.sub(r"\n {3,}|\n {2}(?=\])", "", json.dumps(found, indent=1)))
