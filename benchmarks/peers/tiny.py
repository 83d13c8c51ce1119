"""The tiny network in NumPy and in PyTorch."""

import functools
from typing import Any

from numkern.benchmarks.cases.tiny import TinyNetwork, in_numpy
from numkern.benchmarks.harness.timing import Run


def numpy_run(case: TinyNetwork, arrays: list[Any]) -> Run | None:
    return None if case.training else functools.partial(in_numpy, *arrays)


def pytorch_run(case: TinyNetwork, arrays: list[Any]) -> Run:
    import torch

    weights = [torch.tensor(each, requires_grad=case.training) for layer in arrays[0] for each in layer]
    layers, given = list(zip(weights[::2], weights[1::2], strict=True)), torch.tensor(arrays[1])

    def run() -> Any:
        x = given
        for w, b in layers:
            x = torch.relu(torch.nn.functional.linear(x, w, b))
        if not case.training:
            return x
        loss = (x**2).mean()
        return loss.detach(), torch.autograd.grad(loss, weights)

    return run
