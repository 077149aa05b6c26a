"""Each shape rule, each length taken from onnx and each folded value, against onnxruntime."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from lnfuse_onnx.files.weights import Weights
from lnfuse_onnx.graph import folding
from lnfuse_onnx.graph.model import Model
from lnfuse_onnx.graph.sizes import Size, substitute
from lnfuse_onnx.infer import onnx_shapes, shapes
from lnfuse_onnx.infer.inference import infer
from tests.graph.operators import MAKERS, NARROW, Draw
from tests.support import session, skip_on_old_runtime

REFUSED = (
    *(errors.Fail, errors.InvalidArgument, errors.InvalidGraph),
    *(errors.NotImplemented, errors.RuntimeException),
)
APPROXIMATE = {"Exp", "Pow", "Reciprocal", "ReduceProd", "ReduceSum", "Sqrt"}
"""Their last bits depend on the runtime's library, or on the order in which it adds."""
INTRICATE = {"Cast", "Conv", "Einsum", "Reshape", "Resize", "Slice", *onnx_shapes.SPATIAL}


BEYOND_OLD_RUNTIME = dict.fromkeys(("DeformConv", "Swish"), "lacks")
BEYOND_OLD_RUNTIME |= dict.fromkeys(("Div", "MaxUnpool", "Mod"), "crashes on some cases of")


def build(op, case, draw):
    """A model of one node. Each input is a constant, or is fed with some lengths left open."""
    graph, feeds, names = onnx.GraphProto(name="test"), {}, []
    stored = draw.pick(0.0, 0.5, 1.0)
    for index, given in enumerate(case.inputs):
        names.append("" if given is None else f"in{index}")
        if given is None:
            continue
        array = np.asarray(given)
        tensor = numpy_helper.from_array(array, names[-1])
        if draw.random() < stored + 0.3 * index:
            graph.initializer.append(tensor)
            continue
        dims = [draw.pick(n, n, n, f"length{n}", None) for n in array.shape]
        declared = dims if draw.random() < 0.9 else None
        graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, declared))
        feeds[tensor.name] = array
    domain, _, name = op.rpartition("::")
    outputs = [f"out{index}" for index in range(case.outputs)]
    graph.node.append(helper.make_node(name, names, outputs, domain=domain, **case.attributes))
    if case.attributes.get("to") in (*NARROW, onnx.TensorProto.BFLOAT16):  # numpy has none of these
        graph.node.append(helper.make_node("Cast", outputs, ["wide"], to=onnx.TensorProto.FLOAT))
        outputs = ["wide"]
    graph.output.extend(onnx.ValueInfoProto(name=output) for output in outputs)
    imports = [helper.make_opsetid("", case.opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=imports, ir_version=10), feeds


def lengths_of(graph, feeds):
    known = {}
    for name, array in feeds.items():
        for dim, length in zip(graph.fact(name).shape or (), array.shape, strict=False):
            if isinstance(dim, Size):
                known[dim.symbol] = length
    return known


def check_shape(fact, actual, known):
    if fact.dtype:
        assert helper.tensor_dtype_to_np_dtype(fact.dtype) == actual.dtype
    if fact.shape is None:
        return
    assert fact.rank == actual.ndim
    for dim, length in zip(fact.shape, actual.shape, strict=True):
        claim = substitute(dim, known)
        if isinstance(claim, Size) and claim.symbol:
            known[claim.symbol] = length  # a new length, which must be the same wherever it recurs
        elif not isinstance(claim, Size):
            assert claim == length


def check_elements(op, claims, actual, known):
    for claim, element in zip(np.broadcast_to(claims, actual.shape).flat, actual.flat, strict=True):
        claim = substitute(claim, known)
        if claim is None or isinstance(claim, Size):
            continue
        if op in APPROXIMATE and actual.dtype.kind == "f":
            np.testing.assert_allclose(float(claim), element, rtol=8 * np.finfo(actual.dtype).eps)
        else:
            np.testing.assert_array_equal(claim, element)


def check(op, seed):
    """Whether there was a shape to compare, and whether there was a value."""
    draw = Draw(f"{op} {seed}")
    made, feeds = build(op, MAKERS[op](draw), draw)
    try:
        values = session(made).run(None, feeds)
    except REFUSED:
        return False, False
    index = Model(made, Weights())
    infer(index)
    graph, shaped, valued = index.main, False, False
    known = lengths_of(graph, feeds)
    for name, actual in zip(graph.outputs, values, strict=True):
        fact = graph.fact(name)
        check_shape(fact, actual, known)
        shaped |= fact.shape is not None
        for claims in (fact.value, fact.fill, folding.constant(graph, name)):
            if claims is not None:
                check_elements(op, claims, actual, known)
                valued = True
    return shaped, valued


def test_every_operator_that_gives_a_length_or_a_value_is_covered():
    believed = {
        *shapes.SHAPE_FUNCTIONS,
        *onnx_shapes.EXACT,
        *onnx_shapes.SPATIAL,
        *folding.FOLDED,
        "Shape",
    }
    believed.remove("Erfc")  # no runtime has it; it is elementwise by definition
    assert believed | onnx_shapes.RANKED | onnx_shapes.SAME_RANK == set(MAKERS)


@pytest.mark.parametrize("op", sorted(MAKERS))
def test_what_is_inferred_is_what_onnxruntime_computes(op, seeds):
    if op in BEYOND_OLD_RUNTIME:
        skip_on_old_runtime(f"{BEYOND_OLD_RUNTIME[op]} {op}")
    default = 120 if op in INTRICATE else 8 if op in onnx_shapes.ELEMENTWISE else 24
    outcomes = []
    for seed in (seed for share in range(4) for seed in seeds(default, share)):
        try:
            outcomes.append(check(op, seed))
        except AssertionError as error:
            raise AssertionError(f"{op}, seed {seed}: {error}") from error
    assert any(shaped for shaped, _ in outcomes)
    assert any(valued for _, valued in outcomes) or op not in folding.FOLDED
