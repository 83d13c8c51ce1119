"""The operators that ONNX Runtime's optimisers and quantisers write, in its domain `com.microsoft`."""

from numkern.onnx.operators.microsoft import (  # noqa: F401  (they fill the table)
    attention,
    blocks,
    dynamic,
    fused,
    grouped_attention,
    norms,
    qlinear,
)
