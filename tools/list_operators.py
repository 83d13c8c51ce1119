"""Writes docs/onnx-operators.md from the table of operators and the installed onnx package."""

from collections import defaultdict
from pathlib import Path

import onnx
from onnx.reference.ops import load_op

from numkern.onnx._operators import OPERATORS

KINDS = {
    "elementwise": "Elementwise",
    "shapes": "Shapes",
    "indexing": "Indexing",
    "reductions": "Reductions",
    "windows": "Convolutions and pools",
    "norms": "Norms",
    "products": "Products",
    "attention": "Attention",
    "recurrent": "Recurrent layers",
    "resize": "Resizing",
    "signals": "Signals",
    "quantised": "Quantised values",
    "draws": "Random draws",
    "sequences": "Sequences",
    "control": "Control flow",
}
PAGE = """\
# ONNX operators

`tools/list_operators.py` writes this page, here for onnx {version}. [ONNX models](onnx.md) explains how to use them.

| Kind | numkern's own, for opsets 7 to {opset} |
|---|---|
{rows}

| Otherwise | Operators |
|---|---|
| Written out as ONNX's functions of those | {functions} |
| Through `onnx.reference` | {others}, and those of `ai.onnx.ml` and the preview domains |

These also run through `onnx.reference`:

- any node on strings, bfloat16 or a narrower type;
- a scatter with the reduction `mul`, `max` or `min`;
- a dilated `AveragePool` with `ceil_mode` and `count_include_pad`, where ONNX's tests and ONNX Runtime disagree;
- a node with an attribute or an input that a later opset has added.

Convolutions and pools have one to three spatial axes.
"""


def native_rows() -> str:
    names = defaultdict[str, list[str]](list, shapes=["Constant"])
    for name, operator in OPERATORS.items():
        names[getattr(operator.function, "func", operator.function).__module__.rpartition(".")[2]].append(name)
    return "\n".join(f"| {title} | {', '.join(sorted(names[module]))} |" for module, title in KINDS.items())


def is_in_reference(name: str) -> bool:
    try:
        load_op("", name)
    except NotImplementedError:
        return False
    return True


def main() -> None:
    rest = [
        each for each in onnx.defs.get_all_schemas() if not each.domain and each.name not in {*OPERATORS, "Constant"}
    ]
    functions = sorted(each.name for each in rest if each.has_function or each.has_context_dependent_function)
    others = sorted(filter(is_in_reference, {each.name for each in rest} - {*functions}))
    facts = {"version": onnx.__version__, "opset": onnx.defs.onnx_opset_version(), "rows": native_rows()}
    page = PAGE.format(**facts, functions=", ".join(functions), others=", ".join(others))
    (Path(__file__).parents[1] / "docs/onnx-operators.md").write_text(page, "utf-8")


if __name__ == "__main__":
    main()
