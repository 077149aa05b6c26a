"""Weights are stored wherever constants will do, and nothing of the old nodes stays."""

import numpy as np
import pytest

from tests.support import CORE, assert_same, fused, model, weights

AS_ROWS = "Reshape InstanceNormalization Reshape"


def bare(axes, shape, tail="", kind="float", **more):
    core = CORE if tail else CORE.replace("n = ", "y = ")
    body = core.replace("[-1]", axes) + tail
    return model(body, f"{kind}[{shape}] x", f"{kind}[{shape}] y", **more)


@pytest.mark.parametrize(
    ("axes", "shape", "expected"),
    [
        ("[2]", "N,8,T", "InstanceNormalization"),
        ("[1]", "N,T", AS_ROWS),
        ("[1, 2]", "N,8,T", AS_ROWS),
        ("[3]", "N,3,4,T", AS_ROWS),
        ("[3]", "2,300,4,T", AS_ROWS),
        ("[0, 1]", "3,T", AS_ROWS),
        ("[1, 2]", "N,H,W", "Reshape InstanceNormalization Shape Reshape"),
        ("[2]", "N,S,T", "Reshape InstanceNormalization Shape Reshape"),
        ("[1]", "N,T,4", "Transpose InstanceNormalization Transpose"),
    ],
)
def test_dynamic_lengths_get_stored_weights(axes, shape, expected):
    before = bare(axes, shape)
    after = fused(before, expected).model
    assert_same(
        before, after, shapes={"x": [int(d) if d.isdigit() else 5 for d in shape.split(",")]}
    )


def test_a_long_batch_of_dynamic_rows_is_verified():
    fused(bare("[2]", "2,3000,T"), "InstanceNormalization")


def test_float16_rows_keep_their_statistics_in_float32():
    before = bare("[2]", "N,8,T", kind="float16", dtype=np.float16)
    fused(before, "Cast InstanceNormalization Cast", 4e-3)


def test_a_global_norm_keeps_its_affine_per_channel():
    tail = "t = Mul (n, g)\n y = Add (t, b)"
    before = bare("[1, 2]", "N,8,T", tail, g=weights(8, 1), b=weights(8, 1, seed=1))
    fused(before, f"{AS_ROWS} Mul Add")
    fused(before, f"{AS_ROWS} Mul Add", target="pnnx")
    fused(before, "GroupNormalization", enable=["group-norm"])


@pytest.mark.parametrize("shape", ["N,T,8", "2,5,8"])
@pytest.mark.parametrize(
    "scale",
    [
        "k = Add (one, g)",
        "f = Cast <to = 1> (half)\n k = Add (f, one)",
        "f = Reshape (g, wide)\n k = Add (f, one)",
        "h = Shape (x)\n f = Expand (g, h)\n k = Add (f, one)",
        "h = Shape (x)\n f = Expand (half, h)\n k = Cast <to = 1> (f)",
        "h = Shape (x)\n f = ConstantOfShape <value = float[1] {1.0}> (h)\n k = Add (f, g)",
    ],
)
def test_a_constant_scale_leaves_one_node(scale, shape):
    constants = {"one": 1.0, "half": np.float16(weights(8)), "wide": [1, 1, 8]}
    read = {name: value for name, value in constants.items() if name in scale}
    before = bare("[-1]", shape, f"{scale}\n y = Mul (n, k)", **read)
    graph = fused(before, "LayerNormalization").model.graph
    assert {tensor.name for tensor in graph.initializer} == set(graph.node[0].input[1:])
