"""The `numkern` command: its arguments and its errors."""

import argparse
import contextlib
import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numkern as nk
from numkern.benchmarks.harness.measure import Disagreement
from numkern.cli import bench, info, warm


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def _named(convert: Callable[[str], Any], example: str) -> Callable[[str], tuple[str, tuple[Any, ...]]]:
    def parse(text: str) -> tuple[str, tuple[Any, ...]]:
        name, _, numbers = text.rpartition("=")
        with contextlib.suppress(ValueError):
            if name:
                return name, tuple(map(convert, filter(None, numbers.split(","))))
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form {example}")

    return parse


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

    command = commands.add_parser("bench", help="time the kernels beside the installed peers")
    command.set_defaults(run=bench.run)
    command.add_argument(
        "pattern",
        nargs="?",
        default="",
        metavar="PATTERN",
        help="part of a case's name, with * and ?; or 'demo'. Without one, the cases with changing shapes are not run",
    )
    command.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="each has its own cases and peers")
    command.add_argument("--list", action="store_true", help="name the cases without running them")
    command.add_argument("--json", action="store_true", help="print JSON in place of the table")
    command.add_argument("--threads", type=_positive, metavar="N", help="for numkern and the peers alike")
    command.add_argument(
        "--rounds", type=_positive, default=3, metavar="N", help="turns that each contestant gets (default: 3)"
    )
    command.add_argument("--plot", type=_chart_path, metavar="FILE", help="also draw the ratios")
    command.add_argument("--model", type=Path, metavar="FILE", help="check, time and profile that ONNX model instead")
    for flag, convert, example, text in (
        ("--shape", int, "NAME=1,3,224,224", "of one of its inputs (default: the file's, with 1 for open sizes)"),
        ("--value", float, "NAME=0,1,0", "of an input: one number or a vector (default: random, or 1 for integers)"),
    ):
        command.add_argument(
            flag, type=_named(convert, example), action="append", default=[], metavar=example, help=text
        )
    command.add_argument("--startup", action="store_true", help="time a new process's first calls instead")
    command.add_argument("--wheel", type=Path, metavar="FILE", help="as --startup, and from that wheel too")
    command.add_argument("--shapes", action="store_true", help="measure what new sizes cost a frozen network instead")
    command.add_argument("--memory", action="store_true", help="measure the peak memory of a training step instead")

    command = commands.add_parser("info", help="show versions, vector width, threads, devices and the cache folder")
    command.set_defaults(run=info.run)
    command.add_argument("--json", action="store_true", help="print JSON")
    command.add_argument(
        "--cuda-kernels", action="store_true", help="compile the CUDA kernels, and show what each needs instead"
    )
    command.add_argument(
        "--ptx", type=Path, metavar="DIR", help="as --cuda-kernels, and write each KERNEL.DTYPE.ptx there"
    )

    command = commands.add_parser("warm", help="compile the kernels into the cache now, so that no call waits for one")
    command.set_defaults(run=warm.run)
    command.add_argument(
        "pattern", nargs="?", default="", metavar="PATTERN", help="part of a kernel's name, with * and ?"
    )
    command.add_argument(
        "--dtype",
        action="append",
        choices=("float16", "float32", "float64", "uint8", "uint16"),
        help="may be repeated (default: all)",
    )
    command.add_argument(
        "--cuda", action="append", type=_positive, metavar="SM", help="the CUDA kernels instead, for an sm such as 90"
    )
    command.add_argument("--list", action="store_true", help="name the kernels without compiling them")
    command.add_argument("--jobs", type=_positive, metavar="N", help="processes (default: one for each core, up to 8)")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        arguments.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (Disagreement, ImportError, OSError, ValueError) as error:
        print(f"numkern: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
