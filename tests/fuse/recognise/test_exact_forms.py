"""Means that are written as products, and affines whose parts have a second reader."""

import numpy as np
import pytest

import lnfuse_onnx
from lnfuse_onnx.files.weights import Weights
from tests.support import CHAIN, assert_same, fused, model, ops, refusal, weights

MEAN, VARIANCE = "ReduceMean <axes = [-1]> (x)", "ReduceMean <axes = [-1]> (q)"
LAST, CHANNELS = "Transpose LayerNormalization Transpose", "2,8,3,5"


def with_products(mean, variance, w, shape="3,8", **constants):
    """The chain with `x` or `q` in the place of each {}. None keeps a ReduceMean."""
    body = CHAIN.replace(MEAN, mean.format("x") if mean else MEAN)
    body = body.replace(VARIANCE, variance.format("q") if variance else VARIANCE)
    if shape == CHANNELS:
        body = body.replace("[-1]", "[1]")
        constants |= {"g": weights(8, 1, 1), "b": weights(8, 1, 1, seed=1)}
    return model(body, f"float[{shape}] x", f"float[{shape}] y", w=w, **constants)


def assert_not_fused(before):
    assert ops(lnfuse_onnx.fuse(before, verify="none").model) == ops(before)


@pytest.mark.parametrize("which", [(1, 1), (1, 0), (0, 1)])
@pytest.mark.parametrize(
    ("product", "w", "shape", "expected"),
    [
        ("MatMul ({}, w)", np.full((8, 8), 1 / 8), "2,5,8", "LayerNormalization"),
        ("Gemm <transB = 1, alpha = 0.125> ({}, w)", np.ones((1, 8)), "3,8", "LayerNormalization"),
        ("Conv ({}, w)", np.full((1, 8, 1, 1), 1 / 8), CHANNELS, LAST),
        ("Conv ({}, w)", np.full((8, 8, 1, 1), 1 / 8), CHANNELS, LAST),
    ],
)
def test_a_mean_by_a_product(product, w, shape, expected, which):
    mean, variance = (product if chosen else None for chosen in which)
    fused(with_products(mean, variance, w, shape), expected)


def test_a_bias_of_the_product_is_part_of_epsilon():
    gemm = "Gemm <beta = 0.5> ({}, w, c)"
    fused(with_products(None, gemm, np.full((8, 8), 1 / 8), c=[1e-4] * 8), "LayerNormalization")


def test_an_alpha_is_allowed_its_rounding():
    gemm = "Gemm <alpha = 0.083333333> ({}, w)"
    before = with_products(gemm, gemm, np.ones((12, 12)), "3,12", g=weights(12), b=weights(12))
    fused(before, "LayerNormalization")


def test_a_sum_by_a_vector_drops_its_axis():
    body = CHAIN.replace(f"m = {MEAN}", "k = MatMul (x, w)\n m = Unsqueeze (k, last)")
    fused(model(body, w=np.full(8, 1 / 8), last=[-1]), "LayerNormalization")


def test_a_matrix_with_one_other_weight_is_no_mean():
    w = np.full((8, 8), 1 / 8)
    w[7, 6] = 0.126
    assert_not_fused(with_products("MatMul ({}, w)", "MatMul ({}, w)", w))


def test_a_matrix_of_another_count_is_no_mean():
    before = with_products("MatMul ({}, w)", None, np.full((8, 8), 1 / 9))
    assert refusal(before)["code"] == "wrong-count"


@pytest.mark.parametrize(
    ("product", "w", "shape"),
    [
        ("Gemm <transA = 1> ({}, w)", np.full((8, 8), 1 / 8), "8,8"),
        ("Gemm ({}, w, two)", np.full((8, 8), 1 / 8), "3,8"),
        ("Conv <group = 2> ({}, w)", np.full((8, 4, 1, 1), 1 / 8), CHANNELS),
        ("Conv <strides = [3, 1]> ({}, w)", np.full((1, 8, 1, 1), 1 / 8), CHANNELS),
        ("Conv <pads = [1, 1, 1, 1]> ({}, w)", np.full((1, 8, 3, 3), 1 / 8), CHANNELS),
    ],
)
def test_a_product_that_does_more_than_sum_the_axis(product, w, shape):
    assert_not_fused(with_products(product, None, w, shape))


def test_the_weights_of_a_layer_are_not_read(monkeypatch):
    names, read = [], Weights.read
    monkeypatch.setattr(Weights, "read", lambda self, t: names.append(t.name) or read(self, t))
    body = f"x = MatMul (u, w)\n {CHAIN} z = MatMul (y, w)"
    before = model(body, "float[3,8] u", "float[3,8] z", w=weights(8, 8))
    after = lnfuse_onnx.fuse(before, verify="none").model
    assert ops(after) == ["MatMul", "LayerNormalization", "MatMul"]
    assert "g" in names
    assert "w" not in names


TENSORFLOW = CHAIN[: CHAIN.index("n = Div")] + (
    "r = Reciprocal (s)\n a = Mul (r, g)\n p = Mul (x, a)\n k = Mul (m, a)\n"
    "c = Sub (b, k)\n y = Add (p, c)\n"
)
STATISTICS = "ReduceMean Sub Pow ReduceMean Add Sqrt Reciprocal Mul"


def read_twice(body, name):
    return model(f"{body} z = Tanh ({name})", outputs="float[2,5,8] y, float[2,5,8] z")


@pytest.mark.parametrize(
    ("body", "name", "expected"),
    [
        (TENSORFLOW, "a", f"{STATISTICS} LayerNormalization Tanh"),
        (TENSORFLOW, "p", f"{STATISTICS} Mul LayerNormalization Tanh"),
        (TENSORFLOW, "c", f"{STATISTICS} Mul Sub LayerNormalization Tanh"),
        (CHAIN, "t", "LayerNormalization Add Tanh"),
        (CHAIN, "n", "LayerNormalization Mul Add Tanh"),
    ],
)
def test_a_second_reader_keeps_what_it_needs(body, name, expected):
    before = read_twice(body, name)
    result = lnfuse_onnx.fuse(before)
    assert ops(result.model) == expected.split()
    assert [site["status"] for site in result.report["sites"]] == ["fused"]
    assert_same(before, result.model)


def test_a_mean_with_another_scale_than_the_data_is_not_fused():
    assert_not_fused(read_twice(TENSORFLOW.replace("Mul (m, a)", "Mul (m, r)"), "p"))
