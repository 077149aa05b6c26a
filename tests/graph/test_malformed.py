"""A malformed node costs only its own facts. A mistake of lnfuse's own stops the run."""

import numpy as np
import onnx
import pytest

import lnfuse_onnx
from lnfuse_onnx.files.weights import Weights
from lnfuse_onnx.graph import elements, folding
from lnfuse_onnx.graph.model import Model
from lnfuse_onnx.infer import shapes
from lnfuse_onnx.infer.inference import infer
from lnfuse_onnx.passes.opset.raising_adapters import RAISING_ADAPTERS
from tests.support import CHAIN, listing, model, ops, run, saved

MICROSOFT = ', "com.microsoft": 1'


def indexed(made):
    index = Model(made, Weights())
    infer(index)
    return index


@pytest.mark.parametrize(
    "line",
    [
        "z = Add (x)",
        "z = Add (x, x, x)",
        'z = Add ("", x)',
        'z = Sum (x, "", x)',
        "z, more = Neg (x)",
        "z = Cast (x)",
        "z = Concat <axis = 1.5> (x, x)",
        "z = ReduceMean <axes = 1> (x)",
        'z = Transpose <perm = "none"> (x)',
        "z = Constant <value = 1> ()",
        "z = LayerNormalization (x)",
        "z = SimplifiedLayerNormalization <epsilon = 1> (x, g)",
        "z = com.microsoft.MatMulIntegerToFloat (x, x)",
        "z = If <then_branch = a () => (float[] p) { p = Neg (x) }> (x)",
    ],
)
def test_a_node_that_does_not_fit_its_operator_is_opaque_and_kept(line):
    made = model(CHAIN + line, outputs="float[2,5,8] y, float[] z", opset=17, imports=MICROSOFT)
    after = lnfuse_onnx.fuse(made, verify="none").model
    assert ops(after)[0] == "LayerNormalization"
    assert list(after.graph.node[1:]) == [made.graph.node[-1]]
    graph = indexed(made).main
    assert graph.producers["z"].malformed
    assert graph.fact("z").shape is None


@pytest.mark.parametrize(
    ("opset", "line"),
    [
        (11, "z = LayerNormalization <epsilon = 0.1> (x, g)"),
        (13, 'z = Clip (x, "", two)'),
        (13, "z = Neg <unheard_of = 1> (x)"),
    ],
)
def test_what_runtimes_tolerate_is_not_malformed(opset, line):
    graph = indexed(model(line, outputs="float[] z", opset=opset)).main
    assert graph.fact("z").shape == (2, 5, 8)


@pytest.mark.parametrize(
    ("given", "shape"), [("<at = 2>", (2, 5, 16)), ("<at = [2]>", None), ("", None)]
)
def test_an_attribute_from_a_caller_is_checked_too(given, shape):
    function = """<domain: "local", opset_import: ["": 13]>
        Twice <at> (a) => (z) { z = Concat <axis: int = @at> (a, a) }"""
    body = f"z = local.Twice {given} (x)"
    made = model(body, outputs="float[] z", imports=', "local": 1', functions=function)
    assert indexed(made).main.fact("z").shape == shape


SCAN = "body = f (float[] a) => (float[] p) { p = Neg (a) }"


@pytest.mark.parametrize(
    ("line", "k"),
    [
        ("z = ReduceMean <axes = [3]> (x)", 0),
        ("z = Transpose <perm = [0, 0, 1]> (x)", 0),
        ("z = Transpose <perm = [0, 1]> (x)", 0),
        ("z = Squeeze (x, k)", [-4]),
        ("z = Unsqueeze (x, k)", [np.nan]),
        ("z = Reshape (x, k)", [1, 1, 1, 0]),
        ("z = Reshape (x, k)", [2.5, 32.0]),
        ("z = ConstantOfShape (k)", [-3]),
        ("z = ConstantOfShape <value = float[2] {1.0, 2.0}> (k)", [3]),
        ("z = Tile (x, k)", [2, 2]),
        ("z = Concat <axis = 0> (x, k)", [1.0]),
        ("z = Range (k, k, k)", 0),
        ('z = Resize (x, "", k)', [1.0, 1.0, np.inf]),
        ('z = Einsum <equation = "abc->d"> (x)', 0),
        ('z = Einsum <equation = "abc,c"> (x)', 0),
        ("z = Constant <value_int = 1, value_float = 1.0> ()", 0),
        (f"z = Scan <num_scan_inputs = 99, {SCAN}> (x)", 0),
        (f"z = Scan <num_scan_inputs = 1, scan_input_axes = [5], {SCAN}> (x)", 0),
        ("z = Loop <body = f () => (float[] p) { p = Neg (x) }> (k, k)", 1),
    ],
)
def test_senseless_values_leave_the_shape_unknown(line, k):
    assert indexed(model(line, outputs="float[] z", k=k)).main.fact("z").shape is None


@pytest.mark.parametrize(
    ("line", "k"),
    [
        ("z = Div (k, k)", [0]),
        ("z = Gather (k, k)", [7]),
        ("z = Neg (k)", [True]),
        ("z = Slice (k, k, k, k, k)", [0]),
        ("z = Add (k, g)", [1.0, 2.0]),
        ("z = ReduceProd (k)", [2**62, 2**62]),
        ("h = Shape (x)\n f = Cast <to = 1> (h)\n z = Mul (f, k)", np.inf),
    ],
)
def test_what_cannot_be_folded_keeps_its_shape(line, k):
    graph = indexed(model(line, "float[N,8] x", "float[] z", k=k)).main
    assert graph.fact("z").rank == 1
    assert graph.fact("z").value is None
    assert folding.constant(graph, "z") is None


@pytest.mark.parametrize("mistake", [AttributeError, TypeError, IndexError, ValueError])
@pytest.mark.parametrize(
    ("table", "key"),
    [
        (shapes.SHAPE_FUNCTIONS, "Sub"),
        (folding._FOLDERS, "Gather"),
        (vars(elements), "elementwise"),
        (RAISING_ADAPTERS, ("Softmax", 13)),
    ],
    ids=["shape", "folding", "arithmetic", "adapter"],
)
def test_our_own_mistake_is_an_internal_error(table, key, mistake, tmp_path, monkeypatch):
    def broken(*_):
        raise mistake("a typo")

    body = CHAIN + "z = Softmax (y)\n first = Gather (g, zero)\n minus = Neg (first)"
    made = model(body, outputs="float[2,5,8] z, float minus", opset=11, zero=0)
    onnx.checker.check_model(made, full_check=True)
    source = saved(made, tmp_path / "in.onnx")
    before = listing(tmp_path)
    monkeypatch.delenv("LNFUSE_DEBUG", raising=False)
    monkeypatch.setitem(table, key, broken)
    result = run(source, tmp_path / "out.onnx", "--verify", "none")
    assert result.exit_code == 2
    assert f"internal error ({mistake.__name__}: a typo)" in result.stderr
    assert listing(tmp_path) == before
