"""Ops on Dask arrays. Nothing here that needs Dask is imported until a call has one."""

from collections.abc import Sequence
from typing import Any

from numkern.dispatch.arrays import StandIn
from numkern.dispatch.registry import Op


class Lazy(StandIn):
    """Takes a call over on behalf of its Dask arrays."""

    def take_over(self, op: Op, arrays: Sequence[Any], settings: Any, out: Any) -> Any:
        from numkern._dask.graphs import lazy_result

        return lazy_result(op, arrays, settings, out)
