import numpy as np
import onnx
import pytest

import lnfuse_onnx
from tests.spellings import Spelling, check_numbers, results
from tests.support import CHAIN, assert_same, model, ops, run, saved, weights

MICROSOFT = ', "com.microsoft": 1'
NORMS = {
    "layer": (17, "y = LayerNormalization (x, g, b)", "LayerNormalization"),
    "layer, two axes": (
        18,
        "y = LayerNormalization <axis = 1, epsilon = 1e-6> (x, wide)",
        "LayerNormalization",
    ),
    "rms": (23, "y = RMSNormalization (x, g)", "RMSNormalization"),
    "simplified": (13, "y = SimplifiedLayerNormalization (x, g)", "RMSNormalization"),
    "instance": (13, "y = InstanceNormalization (x, c, c)", "InstanceNormalization"),
    "group 18": (
        18,
        "y = GroupNormalization <num_groups = 2> (x, pair, pair)",
        "GroupNormalization",
    ),
    "group 21": (21, "y = GroupNormalization <num_groups = 2> (x, c, c)", "GroupNormalization"),
    "skip": (
        13,
        'n, "", "", a = com.microsoft.SkipLayerNormalization (x, x, g, b, b)\n y = Mul (n, a)',
        "LayerNormalization",
    ),
    "statistics": (
        17,
        "n, m, i = LayerNormalization (x, g, b)\n k = Mul (m, i)\n h = CastLike (k, n)\n y = Sub (n, h)",
        "LayerNormalization",
    ),
}


def with_norm(name, kind="float", shape="B,4,8"):
    opset, body, _ = NORMS[name]
    constants = {"wide": weights(4, 8), "c": weights(4), "pair": weights(2)}
    used = {key: value for key, value in constants.items() if f" {key})" in body}
    dtype = {"float": np.float32, "float16": np.float16}[kind]
    ends = (f"{kind}[{shape}] x", f"{kind}[{shape}] y")
    return model(body, *ends, opset=opset, dtype=dtype, imports=MICROSOFT, **used)


@pytest.mark.parametrize("kind", ["float", "float16"])
@pytest.mark.parametrize("name", NORMS)
def test_each_operator_is_expanded_and_fuses_again(name, kind):
    before, tolerance = with_norm(name, kind), 2e-5 if kind == "float" else 3e-3
    after = lnfuse_onnx.fuse(before, expand=True, verify="model").model
    assert not [op for op in ops(after) if "Norm" in op]
    onnx.checker.check_model(after, full_check=True)
    assert_same(before, after, tolerance)
    assert lnfuse_onnx.fuse(after, expand=True).model == after
    again = lnfuse_onnx.fuse(after, opset=23, enable="group-norm").model
    assert NORMS[name][2] in ops(again)
    assert_same(before, again, 10 * tolerance)


@pytest.mark.parametrize("name", ["layer", "layer, two axes", "instance", "group 21"])
def test_an_unknown_rank(name):
    before = with_norm(name, shape="")
    after = lnfuse_onnx.fuse(before, expand=True, verify="sites").model
    assert not [op for op in ops(after) if "Norm" in op]
    assert_same(before, after, shapes={"x": [2, 4, 8]})


@pytest.mark.parametrize("body", [NORMS["layer"][1], CHAIN])
def test_the_result_is_safe_in_float16(body):
    before = model(body, "float16[2,5,8] x", "float16[2,5,8] y", opset=17, dtype=np.float16)
    inputs = {"x": 3000 * np.random.default_rng(0).standard_normal((2, 5, 8))}
    result = lnfuse_onnx.fuse(before, expand=True, float16="check", inputs=inputs)
    assert "ReduceMean" in ops(result.model)
    assert result.report["float16"]["error"]["after"] < 2e-3


def test_lnfuses_own_function_goes_too(tmp_path, out):
    body = CHAIN + "k = Sigmoid (y)\n z = Mul (x, k)"
    gated = lnfuse_onnx.fuse(model(body, outputs="float[2,5,8] z"), enable="sigmoid-mul").model
    assert "1 norm expanded" in run(saved(gated, tmp_path / "in.onnx"), out, "--expand").stdout
    assert not onnx.load(out).functions
    assert_same(gated, onnx.load(out))


@pytest.mark.parametrize("share", range(4))
def test_expanding_and_fusing_keep_the_results(seeds, share):
    for seed in seeds(40, share):
        case = Spelling(seed, dtypes=(onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16))
        expected, made = results(case, case.model), case.model
        for expand in (False, True, False):
            made = lnfuse_onnx.fuse(made, opset=23, expand=expand, verify="none").model
            assert any("Normalization" in op and "Batch" not in op for op in ops(made)) != expand, (
                seed
            )
            check_numbers(case, expected, made)
