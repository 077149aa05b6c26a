"""Lengths that agree only because a Reshape keeps the number of elements."""

import numpy as np
import pytest

import lnfuse_onnx
from tests.graph.test_soundness import inferred
from tests.support import assert_same, model, ops, session, weights

INDEXES = {"zero": [0], "one": [1], "far": [2**31 - 1], "last": [-1]}
BATCH = """
    shape = Shape (u)
    narrow = Cast <to = 6> (shape)
    batch = Slice (narrow, zero, one, zero)
    joined = Concat <axis = 0> (batch, rest)
    column = Cast <to = 7> (joined)
"""
LOST = "x = Slice (u, zero, far, zero)\n"
FLAX = """
    sum = ReduceSum <keepdims = 0> (x, last)
    mean = Mul (sum, share)
    stood = Reshape (mean, column)
    spread = Expand (stood, column)
    d = Sub (x, spread)
    squares = Mul (x, x)
    total = ReduceSum <keepdims = 0> (squares, last)
    moment = Mul (total, share)
    square = Mul (mean, mean)
    raw = Sub (moment, square)
    variance = Max (nought, raw)
    upright = Reshape (variance, column)
    wide = Expand (upright, column)
    e = Add (wide, eps)
    s = Sqrt (e)
    r = Reciprocal (s)
    a = Mul (r, g)
    t = Mul (d, a)
    y = Add (t, b)
"""


def exported(body, shape="N,8", rest=(1,), **more):
    constants = INDEXES | {"rest": np.int32(rest), "share": 1 / 8, "nought": 0.0} | more
    read = {name: value for name, value in constants.items() if name in body}
    return model(
        body, f"float[{shape}] u", f"float[{','.join('?' * len(shape.split(',')))}] y", **read
    )


def assert_fused(before, expected):
    result = lnfuse_onnx.fuse(before)
    assert ops(result.model) == expected.split()
    checks = result.report["verification"]
    assert (checks["sites"]["status"], checks["model"]["status"]) == ("passed", "passed")
    for length in (1, 3, 8):
        assert_same(before, result.model, length=length)


@pytest.mark.parametrize(("shape", "rest"), [("N,8", [1]), ("N,5,8", [5, 1])])
def test_a_statistic_that_is_reshaped_to_the_batch_of_the_input(shape, rest):
    assert_fused(exported(BATCH + LOST + FLAX, shape, rest), "Slice LayerNormalization")


def test_a_scale_that_is_expanded_to_that_batch_before_the_reshape():
    spread = "rows = Expand (g, column)\n"
    before = exported(BATCH + spread + LOST + FLAX.replace("(r, g)", "(r, rows)"), g=weights(1, 8))
    assert_fused(before, "Slice LayerNormalization")


def test_a_statistic_that_is_reshaped_to_a_row_is_not_fused():
    row = BATCH.replace("(batch, rest)", "(rest, batch)")
    before = exported(row + LOST + FLAX)
    assert ops(lnfuse_onnx.fuse(before, verify="none").model) == ops(before)


def lengths_agree(body, inputs="float[N] u", rest=(1,)):
    """Whether x is known to be as long as u."""
    graph = inferred(model(BATCH + LOST + body, inputs, "float y", rest=np.int32(rest), **INDEXES))
    return graph.fact("x").shape[0] == graph.fact("u").shape[0]


def test_a_reshape_that_runs_links_the_lengths():
    assert lengths_agree("y = Reshape (x, column)")


def test_a_reshape_that_no_output_needs_shows_nothing():
    assert not lengths_agree("unread = Reshape (x, column)\n y = Neg (x)")


def test_a_reshape_in_a_branch_shows_nothing_outside_it():
    body = """y = If <then_branch = a () => (float p) { p = Reshape (x, column) },
        else_branch = b () => (float q) { q = Unsqueeze (x, one) }> (go)"""
    assert not lengths_agree(body, "float[N] u, bool go")


def test_a_reshape_of_what_may_be_empty_shows_nothing():
    assert not lengths_agree("y = Reshape (x, shape)", "float[N,K] u")
    assert lengths_agree("y = Reshape (x, shape)", "float[N,3] u")


def test_an_earlier_branch_learns_the_length_too():
    body = """z = If <then_branch = a () => (float p) { p = Neg (x) },
        else_branch = b () => (float q) { q = Abs (x) }> (go)
        y = Reshape (z, column)"""
    inputs = "float[N] u, bool go"
    graph = inferred(model(BATCH + LOST + body, inputs, "float y", rest=np.int32([1]), **INDEXES))
    branch = graph.original_producer("z").bodies["then_branch"]
    assert branch.fact("p").shape == graph.fact("u").shape


@pytest.mark.parametrize(("start", "whole"), [(0, True), (1, False)])
def test_a_slice_to_the_batch_keeps_the_lengths_that_its_bounds_show(start, whole):
    body = BATCH + "y = Slice (u, starts, column, axes)"
    made = exported(body, "N,5,8", [-1, 99], starts=[start, 1, 2], axes=[0, 1, 2])
    graph = inferred(made)
    batch, *rest = graph.fact("y").shape
    assert (batch == graph.fact("u").shape[0]) == whole
    [real] = session(made).run(None, {"u": np.ones((4, 5, 8), np.float32)})
    assert real.shape == (4 - start, *rest)
