"""What holds in exact arithmetic alone is not used. No check runs here, so none can save a result."""

import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

import lnfuse_onnx
from tests.support import CORE, assert_same, feeds, fused, model, ops, refusal, weights

TYPES = {"float16": np.float16, "float": np.float32, "double": np.float64}
ROUNDERS = {"float16": 1.5 * 2**10, "float": 1.5 * 2**23, "double": 1.5 * 2**52}
DIVISION = "n = Div (d, s)"
ROOT = "s = Sqrt (e)"


def norm(edits, result="n", kind="float", length=8, **constants):
    body = CORE
    for old, new in edits.items():
        assert old in body
        body = body.replace(old, new)
    ends = (f"{kind}[4,{length}] x", f"{kind}[4,{length}] {result}")
    return model(body, *ends, dtype=TYPES[kind], **constants)


def followed_by(nodes, **options):
    return norm({DIVISION: f"{DIVISION}\n{nodes}"}, "y", **options)


def unverified(before, **options):
    return lnfuse_onnx.fuse(before, verify="none", **options).model


def assert_left(before):
    assert unverified(before, opset=13).graph == before.graph
    assert "Normalization" not in " ".join(ops(unverified(before, opset=23)))


@pytest.mark.parametrize(
    ("nodes", "first", "second"),
    [
        ("p = Pow (d, i)\n a = Pow (p, j)", 8.0, 0.125),
        ("p = Pow (d, i)\n a = Pow (p, j)", -2.0, -0.5),
        ("p = Pow (d, i)\n a = Pow (p, j)", 0.5, 2.0),
        ("p = Pow (d, i)\n a = Pow (p, j)", 5.0, 0.2),
        ("p = Pow (d, i)\n r = Pow (p, j)\n a = Div (r, q)", 2.0, 1.5),
        ("p = Pow (d, i)\n r = Pow (d, j)\n a = Mul (p, r)", 0.25, 0.75),
        ("p = Pow (g, i)\n r = Mul (q, p)\n a = Pow (r, j)", 2.0, 0.5),
        ("p = Mul (d, s)\n l = Log (p)\n r = Exp (l)\n a = Div (r, s)", 0.0, 0.0),
    ],
)
def test_the_data_does_not_come_out_from_under_a_root(nodes, first, second):
    assert_left(norm({DIVISION: f"{nodes}\n n = Div (a, s)"}, i=first, j=second))


def test_a_root_of_what_may_be_negative_is_the_reason():
    site = refusal(norm({DIVISION: "r = Sqrt (d)\n a = Mul (r, r)\n n = Div (a, s)"}))
    assert (site["code"], site["node"]) == ("altered-inside", "r")


@pytest.mark.parametrize(
    "edits",
    [
        {"q = Pow (d, two)": "p = Mul (d, d)\n r = Sqrt (p)\n q = Mul (r, r)"},
        {ROOT: "p = Pow (e, eight)\n s = Pow (p, sixteenth)"},
        {ROOT: "l = Log (e)\n h = Div (l, two)\n s = Exp (h)"},
        {"d = Sub (x, m)": "c = Sub (x, m)\n k = Sub (x, c)\n d = Sub (x, k)"},
    ],
    ids=["square", "variance", "logarithm", "modest-cancellation"],
)
def test_what_is_sound_still_fuses(edits):
    before = norm(edits, kind="double", eight=8.0, sixteenth=1 / 16)
    after = unverified(before)
    assert ops(after) == ["LayerNormalization"]
    assert_same(before, after)


def test_a_power_of_pi_is_no_logarithm():
    edits = {ROOT: "l = Pow (e, pi)\n h = Div (l, two)\n s = Exp (h)"}
    assert_left(norm(edits, kind="double", pi=np.pi))


def test_a_logarithm_is_no_power_of_pi():
    edits = {ROOT: "l = Log (e)\n s = Pow (l, k)"}
    assert_left(norm(edits, kind="double", k=0.5 / np.pi))


SUMS = {
    "m = ReduceMean <axes = [-1]> (x)": "k = Cast <to = {to}> (share)\n"
    "t = ReduceSum (x, last)\n m = Mul (t, k)",
    "v = ReduceMean <axes = [-1]> (q)": "u = ReduceSum (q, last)\n v = Mul (u, k)",
}


def by_sums(kind, length):
    to = helper.np_dtype_to_tensor_dtype(np.dtype(TYPES[kind]))
    edits = {old: new.replace("{to}", str(to)) for old, new in SUMS.items()}
    return norm(edits, kind=kind, length=length, last=[-1], share=np.float16(1 / length))


@pytest.mark.parametrize(
    ("kind", "length"), [("float", 1_500_000), ("float16", 1_500_000), ("float", 768)]
)
def test_a_count_that_float16_has_spoilt_is_no_count(kind, length):
    assert refusal(by_sums(kind, length), verify="none")["code"] == "wrong-count"


def test_a_spoilt_count_of_squares_goes_into_the_scale_as_it_is():
    before = by_sums("float", 768)
    after = unverified(before, opset=23)
    assert ops(after)[-1] == "RMSNormalization"
    assert_same(before, after, 2e-6)


def test_a_count_is_allowed_the_rounding_of_the_arithmetic():
    fused(by_sums("float16", 768), "LayerNormalization", 5e-3)


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("big", ["scalar", "vector"])
@pytest.mark.parametrize("back", ["Sub (u, big)", "Sub (big, u)"])
def test_rounding_by_addition_after_a_norm_stays(kind, big, back):
    spread = 1.0 if big == "scalar" else np.array([1.0, 0.0] * 4)
    nodes = f"k = Mul (n, g)\n u = Add (k, big)\n y = {back}"
    before = followed_by(nodes, kind=kind, big=ROUNDERS[kind] * spread)
    after = unverified(before)
    assert ops(after) == ["LayerNormalization", "Sub"]
    # onnxruntime computes float16 in float32, which would hide the rounding.
    result = ReferenceEvaluator(after).run(None, feeds(after))[0][:, ::2]
    assert (result == result.round()).all()


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize(
    "edits",
    [
        {DIVISION: "u = Add (d, big)\n r = Sub (u, big)\n n = Div (r, s)"},
        {ROOT: "u = Add (e, big)\n r = Sub (u, big)\n s = Sqrt (r)"},
        {"d = Sub (x, m)": "u = Add (x, big)\n w = Add (m, big)\n d = Sub (u, w)"},
        {DIVISION: "k = Mul (s, big)\n u = Add (d, k)\n r = Sub (u, k)\n n = Div (r, s)"},
        {DIVISION: "k = Mul (x, big)\n u = Add (d, k)\n r = Sub (u, k)\n n = Div (r, s)"},
        {DIVISION: "k = Mul (g, big)\n u = Add (d, k)\n r = Sub (u, k)\n n = Div (r, s)"},
    ],
    ids=["data", "variance", "centring", "by-deviation", "by-input", "by-parameter"],
)
def test_rounding_by_addition_inside_a_norm_stays(kind, edits):
    before = norm(edits, kind=kind, big=ROUNDERS[kind])
    assert "LayerNormalization" not in ops(unverified(before, opset=17))


def test_terms_that_cancel_in_a_mean_have_rounded_too():
    edits = {"q = Pow (d, two)": "u = Add (d, big)\n q = Mul (u, d)"}
    assert_left(norm(edits, big=ROUNDERS["float"]))


def test_rounding_by_addition_before_a_norm_stays():
    body = "u = Add (z, big)\n x = Sub (u, big)" + CORE
    before = model(body, "float[4,8] z", "float[4,8] n", big=ROUNDERS["float"])
    after = unverified(before)
    assert ops(after) == ["Add", "Sub", "LayerNormalization"]
    assert_same(before, after)


OUT_OF_RANGE = [
    ("float16", 2.0**-22),
    ("float16", 60000.0),
    ("float", 2.0**-147),
    ("float", 3e38),
    ("double", 2.0**-1072),
    ("double", 1.7e308),
]


@pytest.mark.parametrize(("kind", "factor"), OUT_OF_RANGE)
def test_scaling_out_of_range_and_back_after_a_norm_stays(kind, factor):
    before = followed_by("u = Mul (n, k)\n y = Div (u, k)", kind=kind, k=factor)
    assert ops(unverified(before)) == ["LayerNormalization", "Div"]


@pytest.mark.parametrize(("kind", "factor"), OUT_OF_RANGE)
@pytest.mark.parametrize("spread", [1.0, np.linspace(0.5, 1, 8)], ids=["scalar", "vector"])
def test_scaling_out_of_range_and_back_inside_a_norm_stays(kind, factor, spread):
    edits = {DIVISION: "u = Mul (d, k)\n r = Div (u, k)\n n = Div (r, s)"}
    assert "LayerNormalization" not in ops(unverified(norm(edits, kind=kind, k=factor * spread)))


def test_a_product_that_overflows_is_not_folded():
    before = followed_by("u = Mul (n, k)\n y = Mul (u, k)", k=1e20)
    assert ops(unverified(before)) == ["LayerNormalization", "Mul"]


@pytest.mark.parametrize("between", ["Identity (h)", "Neg (h)", "Mul (h, k)"])
def test_a_round_trip_through_float16_stays(between):
    nodes = f"h = Cast <to = 10> (n)\n u = {between}\n y = Cast <to = 1> (u)"
    after = unverified(followed_by(nodes, k=weights(8).astype(np.float16)))
    assert ops(after).count("Cast") == 2
    assert "LayerNormalization" in ops(after)


@pytest.mark.parametrize("scale", ["[8]", "[4,8]", "[]"])
def test_axes_that_epsilon_adds_survive_a_run_time_scale(scale):
    inputs = f"float[4,8] x, float{scale.replace('[]', '')} g"
    before = model(CORE + "y = Mul (g, n)", inputs, "float[] y", eps=np.full((1, 1, 1), 1e-3))
    after = unverified(before)
    assert "LayerNormalization" in ops(after)
    assert_same(before, after)
