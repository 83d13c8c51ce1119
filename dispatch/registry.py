"""The ops, and the kernels that each can run on."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from numkern.kernels.core.devices import Device
from numkern.kernels.core.sizes import Sizeless
from numkern.kernels.core.specs import Prepared, Spec

FIXED_TAGS = frozenset({"gemm", "winograd", "direct", "fft", "reference", "cuda", "fusion", "layout", "inplace"})
SPECIAL, GENERAL, LAST_RESORT = 100, 200, 900  # the priorities of numkern's own kernels


@dataclass(frozen=True)
class Call:
    """A call without its values: all that the choice of a kernel may depend on."""

    op: str
    device: str  # "cpu" or "cuda"
    dtype: np.dtype  # of the first result
    shapes: tuple[tuple[int, ...], ...]  # of the array arguments that were given, in order
    attrs: Mapping[str, Any]  # the other arguments, by name
    threads: int = field(repr=False)
    given: frozenset[str] = field(repr=False)  # the names of the array arguments that are not None
    results: tuple[Spec | None, ...] = field(repr=False)
    problem: Any = field(repr=False)
    where: Device = field(repr=False)
    specs: tuple[Spec | None, ...] = field(repr=False)  # of all the array arguments
    settings: Any = field(repr=False)


Precondition = Callable[[Call], str | None]


@dataclass(frozen=True)
class Kernel:
    name: str
    priority: float
    prepare: Callable[[Call], Prepared]
    tags: frozenset[str] = frozenset()
    opt_in: bool = False
    requires: tuple[Precondition, ...] = ()
    pays_off: tuple[Precondition, ...] = ()  # guesses about speed, which `require` and `autotune` overrule
    inspects: Callable[..., str | None] | None = None  # a precondition on the arrays' values, checked on every call
    checks_values: bool = False  # as it runs, so the op's `check_values` need not come first
    writes_last: bool = False  # a failure leaves the result array untouched
    from_user: bool = False
    device: str | None = None  # the only one that it runs on

    @property
    def all_tags(self) -> frozenset[str]:
        return self.tags | {self.name}

    @property
    def switches(self) -> frozenset[str]:
        """The tags that switch it on, if it is opt-in. Asking for "cuda" must not bring TF32's rounding along."""
        return self.all_tags if self.from_user else frozenset({self.name})


@dataclass(frozen=True)
class Outcome:
    """What an op's rule makes of valid arguments."""

    result: Spec
    problem: Any
    layout: str | None = None  # the letters of the result's axes
    more_results: tuple[Spec | None, ...] = ()

    @property
    def results(self) -> tuple[Spec | None, ...]:
        return (self.result, *self.more_results)


@dataclass(eq=False, repr=False)
class Op(Sizeless):
    """`rule(*the arrays' specs, out's spec, settings)` checks a call's arguments, or raises.

    The other fields are its traits: all that the dispatcher, the rewrites and the planning may assume of it.
    """

    edits: ClassVar[int] = 0  # to the kernels of any op

    name: str
    arrays: tuple[str, ...]
    rule: Callable[..., Outcome]
    _: KW_ONLY
    public: bool = True  # the others are steps of fused functions
    from_user: bool = False
    variadic: bool = False  # its one array argument is a list of arrays
    bundle: Callable[[list[Any]], tuple[Any, ...]] | None = None  # makes the tuple of several results
    check_values: Callable[..., None] | None = None  # takes the call and the arrays, and raises
    gradient: Callable[..., Sequence[Any]] | None = None  # its rule, as `gradient_of` sets it
    verdicts: tuple[type[Exception], ...] = ()  # what its kernels raise about the data, not because they have failed

    elementwise: bool = False  # so `out` may be an input itself
    overwrites: tuple[tuple[int, int], ...] = ()  # (result, array) pairs that may be the same memory otherwise
    accumulates: bool = False  # its setting `beta` is the factor of what `out` holds

    contracts: bool = False  # as a product does: its result's axes are not its inputs', so their order is no guide
    channels_last: bool = False  # it is fastest with its result in that order
    out_for_each: bool = False  # its rule takes a list with an `out` for each result, which may all lie anyhow
    rigid_from: int | None = None  # the results from this one on are always in C order
    settled: tuple[int, ...] = ()  # further results that lie the same however a fused function's values do

    def __post_init__(self) -> None:
        self.kernels: tuple[Kernel, ...] = ()  # by priority; a new tuple after each change
        self.version = 0
        if self.public:
            OPS[self.name] = self

    def fused(self, arrays: tuple[str, ...], rule: Callable[..., Outcome], **traits: Any) -> "Op":
        """An op without kernels that does more around this one, and shares its name and its other traits."""
        return replace(self, arrays=arrays, rule=rule, public=False, **traits)

    @property
    def has_user_code(self) -> bool:
        """Users' rules and kernels get plain ints, and never sizes."""
        return self.from_user or any(kernel.from_user for kernel in self.kernels)

    def may_overwrite(self, array: int) -> bool:
        """Whether the first result may be that very array."""
        return self.elementwise or (0, array) in self.overwrites

    def add(self, kernel: Kernel) -> None:
        """Of equal priorities, the newest comes first."""
        with editing:
            others = (other for other in self.kernels if other.name != kernel.name)
            self.kernels = tuple(sorted((kernel, *others), key=lambda k: k.priority))
            self.version += 1
            Op.edits += 1
            if OPS.get(self.name) is not self:
                OTHER_TAGS.update(kernel.all_tags)

    def add_tuned(
        self, name: str, prepare: Callable[[Any, int], Prepared], priority: int = GENERAL, **traits: Any
    ) -> None:
        """`prepare` takes the problem and the number of threads. `traits` are further fields of `Kernel`."""
        self.add(Kernel(name, priority, lambda call: prepare(call.problem, call.threads), device="cpu", **traits))

    def add_reference(self, prepare: Callable[[Any], Prepared], requires: tuple[Precondition, ...] = ()) -> None:
        self.add(
            Kernel("reference", LAST_RESORT, lambda call: prepare(call.problem), requires=requires, writes_last=True)
        )


OPS: dict[str, Op] = {}
SAVING: dict[Op, Op] = {}  # for some, a form with further results, which its gradient needs
OTHER_TAGS: set[str] = set()  # of rewrites, and of the kernels that only fused functions use
editing = threading.Lock()  # for the kernels and the rewrites
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=editing.acquire, after_in_parent=editing.release, after_in_child=editing.release)


def tag_set(argument: str, tags: str | Iterable[str]) -> frozenset[str]:
    names = list(tags) if isinstance(tags, Iterable) and not isinstance(tags, str) else [tags]
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"{argument} is {tags!r}, but must be a tag or a list of tags")
    return frozenset(names)


def check_tags(argument: str, tags: str | Iterable[str]) -> frozenset[str]:
    names = tag_set(argument, tags)
    if names <= FIXED_TAGS:
        return names
    known = FIXED_TAGS.union(OTHER_TAGS, *(kernel.all_tags for op in OPS.values() for kernel in op.kernels))
    if unknown := names - known:
        raise ValueError(f"{argument} has the unknown tag {min(unknown)!r}; the tags are {', '.join(sorted(known))}")
    return names
