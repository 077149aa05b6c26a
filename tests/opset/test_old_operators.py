"""Nodes that have no direct successor, and attributes that a function's callers set."""

import numpy as np
import onnx
import pytest

import lnfuse_onnx
from tests.support import CHAIN, assert_same, model, ops, weights

NEAREST = 'y = Resize <coordinate_transformation_mode = "tf_half_pixel_for_nn", nearest_mode = "{}"> (x, none, k)'
STATISTICS = {name: weights(3, seed=seed) for seed, name in enumerate("sbmv")}
CASES = {
    "ImageScaler": (8, "y = ImageScaler <bias = [0.1, 0.2, 0.3], scale = 0.5> (x)", {}),
    "Affine": (8, "y = Affine <alpha = 2.0, beta = 0.5> (x)", {}),
    "Scale": (8, "y = Scale <scale = 3.0> (x)", {}),
    "ScaledTanh": (8, "y = ScaledTanh <alpha = 2.0, beta = 0.5> (x)", {}),
    "ParametricSoftplus": (8, "y = ParametricSoftplus <alpha = 2.0, beta = 0.5> (x)", {}),
    "Crop": (8, "y = Crop <border = [1, 2, 0, 1]> (x)", {}),
    "Crop to a size": (8, "y = Crop <border = [1, 2, 0, 0], scale = [2, 3]> (x)", {}),
    "DynamicSlice": (9, "y = DynamicSlice (x, i, j, k)", {"i": [1], "j": [4], "k": [3]}),
    "shrink and enlarge": (10, "y = Resize (x, k)", {"k": [1, 1, 0.6, 1.7]}),
    "scales at run time": (
        10,
        "z = Sign (k)\n r = Mul (z, k)\n y = Resize (x, r)",
        {"k": [1, 1, 0.6, 1.7]},
    ),
    **{
        f"TensorFlow's {rounding} by {factor}": (
            11,
            NEAREST.format(rounding),
            {"none": np.zeros(0), "k": [1, 1, factor, 2]},
        )
        for rounding in ("floor", "round_prefer_floor")
        for factor in (0.5, 1.5, 3.0)
    },
    "training": (13, "y, r1, r2, r3, r4 = BatchNormalization (x, s, b, m, v)", STATISTICS),
    "not spatial": (
        8,
        "y = BatchNormalization <spatial = 0> (x, s, s, s, s)",
        {"s": weights(3, 6, 7)},
    ),
}


def raised(before, **options):
    result = lnfuse_onnx.fuse(before, **{"opset": 17, "verify": "model"} | options)
    assert_same(before, result.model)
    return result.model


@pytest.mark.parametrize("name", CASES)
def test_it_keeps_its_results(name):
    opset, body, constants = CASES[name]
    before = model(body, "float[2,3,6,7] x", "float[N,C,H,W] y", opset=opset, **constants)
    onnx.checker.check_model(raised(before), full_check=True)


@pytest.mark.parametrize(
    ("opset", "node", "kind", "values"),
    [
        (11, "z = Softmax <axis: int = @k> (a)", "int", (1, 2)),
        (10, "z = Clip <min: float = @k> (a)", "float", (0.5, -0.5)),
        (9, "z, i = TopK <k: int = @k> (a)", "int", (2, 3)),
        (9, "z = Slice <starts: ints = @k, ends = [2]> (a)", "ints", ([0], [1])),
    ],
)
def test_an_attribute_that_differs_between_calls(opset, node, kind, values):
    function = f'<domain: "local", opset_import: ["": {opset}]> F <k> (a) => (z) {{{node}}}'
    body = "y = local.F <k = {}> (x)\n w = local.F <k = {}> (x)".format(*values)
    rest = {"opset": opset, "imports": ', "local": 1', "functions": function}
    raised(model(body, outputs="float[] y, float[] w", **rest))


def test_the_weights_of_a_group_norm_stay_constants():
    body = "y = GroupNormalization <num_groups = 2> (x, k, k)"
    before = model(body, "float[B,4,8] x", "float[B,4,8] y", opset=18, k=weights(2))
    assert ops(raised(before, opset=21)) == ["GroupNormalization"]


def test_a_plugin_stays_for_tensorrt_and_is_advised_otherwise():
    before = model(CHAIN + "z = EfficientNMS_TRT (y)", outputs="float[2,5,8] z")
    after = lnfuse_onnx.fuse(before, target="tensorrt").model
    assert ops(after) == ["LayerNormalization", "EfficientNMS_TRT"]
    with pytest.raises(lnfuse_onnx.LnfuseError, match="--target tensorrt"):
        lnfuse_onnx.fuse(before)
