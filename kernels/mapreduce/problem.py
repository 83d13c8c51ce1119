"""What a chain or a reduction is asked to compute."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from numkern.kernels.core.specs import Spec


class Reduce(NamedTuple):
    x: Spec  # (*y's axes, *the axes to reduce)
    y: Spec
    mode: str


FOLDS = ("max", "min", "sum", "mean")  # the instructions that reduce
MOST_ARRAYS = 12  # the inputs and results of one program


class Instruction(NamedTuple):
    function: str  # a NumPy ufunc, an activation or its gradient, "astype", "where", "imag", or one of FOLDS
    operands: tuple[int, ...]  # counting through the inputs, then the constants, then the instructions' results
    dtypes: tuple[np.dtype, ...]  # that the operands are converted to, and last that of the result


class Formula(NamedTuple):
    constants: tuple[np.generic, ...]
    instructions: tuple[Instruction, ...]
    results: tuple[int, ...] = (-1,)  # the instructions that give them

    def _identity(self) -> Hashable:
        """Plans are shared among equal formulas, and as numbers 0.0 and -0.0 would be equal."""
        return tuple((each.dtype, each.tobytes()) for each in self.constants), self.instructions, self.results

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and self._identity() == other._identity()

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._identity())


class MapReduce(NamedTuple):
    """results = formula(*inputs), with everything broadcast to one shape. Each fold reduces `axes`, and keeps them.

    Without axes it is a *chain* of pointwise functions.
    """

    inputs: tuple[Spec, ...]
    results: tuple[Spec, ...]
    axes: tuple[int, ...]
    formula: Formula

    @property
    def shape(self) -> tuple[int, ...]:
        return self.results[0].shape
