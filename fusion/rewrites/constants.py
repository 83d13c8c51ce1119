"""Constants that rewrites compute from others. Traces for different shapes share them."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from numkern.fusion.graph.graph import Graph
from numkern.fusion.graph.nodes import Shape, Value, constant
from numkern.kernels.core.sharing import made_once
from numkern.kernels.core.specs import Spec


def derived(
    graph: Graph, how: Hashable, sources: Sequence[Value], make: Callable[[], np.ndarray], shape: Shape | None = None
) -> Value:
    """`how` stands for all that `make` depends on beside those constants. It must give a new array or a new view."""

    def name_of(value: Value) -> Hashable:
        array = value.node.settings
        return Spec.of(array), graph.device.address(array) if value.number is None else value.number.tobytes()

    key = (how, graph.device, *map(name_of, sources))
    return constant(made_once(key, [value.node.settings for value in sources], make), shape)
