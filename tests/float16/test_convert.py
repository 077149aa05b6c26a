"""Give chosen nodes another type: where the Casts go, and what is clipped."""

import numpy as np
import onnx
import pytest

from lnfuse_onnx.base.dtypes import FLOAT, FLOAT16
from lnfuse_onnx.graph.graph import Tensor
from lnfuse_onnx.passes.float16.calibrate import Ranges
from lnfuse_onnx.passes.float16.convert import converted
from tests.float16.support import W, X, float16_weights, layer, typed
from tests.float16.test_kept import branches, loop
from tests.support import all_nodes, model, session


def changed(before, labels, dtype=FLOAT16, masked="", ends=""):
    """Convert the nodes with these labels, and require a valid model."""
    indexed = typed(before)
    nodes = (node for graph in indexed.graphs for node in graph.nodes)
    new_types = {node: dtype for node in nodes if node.label in labels.split()}
    masks, narrowed = ([Tensor(indexed.main.key, n) for n in s.split()] for s in (masked, ends))
    ranges = Ranges(masked_from=dict.fromkeys(masks, 1e7))
    after = converted(indexed, new_types, ranges, indexed.weights, narrowed)
    onnx.checker.check_model(after, full_check=True)
    return after


def casts_of(name, nodes):
    return sum(node.op_type == "Cast" and node.input[0] == name for node in nodes)


NESTED = "r = " + branches("go", "r = Neg (h)", "r = Abs (x)").replace(" r", " q").replace(
    "{r", "{q"
)


@pytest.mark.parametrize(
    ("tail", "labels", "outside", "inside"),
    [
        ("a = Neg (h); k = Abs (h); y = Add (a, k)", "a k y", 1, 0),
        ("y = " + branches("go", "k = Neg (h); r = Add (k, h)"), "k r", 0, 1),
        ("y = " + branches("go", NESTED), "q", 1, 0),
        ("y = " + loop("x", "new = Add (old, h)"), "new", 1, 0),
    ],
    ids=["two consumers", "a branch", "a branch in a branch", "a loop"],
)
def test_a_tensor_is_cast_once_and_only_if_its_branch_is_taken(tail, labels, outside, inside):
    graph = changed(layer(tail, go=True, twice=2), labels).graph
    assert casts_of("h", graph.node) == outside
    assert casts_of("h", all_nodes(graph)) == outside + inside


def test_no_cast_parts_two_converted_nodes():
    after = changed(layer("y = Relu (h)"), "h y")
    assert [node.op_type for node in after.graph.node] == ["Cast", "MatMul", "Relu", "Cast"]


FILLED = "k = ConstantOfShape <value = {}[1] {{{}}}> (size); y = Identity (k)"
LOWEST_HALF = np.float16(-4e4).view(np.uint16)


@pytest.mark.parametrize(
    ("kind", "body", "labels"),
    [
        ("float", "y = Identity (low)", "y"),
        ("float", "k = Identity (low); y = Identity (k)", "y"),
        ("float", "k = Identity (low); y = Cast <to = 1> (k)", "y"),
        ("float", FILLED.format("float", -4e4), "k y"),
        ("float16", "y = Identity (low)", "y"),
        ("float16", "k = Identity (low); y = Identity (k)", "y"),
        ("float16", FILLED.format("float16", LOWEST_HALF), "k y"),
    ],
)
@pytest.mark.parametrize("masked", ["", "low k"])
def test_only_a_mask_that_becomes_float16_is_clipped(kind, body, labels, masked):
    old, new = (np.float32, FLOAT16) if kind == "float" else (np.float16, FLOAT)
    before = model(body.replace(";", "\n"), "", f"{kind}[1] y", dtype=old, low=[-4e4], size=[1])
    [got] = session(changed(before, labels, new, masked)).run(None, {})
    assert got.tolist() == [-32752 if masked and new == FLOAT16 else -4e4]


@pytest.mark.parametrize(
    "node", ["Constant <value_float = 1.5> ()", "Cast <saturate = 1, to = 1> (three)"]
)
def test_an_attribute_that_holds_no_type_is_left(node):
    before = layer(f"k = {node}; y = Mul (h, k)", opset=19, three=3)
    wanted, got = (session(m).run(None, {"x": X})[0] for m in (before, changed(before, "k y")))
    np.testing.assert_allclose(got, wanted, rtol=2e-3)


def test_a_weight_is_converted_for_the_function_that_takes_it():
    before = layer("y = local.F (h, v)", functions=["F (a, m) => (c) {c = MatMul (a, m)}"], v=W)
    after = changed(before, "c")
    assert float16_weights(after) == {"v"}
    assert [node.op_type for node in after.functions[0].node] == ["MatMul", "Cast"]


def test_a_weight_that_is_a_float16_end_is_converted():
    after = changed(layer("y = Relu (h)", outputs="float[N,8] y, float[8,8] w"), "", ends="w")
    assert (float16_weights(after), after.graph.output[1].type.tensor_type.elem_type) == (
        {"w"},
        FLOAT16,
    )


@pytest.mark.parametrize(
    ("tail", "labels", "ends", "casts"),
    [
        ("y = Relu (h)", "h y", "x y", 0),
        ("y = Celu (h)", "h", "x y", 2),
        ("y = " + loop("x", "new = Neg (old)"), "", "y", 1),
    ],
)
def test_a_float16_end_is_cast_only_beside_a_float32_node(tail, labels, ends, casts):
    after = changed(layer(tail, go=True, twice=2), labels, ends=ends)
    assert sum(node.op_type == "Cast" for node in after.graph.node) == casts


def test_a_function_that_is_called_with_two_types_takes_each():
    tail = "k = local.F (h); d = Cast <to = 10> (v); e = local.F (d); y = Neg (k)"
    after = changed(layer(tail, functions=["F (a) => (c) {c = Neg (a)}"], v=W), "h y")
    assert [node.input[0] for node in after.graph.node if node.op_type == "F"][1] == "d"
