"""What a model gets wrong ends the polynomial. What lnfuse gets wrong is an internal error."""

import numpy as np
import pytest

from lnfuse_onnx.algebra import polynomial as poly
from lnfuse_onnx.algebra.evaluate import Algebra
from tests.algebra.support import indexed
from tests.support import model, run

CONSTANTS = {"huge": 1e200, "zero": 0.0, "far": [5], "wide": np.arange(4.0).reshape(4, 1, 1)}


@pytest.mark.parametrize(
    "body",
    [
        "y = Div (x, zero)",
        "a = Mul (x, huge)  y = Mul (a, huge)",
        "a = Mul (x, x)  m = ReduceMean (a)  s = Mul (m, huge)  e = Add (s, two)  y = Pow (e, huge)",
        "y = ReduceSum (x, far)",
        "y = Transpose <perm = [0, 0]> (x)",
        "a = Add (x, two)  y = Exp (a)",
        'y = Einsum <equation = "ij->->i"> (x)',
        "a = Mul (x, wide)  y = ReduceSum (a)",
        "a = Mul (x, g)  y = ReduceSum (a)",
        "m = ReduceMean <keepdims = 0> (x)  y = MatMul (m, column)",
    ],
)
def test_a_node_with_no_polynomial_has_no_value(body):
    column = np.ones((1, 1))
    made = model(body, "double[3,1] x", "y", dtype=np.float64, column=column, **CONSTANTS)
    assert Algebra(indexed(made).main, "x").value("y") is None


def test_a_parameter_cannot_lie_along_an_axis_that_is_there_already():
    body = """
        all = ReduceMean (x)
        columns = ReduceMean <axes = [0]> (x)
        turned = Transpose (columns)
        a = Add (all, turned)
        y = Mul (a, g)
    """
    algebra = Algebra(indexed(model(body, "float[8,8] x", "y")).main, "x")
    assert algebra.value("a") and algebra.value("y") is None


@pytest.mark.parametrize("mistake", [AttributeError, TypeError, ValueError, IndexError])
def test_a_mistake_in_the_algebra_is_an_internal_error(mistake, monkeypatch, source, out):
    def broken(*arguments):
        raise mistake("a typo")

    monkeypatch.delenv("LNFUSE_DEBUG")
    monkeypatch.setattr(poly, "mean", broken)
    result = run(source, out)
    assert result.exit_code != 0 and "internal error" in result.stderr
    assert not out.exists()
