"""The operators of ai.onnx.ml, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import random
from support.onnx_models import in_onnx_runtime, one_node

import numkern as nk

X, WORDS = random((7, 4)), np.array([["b", "z"], ["a", "b"]], object)
WHOLE, HOLES = (3 * X).astype(np.int64), np.where(X > 1, np.float32("nan"), X)
TRANSFORMS = ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"]


def floats(count, seed=0):
    return random(count, seed=seed).tolist()


def check(op, inputs, outputs=1, version=3, tolerance=1e-5, **attributes):
    proto, feeds = one_node(op, inputs, outputs, domain="ai.onnx.ml", **attributes)
    proto.opset_import.append(helper.make_opsetid("ai.onnx.ml", version))
    model = nk.onnx.load(proto)
    for ours, theirs in zip(model.run(None, feeds), in_onnx_runtime(proto, feeds), strict=True):
        if isinstance(theirs, list):
            assert ours == theirs
        elif theirs.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, tolerance, tolerance, strict=True)
        else:
            np.testing.assert_array_equal(ours, theirs, strict=True)
    return model


FEATURES = {
    **{f"normalizer_{norm}": ("Normalizer", [X], {"norm": norm}) for norm in ("MAX", "L1", "L2")},
    "normalizer_of_zeros": ("Normalizer", [np.float32([[-4, 0, -2], [0, 0, 0]])], {"norm": "MAX"}),
    "normalizer_of_integers": ("Normalizer", [WHOLE[0]], {"norm": "L2"}),
    "scaler": ("Scaler", [WHOLE], {"offset": floats(4), "scale": floats(4, 1)}),
    "binarizer": ("Binarizer", [X], {"threshold": 0.5}),
    "imputer": ("Imputer", [HOLES], {"imputed_value_floats": floats(4), "replaced_value_float": np.nan}),
    "imputer_of_a_vector": ("Imputer", [WHOLE[0]], {"imputed_value_int64s": [2**60 + 1], "replaced_value_int64": 0}),
    "extractor": ("ArrayFeatureExtractor", [X[0], [3, 1]], {}),
    "vectorizer": ("FeatureVectorizer", [WHOLE[:1], WHOLE[1]], {"inputdimensions": [6, 3]}),
    "one_hot_of_floats": ("OneHotEncoder", [2 * X[None]], {"cats_int64s": [1, -1, 0]}),
    "one_hot_of_words": ("OneHotEncoder", [WORDS], {"cats_strings": ["b", "a"]}),
    "to_categories": ("CategoryMapper", [WORDS], {"cats_strings": ["b", "a"], "cats_int64s": [5, 7]}),
    "from_categories": ("CategoryMapper", [WHOLE], {"cats_strings": ["b", "a"], "cats_int64s": [0, 1]}),
    "labels_1": ("LabelEncoder", [WORDS], {"classes_strings": ["b", "a"], "version": 1}),
    "labels_of_nan": ("LabelEncoder", [HOLES], {"keys_floats": [np.nan], "values_strings": ["no"], "version": 4}),
    "zip_map": ("ZipMap", [X], {"classlabels_strings": list("abcd")}),
    "regressor": ("LinearRegressor", [X], {"coefficients": floats(8), "targets": 2}),
    "one_class": (
        "SVMRegressor",
        [X],
        {"coefficients": floats(4), "rho": [0.2], "one_class": 1, "kernel_params": [0.0] * 3},
    ),
}


@pytest.mark.parametrize("name", FEATURES)
def test_features(name):
    op, inputs, attributes = FEATURES[name]
    check(op, inputs, **attributes)


@pytest.mark.parametrize(
    "op, attributes",
    [
        ("DictVectorizer", {"int64_vocabulary": [3, 9, 1]}),
        ("CastMap", {"cast_to": "TO_INT64"}),
        ("CastMap", {"map_form": "SPARSE", "max_map": 5}),
    ],
)
def test_maps(op, attributes):
    proto, _ = one_node(op, [X], domain="ai.onnx.ml", **attributes)
    proto.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    values = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    proto.graph.input[0].type.CopyFrom(helper.make_map_type_proto(TensorProto.INT64, values))
    feeds = {"x0": {3: 2.5, 1: -1.5}}
    np.testing.assert_array_equal(nk.onnx.load(proto)(**feeds), in_onnx_runtime(proto, feeds)[0], strict=True)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("x", [X, WHOLE, X[:0]], ids=["floats", "integers", "empty"])
def test_linear_classifier(transform, x):
    numbers = {"coefficients": floats(12), "intercepts": floats(3), "post_transform": transform}
    check("LinearClassifier", [x], 2, classlabels_strings=list("abc"), **numbers)


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("has_probabilities", [False, True])
def test_support_vectors(kernel, classes, has_probabilities):
    pairs, count = classes * (classes - 1) // 2, 2 * classes
    shared = {"kernel_type": kernel, "kernel_params": [0.3, 0.5, 2.0], "support_vectors": floats(4 * count)}
    check("SVMRegressor", [X], coefficients=floats(count), rho=[0.2], n_supports=count, **shared)
    shared |= {"prob_a": floats(pairs, 2), "prob_b": floats(pairs, 3)} if has_probabilities else {}
    shared |= {"classlabels_ints": [7, 3, 5, 9][:classes], "vectors_per_class": [2] * classes, "rho": floats(pairs)}
    tolerance = 5e-3 if has_probabilities else 1e-5  # ONNX Runtime stops iterating there
    check("SVMClassifier", [X], 2, tolerance=tolerance, coefficients=floats((classes - 1) * count), **shared)


def forest(prefix, targets, weights):
    """Two trees, each with two tests and three leaves."""
    return {
        "nodes_treeids": [0] * 5 + [1] * 5,
        "nodes_nodeids": [0, 1, 2, 3, 4] * 2,
        "nodes_modes": ["BRANCH_LEQ", "BRANCH_GT", *["LEAF"] * 3, "BRANCH_GTE", "BRANCH_NEQ", *["LEAF"] * 3],
        "nodes_featureids": [0, 1, 0, 0, 0, 2, 3, 0, 0, 0],
        "nodes_values": [0.5, 0.0, 0.0, 0.0, 0.0, -1.0, 0.0, 0.0, 0.0, 0.0],
        "nodes_truenodeids": [1, 3, 0, 0, 0] * 2,
        "nodes_falsenodeids": [2, 4, 0, 0, 0] * 2,
        "nodes_missing_value_tracks_true": [1, 0, 0, 0, 0, 0, 0, 0, 0, 0],
        f"{prefix}_treeids": [0, 0, 0, 1, 1, 1],
        f"{prefix}_nodeids": [2, 3, 4] * 2,
        f"{prefix}_ids": (np.arange(6) % targets).tolist(),
        f"{prefix}_weights": weights,
    }


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize("x", [HOLES, X.astype(float), X[:0]], ids=["float32", "float64", "empty"])
def test_tree_regressor(aggregate, x):
    for targets, more in ((2, {"post_transform": "LOGISTIC"}), (1, {"base_values": [3.0]})):
        trees = forest("target", targets, floats(6))
        check("TreeEnsembleRegressor", [x], aggregate_function=aggregate, n_targets=targets, **trees, **more)


@pytest.mark.parametrize(
    "classes, targets, weights, more",
    [
        *((3, 3, floats(6), {"post_transform": each, "base_values": [1.0, 2.0, 0.5]}) for each in TRANSFORMS),
        (2, 1, [0.1, 0.4, 0.3, 0.05, 0.2, 0.45], {}),
        (2, 1, floats(6), {}),
        (2, 1, floats(6), {"post_transform": "LOGISTIC", "base_values": [0.3]}),
    ],
)
def test_tree_classifier(classes, targets, weights, more):
    labels = [4, 8, 6][:classes]
    check("TreeEnsembleClassifier", [HOLES], 2, classlabels_int64s=labels, **forest("class", targets, weights), **more)


@pytest.mark.parametrize("transform", [0, 4])
def test_tree_ensemble(transform):
    """ONNX Runtime swaps the specification's numbers for softmax and the logistic function."""
    tensors = {
        "nodes_modes": np.uint8([0, 6]),
        "nodes_splits": np.float32([0.5, 0]),
        "membership_values": np.float32([0, 1, np.nan]),
        "leaf_weights": np.float32([0.25, 0.5, 0.75]),
    }
    nodes = {"featureids": [0, 1], "truenodeids": [1, 1], "trueleafs": [0, 1], "falsenodeids": [0, 2]}
    attributes = {f"nodes_{name}": each for name, each in nodes.items()} | {"nodes_falseleafs": [1, 1]}
    attributes |= {name: numpy_helper.from_array(each) for name, each in tensors.items()}
    attributes |= {"leaf_targetids": [0, 1, 0], "n_targets": 2, "tree_roots": [0], "post_transform": transform}
    model = check("TreeEnsemble", [X.round()], version=5, tolerance=1e-3, **attributes)
    np.testing.assert_array_equal(nk.fuse(lambda x: model(x))(X), model(X))
