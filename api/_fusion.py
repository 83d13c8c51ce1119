"""Fused functions, gradients, and users' own ops and rewrites."""

import copyreg
import functools
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from numkern import _arguments as check
from numkern._recurrent import lstm_custom
from numkern.dispatch.call import dispatch
from numkern.dispatch.explain import Explainable, Explanation, explain_op
from numkern.dispatch.ops.pointwise import NoSettings
from numkern.dispatch.registry import OPS, tag_set
from numkern.fusion.fused import Frozen, Fused, explain_fused
from numkern.fusion.gradients import transforms
from numkern.fusion.rewrites import custom
from numkern.fusion.tracing import trees
from numkern.fusion.user_ops import UserOp


def _function(name: str, value: Any) -> Any:
    if not callable(value):
        raise TypeError(f"{name} is {value!r}, but must be a function")
    return value


def fuse(f: Callable[..., Any] | None = None, *, freeze: bool = False) -> Callable[..., Any]:
    """A function that gives f's results in fewer steps. It is a decorator too, with or without arguments.

    Args:
        f: Computes with numkern's ops, operators and common NumPy functions, and does not branch on values.
        freeze: Trace f once for each set of shapes and dtypes, and copy the arrays that it closes over. Batch norm is
            then folded into the weights, and they are packed once. Otherwise f is traced on every call.
    """
    kind = Frozen if check.flag("freeze", freeze) else Fused
    return functools.partial(fuse, freeze=freeze) if f is None else kind(_function("f", f))


def vjp(f: Callable[..., Any], *args: Any) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """`f(*args)`, and its pullback: a function from a cotangent of that result to a gradient for each argument.

    A cotangent is nested like the result, and None in it is zero. The gradient of an integer argument is None.
    """
    return transforms.vjp(_function("f", f), args)


def value_and_grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """A fused function that gives `(loss, gradient)`, for an f that gives a scalar loss.

    Args:
        f: As for `fuse`.
        argnums: The position of the argument to differentiate for, or several, which gives a tuple of gradients.
        has_aux: f returns `(loss, aux)`, and the new function `((loss, aux), gradient)`.
    """
    positions = check.per_axis("argnums", argnums, most=trees.MOST_ITEMS)
    return Fused(transforms.with_gradient(_function("f", f), positions, check.flag("has_aux", has_aux)))


def _reduced(fused: Fused) -> tuple[Any, ...]:
    """A pickle holds the public call that makes it again. Programs are made anew where they are to run."""
    function = fused._picklable()
    if arguments := transforms.arguments_of(function):
        return value_and_grad, arguments
    return functools.partial(fuse, freeze=isinstance(fused, Frozen)), (function,)


copyreg.pickle(Fused, _reduced)
copyreg.pickle(Frozen, _reduced)


def explain(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """What `f(*args, **kwargs)` would run under the current options, for an op, a fused function or an ONNX model.

    It runs no kernel, except that a model is run.
    """
    if isinstance(f, types.MethodType) and isinstance(f.__func__, Fused):
        args, f = (f.__self__, *args), f.__func__
    if isinstance(owner := getattr(f, "__self__", f), Explainable):
        return owner._explained(lambda: f(*args, **kwargs))
    if f is lstm_custom:  # it is a small fused function itself
        f = Fused(f)
    return explain_fused(f, args, kwargs) if isinstance(f, Fused) else explain_op(f, *args, **kwargs)


def define_op(
    name: str,
    function: Callable[..., Any],
    *,
    result: Callable[..., tuple[Sequence[int], Any]] | None = None,
    gradient: Callable[..., Any] | None = None,
) -> Callable[..., np.ndarray]:
    """An op of your own, which takes arrays and works inside and outside fused functions.

    Args:
        name: For `explain` and for rewrites.
        function: Takes read-only NumPy arrays and returns one.
        result: Takes an object with `shape` and `dtype` for each array, and returns the result's `(shape, dtype)`.
            The default is those of the first array.
        gradient: A traced function of `(dy, *arrays)` that returns a gradient, or None, for each array.
    """
    if not check.word("name", name) or name in OPS:
        raise ValueError(f"name is {name!r}, but must be a word that none of numkern's ops goes by")
    optional = (each and _function(role, each) for role, each in (("result", result), ("gradient", gradient)))
    op = UserOp(name, _function("function", function), *optional)

    def call(*arrays: Any) -> np.ndarray:
        if not arrays:
            raise TypeError(f"{name} needs at least one array")
        return dispatch(op, check.arrays(tuple(f"arrays[{i}]" for i in range(len(arrays))), arrays), NoSettings())

    call.__name__ = call.__qualname__ = name
    call.__doc__ = function.__doc__
    return call


def rewrite(function: Callable[..., Any] | None = None, *, tags: str | Iterable[str] = ()) -> Any:
    """Decorate a function to have it tried on each call in every fused function, before numkern's own rewrites.

    It takes an object with the call's `op`, `inputs`, `attrs` and `source`. It returns a traced array to take the
    result's place, a string with the reason to decline, or None. It is named by its `__name__`, which is also a tag
    that `options` can exclude; the same name again replaces it.
    """
    all_tags = tag_set("tags", tags)
    if function is None:
        return functools.partial(rewrite, tags=all_tags)
    if not callable(function) or not hasattr(function, "__name__"):
        raise TypeError(f"the rewrite is {function!r}, but must be a function with a __name__")
    custom.register(function, all_tags)
    return function
