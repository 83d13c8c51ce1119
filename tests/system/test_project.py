"""The shape of the project: import directions and the wheel."""

import ast
import graphlib
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from support import ROOT, run_python

# Each imports only from itself and from those after it.
LAYERS = ["cli", "benchmarks", "models", "api", "fusion", "dispatch", "kernels"]
INSTALLED_AS = {"models": ["onnx"], "api": []}  # the other layers keep their names
SUBJECTS = [
    "core",
    "compiler",
    "runtime",
    "blocks",
    "pointwise",
    "mapreduce",
    "index",
    "norm",
    "pool",
    "conv",
    "linalg",
]
SUBJECTS += ["matmul", "recurrent", "sparse", "resize", "attention", "ctc", "filters", "boxes"]
SOURCES = [path.relative_to(ROOT) for layer in LAYERS for path in (ROOT / layer).rglob("*.py")]


def imports_of(path):
    for node in ast.walk(ast.parse((ROOT / path).read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_point_one_way():
    for path in SOURCES:
        for top, *rest in imports_of(path):
            assert top not in LAYERS, f"{path} must import {top} through numkern"
            assert top != "llvmlite" or path.parts[1] == "compiler", f"{path} uses LLVM outside a language"
            if top == "numkern":
                layer = "models" if rest[:1] == ["onnx"] else rest[0] if rest and rest[0] in LAYERS else "api"
                assert LAYERS.index(layer) >= LAYERS.index(path.parts[0]), f"{path} imports from {layer}"


def installed_path(path):
    layer, *rest = path.parts
    return Path("numkern", *INSTALLED_AS.get(layer, [layer]), *rest)


def module_of(path):
    return ".".join(installed_path(path).with_suffix("").parts).removesuffix(".__init__")


def test_no_modules_import_each_other():
    """A package that imports its own modules stands for them, and is left out."""
    modules = {module_of(path): path for path in SOURCES if path.name != "__init__.py"}
    named = {
        name: {".".join(parts[:end]) for parts in imports_of(path) for end in (-1, None)}
        for name, path in modules.items()
    }
    assert (
        len(list(graphlib.TopologicalSorter({name: named[name] & modules.keys() for name in named}).static_order()))
        > 200
    )


def test_kernels_import_from_earlier_subjects_and_tuned_ones_from_no_reference():
    for path in SOURCES:
        if path.parts[0] == "kernels" and len(path.parts) > 2:
            for top, *rest in imports_of(path):
                if top == "numkern":
                    assert SUBJECTS.index(rest[1]) <= SUBJECTS.index(path.parts[1]), f"{path} imports from {rest[1]}"
                    assert "reference" not in rest or path.stem == "reference", f"{path} imports a reference kernel"


def test_kernels_import_in_the_form_that_the_cache_follows():
    for path in SOURCES:
        if path.parts[0] == "kernels":
            assert not re.search(
                r"^import numkern|^ +(from|import) numkern", (ROOT / path).read_text("utf-8"), re.MULTILINE
            ), path


def test_wheel_is_whole_and_runs_elsewhere_without_a_compiler(tmp_path):
    shutil.copytree(ROOT, tmp_path / "checkout", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    build = [
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "--no-deps",
        "--no-build-isolation",
        "-w",
        tmp_path,
        tmp_path / "checkout",
    ]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*-py3-none-any.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert packed == {"numkern/py.typed", *(installed_path(path).as_posix() for path in SOURCES)}
    code = "import sys; assert nk.__file__.startswith(sys.argv[1]); assert nk.global_pool(np.ones((1, 1, 5))) == 1"
    run_python(code, tmp_path, PYTHONPATH=str(tmp_path / "site"), PATH="", NUMKERN_CACHE_DIR=str(tmp_path / "cache"))
