"""The kernel tests again, in processes that compile them differently."""

import os
import subprocess
import sys

import pytest
from support import ROOT

from numkern.kernels.compiler.simd import host

# With the host's own shape, which the other tests use, these cover AVX-512 and NEON on every machine.
TARGETS = {
    "bounds_checked": (
        {"NUMBA_BOUNDSCHECK": "1"},
        "geometries or float32 or float16 or reversed or cropped or threads or packed_batches or random_sizes"
        " or ndimage or unusual or winograd or layers",
    ),
    "neon_shape_on_a_generic_cpu": (
        {"NUMBA_CPU_NAME": "generic", "NUMKERN_SIMD": "neon"},
        "float32 or float16 or channels_last or accuracy or ndimage",
    ),
    "other_vector_width_on_prange": (
        {"NUMKERN_SIMD": "avx2" if host.SHAPE == "avx512" else "avx512", "NUMKERN_RUNNER": "prange"},
        "op_table and (float32 or channels_last or threads) or (fused_kernels or linalg) and float32"
        " or ndimage or unusual",
    ),
}


def run_tests(arguments, environment):
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", *arguments]
    environment = os.environ | environment | {"EXHAUSTIVE": ""}  # the host's own target has had every case
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr


def test_changing_shapes_with_bounds_checks():
    """A stale size would be a write out of bounds."""
    files = ["tests/fusion/test_new_shapes.py", "tests/models/test_templates.py"]
    selection = "bits or any_order or eight_threads or any_way or whole_network"
    run_tests(["-k", selection, *files], {"NUMBA_BOUNDSCHECK": "1"})


@pytest.mark.slow
@pytest.mark.parametrize("environment, selection", TARGETS.values(), ids=TARGETS)
def test_kernels(environment, selection):
    names = (
        "op_table",
        "geometries",
        "accuracy",
        "recurrent",
        "linalg",
        "sparse",
        "unusual_shapes",
        "winograd",
        "layers",
    )
    files = [
        *(f"tests/ops/test_{name}.py" for name in names),
        "tests/fusion/test_fused_kernels.py",
        *(f"tests/ndimage/test_{name}.py" for name in ("values", "digits", "long_windows")),
    ]
    run_tests(["-k", selection, *files], environment)
