"""Other people's packages, unchanged, with numkern in ONNX Runtime's place. `make test-all` installs them."""

import importlib.util
import pickle

import pytest
from support import assert_close, run_python

from numkern.benchmarks.cases.packages import CASES

SCRIPT = """
    import pickle, sys
    import onnxruntime
    import numkern.onnx

    onnxruntime.disable_telemetry_events()
    if sys.argv[2] == "numkern":
        onnxruntime.InferenceSession = numkern.onnx.InferenceSession

    import gc
    from numkern.benchmarks.cases.packages import CASES

    (case,) = [each for each in CASES if each.label == sys.argv[1]]
    call = case.start()
    answers = [call(feeds) for feeds in case.inputs()[:6]]
    assert any(type(each) is numkern.onnx.Model for each in gc.get_objects()) == (sys.argv[2] == "numkern")
    with open(sys.argv[3], "wb") as file:
        pickle.dump(answers, file)
"""


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.label)
def test_one_changed_line_gives_onnx_runtimes_answers(case, tmp_path):
    if not importlib.util.find_spec(case.label):
        pytest.skip(f'{case.label} is not installed: pip install ".[packages]"')
    answers = []
    for runtime in ("numkern", "onnxruntime"):
        run_python(SCRIPT, case.label, runtime, tmp_path / runtime, ORT_DISABLE_TELEMETRY="1")
        answers.append([array for each in pickle.loads((tmp_path / runtime).read_bytes()) for array in each])
    for ours, theirs in zip(*answers, strict=True):
        assert ours.size
        assert_close(ours, theirs, case.tolerance * (ours.dtype.kind == "f"))
