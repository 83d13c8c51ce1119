"""NumPy's functions of traced arrays, other than its plain ufuncs. Most are written in terms of a few others."""

from numkern.fusion.tracing.functions import elements, indexing, products, reductions, shapes  # noqa: F401
