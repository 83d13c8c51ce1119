"""Writes docs/onnx-operators.md from the table of operators and the installed onnx package."""

from collections import defaultdict
from pathlib import Path

import onnx
from onnx.reference import ops
from onnx.reference.ops import aionnx_preview, aionnx_preview_training

from numkern.onnx.operators import OPERATORS
from numkern.onnx.operators.microsoft.table import CONTRIBUTED

LOADERS = {
    "": ops.load_op,
    "ai.onnx.preview": aionnx_preview.load_op,
    "ai.onnx.preview.training": aionnx_preview_training.load_op,
}
KINDS = {
    "elementwise": "Elementwise",
    "shapes": "Shapes",
    "indexing": "Indexing",
    "reductions": "Reductions",
    "windows": "Convolutions and pools",
    "norms": "Norms",
    "losses": "Losses",
    "products": "Products",
    "attention": "Attention",
    "recurrent": "Recurrent layers",
    "resize": "Resizing",
    "boxes": "Detection",
    "signals": "Signals",
    "quantised": "Quantised values",
    "draws": "Random draws",
    "sequences": "Sequences",
    "control": "Control flow",
    "strings": "Text",
    "features": "Features, of `ai.onnx.ml`",
    "predictors": "Linear models and support vectors, of `ai.onnx.ml`",
    "trees": "Trees, of `ai.onnx.ml`",
}
CONTRIBUTED_KINDS = {
    "Attention": ("attention", "grouped_attention"),
    "Norms": ("norms",),
    "Activations and fused products": ("fused",),
    "Weights in blocks of 2 to 8 bits": ("blocks",),
    "Dynamic quantisation": ("dynamic",),
    "Static quantisation": ("qlinear",),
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
| Through `onnx.reference` | {others} |
| Refused by `load` | {missing} |

These also run through `onnx.reference`:

- any other node on strings, bfloat16 or a narrower type;
- a scatter with a reduction other than `add`;
- a function whose inputs' types cannot be inferred;
- a node with an attribute or an input that a later opset has added.

MaxRoiPool and the operators of detection, of text and of `ai.onnx.ml` run on the CPU, and have no gradient.

Convolutions and pools have one to three spatial axes.

As in ONNX's checker, these are refused from the version that deprecates them: Upsample from opset 10, Scatter from 11,
and TreeEnsembleClassifier and TreeEnsembleRegressor from version 5 of `ai.onnx.ml`.

## ONNX Runtime's operators

Its optimisers and quantisers write these, in the domain `com.microsoft`.
[Moving from ONNX Runtime](onnx-runtime.md#optimised-and-quantised-files) has their limits.

| Kind | numkern's own |
|---|---|
{contributed}

SimplifiedLayerNormalization, and LayerNormalization below opset 17, stand in ONNX's own domain in those files.
"""


def native_rows() -> str:
    names = defaultdict[str, list[str]](list, shapes=["Constant"])
    for name, operator in OPERATORS.items():
        names[getattr(operator.function, "func", operator.function).__module__.rpartition(".")[2]].append(name)
    return "\n".join(f"| {title} | {', '.join(sorted(names[module]))} |" for module, title in KINDS.items())


def contributed_rows() -> str:
    names = defaultdict[str, list[str]](list)
    for name, operator in CONTRIBUTED.items():
        names[operator.function.__module__.rpartition(".")[2]].append(name)
    rows = {title: sorted(name for each in own for name in names[each]) for title, own in CONTRIBUTED_KINDS.items()}
    return "\n".join(f"| {title} | {', '.join(own)} |" for title, own in rows.items())


def is_in_reference(schema: onnx.defs.OpSchema) -> bool:
    try:
        LOADERS[schema.domain](schema.domain, schema.name, None)
    except NotImplementedError:
        return False
    return True


def other_operators() -> dict[str, list[str]]:
    """Returns the names of those that are not numkern's own, by how they run."""
    names: dict[str, list[str]] = {"functions": [], "others": [], "missing": []}
    for schema in sorted(onnx.defs.get_all_schemas(), key=lambda each: each.name):
        if schema.name in (*OPERATORS, "Constant"):
            continue
        if schema.has_function or schema.has_context_dependent_function:
            names["functions"].append(schema.name)
        else:
            names["others" if is_in_reference(schema) else "missing"].append(schema.name)
    return names


def main() -> None:
    facts = {"version": onnx.__version__, "opset": onnx.defs.onnx_opset_version(), "rows": native_rows()}
    others = {kind: ", ".join(names) for kind, names in other_operators().items()}
    page = PAGE.format(**facts, **others, contributed=contributed_rows())
    (Path(__file__).parents[1] / "docs/onnx-operators.md").write_text(page, "utf-8")


if __name__ == "__main__":
    main()
