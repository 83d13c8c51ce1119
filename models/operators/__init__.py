"""ONNX's operators, as functions that work on plain arrays and on traced ones alike."""

from numkern.onnx.operators import (  # noqa: F401  (they fill the table)
    attention,
    boxes,
    control,
    draws,
    elementwise,
    features,
    indexing,
    losses,
    microsoft,
    norms,
    predictors,
    products,
    quantised,
    recurrent,
    reductions,
    resize,
    sequences,
    shapes,
    signals,
    strings,
    trees,
    windows,
)
from numkern.onnx.operators.table import OPERATORS

__all__ = ["OPERATORS"]
