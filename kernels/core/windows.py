"""Sliding windows, as convolution and pooling have them."""

from typing import NamedTuple

from numkern.kernels.core.sizes import larger

PADDING_MODES = ("zeros", "reflect", "symmetric", "replicate", "circular")


class Axis(NamedTuple):
    """A window that slides along one axis. Output i reads the inputs at `i * stride + tap * dilation - before`."""

    size: int = 1
    outputs: int = 1
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def overhang(self) -> int:
        """How far the last window reaches past the input."""
        return larger(0, (self.outputs - 1) * self.stride + self.reach - self.before - self.size)


POOL_MODES = ("max", "min", "sum", "mean")
