"""Ops that are written once, as traced functions of the primitives, with their gradients."""

from numkern.fusion.composites import attention, batch_norm, ctc, lrn, norms, resize, softmax  # noqa: F401  (for their kernels)
