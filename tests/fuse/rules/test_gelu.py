import numpy as np
import pytest

import lnfuse_onnx
from tests.support import CHAIN, assert_same, attributes, fused, model, ops, run, saved

NUMBERS = {"half": 0.5, "one": 1.0, "three": 3.0, "root": 2**0.5, "c": 0.044715, "k": 0.7978845608}
TAIL = "p = Add (f, one)\n h = Mul (x, p)\n y = Mul (h, half)"
SPELLINGS = {
    "exact": ("none", "a = Div (x, root)\n f = Erf (a)\n" + TAIL),
    "exact, halved first": (
        "none",
        "h = Mul (half, x)\n r = Reciprocal (root)\n a = Mul (r, x)\n f = Erf (a)\n t = Mul (f, h)\n y = Add (h, t)",
    ),
    "by erfc": (
        "none",
        "n = Neg (x)\n a = Div (n, root)\n f = Erf (a)\n p = Sub (one, f)\n h = Mul (half, x)\n y = Mul (h, p)",
    ),
    "a power": (
        "tanh",
        "u = Pow (x, three)\n v = Mul (c, u)\n w = Add (x, v)\n a = Mul (k, w)\n f = Tanh (a)\n"
        + TAIL,
    ),
    "three products": (
        "tanh",
        "q = Mul (x, x)\n u = Mul (x, q)\n v = Mul (u, c)\n w = Add (v, x)\n a = Mul (w, k)\n f = Tanh (a)\n"
        + TAIL,
    ),
    "factored": (
        "tanh",
        "q = Mul (x, c)\n u = Mul (q, x)\n v = Add (one, u)\n w = Mul (x, k)\n a = Mul (w, v)\n f = Tanh (a)\n"
        + TAIL,
    ),
}


def gelu(name, shape=(), kind="float", inputs="B,5,8", outputs="B,5,8", **changed):
    body = SPELLINGS[name][1]
    given = {
        n: np.full(shape, v)
        for n, v in (NUMBERS | changed).items()
        if n in body.replace("(", " ").replace(",", " ").replace(")", " ").split()
    }
    dtype = {"float": np.float32, "float16": np.float16}[kind]
    return model(body, f"{kind}[{inputs}] x", f"{kind}[{outputs}] y", dtype=dtype, **given)


@pytest.mark.parametrize("shape", [(), (1,), (1, 1, 1), (8,)])
@pytest.mark.parametrize("kind", ["float", "float16"])
@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_becomes_one_node(name, kind, shape):
    tolerance = 2e-5 if kind == "float" else 3e-3
    result = fused(gelu(name, shape, kind), "Gelu", tolerance, enable="gelu")
    assert attributes(result.model.graph.node[0]) == {"approximate": SPELLINGS[name][0].encode()}
    assert result.report["opset"]["after"] == 20


def test_axes_that_the_constants_add_are_kept():
    fused(gelu("exact", (1, 1, 1), inputs="8", outputs="1,1,8"), "Gelu Mul", enable="gelu")


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("exact", {"root": 1.41}),
        ("exact", {"half": 0.501}),
        ("a power", {"c": 0.0447}),
        ("a power", {"k": 0.8}),
        ("a power", {"three": 2.0}),
    ],
)
def test_a_wrong_constant_is_left_alone(name, wrong):
    before = gelu(name, **wrong)
    assert lnfuse_onnx.fuse(before, enable="gelu").model == before


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"opset": 17}, "opset-too-low"),
        ({"target": "ncnn"}, "target-unsupported"),
        ({"exclude": "*"}, "excluded"),
    ],
)
def test_the_options_apply_as_to_any_site(options, code):
    result = lnfuse_onnx.fuse(gelu("exact"), enable="gelu", **options)
    assert "Erf" in ops(result.model)
    assert [(site["rule"], site["code"]) for site in result.report["sites"]] == [("gelu", code)]


def test_it_is_off_by_default_and_is_not_counted_as_a_norm(tmp_path, out):
    body = SPELLINGS["exact"][1].replace("x", "u").replace("y =", "x =") + CHAIN
    source = saved(model(body, "float[2,5,8] u", **NUMBERS), tmp_path / "in.onnx")
    assert "1 norm fused" in run(source, out).stdout
    assert "1 norm and 1 other site fused" in run(source, out, "--enable", "gelu").stdout


def test_the_erfc_that_keras_exports_and_no_runtime_has():
    body = "h = Mul (half, x)\n n = Neg (x)\n a = Div (n, root)\n f = Erfc (a)\n y = Mul (h, f)"
    result = lnfuse_onnx.fuse(model(body, half=0.5, root=2**0.5), enable="gelu", verify="model")
    assert ops(result.model) == ["Gelu"]
    assert_same(gelu("exact", inputs="2,5,8", outputs="2,5,8"), result.model)
