"""Shows what a call would run, and why the other kernels would not."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numkern.dispatch.call import rehearsal
from numkern.dispatch.plan import Plan, caller
from numkern.dispatch.registry import OPS

_LETTERS = {0: "", 1: "C", 2: "NC", 3: "NCW", 4: "NCHW", 5: "NCDHW"}


@dataclass(frozen=True)
class Step:
    """One kernel that a call would run."""

    op: str
    kernel: str
    tags: frozenset[str]
    declined: dict[str, str]  # kernel name: reason
    layout: str  # the result's axes, from the outermost in memory to the innermost
    source: str  # the caller's "file:line"


@dataclass(frozen=True, repr=False)
class Explanation:
    """The steps of a call. Prints as a table."""

    steps: list[Step]

    def __repr__(self) -> str:
        rows = [("op", "kernel", "layout", "source"), *((s.op, s.kernel, s.layout, s.source) for s in self.steps)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        header, *lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        notes = ("".join(f"\n  {name} declined: {why}" for name, why in step.declined.items()) for step in self.steps)
        return "\n".join([header, *map(str.__add__, lines, notes)])


def _step(plan: Plan, source: str) -> Step:
    result, kernel = plan.call.results[0], plan.kernels[0]
    assert result is not None
    letters = plan.layout or _LETTERS.get(len(result.shape)) or [f"[{axis}]" for axis in range(len(result.shape))]
    layout = "".join(letters[axis] for axis in result.memory_order())
    return Step(plan.call.op, kernel.name, kernel.all_tags, dict(plan.declined), layout, source)


def explain(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """What `f(*args, **kwargs)` would run under the current options, for one of numkern's ops. Runs no kernel."""
    if getattr(f, "__name__", None) not in OPS or not getattr(f, "__module__", "").startswith("numkern."):
        raise TypeError(f"f is {f!r}, but must be one of numkern's ops, such as numkern.conv")
    plans: list[Plan] = []
    token = rehearsal.set(plans)
    try:
        f(*args, **kwargs)
    finally:
        rehearsal.reset(token)
    frame, _ = caller()
    return Explanation([_step(plan, f"{frame.f_code.co_filename}:{frame.f_lineno}") for plan in plans])
