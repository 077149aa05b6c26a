"""Values are followed across subgraphs, loops and function calls, in both directions."""

import pytest

from lnfuse_onnx.graph.dataflow import Dataflow
from lnfuse_onnx.graph.model import Model
from tests.support import model

INPUTS = "float[4] x, float[4] u, bool c, int64 n"
FUNCTION = '<domain: "local", opset_import: ["": 13]> F (a) => (r) {r = Neg (a)}'
IF = """y = If (c) <then_branch = t () => (float[4] r) {r = Neg (x)},
    else_branch = e () => (float[4] s) {s = Neg (u)}>"""
LOOP = """y, z = Loop (n, "", x, u) <body = l (int64 i, bool on, float[4] a, float[4] b) =>
    (bool more, float[4] p, float[4] q) {more = Identity (c)  p = Neg (b)  q = Abs (b)}>"""
SCAN = """y, z = Scan (x, u) <num_scan_inputs = 1, body = s (float[4] a, float row) =>
    (float[4] p, float q) {p = Neg (a)  q = Abs (row)}>"""


def flow(body):
    made = model(body, INPUTS, "float[4] y", imports=', "local": 1', functions=FUNCTION)
    return Dataflow(Model(made, None))


def named(dataflow, name):
    return [value for value in dataflow.values if value.name == name]


def names(values):
    return " ".join(sorted(value.name for value in values))


def anywhere(edge):
    return True


@pytest.mark.parametrize(
    ("body", "source", "reached"),
    [
        (IF, "x", "r x y"),
        (IF, "c", "c"),
        (LOOP, "x", "a x y"),  # y is x after no trip
        (LOOP, "u", "a b p q u y z"),
        (SCAN, "x", "a p x y"),
        (SCAN, "u", "q row u z"),
        ("k = local.F (x)  y = local.F (u)", "x", "a k r x"),
        ("k = local.F (x)  y = local.F (k)", "x", "a a k r r x y"),
        ("s = Shape (x)  y = Reshape (u, s)", "x", "x"),
        ("y = Expand (u, x)", "x", "x"),
        ("y = Where (c, x, u)", "c", "c"),
        ("y = Gather (x, n)", "n", "n"),
        ("y = Pad (x, n, u)", "n", "n"),
        ("y = Pad (x, n, u)", "u", "u y"),
        ('y = Clip (x, "", u)  z = Clip (c, "", c)', "x", "x y"),
    ],
)
def test_forwards_and_backwards(body, source, reached):
    dataflow = flow(body)
    [start] = named(dataflow, source)
    found = dataflow.forwards([start], anywhere)
    assert names(found) == reached
    assert found == {v for v in dataflow.values if start in dataflow.backwards([v], anywhere)}


@pytest.mark.parametrize(
    ("body", "source", "reached"),
    [
        (IF, "c", "c y"),
        (LOOP, "n", "n y z"),
        (LOOP, "c", "c more y z"),
        ("y = Where (c, x, u)", "c", "c y"),
        ("y = Reshape (x, n)", "n", "n"),
    ],
)
def test_what_a_value_selects_for(body, source, reached):
    dataflow = flow(body)
    assert names(dataflow.forwards(named(dataflow, source), anywhere, selects=True)) == reached


def test_a_shape_is_a_dependency():
    dataflow = flow("s = Shape (x)  y = Reshape (u, s)  z = Neg (n)")
    assert names(dataflow.dependencies(*dataflow.outputs)) == "s u x y"


@pytest.mark.parametrize(("body", "states"), [(LOOP, ["ap", "bq"]), (SCAN, ["ap"]), (IF, [])])
def test_the_states(body, states):
    assert [taken.name + given.name for taken, given in flow(body).states] == states


def test_what_is_left_out_is_no_value():
    dataflow = flow(
        '"", k = Dropout (x, "", c)  y = Loop ("", c, u) <body = l (int64 i, bool on, float[4] a) => (bool on, float[4] a) {p = Neg (a)}>'
    )
    first = dataflow.operations[0]
    assert (list(first.inputs), names(first.outputs)) == ([0, 2], "k")
    assert names(dataflow.dependencies(*dataflow.outputs)) == "a c on u y"


def test_between_gives_the_ways_that_are_open_and_end_in_a_sink():
    dataflow = flow(
        """a = Neg (x)  aside = Abs (a)  shut = Relu (a)  beyond = Abs (shut)  other = Abs (u)
        m = Sum (a, beyond, shut, other)  s = Sin (m)  y = Neg (s)"""
    )
    found = dataflow.between(
        named(dataflow, "a"), lambda edge: edge.op != "Relu", lambda edge: edge.op == "Sin"
    )
    assert sorted(operation.node.label for operation in found) == ["a", "m", "s"]


def test_between_leaves_out_a_source_whose_own_way_is_shut():
    dataflow = flow("a = Neg (x)  b = Neg (u)  m = Div (a, b)  y = Sin (m)")
    sources = named(dataflow, "a") + named(dataflow, "b")
    found = dataflow.between(sources, lambda e: e.position == 0, lambda e: e.op == "Sin")
    assert sorted(operation.node.label for operation in found) == ["a", "m", "y"]
