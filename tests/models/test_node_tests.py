"""ONNX's own node tests, from the installed package."""

import runpy

import numpy as np
import onnx
from onnx import numpy_helper
from support import ROOT
from support.onnx_models import check_node_test, node_tests

import numkern as nk
from numkern.onnx.operators import OPERATORS
from numkern.onnx.operators.microsoft.table import CONTRIBUTED

# The first expects one particular random draw. The second rounds to float16 after each node, and we only at the end.
UNLIKE = ("test_bernoulli", "test_attention_4d_causal_fp16_expanded")
LISTING = runpy.run_path(str(ROOT / "tools/list_operators.py"))


def test_all_pass_and_nearly_all_without_the_reference():
    native, cases = 0, [case for name, case in node_tests().items() if not name.startswith(UNLIKE)]
    for case in cases:
        prepared = nk.onnx.backend.prepare(case.model)
        inputs = check_node_test(case, prepared.run)
        native += all(step.kernel != "onnx_reference" for step in nk.explain(prepared.model, *inputs).steps)
    assert len(cases) > 1900 and native > 0.95 * len(cases)


def with_constant_inputs(case):
    (model := onnx.ModelProto()).CopyFrom(case.model)
    for info, given in zip(model.graph.input, case.data_sets[0][0], strict=True):
        tensor = given if hasattr(given, "data_type") else numpy_helper.from_array(np.asarray(given))
        model.graph.initializer.append(tensor)
        model.graph.initializer[-1].name = info.name
    if model.ir_version > 3:
        model.graph.ClearField("input")
    return model


def test_they_pass_on_constants_too():
    """Which NumPy computes, in place of a trace."""
    for name, case in node_tests().items():
        if not name.startswith(UNLIKE) and "expanded" not in name:
            check_node_test(case, lambda inputs, case=case: nk.onnx.backend.run_model(with_constant_inputs(case), []))


def test_each_operator_runs_as_the_manual_says():
    others = LISTING["other_operators"]()["others"]
    for name, case in node_tests().items():
        if "expanded" not in name and len(case.model.graph.node) == 1:
            (node,) = case.model.graph.node
            is_rare = node.op_type.startswith("Scatter") and any(
                each.name == "reduction" and each.s not in (b"none", b"add") for each in node.attribute
            )
            for proto in (case.model, with_constant_inputs(case)):
                nodes = nk.onnx.load(proto)._graph.nodes
                assert any(each.operator.is_reference for each in nodes) == (is_rare or node.op_type in others), name


def test_each_version_of_an_operator_is_taken_with_all_its_inputs_and_attributes():
    for schema in onnx.defs.get_all_schemas_with_history():
        is_older = not schema.domain and schema.since_version < 7
        if schema.name in OPERATORS and not (
            is_older and onnx.defs.get_schema(schema.name, 7).since_version > schema.since_version
        ):
            assert OPERATORS[schema.name].takes(min(schema.max_input, 99), schema.attributes), schema.name


def test_the_manual_lists_the_operators():
    """`python tools/list_operators.py` writes the table."""
    page, table = (ROOT / "docs/onnx-operators.md").read_text("utf-8"), LISTING["native_rows"]()
    assert table in page and all(name in table for name in OPERATORS)
    contributed = LISTING["contributed_rows"]()
    assert contributed in page and all(name in contributed for name in CONTRIBUTED)
