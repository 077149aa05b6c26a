"""Each look-alike stays as it is, with the right code. What is no norm raises no alarm."""

import numpy as np
import pytest

import lnfuse_onnx
from tests.support import CHAIN, CORE, model, refusal, weights

MEAN, VARIANCE = "m = ReduceMean <axes = [-1]> (x)", "v = ReduceMean <axes = [-1]> (q)"
SUMS = """k = ReduceSum (x, last)
    m = Mul (k, share)"""
SQUARE = {"inputs": "float[8,8] x", "outputs": "float[8,8] n"}

# The code, the node that is blamed, the edits to the core, and how the model differs.
CASES = [
    ("not-a-square", "q", {}, {"two": 4.0}),
    ("not-a-root", None, {"s = Sqrt (e)": "s = Identity (e)"}, {}),
    ("division-reversed", "n", {"Div (d, s)": "Div (s, d)"}, {}),
    ("axes-differ", "v", {MEAN: MEAN.replace("-1", "1")}, {}),
    ("axes-misaligned", "d", {MEAN: MEAN.replace("]>", "], keepdims = 0>")}, SQUARE),
    ("centring-differs", "n", {"Div (d, s)": "Div (x, s)"}, {}),
    ("centring-differs", "n", {"Pow (d, two)": "Pow (x, two)"}, {}),
    (
        "mean-of-another-tensor",
        "m",
        {MEAN: MEAN.replace("(x)", "(u)")},
        {"inputs": "float[2,5,8] x, float[2,5,8] u"},
    ),
    (
        "weighted-statistics",
        None,
        {VARIANCE: "w = Mul (q, g)\n" + VARIANCE.replace("(q)", "(w)")},
        {},
    ),
    ("wrong-count", None, {MEAN: SUMS}, {"last": [-1], "share": 1 / 9}),
    (
        "count-not-proven",
        None,
        {MEAN: SUMS},
        {"last": [-1], "share": 1 / 8, "inputs": "float[2,5,T] x", "outputs": "float[2,5,T] n"},
    ),
    ("epsilon-outside-root", "s", {"Add (v, eps)": "Sqrt (v)", "Sqrt (e)": "Add (e, eps)"}, {}),
    ("epsilon-not-scalar", "e", {}, {"eps": weights(8)}),
    ("epsilon-not-constant", "e", {}, {"inputs": "float[2,5,8] x, float eps", "eps": 1e-5}),
    ("epsilon-out-of-range", "s", {}, {"eps": -1e-5}),
    ("exponent-not-constant", "q", {}, {"inputs": "float[2,5,8] x, float two"}),
    ("altered-inside", "e", {"Add (v, eps)": "Max (v, eps)"}, {}),
    (
        "altered-inside",
        "i",
        {"s = Sqrt (e)": "i = Cast <to = 6> (e)\n f = Cast <to = 1> (i)\n s = Sqrt (f)"},
        {},
    ),
    (
        "quantised-inside",
        "i",
        {
            "s = Sqrt (e)": "i = QuantizeLinear (e, step)\n f = DequantizeLinear (i, step)\n s = Sqrt (f)"
        },
        {"step": 0.1},
    ),
    (
        "axes-not-constant",
        None,
        {"ReduceMean <axes = [-1]> (x)": "ReduceMean (x, a)", VARIANCE: "v = ReduceMean (q, a)"},
        {"inputs": "float[2,5,8] x, int64[1] a", "opset": 18},
    ),
    ("shape-unknown", None, {"[-1]": "[2]"}, {"inputs": "float[] x"}),
    (
        "type-unsupported",
        None,
        {"s = Sqrt (e)": "s = Pow (e, half)"},
        {"inputs": "int32[2,5,8] x", "outputs": "int32[2,5,8] n", "eps": np.int32(1), "half": 0.5},
    ),
    ("unknown-form", None, {"Add (v, eps)": "Add (v, m)"}, {}),
]


@pytest.mark.parametrize(("code", "node", "edits", "changes"), CASES, ids=[c[0] for c in CASES])
def test_look_alikes(code, node, edits, changes):
    body = CORE
    for old, new in edits.items():
        assert old in body
        body = body.replace(old, new)
    site = refusal(model(body, **{"outputs": "float[2,5,8] n"} | changes))
    assert site["code"] == code
    assert node in (None, site["node"])
    assert site["found"] and site["needed"] and site["remedy"]


def test_a_reason_says_what_was_found():
    site = refusal(model(CHAIN.replace(MEAN, MEAN.replace("-1", "1"))))
    assert site["found"] == "the mean is over axis 1, the variance over axis 2"
    assert "--opset 23" in site["remedy"]


def test_a_count_is_allowed_only_the_rounding_of_its_own_type():
    ends = {"inputs": "float[2,1025] x", "outputs": "float[2,1025] n"}
    before = model(CORE.replace(MEAN, SUMS), last=[-1], share=1 / 1024, **ends)
    assert refusal(before)["code"] == "wrong-count"


SQUARES = "q = Mul (x, x)\n k = ReduceSum (q, last)\n"


@pytest.mark.parametrize(
    "body",
    [
        "r = ReduceL2 <axes = [-1]> (x)\n c = Clip (r, eps)\n h = Shape (x)\n"
        "w = Expand (c, h)\n y = Div (x, w)",
        SQUARES + "e = Max (k, eps)\n s = Sqrt (e)\n r = Reciprocal (s)\n y = Mul (x, r)",
        SQUARES + "e = Add (k, eps)\n s = Sqrt (e)\n y = Div (x, s)",
        SQUARES + "s = Sqrt (k)\n e = Add (s, eps)\n y = Div (x, e)",
        SQUARES + "s = Sqrt (k)\n r = Div (g, s)\n y = Mul (x, r)",
        SQUARES + "s = Sqrt (k)\n r = Div (two, s)\n y = Mul (x, r)",
        "t = Transpose <perm = [0, 2, 1]> (x)\n a = MatMul (x, t)\n s = Sqrt (two)\n"
        "p = Div (a, s)\n y = MatMul (p, x)",
        CORE.replace("n = Div (d, s)", "y = Mul (x, s)"),
        CORE.replace("n = Div (d, s)", "y = Concat <axis = 2> (m, s)"),
    ],
    ids=[
        "l2",
        "l2-max",
        "l2-eps",
        "l2-eps-outside",
        "weight",
        "scaled-l2",
        "attention",
        "restore",
        "pooling",
    ],
)
@pytest.mark.parametrize("length", ["8", "C"])
def test_no_alarm(body, length):
    before = model(body, f"float[2,5,{length}] x", "float[2,5,D] y", last=[-1])
    assert lnfuse_onnx.fuse(before, opset=23, verify="none").report["sites"] == []


def test_group_statistics_that_are_repeated_over_the_channels_are_reported():
    body = """r = Reshape (x, groups)
        q = Mul (r, r)
        v = ReduceMean <axes = [2]> (q)
        w = Gather <axis = 1> (v, owners)
        e = Add (w, eps)
        s = Sqrt (e)
        y = Div (x, s)"""
    before = model(body, "float[2,4,8] x", "float[2,4,8] y", groups=[2, 2, 16], owners=[0, 0, 1, 1])
    assert "split an axis" in refusal(before)["reason"]


@pytest.mark.parametrize("head", ["x = Neg (u)", "k = Erf (u)\n h = Mul (u, k)\n x = Mul (h, two)"])
def test_a_global_response_norm_raises_no_alarm(head):
    body = "\n l = ReduceL2 <axes = [1]> (x)\n m = ReduceMean <axes = [-1]> (l)\n e = Add (m, eps)\n r = Div (l, e)\n y = Mul (x, r)"
    assert (
        lnfuse_onnx.fuse(model(head + body, "float[B,S,8] u", "float[B,S,8] y")).report["sites"]
        == []
    )


def test_a_split_before_an_l2_normalisation_is_not_blamed():
    body = """a = Add (x, b)
        q = Reshape (a, heads)
        l = ReduceL2 <axes = [-1]> (q)
        c = Clip (l, eps)
        y = Div (q, c)"""
    assert (
        lnfuse_onnx.fuse(model(body, outputs="float[2,5,2,4] y", heads=[0, 0, 2, 4])).report[
            "sites"
        ]
        == []
    )
