"""Attention, resizing, dropout and look-ups."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from numkern import _arguments as check
from numkern.dispatch.call import dispatch
from numkern.dispatch.ops.attention import ATTENTION, AttentionSettings
from numkern.dispatch.ops.resize import PICK_NEAREST, RESIZE, ResizeSettings
from numkern.dispatch.ops.rules import is_long_integer
from numkern.fusion.composites.dropout import DROPOUT, DropoutSettings
from numkern.fusion.composites.take import TAKE, TakeSettings


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
) -> np.ndarray:
    """`softmax(scale * q @ k.mT + mask) @ v`, in memory that grows with the steps and not with their square.

    Args:
        q: (..., heads, steps, features). The axes before the heads broadcast.
        k: With q's features. It may have fewer heads, each of which then serves a run of q's.
        v: With k's heads and steps.
        mask: Broadcasts to (..., heads, q's steps, k's steps). If it is boolean, a query attends where it is true.
            A query that may attend to no key gives zeros.
        causal: The i-th query attends only to the keys up to the i-th. A mask applies as well.
        scale: The default is `1 / sqrt(features)`.
    """
    settings = AttentionSettings(check.flag("causal", causal), None if scale is None else check.real("scale", scale))
    return dispatch(ATTENTION, check.arrays(ATTENTION.arrays, (q, k, v, mask), optional=1), settings)


def resize(
    x: ArrayLike,
    size: int | Sequence[int] | None = None,
    *,
    scale: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool = False,
    layout: str | None = None,
) -> np.ndarray:
    """x with other spatial sizes, and the values of PyTorch's `interpolate`. Shrinking does not smooth it first.

    Args:
        x: With 1 to 3 spatial axes.
        size: The new sizes.
        scale: In place of `size`, the factors. The new sizes are rounded down.
        mode: "nearest", "linear" or "cubic".
        align_corners: The centres of the corner pixels keep their places, and not the image's edges.
        layout: As for `conv`.
    """
    sizes, factors = (
        None if size is None else check.per_axis("size", size),
        None if scale is None else check.reals("scale", scale),
    )
    how = check.word("mode", mode), check.flag("align_corners", align_corners), check.layout(layout)
    arrays = check.arrays(RESIZE.arrays, (x,))
    op = PICK_NEAREST if mode == "nearest" and is_long_integer(arrays[0].dtype) else RESIZE
    return dispatch(op, arrays, ResizeSettings(sizes, factors, *how))


def dropout(x: ArrayLike, p: float, seed: int | np.integer | np.ndarray) -> np.ndarray:
    """x with each element set to 0 with probability p, and the others divided by `1 - p`.

    Which ones depends only on the seed and on their indices. So give each layer and each step a seed of its own.
    """
    word: Any = seed
    if isinstance(seed, int) and not isinstance(seed, bool):
        word = (seed + 2**63) % 2**64 - 2**63
    elif isinstance(seed, float | bool | np.random.Generator | None):
        raise TypeError(f"seed is {seed!r}, but must be an integer, such as rng.integers(2**63)")
    arrays = check.arrays(DROPOUT.arrays, (x, check.whole_numbers(word)))
    return dispatch(DROPOUT, arrays, DropoutSettings(check.real("p", p)))


def take(x: ArrayLike, indices: ArrayLike, axis: int = 0) -> np.ndarray:
    """`x[indices]`, or the same along another axis. In a traced function x may be a plain array, such as an embedding.

    A negative index counts from the end, and one out of range raises an `IndexError`.
    """
    arrays = check.arrays(TAKE.arrays, (x, check.whole_numbers(indices)))
    return dispatch(TAKE, arrays, TakeSettings(check.integer("axis", axis)))
