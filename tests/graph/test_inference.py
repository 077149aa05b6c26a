"""What inference claims of a tensor must be what onnxruntime computes."""

import numpy as np
import onnx
import pytest

from lnfuse_onnx.files.weights import Weights
from lnfuse_onnx.graph.facts import Fact
from lnfuse_onnx.graph.model import Model
from lnfuse_onnx.graph.sizes import Size, common_factors, substitute, unknown, unrounded
from lnfuse_onnx.infer.inference import infer
from lnfuse_onnx.infer.splice import splice
from tests.support import model, session, weights

SHAPES = """
    h = Shape (x)
    batch = Gather (h, zero)
    first = Unsqueeze (batch, zeros)
    rest = Slice (h, ones, far)
    back = Slice (h, minus, near, zeros, minus)
    count = ReduceProd <keepdims = 0> (rest)
    half = Div (count, pair)
    length = Unsqueeze (half, zeros)
    target = Concat <axis = 0> (first, minus, length)
    r = Reshape (x, target)
    f = Flatten <axis = 2> (r)
    t = Transpose (r)
    same = Equal (target, minus)
    kept = Where (same, ones, target)
    full = ConstantOfShape <value = float[1] {3.0}> (h)
    total = ReduceSum (full, ones)
    wide = Expand (total, h)
    twice = Concat <axis = 1> (x, wide)
    steps = Range (zero, batch, one)
    product = MatMul (twice, w)
    y = Pad (product, pads)
"""


@pytest.mark.parametrize("lengths", [(1, 1), (3, 5)])
def test_facts_hold_at_run_time(lengths):
    numbers = {"zero": 0, "one": 1, "pair": 2, "zeros": [0], "ones": [1], "minus": [-1]}
    made = model(
        SHAPES,
        "float[B,S,8] x",
        "float[] y",
        far=[99],
        near=[-99],
        w=weights(8, 3),
        pads=[0, 1, 0, 0, 0, 2],
        **numbers,
    )
    index = Model(made, Weights())
    infer(index)
    graph = index.main
    known = {dim.symbol: n for dim, n in zip(graph.fact("x").shape, lengths, strict=False)}
    names = list(graph.producers)
    del made.graph.output[:]
    made.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    values = session(made).run(None, {"x": np.ones((*lengths, 8), np.float32)})
    open_ = set()
    for name, value in zip(names, values, strict=True):
        fact = graph.fact(name)
        assert onnx.helper.tensor_dtype_to_np_dtype(fact.dtype) == value.dtype
        claims = [*zip(fact.shape, value.shape, strict=True)]
        claims += zip(fact.value.flat, value.flat, strict=True) if fact.value is not None else []
        claims += [(fact.fill, value.flat[0])] if fact.fill is not None else []
        for claim, actual in claims:
            claim = substitute(claim, known)
            if claim is None or isinstance(claim, Size):
                open_.add(name)
            else:
                assert claim == actual, name
    assert open_ <= {"y"}


@pytest.mark.parametrize("kind", ["float", "float16"])
@pytest.mark.parametrize(
    "body, statistics",
    [
        ("y, mean, inverse = LayerNormalization (x, g, b)", (2, 5, 1)),
        ("y, mean, inverse = LayerNormalization <axis = 1> (x, wide)", (2, 1, 1)),
        ("y, inverse = SimplifiedLayerNormalization <axis = -2> (x, wide)", (2, 1, 1)),
        ("y, mean, inverse, sum = com.microsoft.SkipLayerNormalization (x, x, g)", (2, 5, 1)),
        (
            "y, mean, inverse, sum = com.microsoft.SkipSimplifiedLayerNormalization (x, x, g)",
            (2, 5, 1),
        ),
    ],
)
def test_every_output_of_a_norm_has_its_type_and_shape(body, statistics, kind):
    dtype = np.dtype("float32" if kind == "float" else kind)
    made = model(
        body,
        f"{kind}[2,5,8] x",
        f"{kind}[] y",
        opset=17,
        dtype=dtype,
        imports=', "com.microsoft": 1',
        wide=weights(5, 8),
    )
    index = Model(made, Weights())
    infer(index)
    for name in made.graph.node[0].output:
        fact = index.main.fact(name)
        found = onnx.helper.tensor_dtype_to_np_dtype(fact.dtype), fact.shape
        assert found == ((dtype, (2, 5, 8)) if name in ("y", "sum") else (np.float32, statistics))


def test_the_statistics_of_a_norm_have_its_stash_type():
    body = "y, mean = LayerNormalization <stash_type = 16> (x, g)"
    index = Model(model(body, "float[] x", "float[] y", opset=17), Weights())
    infer(index)
    assert index.main.fact("mean") == Fact(onnx.TensorProto.BFLOAT16)


def test_a_spliced_skip_norm_has_a_fact_for_its_sum_and_none_for_outputs_left_out():
    index = Model(model("y = Mul (x, g)"), Weights())
    infer(index)
    graph, outputs = index.main, ["y", "", "", "sum"]
    node = onnx.helper.make_node(
        "SkipLayerNormalization", ["x", "x", "g"], outputs, domain="com.microsoft"
    )
    splice(graph, list(graph.nodes), [node], [], 13)
    assert graph.fact("sum") == graph.fact("x")
    assert graph.fact("") == Fact()


def test_two_shapes_split_into_common_factors():
    n, h = unknown(), unknown()
    assert common_factors((n, 6, h), (n, 2, 3 * h)) == [
        (-3, -3, n),
        (-2, -2, 2),
        (-2, -1, 3),
        (-1, -1, h),
    ]
    assert common_factors((6, 4), (4, 6)) is None


def test_only_a_true_rounding_is_undone():
    third = float(np.float16(1 / 768))
    assert unrounded(third, onnx.TensorProto.FLOAT16, (2, 768)) == 1 / 768
    assert unrounded(third, onnx.TensorProto.FLOAT, (2, 768)) == third


def test_a_repeated_constant_is_kept_and_not_trusted():
    body = (
        "k = Constant <value_float = 1.0> ()\n k = Constant <value_float = 2.0> ()\n y = Mul (x, k)"
    )
    index = Model(model(body), Weights())
    infer(index)
    assert index.main.fact("k").value is None
