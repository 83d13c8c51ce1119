"""The tree ensembles of `ai.onnx.ml`."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx

from numkern.onnx.limits import checked_shape
from numkern.onnx.operators.features import as_rows, classical, labels_of
from numkern.onnx.operators.predictors import TRANSFORMS, for_both_classes, transformed

_TESTS = (np.less_equal, np.less, np.greater_equal, np.greater, np.equal, np.not_equal)
_MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "BRANCH_MEMBER", "LEAF")
_MEMBER, _LEAF = _MODES.index("BRANCH_MEMBER"), _MODES.index("LEAF")
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")


class _Forest(NamedTuple):
    """The arrays have an element for each node. A leaf is a node too."""

    attributes: Mapping[str, Any]
    roots: np.ndarray
    modes: np.ndarray
    features: np.ndarray
    thresholds: np.ndarray
    if_true: np.ndarray
    if_false: np.ndarray
    missing_is_true: np.ndarray
    members: dict[int, np.ndarray]  # for each node that tests membership
    votes: np.ndarray  # each leaf's weight for each target, or NaN where it has none

    def _holds(self, nodes: np.ndarray, values: np.ndarray) -> np.ndarray:
        holds, modes = np.isnan(values) & self.missing_is_true[nodes], self.modes[nodes]
        for mode, test in enumerate(_TESTS):
            holds |= (modes == mode) & test(values, self.thresholds[nodes])
        for node in np.unique(nodes[modes == _MEMBER]):
            holds |= (nodes == node) & np.isin(values, self.members[node])
        return holds

    def _leaves(self, rows: np.ndarray, root: int) -> np.ndarray:
        places = np.full(len(rows), root)
        for _ in self.modes:
            moving = np.flatnonzero(self.modes[places] != _LEAF)
            if not len(moving):
                return places
            nodes = places[moving]
            holds = self._holds(nodes, rows[moving, self.features[nodes]])
            places[moving] = np.where(holds, self.if_true[nodes], self.if_false[nodes])
        raise ValueError("one of its trees has a cycle")

    def scores(self, x: np.ndarray, aggregate: str) -> np.ndarray:
        """A target that no leaf names gets 0."""
        rows = as_rows(x)
        total = np.full((len(rows), self.votes.shape[1]), np.nan)
        for root in self.roots:
            votes = self.votes[self._leaves(rows, root)]
            if aggregate in ("MIN", "MAX"):
                total = np.fmin(total, votes) if aggregate == "MIN" else np.fmax(total, votes)
            else:
                total = np.nansum([total, votes], 0)
        return np.where(np.isnan(total), 0, total) / (len(self.roots) if aggregate == "AVERAGE" else 1)


def _votes(shape: tuple[int, int], nodes: Any, targets: Any, weights: Any) -> np.ndarray:
    votes, places = np.full(checked_shape(shape), np.nan), (np.array(nodes, int), np.array(targets, int))
    votes[places] = 0
    np.add.at(votes, places, weights)
    return votes


def _numbers(given: Mapping[str, Any], name: str) -> np.ndarray:
    return np.array(given.get(f"{name}_as_tensor", given.get(name, ())), float).ravel()


def _missing_is_true(given: Mapping[str, Any]) -> np.ndarray:
    return np.array(given.get("nodes_missing_value_tracks_true") or [0] * len(given["nodes_modes"]), bool)


def _numbered_forest(given: Mapping[str, Any], prefix: str, targets: int) -> _Forest:
    """Reads the older form, in which a tree and a number name each node."""
    trees, modes = given["nodes_treeids"], np.array([_MODES.index(each) for each in given["nodes_modes"]])
    places = {key: place for place, key in enumerate(zip(trees, given["nodes_nodeids"], strict=True))}

    def children(name: str) -> np.ndarray:
        each = zip(modes, trees, given[name], strict=True)
        return np.array([0 if mode == _LEAF else places[tree, number] for mode, tree, number in each])

    leaves = [places[key] for key in zip(given[f"{prefix}_treeids"], given[f"{prefix}_nodeids"], strict=True)]
    return _Forest(
        given,
        np.unique(trees, return_index=True)[1],
        modes,
        np.array(given["nodes_featureids"]),
        _numbers(given, "nodes_values"),
        children("nodes_truenodeids"),
        children("nodes_falsenodeids"),
        _missing_is_true(given),
        {},
        _votes((len(modes), targets), leaves, given[f"{prefix}_ids"], _numbers(given, f"{prefix}_weights")),
    )


def _indexed_forest(given: Mapping[str, Any]) -> _Forest:
    """Reads the newer form, in which the leaves have lists of their own. Here they follow the other nodes."""
    modes, count, leaves = given["nodes_modes"], len(given["nodes_modes"]), len(given["leaf_weights"])
    values = _numbers(given, "membership_values")
    sets = np.split(values, np.flatnonzero(np.isnan(values)))
    return _Forest(
        given,
        np.array(given["tree_roots"]),
        np.append(modes, [_LEAF] * leaves),
        np.array(given["nodes_featureids"]),
        _numbers(given, "nodes_splits"),
        np.add(given["nodes_truenodeids"], count * np.array(given["nodes_trueleafs"])),
        np.add(given["nodes_falsenodeids"], count * np.array(given["nodes_falseleafs"])),
        _missing_is_true(given),
        dict(zip(np.flatnonzero(modes == _MEMBER).tolist(), sets, strict=False)),
        _votes(
            (count + leaves, given["n_targets"]),
            range(count, count + leaves),
            given["leaf_targetids"],
            given["leaf_weights"],
        ),
    )


def _ensemble(name: str, read: Callable[[Mapping[str, Any]], _Forest]) -> Callable[[Callable[..., Any]], Any]:
    """Enters a function of x and the forest, which is read once from all the operator's attributes."""

    def enter(function: Callable[..., Any]) -> Any:
        def run(x: np.ndarray, *, state: _Forest, **attributes: Any) -> Any:
            return function(x, state)

        names = ["state", *onnx.defs.get_schema(name, "ai.onnx.ml").attributes]
        keywords = (inspect.Parameter(each, inspect.Parameter.KEYWORD_ONLY) for each in names)
        vars(run)["__signature__"] = inspect.Signature([inspect.signature(run).parameters["x"], *keywords])
        return classical(name, state=read)(run)

    return enter


def _labels(given: Mapping[str, Any]) -> np.ndarray:
    return labels_of(given.get("classlabels_int64s", ()), given.get("classlabels_strings", ()))


@_ensemble("TreeEnsemble", _indexed_forest)
def _predict(x: np.ndarray, forest: _Forest) -> np.ndarray:
    scores = forest.scores(x, _AGGREGATES[forest.attributes["aggregate_function"]])
    return transformed(scores, TRANSFORMS[forest.attributes["post_transform"]], x.dtype.type)


@_ensemble("TreeEnsembleRegressor", lambda given: _numbered_forest(given, "target", given["n_targets"]))
def _regress(x: np.ndarray, forest: _Forest) -> np.ndarray:
    scores, base = forest.scores(x, forest.attributes["aggregate_function"]), _numbers(forest.attributes, "base_values")
    return transformed(scores + base if len(base) else scores, forest.attributes["post_transform"])


@_ensemble("TreeEnsembleClassifier", lambda given: _numbered_forest(given, "class", len(_labels(given))))
def _classify(x: np.ndarray, forest: _Forest) -> tuple[np.ndarray, np.ndarray]:
    given = forest.attributes
    scores, base, labels = forest.scores(x, "SUM"), _numbers(given, "base_values"), _labels(given)
    if len(labels) == 2 and len(set(given["class_ids"])) == 1:  # the one score is the second class's
        score = (scores.sum(1, keepdims=True) + base[-1:].sum()).astype(np.float32)  # so that an even vote is a tie
        is_probability = given["post_transform"] in ("NONE", "PROBIT") and not (forest.votes < 0).any()
        scores = np.concatenate([1 - score, score], 1) if is_probability else for_both_classes(score)
    elif len(base):
        scores += base
    return labels[scores.argmax(1)], transformed(scores, given["post_transform"])
