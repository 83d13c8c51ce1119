"""ONNX's own node tests, from the installed package."""

import runpy

import numpy as np
from onnx import numpy_helper
from support import ROOT
from support.onnx_models import check_node_test, node_tests

import numkern as nk
from numkern.onnx._operators import OPERATORS

# The first expects one particular random draw. The second rounds to float16 after each node, and we only at the end.
UNLIKE = ("test_bernoulli", "test_attention_4d_causal_fp16_expanded")


def test_all_pass_and_nearly_all_without_the_reference():
    native, cases = 0, [case for name, case in node_tests().items() if not name.startswith(UNLIKE)]
    for case in cases:
        prepared = nk.onnx.backend.prepare(case.model)
        inputs = check_node_test(case, prepared.run)
        native += all(step.kernel != "onnx_reference" for step in nk.explain(prepared.model, *inputs).steps)
    assert len(cases) > 1900 and native > 0.95 * len(cases)


def test_they_pass_on_constants_too():
    """Which NumPy computes, in place of a trace."""
    for name, case in node_tests().items():
        if not name.startswith(UNLIKE) and "expanded" not in name:
            (model := type(case.model)()).CopyFrom(case.model)
            for info, given in zip(model.graph.input, case.data_sets[0][0], strict=True):
                tensor = given if hasattr(given, "data_type") else numpy_helper.from_array(np.asarray(given))
                model.graph.initializer.append(tensor)
                model.graph.initializer[-1].name = info.name
            check_node_test(case, lambda inputs, model=model: nk.onnx.backend.run_model(model, []))


def test_the_manual_lists_the_operators():
    """`python tools/list_operators.py` writes the table."""
    table = runpy.run_path(str(ROOT / "tools/list_operators.py"))["native_rows"]()
    assert table in (ROOT / "docs/onnx-operators.md").read_text("utf-8") and all(name in table for name in OPERATORS)
