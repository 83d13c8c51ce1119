"""Every op's cases, and the calls that it must refuse."""

import inspect

import numpy as np

import numkern as nk
from numkern.dispatch.registry import OPS
from support import expected_of, random


class Case:
    """A call. A list stands for a random array of that shape."""

    def __init__(self, op, name, *args, **kwargs):
        self.op, self.name, self.kwargs, self._args = op, name, kwargs, args

    def __repr__(self):
        return f"{self.op}-{self.name}"

    def args(self, dtype, form=lambda array: array):
        def make(seed, arg):
            if not isinstance(arg, list):
                return arg
            if arg and isinstance(arg[0], list):
                return [make(*each) for each in enumerate(arg)]
            array = random(arg, dtype, seed)
            if self.op in RECURRENT and seed and array.dtype.kind == "f":
                array /= 4  # with larger weights a recurrence is chaotic, and rounding errors grow without bound
            is_variance = self.op.startswith("batch_norm") and seed == 4
            return form(np.asarray(abs(array) + array.dtype.type(1), dtype) if is_variance else array)

        return [make(*each) for each in enumerate(self._args)]

    def dtype_for(self, dtype):
        """Of its first result."""
        if self.op == "ctc_decode":
            return np.dtype(np.int64)
        mode = self.kwargs.get("mode", "max" if self.op == "pool" else "")
        keeps = (
            np.dtype(dtype).kind in "fc"
            or self.op == "take"
            or (self.op in ("add", "concat", "split") and np.dtype(dtype).itemsize == 8)
            or (self.op.endswith("pool") and mode in ("max", "min"))
        )
        return np.dtype(dtype if keeps else np.float64).newbyteorder("=")

    def gradients(self):
        """The cases of the ops that go backwards through this one."""
        (x, *rest), keep = self._args, ("activation", "alpha") if self.op == "conv" else ()
        settings = {key: value for key, value in self.kwargs.items() if key not in keep}
        if self.op not in ("conv", "pool", "lrn") or "activation" in self.kwargs:
            return []
        dy = list(expected_of(self.op, *self.args("float64"), **self.kwargs).shape)
        if self.op != "conv":
            return [Case(f"{self.op}_grad", self.name, dy, x, *rest, **settings)]
        alpha = self.kwargs.get("alpha", 1)
        return [
            Case("conv_grad_input", self.name, dy, rest[0], tuple(x), alpha=alpha, **settings),
            Case("conv_grad_weight", self.name, dy, x, tuple(rest[0]), alpha=alpha, **settings),
            Case("conv_backward", self.name, dy, x, rest[0], **settings),
        ]


ACTIVATIONS = ["relu", "relu6", "sigmoid", "tanh", "gelu", "silu", "hardswish"]
POOL_MODES = ["max", "min", "sum", "mean"]
PADDING_MODES = ["zeros", "reflect", "symmetric", "replicate", "circular"]
TAKE_BETA = {name for name, op in OPS.items() if op.accumulates}
TAKE_OUT = {name for name in OPS if name in nk.__all__ and "out" in inspect.signature(getattr(nk, name)).parameters}
TAKE_COMPLEX = {name for name in OPS if name.startswith("conv")} | {"gemm", "linear", "concat", "split"}
RECURRENT = {"lstm", "lstm_cell", "gru", "mdlstm"}
GAPS = np.random.default_rng(0).random((5, 3)) < 0.6
LABELS = np.random.default_rng(0).integers(0, 21, (3, 5, 19))
IN_IDX, OUT_IDX = np.random.default_rng(0).integers(0, 3, (7, 4)), np.random.default_rng(1).integers(0, 2, (7, 3), "u1")

MASK = np.random.default_rng(0).random((2, 1, 21, 30)) < np.linspace(0, 1, 21)[:, None]  # the first row is empty
ADDED = np.where(MASK[0], random((3, 21, 30), "float64"), -np.inf)
TARGETS = np.array([[1, 1, 2, 3, 3, 3, 4, 1, 2], [2, 2, 4, *[-1] * 6], [0] * 9, [3, 3, 3, *[99] * 6]])
CTC = TARGETS, np.array([17, 9, 5, 5], "u1"), np.array([9, 3, 0, 3], "i4")
POINTWISE = ["erf", "softplus", "elu", "hardsigmoid", "mish"]

CASES = [
    Case("conv", "3x3", [2, 19, 11, 13], [70, 19, 3, 3], [70], padding=1),
    Case("conv", "3x3_nhwc", [3, 9, 10, 32], [64, 32, 3, 3], [64], layout="NHWC", flip=True),
    Case("conv", "3x3_many_boxes", [3, 17, 37, 41], [18, 17, 3, 3], padding="same"),
    Case("conv", "3x3_many_channels", [1, 5, 6, 150], [20, 150, 3, 3], layout="NHWC", padding="full"),
    Case("conv", "3x3_grouped", [2, 12, 9, 9], [9, 4, 3, 3], [9], groups=3, padding=((2, 0), (0, 1))),
    Case("conv", "3x3_wide_groups", [1, 34, 14, 13], [36, 17, 3, 3], [36], groups=2, padding=1),
    Case("conv", "3x3x3_grouped", [1, 4, 9, 10, 6], [4, 3, 2, 3, 3], groups=2, layout="NDHWC"),
    Case("conv", "3x3x3", [2, 5, 6, 7, 9], [6, 5, 3, 3, 3], [6], padding=1, flip=True),
    Case("conv", "1x1", [3, 33, 7, 5], [80, 33, 1, 1], [80]),
    Case("conv", "1x1_strided", [2, 9, 9, 20], [16, 20, 1, 1], stride=2, layout="NHWC"),
    Case("conv", "stem", [2, 3, 40, 37], [16, 3, 7, 7], [16], stride=2, padding=3),
    Case("conv", "depthwise", [2, 6, 8, 7], [12, 1, 3, 2], [12], groups=6, padding="same"),
    Case("conv", "far_dilation", [1, 3, 40, 60], [4, 3, 3, 2], dilation=(17, 50), padding=(3, 9), stride=(1, 5)),
    Case("conv", "padding_wider_than_kernel", [2, 2, 3, 4], [3, 2, 2, 2], [3], padding=5),
    Case("conv", "long_sum", [1, 1100, 9], [5, 1100, 8], padding=1),
    Case("conv", "1d", [2, 4, 700], [5, 4, 6], stride=3, padding="half", flip=True),
    Case("conv", "3d_ndhwc", [2, 5, 6, 7, 4], [3, 4, 2, 3, 2], stride=(2, 1, 2), padding=1, layout="NDHWC"),
    Case("conv", "hwnc", [6, 7, 3, 5], [4, 5, 3, 3], [4], padding="full", layout="HWNC"),
    Case("conv", "whc", [6, 7, 5], [4, 5, 2, 3], stride=(2, 1), layout="WHC"),
    Case("conv", "bare_image", [20, 23], [5, 4], [], padding="same", layout="HW"),
    Case("conv", "bare_batch", [3, 20], [5], layout="NW"),
    Case("conv", "one_output", [1, 1, 3, 3], [1, 1, 3, 3]),
    Case("conv", "empty_batch", [0, 3, 5, 5], [4, 3, 3, 3]),
    Case("conv", "no_channels", [2, 0, 5, 5], [4, 0, 3, 3], [4]),
    Case("conv", "only_padding", [2, 3, 0], [4, 3, 2], [4], padding=2),
    Case("conv", "scaled", [1, 4, 8, 8], [4, 4, 3, 3], [4], alpha=-0.5),
    Case("conv", "leaky", [1, 4, 8, 8], [4, 4, 3, 3], alpha=0.25, activation=("relu", 0.1)),
    *(
        Case("conv", name, [1, 7, 6, 5], [32, 5, 3, 3], [32], alpha=0.125, activation=name, layout="NHWC")
        for name in ACTIVATIONS
    ),
    *(
        Case("conv", mode, [2, 3, 4, 5], [2, 3, 3, 3], padding=((9, 2), (1, 11)), padding_mode=mode)
        for mode in PADDING_MODES
    ),
    Case("gemm", "ragged", [37, 45], [45, 83], [83]),
    Case("gemm", "many_rows", [1500, 20], [20, 70], [1500, 1], alpha=2),
    Case("gemm", "long_sum", [3, 20000], [20000, 2]),
    Case("gemm", "stacks", [2, 1, 5, 7], [3, 7, 17], [2, 3, 5, 17], activation="relu"),
    Case("gemm", "shared_b", [2, 3, 2, 2, 5, 7], [7, 16]),
    Case("gemm", "shared_a", [9, 7], [4, 7, 16]),
    Case("gemm", "matrix_vector", [50, 33], [33], [50]),
    Case("gemm", "vector_matrix", [33], [2, 33, 50], []),
    Case("gemm", "dot", [33], [33]),
    Case("gemm", "empty_sum", [3, 0], [0, 4], [4]),
    Case("gemm", "empty_sum_one_row", [1, 0], [0, 16]),
    Case("gemm", "empty", [0, 3], [3, 4]),
    Case("linear", "batch", [2, 5, 40], [30, 40], [30]),
    Case("linear", "one", [200], [90, 200], [90], activation="relu"),
    Case("linear", "few_rows", [3, 77], [131, 77], [131]),
    *(Case("pool", f"{mode}_nchw", [2, 5, 13, 37], 3, mode=mode, stride=2, padding=1) for mode in POOL_MODES),
    *(Case("pool", f"{mode}_nhwc", [2, 9, 8, 37], 2, mode=mode, ceil_mode=True, layout="NHWC") for mode in POOL_MODES),
    Case("pool", "long_windows_two_channels", [2, 6, 128, 2], (2, 32), layout="NHWC"),
    Case("pool", "unpadded", [1, 3, 70, 300], 2),
    Case("pool", "rgb", [10, 40, 3], (2, 3), mode="mean", padding=1, count_include_pad=False, layout="HWC"),
    Case("pool", "3d", [1, 2, 5, 6, 7], (2, 3, 2), mode="mean", stride=1, padding=1, dilation=(2, 1, 3)),
    Case("pool", "last_axis", [2, 3, 2, 3, 2, 50], (4,), stride=3, ceil_mode=True),
    Case("pool", "window_past_the_end", [4, 3], (5, 9), mode="mean", ceil_mode=True),
    Case("pool", "empty_batch", [0, 3, 4, 4], 2),
    *(Case("global_pool", f"{mode}_nchw", [3, 21, 7, 7], mode=mode) for mode in POOL_MODES),
    *(Case("global_pool", f"{mode}_hwnc", [7, 5, 3, 21], mode=mode, layout="HWNC") for mode in POOL_MODES),
    Case("global_pool", "large_planes", [1, 2, 300, 310]),
    Case("global_pool", "large_rgb", [100, 110, 3], mode="max", layout="HWC"),
    Case("global_pool", "bare_image", [9, 11], layout="HW"),
    Case("global_pool", "one_pixel", [4, 5, 1, 1]),
    Case("batch_norm", "nchw", [2, 5, 7, 9], *[[5]] * 4),
    Case("batch_norm", "nhwc", [2, 30, 31, 19], *[[19]] * 4, layout="NHWC", eps=0.1),
    Case("batch_norm", "rank_two", [7, 33], *[[33]] * 4),
    Case("batch_norm", "per_activation", [3, 4, 5, 6], *[[4, 5, 6]] * 4, mode="per-activation"),
    *(Case(name, "ragged", [3, 5, 37]) for name in ACTIVATIONS),
    Case("relu", "leaky", [70, 600], 0.2),
    Case("relu", "scalar", []),
    Case("relu", "empty", [3, 0]),
    Case("add", "same_shape", [3, 90, 200], [3, 90, 200]),
    Case("add", "bias", [2, 5, 7, 9], [5, 1, 1]),
    Case("add", "outer", [40, 1], [50]),
    *(Case(op, "rows", [70, 333]) for op in ("softmax", "log_softmax")),
    *(Case(op, "channels", [2, 21, 5, 19], 1) for op in ("softmax", "log_softmax")),
    Case("softmax", "long", [40000]),
    Case("softmax", "one_class", [5, 1]),
    Case("softmax", "one_value", [1]),
    Case("log_softmax", "empty", [0, 4]),
    Case("conv", "depthwise_3x3", [2, 70, 9, 11], [70, 1, 3, 3], [70], groups=70, padding=1),
    Case("conv", "depthwise_nhwc", [2, 9, 11, 70], [70, 1, 3, 3], [70], groups=70, stride=2, layout="NHWC"),
    Case("conv", "stencil", [2, 2, 70, 300], [4, 1, 3, 3], [4], groups=2, padding=((0, 4), (20, 1)), flip=True),
    Case("conv", "small_groups", [2, 40, 6, 7], [60, 2, 2, 3], [60], groups=20, flip=True),
    Case("conv", "bare_volume", [9, 10, 70], [3, 2, 4], padding="same", layout="DHW"),
    Case("conv", "large_filter", [150, 700], [25, 31], padding="same", padding_mode="reflect", layout="HW"),
    Case("conv_transpose", "upsample", [2, 19, 5, 6], [19, 20, 4, 4], [20], stride=2, padding=1),
    Case("conv_transpose", "3x3", [2, 9, 8, 20], [20, 17, 3, 3], [17], padding="same", layout="NHWC"),
    Case("conv_transpose", "3x3_grouped", [1, 10, 9, 8], [10, 4, 3, 3], [8], padding=1, groups=2),
    Case("conv_transpose", "gaps", [1, 4, 3, 4], [4, 3, 2, 1], [6], stride=3, groups=2, activation="relu"),
    Case("conv_transpose", "output_size", [2, 3, 5], [3, 2, 3], [2], stride=2, dilation=2, output_size=(20,)),
    Case("conv_transpose", "output_padding", [1, 2, 3, 4, 3], [2, 3, 3, 3, 2], stride=2, padding=1, output_padding=1),
    Case("conv_transpose", "same", [5, 6], [3, 4], [], stride=(2, 3), padding="same", flip=True, layout="HW"),
    Case(
        "conv_transpose",
        "reflect",
        [1, 2, 5, 6],
        [2, 3, 3, 3],
        [3],
        padding=1,
        padding_mode="reflect",
        activation="tanh",
    ),
    Case("pool", "huge_window", [2, 5, 6], (10**9, 4), ceil_mode=True),
    Case("conv", "long_signal", [1, 1, 20000], [2, 1, 70], padding=3),
    Case("pool", "all_ties", [2, 3, 8, 9], 3, stride=1, ties="all"),
    Case("lrn", "nchw", [2, 19, 7, 45], alpha=0.5),
    Case("lrn", "even_nhwc", [2, 5, 7, 33], 4, alpha=2, beta=0.6, k=2, layout="NHWC"),
    Case("lrn", "wider_than_channels", [40, 3], 9, alpha=1),
    Case("batch_norm_train", "nchw", [4, 5, 37, 41], *[[5]] * 4, momentum=0.3),
    Case("batch_norm_train", "hwnc", [30, 31, 5, 19], [19], [19], layout="HWNC"),
    Case("batch_norm_train", "per_activation", [9, 4, 15, 11], *[[4, 15, 11]] * 4, mode="per-activation", eps=0.1),
    Case("batch_norm_grad", "nchw", [4, 5, 37, 41], [4, 5, 37, 41], *[[5]] * 3),
    Case("batch_norm_grad", "nwc", [3, 700, 19], [3, 700, 19], *[[19]] * 3, layout="NWC"),
    Case("batch_norm_grad", "per_activation", [9, 4, 5], [9, 4, 5], *[[4, 5]] * 3, mode="per-activation"),
    Case("layer_norm", "rows", [3, 11, 197], [197], [197]),
    Case("layer_norm", "long_rows", [2, 9001], None, [9001], eps=0.1),
    Case("layer_norm", "channels", [2, 19, 5, 13], [19], axis=1),
    Case("layer_norm", "two_axes", [5, 3, 7, 9], [5, 7], [5, 7], axis=(2, 0)),
    Case("layer_norm", "empty", [0, 4]),
    Case("group_norm", "nchw", [2, 12, 7, 9], 3, [12], [12]),
    Case("group_norm", "nhwc", [2, 15, 14, 24], 6, [24], [24], layout="NHWC"),
    Case("group_norm", "one_group", [3, 5, 40], 1, eps=0.5),
    Case("group_norm", "batch_last", [6, 7, 3], 2, [6], layout="CWN"),
    Case("group_norm", "no_batch", [9, 5, 4], 4, None, [4], layout="HWC"),
    Case("group_norm", "rank_two", [7, 40], 4, [40], [40]),
    Case("rms_norm", "rows", [3, 11, 197], [197]),
    Case("rms_norm", "two_axes", [5, 3, 7], axis=(0, 1), eps=0.1),
    Case("instance_norm", "nchw", [2, 5, 50, 51], [5], [5]),
    Case("instance_norm", "nwc", [1, 70, 37], layout="NWC"),
    *(Case(name, "ragged", [3, 5, 37]) for name in POINTWISE),
    Case("gelu", "approximate", [3, 5, 37], approximate=True),
    Case("resize", "nearest", [2, 3, 9, 21], scale=2),
    Case("resize", "linear_nhwc", [2, 7, 6, 19], (11, 4), mode="linear", layout="NHWC"),
    Case("resize", "cubic_rgb", [13, 10, 3], scale=(0.7, 2.5), mode="cubic", layout="HWC"),
    Case("resize", "volume", [1, 2, 3, 4, 5], (5, 1, 8), mode="linear", align_corners=True),
    Case("resize", "signal", [300], 77, mode="cubic", layout="W"),
    Case("resize", "empty_batch", [0, 3, 5], 7),
    Case("attention", "plain", [2, 3, 21, 8], [2, 3, 30, 8], [2, 3, 30, 19]),
    Case("attention", "causal", [1, 270, 5], [1, 200, 5], [1, 200, 3], causal=True),
    Case("attention", "grouped", [2, 6, 21, 8], [2, 2, 30, 8], [1, 2, 30, 7], MASK, scale=0.2),
    Case("attention", "padded_keys", [2, 3, 21, 8], [30, 8], [30, 7], MASK[:, :, 9:10], causal=True),
    Case("attention", "added", [3, 21, 8], [3, 30, 8], [3, 30, 7], ADDED),
    Case("attention", "empty_batch", [0, 2, 4, 3], [2, 5, 3], [2, 5, 3]),
    Case("attention", "no_channels", [4, 3], [0, 3], [0, 2]),
    Case("dropout", "images", [3, 5, 37], 0.3, 7),
    Case("dropout", "array_seed", [300], 0.9, np.array(2**63 + 5, "u8")),
    Case("dropout", "all", [4, 5], 1, -3),
    Case("take", "rows", [21, 37], LABELS),
    Case("take", "last", [5, 21], np.int8([-1, 3, 3]), -1),
    Case("binary_cross_entropy", "mean", [3, 5, 19], LABELS / 20),
    Case("binary_cross_entropy", "weighted", [5, 3], GAPS, pos_weight=np.arange(3), reduction="none"),
    Case("cross_entropy", "weighted", [3, 21, 5, 19], LABELS, axis=1, ignore_index=7, weight=np.arange(21)),
    Case("cross_entropy", "smoothed", [3, 5, 19, 21], LABELS, ignore_index=7, label_smoothing=0.1, reduction="none"),
    Case("cross_entropy", "probabilities", [3, 5, 19], LABELS / 200 + 0.01, label_smoothing=0.2),
    Case("ctc_loss", "ragged", [17, 4, 5], *CTC, reduction="none"),
    Case("ctc_loss", "too_long", [17, 4, 6], TARGETS, CTC[1] - 1, CTC[2], blank=5, zero_infinity=True),
    Case("ctc_decode", "ragged", [17, 4, 3], CTC[1], blank=1),
    Case("relu_grad", "plain", [3, 5, 37], [3, 5, 37]),
    Case("relu_grad", "leaky", [70, 600], [70, 600], 0.2),
    Case("concat", "channels", [[2, 3, 5, 7], [2, 0, 5, 7], [2, 20, 5, 7]], 1),
    Case("concat", "last", [[40, 3], [40, 30]], -1),
    Case("split", "channels", [2, 23, 5, 7], (0, 3, 20), 1),
    Case("split", "equal", [4, 50], 16, -1),
    Case("cross_entropy", "rows", [3, 5, 19, 21], LABELS, ignore_index=7),
    Case("cross_entropy", "pixels", [3, 21, 5, 19], LABELS.astype("u1"), axis=1, reduction="none"),
    Case("cross_entropy", "one", [300], np.array(299), reduction="sum"),
    Case("lstm", "plain", [4, 7, 9], [160, 9], [160, 40], [160]),
    Case("lstm", "ragged", [4, 3, 5], [2, 76, 5], [2, 76, 19], [2, 76], lengths=np.array([2, 0, 4])),
    Case("lstm", "projected", [5, 3, 12], None, [12, 3], mask=GAPS, reverse=True),
    Case("lstm", "no_steps", [0, 3, 5], [12, 5], [12, 3]),
    Case("lstm_cell", "plain", [3, 5], [3, 19], [3, 19], [76, 5], [76, 19], [76]),
    Case("gru", "ragged", [4, 3, 5], [2, 57, 5], [2, 57, 19], [2, 57], [2, 57], lengths=np.array([3, 4, 0], "u1")),
    Case("gru", "reset_first", [5, 3, 18], None, [2, 9, 3], [2, 9], [2, 9], mask=GAPS, reset_after=False),
    Case("mdlstm", "four", [2, 3, 2, 3], [4, 35, 3], *[[4, 35, 7]] * 2, [4, 35], sizes=np.array([[2, 2], [1, 3]])),
    Case("mdlstm", "tall", [4, 2, 3, 2], [2, 90, 2], *[[2, 90, 18]] * 2, [2, 90]),
    Case("gemm", "small_stack", [3, 37, 3, 5], [37, 5, 4]),
    Case("gemm", "small_stack_epilogue", [4, 3], [70, 3, 2], [4, 2], alpha=0.5, activation="relu"),
    Case("gemm", "dot_products", [50, 1, 9], [50, 9, 1]),
    Case("block_gemv", "ragged", [7, 3, 61], [4, 2, 19, 61], [7, 4, 19], IN_IDX, OUT_IDX),
    Case("block_gemv", "wide", [1, 3, 128], [3, 2, 32, 128], [1, 4, 32], IN_IDX[:1], OUT_IDX[:1]),
    Case("block_gemv", "empty_batch", [0, 3, 5], [4, 2, 6, 5], [0, 4, 6], IN_IDX[:0], OUT_IDX[:0]),
    Case("block_gemv", "no_channels", [7, 3, 5], [4, 2, 6, 5], [7, 0, 6], IN_IDX[:, :0], OUT_IDX),
    Case("block_ger", "ragged", [4, 2, 19, 21], [7, 4, 19], [7, 3, 21], IN_IDX, OUT_IDX, alpha=-0.5),
    Case("block_ger", "wide", [3, 4, 7, 64], [1, 4, 7], [1, 3, 64], IN_IDX[:1], OUT_IDX[:1]),
    Case("block_ger", "empty_batch", [4, 2, 6, 5], [0, 4, 6], [0, 3, 5], IN_IDX[:0], OUT_IDX[:0]),
]
CASES += [gradient for case in CASES for gradient in case.gradients()]

X, W, NORM = [1, 4, 8, 8], [6, 4, 3, 3], [[4]] * 4
STEPS, LSTM, GRID = [5, 2, 3], ([16, 3], [16, 4]), ([5, 6, 2, 3], [4, 10, 3], [4, 10, 2], [4, 10, 2], [4, 10])
BLOCKS = [7, 3, 5], [4, 2, 6, 5], [7, 4, 6]

# (the call, the exception, what its message says)
REFUSALS = [
    (Case("conv", "channels", [1, 3, 8, 8], W), ValueError, r"x has 3 channels.*expects 4.*\(6, 3, 3, 3\)"),
    (Case("conv", "x_rank", [8, 8], [3, 3]), ValueError, r"x has shape \(8, 8\).*layout"),
    (Case("conv", "w_rank", X, [6, 4, 3]), ValueError, r"w has shape \(6, 4, 3\)"),
    (Case("conv", "bare_w_rank", [8, 8], W, layout="HW"), ValueError, "bare 2-D kernel"),
    (Case("conv", "no_taps", X, [6, 4, 0, 3]), ValueError, "at least one tap"),
    (Case("conv", "bias", X, W, [5]), ValueError, r"b has shape \(5,\).*\(6,\)"),
    (Case("conv", "kernel_too_large", X, W, dilation=4), ValueError, r"\(9, 9\).*\(8, 8\)"),
    (Case("conv", "groups", X, W, groups=4), ValueError, "groups is 4"),
    (Case("conv", "no_groups", X, W, groups=0), ValueError, "groups is 0"),
    (Case("conv", "zero_stride", X, W, stride=0), ValueError, "stride is 0"),
    (Case("conv", "float_stride", X, W, stride=1.0), TypeError, "stride.*1.0"),
    (Case("conv", "three_strides", X, W, stride=(1, 1, 1)), ValueError, "stride.*2 spatial axes"),
    (Case("conv", "negative_dilation", X, W, dilation=(1, -1)), ValueError, "dilation"),
    (Case("conv", "negative_padding", X, W, padding=-1), ValueError, "padding is -1"),
    (Case("conv", "huge_padding", X, W, padding=2**70), ValueError, "padding"),
    (Case("conv", "huge_result", X, W, padding=2**31 - 1), ValueError, "no array can"),
    (Case("conv", "padding_word", X, W, padding="causal"), ValueError, "'causal'.*'same'"),
    (Case("conv", "padding_triple", X, W, padding=((1, 2, 3), 1)), ValueError, r"\(before, after\)"),
    (Case("conv", "padding_none", X, W, padding=None), TypeError, "padding"),
    (Case("conv", "padding_mode", X, W, padding_mode="edge"), ValueError, "'edge'.*'replicate'"),
    (
        Case("conv", "nothing_to_reflect", [1, 4, 0, 8], W, padding=2, padding_mode="reflect"),
        ValueError,
        "nothing to pad",
    ),
    (Case("conv", "layout_letters", X, W, layout="NCHH"), ValueError, "layout is 'NCHH'"),
    (Case("conv", "layout_rank", X, W, layout="HWC"), ValueError, "names 3 axes"),
    (Case("conv", "layout_type", X, W, layout=1), TypeError, "layout is 1"),
    (Case("conv", "flip", X, W, flip="yes"), TypeError, "flip"),
    (Case("conv", "activation", X, W, activation="elu"), ValueError, "'elu'.*'gelu'"),
    (Case("conv", "activation_type", X, W, activation=max), TypeError, "activation"),
    (Case("conv", "slope", X, W, activation=("tanh", 1)), ValueError, "only 'relu'"),
    (Case("conv", "beta_without_out", X, W, beta=1), ValueError, "beta is 1.*out"),
    (Case("conv", "complex_alpha", X, W, alpha=1j), TypeError, "alpha"),
    (Case("conv", "alpha_type", X, W, alpha="2"), TypeError, "alpha"),
    (Case("conv", "no_w", X, None), TypeError, "w is None"),
    (Case("conv", "text", X, "weights"), TypeError, "w has dtype"),
    (Case("conv_grad_input", "dy", X, W, tuple(X)), ValueError, r"dy has shape \(1, 4, 8, 8\).*\(1, 6, 6, 6\)"),
    (Case("conv_grad_input", "x_shape", X, W, 8), TypeError, "x_shape is 8"),
    (Case("conv_grad_weight", "dy", X, X, tuple(W), stride=2), ValueError, r"dy has shape.*\(1, 6, 3, 3\)"),
    (Case("conv_grad_weight", "w_shape", X, X, (6, 4, -3, 3)), ValueError, "w_shape.*negative"),
    (Case("conv_backward", "dy", X, X, W), ValueError, r"dy has shape.*\(1, 6, 6, 6\)"),
    (Case("conv_transpose", "channels", X, W), ValueError, r"x has 4 channels.*\(4, 4, 3, 3\)"),
    (Case("conv_transpose", "bias", X, [4, 5, 3, 3], [4]), ValueError, r"b has shape \(4,\).*\(5,\)"),
    (Case("conv_transpose", "output_size", X, [4, 5, 3, 3], output_size=(9, 10)), ValueError, r"at least \(10, 10\)"),
    (Case("conv_transpose", "both_sizes", X, [4, 5, 3, 3], output_size=11, output_padding=1), ValueError, "only one"),
    (Case("conv_transpose", "all_padding", X, [4, 5, 3, 3], padding=5), ValueError, "leaves nothing"),
    (Case("pool_grad", "dy", X, X, 2), ValueError, r"dy has shape.*\(1, 4, 4, 4\)"),
    (Case("pool_grad", "beta", X, X, 1, beta=1), ValueError, "beta is 1.*out"),
    (Case("lrn", "size", X, 0), ValueError, "size is 0"),
    (Case("lrn_grad", "dy", W, X), ValueError, r"dy has shape.*\(1, 4, 8, 8\)"),
    (Case("relu_grad", "dy", W, X), ValueError, r"dy has shape.*\(1, 4, 8, 8\)"),
    (Case("batch_norm_train", "one_value", [1, 4], *NORM), ValueError, "more than one value"),
    (Case("batch_norm_train", "momentum", X, *NORM, momentum=2), ValueError, "momentum is 2"),
    (Case("batch_norm_grad", "dy", W, X, *NORM[:3]), ValueError, r"dy has shape.*\(1, 4, 8, 8\)"),
    (Case("layer_norm", "scale", X, [4]), ValueError, r"scale has shape \(4,\).*\(8,\)"),
    (Case("layer_norm", "axis", X, axis=4), ValueError, "axis is 4.*-4 to 3"),
    (Case("layer_norm", "axis_twice", X, axis=(1, -3)), ValueError, "only once"),
    (Case("layer_norm", "no_axis", X, axis=()), ValueError, "at least one axis"),
    (Case("layer_norm", "eps", X, eps=-1), ValueError, "eps is -1"),
    (Case("layer_norm", "complex", 1j), TypeError, "x has dtype complex128"),
    (Case("group_norm", "groups", X, 3), ValueError, "groups is 3.*4 channels"),
    (Case("group_norm", "no_groups", X, 0), ValueError, "groups is 0"),
    (Case("group_norm", "shift", X, 2, [4], [2]), ValueError, r"shift has shape \(2,\).*\(4,\)"),
    (Case("group_norm", "rank", [4], 2), ValueError, "channel axis"),
    (Case("rms_norm", "scale", X, [4]), ValueError, r"scale has shape \(4,\).*\(8,\)"),
    (Case("instance_norm", "no_pixels", [3, 4]), ValueError, "axis of pixels"),
    (Case("gelu", "approximate", X, approximate="tanh"), TypeError, "approximate is 'tanh'.*True or False"),
    (Case("resize", "neither", X), ValueError, "either size or scale"),
    (Case("resize", "both", X, 4, scale=2), ValueError, "either size or scale"),
    (Case("resize", "size", X, (4, 0)), ValueError, "size"),
    (Case("resize", "scale", X, scale=0.1), ValueError, "scale is 0.1.*at least one"),
    (Case("resize", "scales", X, scale=(1, 1, 2)), ValueError, "2 spatial axes"),
    (Case("resize", "mode", X, 4, mode="bilinear"), ValueError, "'bilinear'.*'linear'"),
    (Case("resize", "corners", X, 4, align_corners=True), ValueError, "align_corners"),
    (Case("attention", "features", [5, 3], [5, 4], [5, 4]), ValueError, "k must have q's features"),
    (Case("attention", "heads", [4, 5, 3], [3, 5, 3], [3, 5, 3]), ValueError, "divide q's"),
    (Case("attention", "mask", *[[5, 3]] * 3, GAPS), ValueError, r"mask has shape \(5, 3\).*\(5, 5\)"),
    (Case("attention", "whole_numbers", *[[5, 3]] * 3, np.ones(5, int)), TypeError, "mask != 0"),
    (Case("dropout", "p", X, 1.5, 0), ValueError, "p is 1.5"),
    (Case("dropout", "seed", X, 0.5, 0.5), TypeError, "seed is 0.5"),
    (Case("dropout", "seeds", X, 0.5, np.arange(2)), TypeError, "one integer"),
    (Case("take", "range", [3, 4], np.array([0, 3])), IndexError, "index 3 is out of bounds.*size 3"),
    (Case("take", "fractions", [3, 4], [2]), TypeError, "indices has dtype float32"),
    (Case("binary_cross_entropy", "targets", [4, 1], [4]), ValueError, r"targets has shape \(4,\).*\(4, 1\)"),
    (Case("cross_entropy", "weight", [2, 3], np.array([0, 1]), weight=np.ones(2)), ValueError, r"weight.*\(3,\)"),
    (Case("cross_entropy", "smoothing", [2, 3], np.array([0, 1]), label_smoothing=2), ValueError, "smoothing is 2"),
    (Case("cross_entropy", "weighted_label", [2, 3], np.array([0, 3]), weight=np.ones(3)), ValueError, "holds 3"),
    (Case("ctc_loss", "rank", [17, 5], *CTC), ValueError, r"\(steps, batch, classes\)"),
    (Case("ctc_loss", "steps", [16, 4, 5], *CTC), ValueError, r"input_lengths\[0\] is 17.*16 steps"),
    (Case("ctc_loss", "count", [17, 4, 5], *CTC[:2], CTC[2] - 1), ValueError, r"target_lengths\[2\] is -1"),
    (Case("ctc_loss", "class", [17, 4, 4], *CTC), ValueError, r"targets\[0, 6\] is 4.*0 to 3"),
    (Case("ctc_loss", "blank_target", [17, 4, 5], *CTC, blank=2), ValueError, r"targets\[0, 2\] is 2.*blank"),
    (Case("ctc_loss", "blank", [17, 4, 5], *CTC, blank=5), ValueError, "blank is 5"),
    (Case("ctc_loss", "joined", [17, 4, 5], TARGETS[0], *CTC[1:]), ValueError, "with padding"),
    (Case("ctc_decode", "lengths", [16, 4, 5], CTC[1]), ValueError, r"lengths\[0\] is 17"),
    (Case("concat", "shapes", [X, W], 1), ValueError, r"arrays\[1\] has shape \(6, 4, 3, 3\)"),
    (Case("concat", "nothing", (), 0), ValueError, "at least one array"),
    (Case("split", "sizes", X, (1, 2), 1), ValueError, "add up to 4"),
    (Case("cross_entropy", "label", [2, 3], np.array([0, 3])), ValueError, "labels holds 3.*0 to 2"),
    (Case("cross_entropy", "float_labels", [2, 3], [2]), TypeError, "labels has dtype float32"),
    (Case("cross_entropy", "labels", [2, 3], np.array([0, 1, 2])), ValueError, r"labels has shape \(3,\).*\(2,\)"),
    (Case("gemm", "inner", [3, 4], [5, 6]), ValueError, r"4 rows.*\(5, 6\)"),
    (Case("gemm", "stacks", [2, 3, 4], [3, 4, 5]), ValueError, "broadcast"),
    (Case("gemm", "scalar", [], [3]), ValueError, "at least one axis"),
    (Case("gemm", "bias", [3, 4], [4, 5], [3]), ValueError, r"bias has shape \(3,\).*\(3, 5\)"),
    (Case("linear", "w", [3, 4], [4, 5]), ValueError, r"w has shape \(4, 5\).*\(out, 4\)"),
    (Case("linear", "b", [3, 4], [5, 4], [4]), ValueError, r"b has shape \(4,\)"),
    (Case("pool", "ambiguous", [4, 8, 8], 2), ValueError, "ambiguous"),
    (Case("pool", "window_rank", [8], (2, 2)), ValueError, "window"),
    (Case("pool", "no_window", X, 0), ValueError, "window is 0"),
    (Case("pool", "window_too_large", X, 9), ValueError, "larger than the padded input"),
    (Case("pool", "padding", X, 2, padding=2), ValueError, "less than the window"),
    (Case("pool", "mode", X, 2, mode="avg"), ValueError, "'avg'.*'mean'"),
    (Case("pool", "ties", X, 2, ties="last"), ValueError, "ties"),
    (Case("global_pool", "rank", [4, 8]), ValueError, "layout"),
    (Case("global_pool", "empty_image", [1, 4, 0, 8]), ValueError, "at least one element"),
    (Case("batch_norm", "statistic", X, [4], [4], [3], [4]), ValueError, r"mean has shape \(3,\).*\(4,\)"),
    (Case("batch_norm", "rank", [4], *NORM), ValueError, "channel axis"),
    (Case("batch_norm", "no_channels", [4, 4], *NORM, layout="HW"), ValueError, "with a C"),
    (Case("batch_norm", "eps", X, *NORM, eps=-1), ValueError, "eps is -1"),
    (Case("batch_norm", "mode", X, *NORM, mode="layer"), ValueError, "'per-activation'"),
    (Case("add", "shapes", [3], [4]), ValueError, r"\(3,\).*\(4,\).*broadcast"),
    (Case("relu", "slope", X, "steep"), TypeError, "slope"),
    (Case("relu", "complex", 1j), TypeError, "x has dtype complex128"),
    (Case("relu", "ragged", ((1, 2), (3,))), ValueError, "x is a tuple"),
    (Case("softmax", "axis", X, 4), ValueError, "axis is 4.*-4 to 3"),
    (Case("lstm", "x_rank", [5, 3], *LSTM), ValueError, r"x has shape \(5, 3\).*\(steps, batch, features\)"),
    (Case("lstm", "w_ih", STEPS, [3, 16], [16, 4]), ValueError, r"w_ih has shape \(3, 16\).*\(16, 3\)"),
    (Case("lstm", "w_hh", STEPS, [16, 3], [4, 16]), ValueError, r"w_hh has shape \(4, 16\).*\(4n, n\)"),
    (Case("lstm", "w_hh_rank", STEPS, [16, 3], [16]), ValueError, r"w_hh has shape \(16,\)"),
    (Case("lstm", "no_w_hh", STEPS, [16, 3], None), TypeError, "w_hh is None"),
    (Case("lstm", "three_directions", STEPS, [3, 16, 3], [3, 16, 4]), ValueError, r"w_hh has shape \(3, 16, 4\)"),
    (Case("lstm", "one_sided", STEPS, [16, 3], [2, 16, 4]), ValueError, r"w_ih has shape.*\(2, 16, 3\)"),
    (Case("lstm", "b", STEPS, *LSTM, [4]), ValueError, r"b has shape \(4,\).*\(16,\)"),
    (Case("lstm", "c0", STEPS, *LSTM, c0=np.ones((1, 2, 4))), ValueError, r"c0 has shape \(1, 2, 4\).*\(2, 4\)"),
    (Case("lstm", "unprojected", STEPS, None, [2, 16, 4]), ValueError, "w_ih=None.*16 or 32 features"),
    (Case("lstm", "long", STEPS, *LSTM, lengths=np.array([5, 6])), ValueError, r"lengths\[1\] is 6.*5 steps"),
    (Case("lstm", "negative", STEPS, *LSTM, lengths=np.int8([-1, 2])), ValueError, r"lengths\[0\] is -1"),
    (Case("lstm", "fractions", STEPS, *LSTM, lengths=np.ones(2)), TypeError, "lengths has dtype float64"),
    (Case("lstm", "lengths", STEPS, *LSTM, lengths=np.ones(5, int)), ValueError, r"lengths has shape.*\(2,\)"),
    (Case("lstm", "mask", STEPS, *LSTM, mask=np.ones((2, 5))), ValueError, r"mask has shape.*\(5, 2\)"),
    (Case("lstm", "both", STEPS, *LSTM, lengths=np.ones(2, int), mask=np.ones((5, 2))), ValueError, "only one"),
    (Case("lstm", "reverse", STEPS, [2, 16, 3], [2, 16, 4], reverse=True), ValueError, "reverse is True"),
    (Case("lstm_cell", "h", [2, 3], [3, 4], [2, 4], *LSTM), ValueError, r"h has shape \(3, 4\).*\(2, 4\)"),
    (Case("lstm_cell", "x_rank", STEPS, [2, 4], [2, 4], *LSTM), ValueError, r"\(batch, features\)"),
    (Case("lstm_cell", "stack", [2, 3], [2, 4], [2, 4], [2, 16, 3], [2, 16, 4]), ValueError, "w_hh has shape"),
    (Case("gru", "w_hh", STEPS, *LSTM), ValueError, r"w_hh has shape \(16, 4\).*\(3n, n\)"),
    (Case("gru", "b_hh", STEPS, [12, 3], [12, 4], [12], [4]), ValueError, r"b_hh has shape \(4,\).*\(12,\)"),
    (Case("gru", "long", STEPS, [12, 3], [12, 4], lengths=np.uint64([2**63, 1])), ValueError, r"lengths\[0\] is 92"),
    (Case("mdlstm", "x_rank", STEPS, *GRID[1:]), ValueError, r"\(height, width, batch, features\)"),
    (Case("mdlstm", "directions", *GRID[:2], [3, 10, 2], *GRID[3:]), ValueError, "w_h has shape.*1, 2 or 4"),
    (Case("mdlstm", "w_x", GRID[0], [4, 10, 2], *GRID[2:]), ValueError, r"w_x has shape.*\(4, 10, 3\)"),
    (Case("mdlstm", "w_v", *GRID[:3], [4, 10, 3], GRID[4]), ValueError, r"w_v has shape.*\(4, 10, 2\)"),
    (Case("mdlstm", "large", *GRID, sizes=np.array([[5, 6], [6, 5]])), ValueError, r"sizes\[1\] is \(6, 5\).*\(5, 6\)"),
    (Case("mdlstm", "sizes", *GRID, sizes=np.array([5, 6])), ValueError, r"sizes has shape \(2,\).*\(2, 2\)"),
    (Case("block_gemv", "large", *BLOCKS, IN_IDX, OUT_IDX + 1), ValueError, "out_idx holds 2.*from 0 to 1"),
    (Case("block_gemv", "negative", *BLOCKS, IN_IDX - 1, OUT_IDX), ValueError, "in_idx holds -1.*from 0 to 3"),
    (Case("block_gemv", "fractions", *BLOCKS, IN_IDX / 2, OUT_IDX), TypeError, "in_idx has dtype float64"),
    (Case("block_gemv", "in_idx", *BLOCKS, OUT_IDX, OUT_IDX), ValueError, r"in_idx has shape \(7, 3\).*\(7, 4\)"),
    (Case("block_gemv", "o", [7, 3, 6], *BLOCKS[1:], IN_IDX, OUT_IDX), ValueError, r"o has shape.*blocks, 5\)"),
    (Case("block_gemv", "batch", [2, 3, 5], *BLOCKS[1:], IN_IDX, OUT_IDX[:2]), ValueError, "batches must be equal"),
    (Case("block_ger", "w", *BLOCKS, IN_IDX, OUT_IDX), ValueError, r"w has shape \(7, 3, 5\).*in_blocks"),
    (Case("block_ger", "huge", *BLOCKS[1:], BLOCKS[0], ~IN_IDX.astype("u8"), OUT_IDX), ValueError, "x_idx holds 1844"),
    (Case("log_softmax", "axis_type", X, None), TypeError, "axis"),
]
