"""Every root of a statistic is fused, or left with the reason at the node that causes it."""

import numpy as np
import pytest

import lnfuse_onnx
from tests.support import (
    CHAIN,
    CORE,
    OLD_RUNTIME,
    assert_same,
    fused,
    model,
    ops,
    refusal,
    session,
    skip_on_old_runtime,
)

NORMALIZE = """r = ReduceL2 <axes = [-1]> (x)
    c = Clip (r, floor)
    h = Shape (x)
    w = Expand (c, h)
    n = Div (x, w)
    t = Mul (n, root)
    y = Mul (t, g)"""
OUTSIDE = CHAIN.replace("Add (v, eps)", "Sqrt (v)").replace("Sqrt (e)", "Add (e, eps)")
FLOORED = CHAIN.replace("Add (v, eps)", "Max (v, eps)")
GUARDED = CHAIN.replace(
    "d = Sub (x, m)",
    """raw = Sub (x, m)
    low = ReduceMin <axes = [-1]> (x)
    high = ReduceMax <axes = [-1]> (x)
    level = Equal (low, high)
    none = Sub (m, m)
    finite = Equal (none, zero)
    flat = And (level, finite)
    d = Where (flat, zero, raw)""",
)
LP = "n = LpNormalization (x)\n t = Mul (n, root)\n y = Mul (t, g)"
MVN = "n = MeanVarianceNormalization <axes = [2]> (x)\n t = Mul (n, g)\n y = Add (t, b)"
LAYER, RMS = "LayerNormalization", "RMSNormalization"

# The nodes, their constants, the operator, and the code and the node of the refusal.
NEAR = {
    "normalize": (NORMALIZE, {"floor": 1e-12, "root": 8**0.5}, RMS, "altered-inside", "c"),
    "lp": (LP, {"root": 8**0.5}, RMS, "altered-inside", "n"),
    "floor": (FLOORED, {"eps": 1e-12}, LAYER, "altered-inside", "e"),
    "outside": (OUTSIDE, {"eps": 1e-8}, LAYER, "epsilon-outside-root", "s"),
    "mvn": (MVN, {}, LAYER, "epsilon-outside-root", "n"),
    "where": (GUARDED, {"zero": 0.0}, LAYER, "altered-inside", "d"),
}


@pytest.mark.parametrize("kind", NEAR)
def test_a_near_norm_is_fused_only_on_request(kind):
    body, constants, operator, code, node = NEAR[kind]
    before = model(body, "float[B,5,8] x", "float[B,5,8] y", **constants)
    left = refusal(before)
    assert (left["code"], left["node"]) == (code, node)
    assert "--approximate" in left["remedy"]

    if kind == "lp":
        skip_on_old_runtime("has no LpNormalization of opset 23")
    result = fused(before, operator, opset=23, approximate=True)
    [site] = result.report["sites"]
    assert site["approximate"] and "row" in site["differs"]
    levels = np.array([0, 0.1, 3.7, -1e3, 1e-30], np.float32)
    if OLD_RUNTIME and operator == LAYER:  # the variance of another constant row may be negative
        levels[1:4] = 0
    rows = {"x": np.broadcast_to(levels[:, None], (2, 5, 8)).copy()}
    assert np.isfinite(session(result.model).run(None, rows)[0]).all()


@pytest.mark.parametrize(
    ("body", "constants"),
    [
        (OUTSIDE, {"eps": 1e-6}),
        (FLOORED, {"eps": 1e-8}),
        (NORMALIZE, {"floor": 1e-3, "root": 8**0.5}),
        (GUARDED.replace("Min <axes = [-1]>", "Min <axes = [1]>"), {"zero": 0.0}),
        (
            GUARDED.replace("in <axes = [-1", "in <axes = [1").replace(
                "x <axes = [-1", "x <axes = [1"
            ),
            {"zero": 0.0},
        ),
        (GUARDED.replace("And", "Or"), {"zero": 0.0}),
    ],
    ids=["epsilon", "floor", "normalize", "one-end", "other-rows", "or"],
)
def test_what_changes_ordinary_rows_is_never_approximate(body, constants):
    site = refusal(model(body, **constants), approximate=True)
    assert "--approximate" not in site["remedy"]


def test_normalize_with_a_floor_of_zero_is_exact():
    result = fused(model(NORMALIZE, floor=0.0, root=8**0.5), RMS, opset=23)
    assert not result.report["sites"][0]["approximate"]


@pytest.mark.parametrize(("body", "constants"), [(LP, {}), (NORMALIZE, {"floor": 1e-12})])
def test_plain_l2_normalisation_is_no_site(body, constants):
    if body == LP:
        skip_on_old_runtime("has no LpNormalization of opset 23")
    before = model(body, root=20.0, **constants)
    assert lnfuse_onnx.fuse(before, opset=23, approximate=True).report["sites"] == []


def edited(old, new):
    assert old in CHAIN
    return CHAIN.replace(old, new)


MASKED = """k = Mul (x, mask)
    count = ReduceSum (mask, last)
    total = ReduceSum (k, last)
    m = Div (total, count)
    d = Sub (x, m)
    j = Mul (d, mask)
    q = Pow (j, two)
    u = ReduceSum (q, last)
    v = Div (u, count)
    e = Add (v, eps)
    s = Sqrt (e)
    y = Div (d, s)"""
WINDOWED = """q = Mul (x, x)
    v = AveragePool <kernel_shape = [3], pads = [1, 1]> (q)
    e = Add (v, eps)
    s = Sqrt (e)
    y = Div (x, s)"""
UNCENTRED = CORE.replace("Div (d, s)", "Div (x, s)")
FAR = "".join(f"e{step + 1} = Identity (e{step})\n" for step in range(70))

# The model, the code, the node that is blamed, and words of the reason.
LEFT = {
    "cumulative": (
        model(edited("e = Add (v,", "c = CumSum (v, one)\n e = Add (c,"), one=1),
        ("altered-inside", "c", "cumulative"),
    ),
    "masked": (
        model(MASKED, "float[2,5,8] x, float[2,1,8] mask", last=[-1]),
        ("weighted-statistics", None, "'mask'"),
    ),
    "length-one": (
        model(CHAIN, "float[2,5,1] x"),
        ("unknown-form", "v", "length 1"),
    ),
    "windowed": (model(WINDOWED), ("unknown-form", "v", "windows")),
    "stranger": (
        model(edited("e = Add (v,", "c = Softsign (v)\n e = Add (c,")),
        ("altered-inside", "c", "Softsign"),
    ),
    "reshape-after": (
        model(UNCENTRED + "y = Reshape (n, to)", outputs="float[2,5,2,4] y", to=[2, 5, 2, 4]),
        ("centring-differs", "n", "not subtracted"),
    ),
    "relu-after": (
        model(UNCENTRED + "y = Relu (n)"),
        ("centring-differs", "n", "not subtracted"),
    ),
    "far": (
        model(edited("s = Sqrt (e)", f"e0 = Identity (e)\n {FAR} s = Sqrt (e70)")),
        ("unknown-form", "n", "cannot follow"),
    ),
}


@pytest.mark.parametrize("kind", LEFT)
def test_a_root_that_stays_has_its_true_reason(kind):
    before, (code, node, words) = LEFT[kind]
    site = refusal(before)
    assert site["code"] == code
    assert node in (None, site["node"])
    assert words in site["found"]


def test_every_division_by_one_root_is_fused():
    names = [f"c{index}" for index in range(70)]
    divisions = "".join(f"{name} = Div (d, s)\n" for name in names)
    before = model(f"{CORE} {divisions} y = Sum (n, {', '.join(names)})")
    after = lnfuse_onnx.fuse(before, verify="none").model
    assert set(ops(after)) == {LAYER, "Sum"}
    assert_same(before, after)
