import numpy as np
import pytest

import lnfuse_onnx
from tests.support import CHAIN, CORE, RMS, attributes, fused, model, ops, refusal, weights


@pytest.mark.parametrize("opset", [11, 18])
def test_ncnn_gets_mmdeploys_operator_and_keeps_the_opset(opset):
    before = model(opset=11)
    before = lnfuse_onnx.fuse(before, opset=opset, disable="layer-norm").model
    result = lnfuse_onnx.fuse(before, target="ncnn", verify="model")
    [node] = result.model.graph.node
    assert (node.domain, node.op_type, list(node.input)) == (
        "mmdeploy",
        "LayerNorm",
        ["x", "g", "b"],
    )
    assert attributes(node) == {"affine": 1, "epsilon": pytest.approx(1e-5)}
    assert {e.domain: e.version for e in result.model.opset_import} == {"": opset, "mmdeploy": 1}
    assert not result.model.functions


def test_ncnn_gets_initializers_in_place_of_constant_nodes():
    body = (
        "k = Constant <value_floats = [1., 2., 3., 4., 5., 6., 7., 8.]> ()\n"
        + CORE
        + "y = Mul (n, k)"
    )
    after = lnfuse_onnx.fuse(model(body), target="ncnn").model
    [node] = after.graph.node
    assert list(node.input[1:]) == [tensor.name for tensor in after.graph.initializer]


@pytest.mark.parametrize(
    ("before", "why"),
    [
        (model(CHAIN.replace("[-1]", "[1, 2]")), "2 axes"),
        (model(g=np.ones(8), b=np.zeros(8)), "ones and zeros"),
        (model(inputs="float[2,5,8] x, float[8] g"), "stored weight"),
        (model(inputs="float16[2,5,8] x", outputs="float16[2,5,8] y", dtype=np.float16), "float16"),
        (model(CHAIN.replace("[-1]", "[0]"), g=weights(2, 1, 1), b=weights(2, 1, 1)), "batch axis"),
        (model(RMS), "no operator"),
    ],
)
def test_ncnn_declines_what_its_operator_cannot_say(before, why):
    site = refusal(before, target="ncnn")
    assert site["code"] == "target-unsupported"
    assert why in site["reason"]


def test_tensorrt_gets_documented_operators_only():
    fused(model(RMS), "RMSNormalization", target="tensorrt", opset=23)
    gated = model(CHAIN + "p = Sigmoid (y)\n z = Mul (x, p)", outputs="float[2,5,8] z")
    result = lnfuse_onnx.fuse(gated, target="tensorrt", enable="sigmoid-mul")
    assert ops(result.model) == ["LayerNormalization", "Sigmoid", "Mul"]
    assert "sigmoid-mul" in result.report["warnings"][0]
    double = model(inputs="double[2,5,8] x", outputs="double[2,5,8] y", dtype=np.float64)
    assert "float64" in refusal(double, target="tensorrt")["reason"]
    with pytest.raises(lnfuse_onnx.LnfuseError, match="at most 24"):
        lnfuse_onnx.fuse(model(), target="tensorrt", opset=25)


def test_an_opset_that_was_asked_for_is_not_exceeded():
    assert refusal(model(), opset=15)["code"] == "opset-too-low"
