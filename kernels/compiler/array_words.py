"""The words of the kernel language for whole arrays, NumPy's or CuPy's."""

import importlib
from typing import Any

import numpy as np

from numkern.kernels.compiler.simd import exponential, special, tiny, where
from numkern.kernels.compiler.translation import Function, Translator
from numkern.kernels.core.specs import xp_of


def _special(name: str) -> Function:
    def function(x: Any) -> Any:
        return getattr(importlib.import_module("scipy.special" if xp_of(x) is np else "cupyx.scipy.special"), name)(x)

    return function


on_arrays = Translator(
    {
        where: np.where,
        tiny: lambda like: np.finfo(like.dtype).tiny,
        exponential.exp_of_negative: np.exp,
        special.erf: _special("erf"),
        special.normal_cdf: _special("ndtr"),
        special.sigmoid: _special("expit"),
        special.tanh: np.tanh,
    },
    lambda function: function,
)
