"""Elementwise formulas are found however they are spelled, and near misses are not."""

import math

import numpy as np
import pytest

from lnfuse_onnx.passes.fuse.recognise.formula import Pointwise, find_formula
from lnfuse_onnx.passes.fuse.recognise.terms import erf, exp, log, tanh
from tests.algebra.support import indexed
from tests.support import model

FORMULAS = {
    "erf": lambda x: 0.5 * x * (1 + erf(x / math.sqrt(2))),
    "tanh": lambda x: x / 2 * (1 - tanh(-math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "mish": lambda x: x * tanh(log(1 + exp(x))),
    "ratio": lambda x: 1 / (2 - tanh(x)),
}
NUMBERS = {"half": 0.5, "one": 1.0, "three": 3.0, "root": 1.4142135, "minus": -0.70710678}
NUMBERS |= {"k": 0.797885, "c": 0.044715, "kc": 0.0356774}

GATE = "p = Add (f, one)  h = Mul (x, half)  y = Mul (h, p)"
ERF = "a = Div (x, root)  f = Erf (a) "
CUBIC = "u = Mul (q, c)  v = Add (x, u)  a = Mul (k, v)  f = Tanh (a) "
TANH = "q = Pow (x, three) " + CUBIC
SPELLINGS = [
    ("erf", ERF + GATE),
    ("erf", ERF + "p = Add (one, f)  h = Mul (p, x)  y = Div (h, two)"),
    ("erf", ERF + "h = Mul (x, half)  p = Mul (h, f)  y = Add (p, h)"),
    ("erf", ERF + "h = Mul (f, half)  p = Add (h, half)  y = Mul (x, p)"),
    ("erf", "r = Sqrt (two)  s = CastLike (r, x)  a = Div (x, s)  f = Erf (a) " + GATE),
    ("erf", "a = Mul (x, minus) f = Erf (a) p = Sub (one, f) h = Mul (half, x) y = Mul (h, p)"),
    ("erf", "n = Neg (x)  a = Div (n, root)  e = Erf (a)  f = Neg (e) " + GATE),
    ("tanh", TANH + GATE),
    ("tanh", "s = Mul (x, x)  q = Mul (s, x) " + CUBIC + GATE),
    ("tanh", "s = Mul (x, x) u = Mul (s, kc) v = Add (u, k) a = Mul (v, x) f = Tanh (a) " + GATE),
    ("mish", "e = Exp (x)  p = Add (e, one)  l = Log (p)  f = Tanh (l)  y = Mul (f, x)"),
    ("ratio", "f = Tanh (x)  d = Sub (two, f)  y = Reciprocal (d)"),
]


def found(body, inputs="float[2,8,8] x", shape=(), dtype=np.float32, **numbers):
    constants = {name: np.full(shape, value) for name, value in (NUMBERS | numbers).items()}
    made = model(body, inputs, "y", opset=18, dtype=dtype, **constants)
    index = indexed(made)
    [anchor] = [node for node in index.main.nodes if node.op in ("Erf", "Tanh")]
    return find_formula(anchor, FORMULAS)


@pytest.mark.parametrize("shape", [(), (1, 1, 1), (8,), (8, 8)])
@pytest.mark.parametrize(("name", "body"), SPELLINGS)
def test_spellings(name, body, shape):
    assert found(body, shape=shape) == Pointwise(name, "x", "y", 0)


@pytest.mark.parametrize(
    "wrong", [{"c": 0.0447}, {"k": 0.8}, {"k": -0.797885}, {"half": 0.5001}, {"three": 2.0}]
)
def test_a_wrong_constant_does_not_match(wrong):
    assert found(TANH + GATE, **wrong) is None


def test_the_narrowest_type_gives_the_tolerance():
    assert found(TANH + GATE, "float16[8] x", dtype=np.float16, c=0.0447)
    assert not found(TANH + GATE, "float16[8] x", dtype=np.float16, c=0.044)
    assert not found(TANH + GATE, "double[8] x", dtype=np.float64)


def test_casts_may_lie_inside():
    body = "w = Cast <to = 1> (x)  a = Div (w, root)  f = Erf (a)  z = Cast <to = 1> (x)"
    body += " p = Add (f, one)  h = Mul (z, half)  y = Mul (h, p)"
    assert found(body, "float16[8] x") == Pointwise("erf", "x", "y", 0)


@pytest.mark.parametrize(
    ("inputs", "shape", "rank"),
    [("float[8] x", (1, 1, 1), 3), ("float[] x", (1,), 1), ("float[] x", (), 0)],
)
def test_constants_may_add_axes(inputs, shape, rank):
    assert found(ERF + GATE, inputs, shape).least_rank == rank


@pytest.mark.parametrize("inputs", ["float[2,1] x", "float[2,N] x", "float[] x"])
def test_constants_that_may_stretch_x_do_not_match(inputs):
    assert found(ERF + GATE, inputs, (8,)) is None


@pytest.mark.parametrize(
    "between",
    [
        "f = Transpose <perm = [0, 2, 1]> (e)",
        "i = Cast <to = 6> (e)  f = Cast <to = 1> (i)",
        "i = Add (e, big)  f = Sub (i, big)",
        "f = Relu (e)",
    ],
)
def test_a_value_that_is_changed_on_the_way_does_not_match(between):
    assert found(f"a = Div (x, root)  e = Erf (a)  {between}  {GATE}", big=2.0**23) is None


def test_the_gate_of_another_tensor_does_not_match():
    assert found(ERF.replace("(x,", "(z,") + GATE, "float[8] x, float[8] z") is None
