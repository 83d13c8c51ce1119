"""What a Dask worker does with one block. These objects travel, so they hold names and plain values."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from numkern._dask import Lazy, blas
from numkern.dispatch import operands
from numkern.dispatch.call import dispatch
from numkern.dispatch.ops.filters import FILTER, RANK_FILTER
from numkern.dispatch.options import Options, current, exactly
from numkern.dispatch.registry import OPS, Op
from numkern.fusion.composites.activations import COMPOSITE_ACTIVATIONS
from numkern.kernels.filters.problem import Side
from numkern.kernels.linalg.failures import moved

Sides = tuple[int, int]
# The approximate gelu and the filters are not public ops of their own.
NAMED = ChainMap(OPS, COMPOSITE_ACTIVATIONS, {op.name: op for op in (FILTER, RANK_FILTER)})


@dataclass(frozen=True)
class BlockCall:
    op: str
    settings: Any
    options: Options

    @classmethod
    def of(cls, op: Op, settings: Any) -> Self:
        """Under the caller's options, but on one thread unless those say otherwise: Dask runs a task on each core."""
        options = current()
        return cls(op.name, settings, options if options.threads_chosen else options._replace(threads=1))

    def __call__(self, *blocks: Any) -> Any:
        return self.run(blocks, self.settings)

    def run(self, blocks: Sequence[Any], settings: Any) -> Any:
        op = NAMED[self.op]
        with exactly(self.options):
            return dispatch(op, operands.arrays(Lazy(), op.arrays, tuple(blocks), optional=len(blocks) - 1), settings)


@dataclass(frozen=True)
class WindowCall:
    """A sliding window's op on a block with its halos, which is padded only where it meets the array's edge."""

    call: BlockCall
    paddings: Mapping[int, Mapping[int, Sides]]  # by spatial axis, then by the number of each block that has any

    @property
    def __name__(self) -> str:
        """Dask names the tasks by it. The argument of `map_blocks` for that has changed between versions."""
        return f"numkern-{self.call.op}"

    def __call__(self, *blocks: Any, block_id: tuple[int, ...]) -> Any:
        padding = tuple(sides.get(block_id[axis], (0, 0)) for axis, sides in self.paddings.items())
        settings = self.call.settings
        if self.call.op == "conv":
            return self.call.run(blocks, settings._replace(geometry=settings.geometry._replace(padding=padding)))
        if self.call.op == "pool":
            return self.call.run(blocks, settings._replace(padding=padding))
        pairs = iter(padding)
        stages = (
            stage._replace(sides=tuple(Side(side.axis, side.taps, *next(pairs), side.mode) for side in stage.sides))
            for stage in settings.stages
        )
        return self.call.run(blocks, settings._replace(stages=tuple(stages)))


@dataclass(frozen=True)
class StackCall:
    """A linalg op. Its operands are followed by the block's indices along each axis of the whole stack."""

    call: BlockCall

    def __call__(self, *blocks: Any) -> tuple[Any, ...]:
        count = len(OPS[self.call.op].arrays)
        try:
            with blas.limited(self.call.options.threads):
                results = self.call(*blocks[:count])
        except np.linalg.LinAlgError as error:
            raise moved(error, [int(indices[0]) for indices in blocks[count:]]) from None
        return tuple(results) if isinstance(results, tuple) else (results,)
