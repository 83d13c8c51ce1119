"""A network so small that its time is all overhead."""

from dataclasses import dataclass
from typing import Any

import numpy as np

import numkern as nk
from numkern.benchmarks.cases.families import Network

WIDTH = 24


@dataclass(frozen=True)
class TinyNetwork(Network):
    """Dense layers with relu: frozen, or the mean square of their result with all gradients, traced on every call."""

    @property
    def group(self) -> str:
        return f"tiny-{super().group}"

    @property
    def label(self) -> str:
        return f"{self.depth}x{WIDTH}-n{self.batch}"

    @property
    def title(self) -> str:
        return f"{self.depth} tiny dense layers{', training' * self.training}"

    @property
    def flops(self) -> float:
        return 2 * self.batch * self.depth * WIDTH**2 * (3 if self.training else 1)

    def arrays(self) -> list[Any]:
        rng = np.random.default_rng(1)
        shapes = (WIDTH, WIDTH), (WIDTH,)
        layers = [tuple(rng.standard_normal(shape, np.float32) / 4 for shape in shapes) for _ in range(self.depth)]
        return [layers, rng.standard_normal((self.batch, WIDTH), np.float32)]


def in_numpy(layers: Any, x: Any) -> Any:
    for w, b in layers:
        x = np.maximum(x @ w.T + b, 0)
    return x


def in_numkern(layers: Any, x: Any) -> Any:
    for w, b in layers:
        x = nk.relu(nk.linear(x, w, b))
    return x


def inference(layers: Any) -> Any:
    return nk.fuse(lambda x: in_numkern(layers, x), freeze=True)


def training() -> Any:
    return nk.value_and_grad(lambda layers, x: (in_numkern(layers, x) ** 2).mean())
