"""Functions, results and models whose pickles must load in every later release.

At a release, run `python -m support.pickled > released/pickles/COMMIT.json` in tests/.
"""

import functools
import json
import pickle
import tempfile
from pathlib import Path

import numpy as np

import numkern as nk
from numkern import ndimage


@nk.fuse
def decorated(x):
    return nk.relu(x) * 2


@nk.value_and_grad
def decorated_loss(x):
    return (x * x).sum()


# Each takes one array.
FUNCTIONS = {
    "op": nk.softmax,
    "partial": functools.partial(nk.pool, window=(2,)),
    "linalg": nk.linalg.inv,
    "fused": nk.fuse(nk.gelu),
    "frozen": nk.fuse(functools.partial(nk.linear, w=np.eye(2) * 3), freeze=True),
    "gradient": nk.value_and_grad(functools.partial(nk.cross_entropy, labels=np.array([1, 0])), argnums=(0,)),
    "frozen_gradient": nk.fuse(nk.value_and_grad(np.sum), freeze=True),
    "decorated": decorated,
    "decorated_gradient": decorated_loss,
}
PUBLIC = {name: getattr(nk, name) for name in nk.__all__ if name != "linalg"}
PUBLIC |= {f"ndimage.{name}": getattr(ndimage, name) for name in ndimage.__all__}


def result_tuples():
    x, eye, gates = np.arange(8.0).reshape(2, 2, 2), np.diag([1.0, 2]), np.ones((8, 2))
    with nk.options(require="reference"):
        return {
            "conv_backward": nk.conv_backward(x, x, x[..., :1]),
            "batch_norm_train": nk.batch_norm_train(x, eye[0], eye[0]),
            "batch_norm_grad": nk.batch_norm_grad(x, x, *[eye[0]] * 3),
            "lstm": nk.lstm(x, gates, gates),
            "lstm_cell": nk.lstm_cell(eye, eye, eye, gates, gates),
            "lstm_custom": nk.lstm_custom(x, gates, gates, None, lambda h, state, params: (0.0, state)),
            "gru": nk.gru(x, gates[:6], gates[:6]),
            "ctc_decode": nk.ctc_decode(x),
            **{name: getattr(nk.linalg, name)(eye) for name in ("qr", "svd", "eigh", "slogdet")},
        }


MODEL = """<ir_version: 10, opset_import: ["": 21]>
g (double[N, 2] x) => (double[N, 2] y) <double[2, 2] w = {1, 2, 3, 4}, double[2] b = {5, 6}> {
    inner = Gemm (x, w, b)
    y = Neg (inner) }"""


def stored_models():
    """A pickle of the model, one of its inner value, and the file that it saves with its bias doubled."""
    import onnx.parser

    from numkern.onnx import load

    model = load(proto := onnx.parser.parse_model(MODEL))
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := Path(folder, "model.onnx"), {"b": 2 * model.weights["b"]})
        saved = path.read_bytes()
    return {"whole": model, "inner": load(proto, outputs=["inner"]), "inputs": model.inputs, "saved": saved}


if __name__ == "__main__":
    from support import pickled

    named = pickled.FUNCTIONS | {f"numkern.{name}": each for name, each in PUBLIC.items()}
    named |= {"results": result_tuples(), "models": stored_models()}
    print(json.dumps({name: pickle.dumps(each, 4).decode("latin-1") for name, each in named.items()}, indent=1))
