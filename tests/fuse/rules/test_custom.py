import numpy as np
import onnx
import pytest

import lnfuse_onnx
from lnfuse_onnx import LnfuseError, Rule, VerificationError, const, only, op
from tests.support import CHAIN, fused, model, refusal

SOFTPLUS = op("Log", only(op("Add", only(op("Exp", "x")), const(1))))
BODY = "p = Exp (u)\n k = Add (one, p)\n x = Log (k)\n"


def source(tail="y = Neg (x)", **changes):
    return model(BODY + tail, "float[2,5,8] u", **{"one": 1.0} | changes)


def rule(replace=lambda build, match: build.op("Softplus", match["x"]), **options):
    return Rule("softplus", SOFTPLUS, replace, **options)


def test_a_rule_runs_beside_the_built_in_ones():
    before = model(
        CHAIN + "p = Exp (y)\n k = Add (one, p)\n z = Log (k)", outputs="float[2,5,8] z", one=1.0
    )
    report = fused(before, "LayerNormalization Softplus", rules=[rule()]).report
    assert [(s["rule"], s["verification"]["status"]) for s in report["sites"]] == [
        ("softplus", "passed"),
        ("layer-norm", "passed"),
    ]


@pytest.mark.parametrize(
    "wrong",
    [
        lambda build, match: build.op("Relu", match["x"]),
        lambda build, match: build.op(
            "Mul", build.op("Softplus", match["x"]), build.constant(1.001, np.float32)
        ),
        lambda build, match: build.op("Nothing", match["x"], domain="nowhere"),
    ],
)
def test_a_wrong_rule_is_caught(wrong):
    with pytest.raises(VerificationError, match="site"):
        lnfuse_onnx.fuse(source(), rules=[rule(wrong)], verify="sites")


def test_a_rule_may_bring_a_function():
    body = '<domain: "mine", opset_import: ["": 13]> Soft (a) => (z) { z = Softplus (a) }'

    def replace(build, match):
        build.function(onnx.parser.parse_function(body))
        return build.op("Soft", match["x"], domain="mine")

    fused(source(), "Soft Neg Softplus", rules=[rule(replace)])


def test_new_nodes_are_raised_with_the_rest():
    pattern = op("Div", op("Exp", "x", name="e"), op("ReduceSum", "e"))
    soft = Rule("softmax", pattern, lambda build, match: build.op("Softmax", match["x"], axis=1))
    body = "p = Exp (u)\n k = ReduceSum <axes = [1, 2]> (p)\n x = Div (p, k)\n" + CHAIN
    before = model(body, "float[2,5,8] u", opset=11)
    fused(before, "Flatten Softmax Shape Reshape LayerNormalization", rules=[soft])


def test_a_rule_that_does_not_match_says_how_far_it_got():
    site = refusal(source(one=2.0), rules=[rule()], strict=True)
    assert (site["code"], site["node"]) == ("rule-not-matched", "k")
    assert "Log 'x', Add 'k', Exp 'p'; then operand 0 of Add 'k' is 2., not 1" in site["reason"]
    assert "check rejects" in refusal(source(), rules=[rule(check=lambda match: False)])["reason"]


def test_an_error_in_a_rule_names_it():
    with pytest.raises(LnfuseError, match="'softplus' raised KeyError"):
        lnfuse_onnx.fuse(source(), rules=[rule(lambda build, match: match["nothing"])])


def test_a_rule_is_checked_at_the_true_shape():
    def third(build, match):
        return build.op(
            "Div",
            build.op("ReduceSum", match["x"], build.constant([-1])),
            build.constant(3, np.float32),
        )

    before = model("y = ReduceMean <axes = [-1]> (x)", "float[4,128,64] x", "float[4,128,1] y")
    with pytest.raises(VerificationError):
        lnfuse_onnx.fuse(before, rules=[Rule("mean", op("ReduceMean", "x"), third)], verify="sites")


@pytest.mark.parametrize("kind", ["Sign", "Identity"])
def test_a_wrong_rule_on_integers_is_caught(kind):
    wrong = Rule("abs", op("Abs", "x"), lambda build, match: build.op(kind, match["x"]))
    with pytest.raises(VerificationError):
        lnfuse_onnx.fuse(model("y = Abs (x)", "int64[9] x", "int64[9] y"), rules=[wrong])
