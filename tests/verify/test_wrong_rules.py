"""Wrong replacements, put in as a user's rule, must be stopped by the site check alone."""

import contextlib

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import lnfuse_onnx
from lnfuse_onnx import Rule, VerificationError, op
from tests.support import model, weights

NORM = op("LayerNormalization", "x", "g", "b")
SHAPES = ["B,S,64", "1,1,64", "64"]


def lopsided(kind, shape):
    scale = weights(64)
    scale[0] = 300
    dtype = {"float": np.float32, "float16": np.float16}[kind]
    ends = (f"{kind}[{shape}] x", f"{kind}[{shape}] y")
    body = "y = LayerNormalization (x, g, b)"
    return model(body, *ends, opset=17, dtype=dtype, g=scale, b=weights(64, seed=1) - 1)


def norm(build, match, x=None, scale=None, **attributes):
    g = match["g"] if scale is None else build.constant(scale)
    return build.op("LayerNormalization", x or match["x"], g, match["b"], **attributes)


def through(dtype, *between):
    def replace(build, match):
        x = build.op("Cast", match["x"], to=dtype)
        for kind in between:
            x = build.op(kind, x)
        return norm(build, match, build.op("Cast", x, to=TensorProto.FLOAT))

    return replace


def one_channel_times(factor):
    def replace(build, match):
        scale = match.value("g").copy()
        scale[7] *= factor
        return norm(build, match, scale=scale)

    return replace


def rounded_by_addition(build, match):
    large = build.constant(256, np.float32)
    return build.op("Sub", build.op("Add", norm(build, match), large), large)


def scalar_scale(build, match):
    plain = build.op("LayerNormalization", match["x"], build.constant([1], np.float32))
    return build.op("Add", build.op("Mul", plain, match["g"]), match["b"])


def checked(replace, kind, shape, **options):
    rules = [Rule("mine", NORM, replace)]
    result = lnfuse_onnx.fuse(lopsided(kind, shape), rules=rules, verify="sites", **options)
    return result.report["verification"]["sites"]


WRONG = {
    "through float16": ("float", through(TensorProto.FLOAT16), "error"),
    "through bfloat16": ("float", through(TensorProto.BFLOAT16), "error"),
    "casts that the CPU skips": (
        "float",
        through(TensorProto.FLOAT16, "Neg", "Neg"),
        "float16|error",
    ),
    "a scale 0.1% off": ("float", one_channel_times(1.001), "error"),
    "a scale 50% off in float16": ("float16", one_channel_times(1.5), "error"),
    "rounding by addition": ("float", rounded_by_addition, "error"),
    "statistics in float16": ("float16", lambda *given: norm(*given, stash_type=10), "stash_type"),
    "a scale that broadcasts": ("float", scalar_scale, r"shape \[1\]|Size of scale"),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_replacement_fails(name, shape):
    kind, replace, said = WRONG[name]
    with pytest.raises(VerificationError, match=said):
        checked(replace, kind, shape)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("kind", "replace"),
    [
        ("float", norm),
        ("float16", norm),
        ("float", one_channel_times(1)),
        ("float", through(TensorProto.DOUBLE)),
    ],
)
def test_a_right_one_passes(kind, replace, shape):
    assert checked(replace, kind, shape)["status"] == "passed"


def test_a_tolerance_allows_a_narrower_type_and_still_measures_it():
    assert checked(through(TensorProto.BFLOAT16), "float", "B,S,64", tolerance=2)["error"] > 1e-3


def test_rounding_that_the_original_means_cannot_be_dropped():
    before = model("u = Add (x, big)\n y = Sub (u, big)", big=1.5 * 2**23)
    pattern = op("Sub", op("Add", "x", "c"), "c")
    rule = Rule("cancel", pattern, lambda build, match: match["x"], check=lambda m: m["x"] == "x")
    with pytest.raises(VerificationError, match="own rounding"):
        lnfuse_onnx.fuse(before, rules=[rule], verify="sites")


@pytest.mark.parametrize(
    ("before", "pattern", "replace"),
    [
        (
            model(
                "y = LayerNormalization <epsilon = 1e-12> (x, g, b)",
                "float16[2,8] x",
                "float16[2,8] y",
                opset=17,
                dtype=np.float16,
            ),
            NORM,
            lambda *given: norm(*given, epsilon=0.0),
        ),
        (
            model(
                "c = Cast <to = 9> (mask)\n y = Where (c, x, two)",
                "float[2,5,8] x, int64[2,5,8] mask",
            ),
            op("Where", op("Cast", "mask"), "x", "_"),
            lambda build, match: match["x"],
        ),
        (
            model("i = ArgMax (x)\n y = Add (i, first)", outputs="int64[1,5,8] y", first=151000),
            op("Add", op("ArgMax", "x"), "_"),
            lambda build, match: build.op(
                "Add", build.op("ArgMax", match["x"]), build.constant(151001)
            ),
        ),
    ],
    ids=["epsilon on a row of zeros", "a mask", "token ids off by one"],
)
def test_faults_that_random_floats_do_not_show(before, pattern, replace):
    with pytest.raises(VerificationError):
        lnfuse_onnx.fuse(before, rules=[Rule("mine", pattern, replace)], verify="sites")


@pytest.mark.parametrize(("taken", "right"), [(True, True), (False, False)])
def test_a_replacement_with_a_subgraph_is_judged(taken, right):
    def replace(build, match):
        then, other = (
            onnx.parser.parse_graph(f"g () => (float[] {name}) {{{name} = {kind} (x)}}")
            for name, kind in (("a", "Neg"), ("b", "Abs"))
        )
        return build.op("If", build.constant(taken), then_branch=then, else_branch=other)

    rules = [Rule("branch", op("Neg", "x"), replace)]
    with contextlib.nullcontext() if right else pytest.raises(VerificationError, match="error"):
        result = lnfuse_onnx.fuse(model("y = Neg (x)"), rules=rules, verify="sites")
        assert result.report["verification"]["sites"]["status"] == "passed"


@pytest.mark.parametrize("wrong", [0, 15, 16, 39])
def test_one_wrong_site_among_many_like_ones_is_found(wrong):
    names = ["x", *(f"n{index}" for index in range(39)), "y"]
    body = "\n".join(
        f"[norm{index}] {names[index + 1]} = LayerNormalization ({names[index]}, g, b)"
        for index in range(40)
    )
    ends = ("float[B,S,8] x", "float[B,S,8] y")
    chain = model(body, *ends, opset=17, g=weights(8), b=weights(8, seed=1))

    def replace(build, match):
        return one_channel_times(1.01 if match["x"] == names[wrong] else 1)(build, match)

    with pytest.raises(VerificationError, match=f"site norm{wrong}: "):
        lnfuse_onnx.fuse(chain, rules=[Rule("scaled", NORM, replace)], verify="sites")
