"""Norms that are one node already, and what the summary says of those that stay."""

import pytest

import lnfuse_onnx
from lnfuse_onnx.report.wording import overview
from tests.support import CHAIN, fused, model, weights

SIMPLIFIED = "y = SimplifiedLayerNormalization <axis = -1, epsilon = 1e-6> (x, g)"
SEVERAL_AXES = {"g": weights(5, 8), "b": weights(5, 8, seed=1)}


def skip(body, outputs="float[2,5,8] y"):
    inputs = "float[2,5,8] x, float[1,5,8] r"
    return model(body, inputs, outputs, imports=', "com.microsoft": 1', c=weights(8, seed=2))


def untouched(before, **options):
    result = lnfuse_onnx.fuse(before, **options)
    assert list(result.model.graph.node) == list(before.graph.node)
    assert not result.report["sites"]
    return result.report


@pytest.mark.parametrize("target", ["onnx", "tensorrt", "openvino"])
def test_an_opset_that_has_the_standard_operator_gets_it(target):
    result = fused(model(SIMPLIFIED), "RMSNormalization", target=target, opset=23)
    assert not result.report["warnings"]


@pytest.mark.parametrize(
    "options", [{}, {"opset": 17}, {"target": "openvino"}, {"target": "onnxruntime", "opset": 23}]
)
def test_otherwise_it_stays_and_is_no_site(options):
    assert not untouched(model(SIMPLIFIED), **options)["warnings"]


def test_an_operator_that_the_target_lacks_is_a_warning_with_its_remedy():
    [warning] = untouched(model(SIMPLIFIED), target="tensorrt")["warnings"]
    assert "tensorrt has no SimplifiedLayerNormalization" in warning
    assert "--opset 23" in warning
    [warning] = untouched(model("y = Gelu (x)", opset=20), target="ncnn")["warnings"]
    assert "has no Gelu" in warning


def test_a_skip_operator_is_taken_apart():
    before = skip("y = com.microsoft.SkipLayerNormalization (x, r, g, b, c)")
    fused(before, "Add Add LayerNormalization", target="tensorrt")
    fused(before, "Add Add LayerNormalization", opset=17)
    untouched(before)


def test_a_skip_operator_keeps_its_sum():
    body = 'y, "", "", z = com.microsoft.SkipSimplifiedLayerNormalization (x, r, g)'
    fused(skip(body, "float[2,5,8] y, float[2,5,8] z"), "Add RMSNormalization", opset=23)


def test_a_standard_operator_gets_the_form_that_the_target_has():
    before = model("y = LayerNormalization <axis = 1> (x, g, b)", opset=17, **SEVERAL_AXES)
    fused(before, "Reshape LayerNormalization Reshape", target="pnnx")
    assert not untouched(before, target="opencv")["warnings"]
    assert untouched(before, target="pnnx", exclude="*")["warnings"]


def test_one_note_names_the_back_ends_in_which_a_form_fails():
    report = lnfuse_onnx.fuse(model(CHAIN.replace("[-1]", "[1, 2]"), **SEVERAL_AXES)).report
    [note] = report["notes"]
    assert "LayerNormalization over 2 axes fails in pnnx, qnn" in note
    assert ("note", note, "") in overview(report)
    assert not [text for text in report["warnings"] if "kernel is imprecise" not in text]


def test_a_plain_layer_norm_has_no_note():
    assert lnfuse_onnx.fuse(model()).report["notes"] == []


def test_ncnn_points_to_pnnx():
    [note] = lnfuse_onnx.fuse(model(), target="ncnn").report["notes"]
    assert "--target pnnx" in note


def test_pytorchs_group_norm_stays_for_the_converters_that_know_it():
    def group_norm(attributes):
        body = f"""r = Reshape (x, grouped)
            i = InstanceNormalization {attributes} (r, ones, zeros)
            u = Reshape (i, whole)
            t = Mul (u, g)
            y = Add (t, b)"""
        shapes = {"grouped": [0, 2, -1], "whole": [2, 8, 5]}
        affine = {"ones": [1.0, 1.0], "zeros": [0.0, 0.0], "g": weights(8, 1), "b": weights(8, 1)}
        return model(body, "float[2,8,5] x", "float[2,8,5] y", **shapes, **affine)

    notes = untouched(group_norm("<epsilon = 1e-5>"))["notes"]
    assert notes == ["--enable group-norm would fuse more"]
    assert not untouched(group_norm("<epsilon = 1e-5>"), target="pnnx")["warnings"]
    fused(
        group_norm(""),
        "Reshape Reshape InstanceNormalization Reshape Reshape Mul Add",
        target="pnnx",
    )
