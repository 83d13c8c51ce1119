"""The ops under `numkern.ndimage`, which checks their arguments. `fusion/composites/` has the body of the first."""

from typing import NamedTuple

import numpy as np

from numkern.dispatch.ops.rules import result_spec
from numkern.dispatch.registry import GENERAL, Call, Kernel, Op, Outcome
from numkern.kernels.core.specs import Prepared, Spec
from numkern.kernels.filters import reference
from numkern.kernels.filters.cpu import planning
from numkern.kernels.filters.problem import Filter, Stage, shape_after


class FilterSettings(NamedTuple):
    stages: tuple[Stage, ...]
    cval: float
    dtype: np.dtype


def _rule(x: Spec, weights: Spec | None, out: Spec | None, settings: FilterSettings) -> Outcome:
    """Weights that are traced or on a GPU come as an array, and others in their stage."""
    y = result_spec(shape_after(settings.stages, x.shape), settings.dtype, out)
    return Outcome(y, Filter(x, y, settings.stages, settings.cval))


class FilterSumSettings(NamedTuple):
    terms: tuple[FilterSettings, ...]  # They keep the input's shape, and have one dtype.


def _sum_rule(x: Spec, out: None, settings: FilterSumSettings) -> Outcome:
    outcomes = [_rule(x, None, None, term) for term in settings.terms]
    return Outcome(outcomes[0].result, [outcome.problem for outcome in outcomes])


def _prepare(call: Call) -> Prepared:
    prepare = planning.prepare_for_any_weights if "weights" in call.given else planning.prepare
    return prepare(call.problem, call.threads)


FILTER, RANK_FILTER = (
    Op(name, ("input", "weights"), _rule, public=False, rigid_from=0) for name in ("filter", "rank_filter")
)
for _op in (FILTER, RANK_FILTER):
    _op.add(Kernel("simd", GENERAL, _prepare, device="cpu"))
RANK_FILTER.add_reference(reference.prepare_rank)

# It saves a small array the cost of a call for each term.
FILTER_SUM = Op("filter_sum", ("input",), _sum_rule, public=False)
FILTER_SUM.add_tuned("simd", planning.prepare_sum)
