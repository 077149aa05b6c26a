"""Like sites are run together, and each gets the outcome that it would get alone."""

import re

import numpy as np
import pytest

import lnfuse_onnx
from lnfuse_onnx import Rule, VerificationError, op
from lnfuse_onnx.verify.site import check
from tests.support import CHAIN, model, weights

SITES = 20
"""More than one batch holds."""


def layers(body, shape="N,M,8", dtype=np.float32, **constants):
    """A model with the body once for each layer. A constant is a function of the layer's index."""
    kind = {np.float32: "float", np.float16: "float16"}[dtype]
    texts, stored = [], {}
    for index in range(SITES):
        texts.append(re.sub(r"\b[a-wyz]\b", rf"\g<0>{index}", body))
        stored |= {f"{name}{index}": make(index) for name, make in constants.items()}
    outputs = ", ".join(f"{kind}[] y{index}" for index in range(SITES))
    return model("\n".join(texts), f"{kind}[{shape}] x", outputs, opset=17, dtype=dtype, **stored)


def norms(**options):
    constants = {"g": lambda i: weights(8, seed=i), "b": lambda i: weights(8, seed=99 - i) - 1}
    return layers(CHAIN, **constants | options)


def outcomes(before, *rules, **options):
    report = lnfuse_onnx.fuse(before, rules=rules, verify="sites", **options).report
    return [site["verification"] for site in report["sites"]]


@pytest.mark.parametrize(
    "before",
    [
        norms(),
        norms(shape="2,8"),
        norms(dtype=np.float16),
        norms(g=lambda i: weights(8, seed=i) * (np.arange(8) != i), b=lambda i: np.zeros(8)),
        norms(g=lambda i: weights(8, seed=i).reshape([1] * (i % 3) + [8])),
    ],
    ids=["dynamic", "several draws", "float16", "dead channels", "unlike shapes"],
)
def test_each_site_has_the_outcome_that_it_has_alone(before, monkeypatch):
    together = outcomes(before)
    monkeypatch.setattr(check, "are_small", lambda sizings: False)
    assert together == outcomes(before)
    assert len({each["error"] for each in together}) > SITES / 2


def test_like_sites_that_pass_are_run_in_a_few_calls(calls):
    assert len(outcomes(norms())) == SITES
    names = [name for name, *_ in calls]
    assert "run_each" not in names and names.count("run_stacked") == 2 * 2 * 3


def test_sites_with_large_constants_are_not_held_together(calls):
    before = layers("y = MatMul (x, g)", "2,8", g=lambda i: weights(8, 1024, seed=i))
    outcomes(before, Rule("same", op("MatMul", "x", "g"), lambda b, m: b.op("MatMul", "x", m["g"])))
    assert [name for name, *_ in calls].count("run_stacked") == 3 * SITES


def scaling(wrong):
    """A rule that stores each scale anew, and gets the one of a layer wrong."""

    def replace(build, match):
        scale = match.value("g").copy()
        scale[3] *= 1.01 if match["g"] == f"g{wrong}" else 1
        return build.op("Mul", match["x"], build.constant(scale))

    return Rule("scale", op("Mul", "x", lnfuse_onnx.const(name="g")), replace)


@pytest.mark.parametrize("wrong", [0, 7, 15, SITES - 1])
def test_one_wrong_weight_among_like_sites_is_found(wrong):
    before = layers("y = Mul (x, g)", g=lambda i: weights(8, seed=i))
    with pytest.raises(VerificationError, match=rf"site y{wrong}: on ordinary") as raised:
        outcomes(before, scaling(wrong))
    statuses = [site["verification"]["status"] for site in raised.value.report["sites"]]
    assert statuses == ["failed" if index == wrong else "passed" for index in range(SITES)]


def test_one_wrong_operator_among_like_sites_is_found():
    def replace(build, match):
        return build.op("Add" if match["g"] == "g7" else "Mul", match["x"], match["g"])

    before = layers("y = Mul (x, g)", g=lambda i: weights(8, seed=i))
    with pytest.raises(VerificationError, match="site y7: on ordinary"):
        outcomes(before, Rule("same", op("Mul", "x", "g"), replace))


def test_rounding_that_one_of_several_like_sites_loses_is_found():
    body = "k = Add (x, c)\n y = Sub (k, c)"
    before = layers(body, c=lambda i: 2.0**22 if i == 7 else 2.0**-30)
    pattern = op("Sub", op("Add", "x", "c"), "c")
    with pytest.raises(VerificationError, match=r"site y7: .* does not round so"):
        outcomes(before, Rule("drop", pattern, lambda build, match: match["x"]))


def test_sites_whose_runs_were_lost_in_a_crash_before_them_are_run_again(fake):
    fake("abort run Softsign")
    before = model("y = Softsign (x)\n z = Abs (x)", outputs="float[] y, float[] z")
    kinds = op(["Softsign", "Abs"], "x", name="y")
    rule = Rule("same", kinds, lambda build, match: build.op(match.node("y").op, "x"))
    with pytest.raises(lnfuse_onnx.LnfuseError, match="site y cannot be verified") as raised:
        outcomes(before, rule)
    statuses = [site["verification"]["status"] for site in raised.value.report["sites"]]
    assert statuses == ["skipped", "passed"]


def test_a_sequence_does_not_pass_for_the_tensor_of_its_rows():
    def replace(build, match):
        return build.op("SplitToSequence", build.op("Neg", "x"), keepdims=0)

    before = model("k = Neg (x)\n y = Identity (k)", outputs="float[] y", opset=17)
    with pytest.raises(VerificationError, match="its structure differs"):
        outcomes(before, Rule("rows", op("Neg", "x"), replace))
