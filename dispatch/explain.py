"""Shows what a call would run, and why the other kernels would not."""

import contextvars
import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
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


@dataclass(frozen=True)
class Attempt:
    """What became of a rewrite at one place in a fused function."""

    rewrite: str
    source: str
    declined: str | None = None  # the reason, unless it fired


@dataclass(frozen=True)
class Guard:
    """A condition on sizes, which a template holds for."""

    condition: str
    source: str | None  # the line or the node that needs it, unless it is about the inputs themselves

    def __str__(self) -> str:
        return f"{self.source or 'the template for its inputs'} needs {self.condition}"


@dataclass(frozen=True)
class TemplateSizes:
    """Which sizes of a program may change without a new compilation."""

    symbolic: list[str]
    pinned: list[Guard]  # for the sizes that could have been symbolic
    made_because: Guard | None  # the one that an earlier template failed

    def lines(self) -> list[str]:
        lines = [f"  symbolic: {', '.join(self.symbolic) or 'none'}", *(f"  pinned: {each}" for each in self.pinned)]
        return [*lines, f"  a new template, since {self.made_because}"] if self.made_because else lines


@dataclass(frozen=True, repr=False)
class Explanation:
    """The steps of a call. Prints as a table."""

    steps: list[Step]
    rewrites: list[Attempt] = field(default_factory=list)
    templates: list[TemplateSizes] = field(default_factory=list)

    def __repr__(self) -> str:
        rows = [("op", "kernel", "layout", "source"), *((s.op, s.kernel, s.layout, s.source) for s in self.steps)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        header, *lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        notes = ("".join(f"\n  {name} declined: {why}" for name, why in step.declined.items()) for step in self.steps)
        attempts = [
            f"  {each.rewrite} {'declined' if each.declined else 'fired'} at {each.source}"
            + (f" ({times} times)" if times > 1 else "")
            + (f": {each.declined}" if each.declined else "")
            for each, times in Counter(self.rewrites).items()
        ]
        sizes = [line for template in self.templates for line in template.lines()]
        sections = [[title, *own] for title, own in (("rewrites", attempts), ("sizes", sizes)) if own]
        return "\n".join([header, *map(str.__add__, lines, notes), *itertools.chain(*sections)])


class Explainable:
    """Something that runs several programs, and can say which."""

    def _explained(self, call: Callable[[], Any]) -> Explanation:
        raise NotImplementedError


def step_of(plan: Plan, source: str, layout: str | None = None) -> Step:
    """`layout` names the result's axes, if its op does not."""
    result, kernel = plan.call.results[0], plan.kernels[0]
    assert result is not None
    letters = plan.layout or layout or _LETTERS.get(rank := len(result.shape)) or [f"[{axis}]" for axis in range(rank)]
    order = "".join(letters[axis] for axis in result.memory_order())
    return Step(plan.call.op, kernel.name, kernel.all_tags, dict(plan.declined), order, source)


def explain_op(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    if getattr(f, "__name__", None) not in OPS or getattr(f, "__module__", "").partition(".")[0] != "numkern":
        raise TypeError(f"f is {f!r}, but must be one of numkern's ops, such as numkern.conv, or a fused function")
    plans: list[Plan] = []
    context = contextvars.copy_context()  # which no interrupt can leave in force
    context.run(rehearsal.set, plans)
    context.run(f, *args, **kwargs)
    frame, _ = caller()
    return Explanation([step_of(plan, f"{frame.f_code.co_filename}:{frame.f_lineno}") for plan in plans])
