"""What the driver decides for every rule: norms of constants, and naming the rules that are off."""

import pytest

import lnfuse_onnx
from tests.fuse.rules.test_family import grouped
from tests.support import CHAIN, CORE, RMS, fused, model, ops, refusal, weights

INSTANCE = "n = InstanceNormalization (x, ones, zeros)\n"
OF_WEIGHT = "x = Transpose (w)" + CHAIN + "z = MatMul (u, y)"


def standardised(body=OF_WEIGHT, **more):
    return model(body, "float[2,8] u", "float[2,8] z", w=weights(8, 8), **more)


@pytest.mark.parametrize(
    "body",
    [OF_WEIGHT, OF_WEIGHT.replace(CHAIN, RMS), OF_WEIGHT.replace("Div (d, s)", "Div (d, e)")],
    ids=["layer", "rms", "look-alike"],
)
def test_a_norm_of_a_constant_raises_no_opset_and_passes_strict(body):
    assert refusal(standardised(body), strict=True)["code"] == "constant-input"


def test_a_norm_of_a_constant_is_fused_where_the_opset_allows():
    fused(standardised(opset=17), "Transpose LayerNormalization MatMul")
    first = CORE.replace("(x", "(u")
    for name in "mdqvesn":
        first = first.replace(f" {name} =", f" {name}1 =").replace(f"({name})", f"({name}1)")
        first = first.replace(f"({name},", f"({name}1,").replace(f" {name})", f" {name}1)")
    both = standardised(first + OF_WEIGHT.replace("(u,", "(n1,"))
    assert ops(lnfuse_onnx.fuse(both).model).count("LayerNormalization") == 2


def test_noise_is_no_constant():
    noisy = standardised(OF_WEIGHT.replace("Transpose", "RandomNormalLike").replace(CHAIN, RMS))
    assert refusal(noisy)["code"] == "opset-too-low"


def hints(before, **options):
    notes = lnfuse_onnx.fuse(before, strict=True, verify="none", **options).report["notes"]
    return [note for note in notes if "--enable" in note]


def test_the_summary_names_a_rule_that_is_off():
    assert hints(grouped(INSTANCE, 2)) == ["--enable group-norm would fuse more"]
    gated = model(f"{CHAIN} p = Sigmoid (y)\n z = Mul (x, p)", outputs="float[2,5,8] z")
    assert hints(gated) == ["--enable sigmoid-mul would fuse more"]
    residual = model("x = Add (u, w)" + CHAIN, "float[2,5,8] u, float[2,5,8] w")
    assert hints(residual, target="onnxruntime") == ["--enable skip-norm would fuse more"]
    assert hints(residual) == []


@pytest.mark.parametrize(
    "options",
    [
        {"enable": ["group-norm"]},
        {"disable": ["group-norm"]},
        {"exclude": ["*"]},
        {"opset": 17},
        {"target": "qnn"},
    ],
)
def test_no_rule_is_named_that_would_change_nothing(options):
    assert hints(grouped(INSTANCE, 2), **options) == []


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("shape", ["N,6", "4,6"])
def test_group_norm_of_rank_2(groups, shape):
    before = grouped(INSTANCE, groups, shape, affine=(6,))
    fused(before, "Reshape GroupNormalization Reshape", enable=["group-norm"])
