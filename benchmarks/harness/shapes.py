"""What new image sizes cost a frozen ResNet-50, in time and in memory."""

import time
from typing import NamedTuple

import numpy as np

from numkern.benchmarks.cases import resnet
from numkern.benchmarks.harness.memory import resident_bytes

_SIDES = (224, 192, 256, 208, 240, 176, 272, 200, 248, 216, 232, 288)
_LATER_CALLS = 5


class Size(NamedTuple):
    side: int
    first_seconds: float
    later_seconds: float  # the median
    held_bytes: int  # by the function, once it has met this size and those before it


def new_sizes() -> list[Size]:
    weights, rng = resnet.random_weights(50, with_statistics=True), np.random.default_rng(1)
    images = [rng.standard_normal((1, 3, side, side), np.float32) for side in _SIDES]
    # So that no kernel compiles below. At one of those sizes, it would leave parts of their plans behind.
    resnet.inference(50, weights)(images[0][..., :220, :220])
    before, network, sizes = resident_bytes(), resnet.inference(50, weights), []
    for image in images:
        seconds = []
        for _ in range(1 + _LATER_CALLS):
            start = time.perf_counter()
            network(image)
            seconds.append(time.perf_counter() - start)
        first, *later = seconds
        sizes.append(Size(image.shape[-1], first, float(np.median(later)), resident_bytes() - before))
    return sizes
