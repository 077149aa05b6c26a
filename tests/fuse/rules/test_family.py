import numpy as np
import pytest

import lnfuse_onnx
from tests.support import CHAIN, CORE, RMS, attributes, fused, model, ops, refusal, weights

ORT = {"target": "onnxruntime"}
SKIP = ORT | {"enable": ["skip-norm"]}
GROUP = {"enable": ["group-norm"]}
GATE = {"enable": ["sigmoid-mul"]}


def test_rms_norm_needs_opset_23_and_says_so():
    site = refusal(model(RMS))
    assert (site["code"], site["rule"]) == ("opset-too-low", "rms-norm")
    assert "--opset 23" in site["remedy"]
    fused(model(RMS), "RMSNormalization", opset=23)
    assert fused(model(RMS), "SimplifiedLayerNormalization", **ORT).report["opset"]["after"] == 13


@pytest.mark.parametrize(
    ("tail", "expected"),
    [
        ("h = Cast <to = 10> (n)\n y = Mul (w, h)", "RMSNormalization"),
        (
            "f = Cast <to = 1> (w)\n k = Add (f, one)\n t = Mul (n, k)\n y = Cast <to = 10> (t)",
            "Cast RMSNormalization Cast",
        ),
    ],
    ids=["llama", "gemma"],
)
def test_rms_norm_with_casts(tail, expected):
    body = "x = Cast <to = 1> (u)\n" + RMS.replace("y = Mul (n, g)", tail)
    before = model(
        body, "float16[2,5,8] u", "float16[2,5,8] y", w=np.float16(weights(8) / 50), one=1.0
    )
    fused(before, expected, 2e-3, opset=23)


def test_an_l2_norm_that_is_scaled_by_the_count_is_an_rms_norm():
    body = "r = ReduceL2 <axes = [-1]> (x)\n s = Mul (r, k)\n n = Div (x, s)\n y = Mul (n, g)"
    fused(model(body, k=8**-0.5), "RMSNormalization", opset=23)


def grouped(norm, groups, shape="N,6,H,W", view=None, affine=(6, 1, 1)):
    body = f"x = Reshape (u, view)\n {norm} h = Shape (u)\n r = Reshape (n, h)\n t = Mul (r, g)\n y = Add (t, b)"
    constants = {
        "g": weights(*affine),
        "b": weights(*affine, seed=1),
        "view": view or [0, groups, -1],
    }
    if "ones" in norm:
        constants |= {"ones": np.ones(groups), "zeros": np.zeros(groups)}
    return model(body, f"float[{shape}] u", f"float[{shape}] y", **constants)


@pytest.mark.parametrize("groups", [1, 2, 6])
def test_pytorch_group_norm(groups):
    before = grouped("n = InstanceNormalization (x, ones, zeros)\n", groups)
    assert lnfuse_onnx.fuse(before).report["sites"] == []
    after = fused(before, "GroupNormalization", **GROUP).model
    assert (attributes(after.graph.node[0])["num_groups"], after.opset_import[0].version) == (
        groups,
        21,
    )


def test_group_norm_by_moments():
    fused(grouped(CORE, 3), "GroupNormalization", **GROUP)
    last = grouped(CORE.replace("[-1]", "[1, 2, 4]"), 3, "N,4,5,6", [0, 4, 5, 3, 2], (6,))
    fused(last, "Transpose GroupNormalization Transpose", **GROUP)


def test_without_the_rule_the_core_of_a_group_norm_is_still_fused():
    fused(grouped(CORE, 3), "Reshape InstanceNormalization Shape Reshape Mul Add")


@pytest.mark.parametrize("operands", ["x, p", "p, x"])
@pytest.mark.parametrize(
    ("norm", "opset"),
    [
        (CHAIN, 13),
        (CORE.replace("[-1]", "[1, 2]") + "y = Identity (n)\n", 13),
        ("y = LayerNormalization (x, g)\n", 17),
    ],
    ids=["decomposed", "two-axes", "fused"],
)
def test_sigmoid_mul(norm, opset, operands):
    before = model(
        f"{norm} p = Sigmoid (y)\n z = Mul ({operands})", outputs="float[2,5,8] z", opset=opset
    )
    after = fused(before, "LayerNormSigmoidMul LayerNormalization Sigmoid Mul", **GATE).model
    assert after.graph.node[0].domain == after.functions[0].domain == "ai.lnfuse"


@pytest.mark.parametrize(
    ("last", "outputs"), [("y, p", "float[2,5,8] z"), ("x, p", "float[2,5,8] z, float[2,5,8] y")]
)
def test_swish_and_a_shared_norm_are_not_gated(last, outputs):
    before = model(f"{CHAIN} p = Sigmoid (y)\n z = Mul ({last})", outputs=outputs)
    fused(before, "LayerNormalization Sigmoid Mul", **GATE)


@pytest.mark.parametrize(
    ("norm", "operator"),
    [(CHAIN, "SkipLayerNormalization"), (RMS, "SkipSimplifiedLayerNormalization")],
)
def test_skip_norm_keeps_the_sum_for_its_other_readers(norm, operator):
    inputs = "float[B,S,8] u, float[B,S,8] w"
    [node] = fused(
        model("x = Add (u, w)\n" + norm, inputs, "float[B,S,8] y"), operator, **SKIP
    ).model.graph.node
    assert list(node.output) == ["y"]
    shared = model(
        "x = Add (u, w)\n z = Neg (x)\n" + norm, inputs, "float[B,S,8] y, float[B,S,8] z"
    )
    assert list(fused(shared, f"{operator} Neg", **SKIP).model.graph.node[0].output) == [
        "y",
        "",
        "",
        "x",
    ]


def test_skip_norm_puts_the_broadcast_operand_second():
    before = model("x = Add (u, w)\n" + CHAIN, "float[1,5,8] u, float[2,5,8] w")
    assert list(fused(before, "SkipLayerNormalization", **SKIP).model.graph.node[0].input[:2]) == [
        "w",
        "u",
    ]


@pytest.mark.parametrize(
    ("inputs", "output"),
    [
        ("2,5,8] u, float[2,1,8", "2,5,8"),
        ("2,3,5,8] u, float[2,3,5,8", "2,3,5,8"),
        ("A,5,8] u, float[B,5,8", "C,5,8"),
    ],
)
def test_skip_norm_leaves_shapes_that_its_kernel_misreads(inputs, output):
    before = model("x = Add (u, w)\n" + CHAIN, f"float[{inputs}] w", f"float[{output}] y")
    fused(before, "Add LayerNormalization", **SKIP)


def test_a_rule_that_the_target_lacks_is_a_warning():
    before = model("x = Add (u, u)\n" + CHAIN, "float[2,5,8] u")
    result = lnfuse_onnx.fuse(before, enable="skip-norm")
    assert ops(result.model) == ["Add", "LayerNormalization"]
    assert "--target onnxruntime" in result.report["warnings"][0]


def test_a_disabled_rule_leaves_its_sites():
    assert (
        refusal(model(), disable=["layer-norm"], opset=23, strict=True)["code"] == "rule-disabled"
    )


def test_the_last_add_of_a_norm_is_no_residual():
    folded = """mean = ReduceMean <axes = [-1]> (u)
        centred = Sub (u, mean)
        square = Mul (centred, centred)
        variance = ReduceMean <axes = [-1]> (square)
        padded = Add (variance, eps)
        root = Sqrt (padded)
        factor = Div (g, root)
        scaled = Mul (u, factor)
        offset = Mul (mean, factor)
        shift = Sub (b, offset)
        x = Add (scaled, shift)"""
    fused(model(folded + CHAIN, "float[2,5,8] u"), "LayerNormalization LayerNormalization", **SKIP)


def test_onnxruntimes_rms_norm_in_a_function():
    function = f'<domain: "local", opset_import: ["": 13]> Norm (x, g, eps) => (y) {{ {RMS} }}'
    before = model("y = local.Norm (x, g, eps)", imports=', "local": 1', functions=function)
    fused(before, "Norm SimplifiedLayerNormalization", **ORT)
