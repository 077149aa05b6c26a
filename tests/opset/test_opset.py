"""Each operator that changes between opsets, before and after, in onnxruntime."""

import numpy as np
import onnx
import pytest

import lnfuse_onnx
from lnfuse_onnx.execute.support import newest_opset
from lnfuse_onnx.files.weights import Weights
from lnfuse_onnx.graph.model import Model
from lnfuse_onnx.passes.opset import raising as raising
from lnfuse_onnx.passes.opset.change import change_opset
from lnfuse_onnx.passes.opset.experimental import EXPERIMENTAL
from lnfuse_onnx.passes.opset.raising_adapters import RAISING_ADAPTERS
from tests.support import (
    CHAIN,
    assert_same,
    attributes,
    feeds,
    fused,
    model,
    ops,
    session,
    skip_on_old_runtime,
    weights,
)

CHANNELS = {"c": weights(4)}
REDUCTIONS = ["L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"]

CASES = [
    (7, 'y = Upsample <scales = [1.0, 1.0, 1.5, 2.5], mode = "nearest"> (x)', {}),
    (7, 'y = Upsample <scales = [1.0, 1.0, 2.0, 1.5], mode = "linear"> (x)', {}),
    (9, 'y = Upsample <mode = "linear"> (x, k)', {"k": [1.0, 1.0, 2.0, 3.0]}),
    (10, "y = Resize (x, k)", {"k": [1.0, 1.0, 0.6, 0.7]}),
    (10, "y = Resize (x, k)", {"k": [1.0, 1.0, 1.7, 2.4]}),
    (10, 'y = Resize <mode = "linear"> (x, k)', {"k": [1.0, 1.0, 0.6, 1.7]}),
    (11, "y = Resize (x, none, none, k)", {"none": np.zeros(0), "k": [2, 4, 7, 3]}),
    (7, "y = BatchNormalization <spatial = 1> (x, c, c, c, c)", CHANNELS),
    (7, "y, mask = Dropout <ratio = 0.3> (x)", {}),
    (10, "y = Dropout (x)", {}),
    (9, "y = Slice <starts = [1, -3], ends = [3, 99], axes = [1, 3]> (x)", {}),
    (9, "y = Slice <starts = [0, 1], ends = [1, 3]> (x)", {}),
    (9, "y, where = TopK <k = 2, axis = 2> (x)", {}),
    (10, "y = Clip <min = -0.5, max = 0.25> (x)", {}),
    (10, "y = Clip <max = 0.25> (x)", {}),
    (10, "h = Cast <to = 10> (x)\n c = Clip <min = 0.0> (h)\n y = Cast <to = 1> (c)", {}),
    (10, "y = Pad <pads = [0, 0, 1, 2, 0, 0, 0, 1], value = 1.5> (x)", {}),
    (10, 'y = Pad <pads = [0, 0, 1, 2, 0, 0, 0, 1], mode = "reflect"> (x)', {}),
    (
        10,
        "h = Cast <to = 11> (x)\n c = Pad <pads = [0,0,0,1,0,0,0,0], value = 2.0> (h)\n y = Cast <to = 1> (c)",
        {},
    ),
    (
        9,
        "y = Scatter <axis = 3> (x, i, u)",
        {"i": np.ones((2, 4, 5, 1), int), "u": weights(2, 4, 5, 1)},
    ),
    *(
        (11, f"y = {op} {axis} (x)", {})
        for op in ("Softmax", "LogSoftmax", "Hardmax")
        for axis in ("", "<axis = 0>", "<axis = 2>", "<axis = 3>", "<axis = -1>")
    ),
    *((11, f"y = Reduce{kind} <axes = [1, -1], keepdims = 0> (x)", {}) for kind in REDUCTIONS),
    (11, "a = Abs (x)\n y = ReduceLogSum <axes = [2]> (a)", {}),
    (11, "y = ReduceSum (x)", {}),
    (11, "u = Unsqueeze <axes = [0, -1]> (x)\n y = Squeeze <axes = [0]> (u)", {}),
    (11, "u = Unsqueeze <axes = [2]> (x)\n y = Squeeze (u)", {}),
    (11, "a, y = Split <axis = 3, split = [2, 4]> (x)", {}),
    (11, "a, y, c = Split <axis = 3> (x)", {}),
    (
        10,
        "y = RoiAlign <output_height = 2, output_width = 2> (x, r, i)",
        {"r": [[0.5, 0.5, 3.0, 4.0]], "i": [1]},
    ),
    (12, "y = LayerNormalization <epsilon = 0.01> (x, k, k)", {"k": weights(6)}),
    (12, "h = Cast <to = 10> (x)\n y = LayerNormalization (h, k, k)", {"k": weights(6)}),
    (17, "u = Unsqueeze (x, last)\n y = DFT (u)", {"last": [-1]}),
    (17, "u = Unsqueeze (x, last)\n y = DFT <axis = 2> (u)", {"last": [-1]}),
    (16, 'y = GridSample <mode = "bicubic"> (x, k)', {"k": weights(2, 3, 3, 2) - 1}),
    (16, 'y = GridSample <mode = "bilinear"> (x, k)', {"k": weights(2, 3, 3, 2) - 1}),
    (18, "y = GroupNormalization <num_groups = 2> (x, k, k)", {"k": weights(2)}),
    (7, "y = AveragePool <kernel_shape = [2, 2], pads = [1, 1, 0, 0]> (x)", {}),
    (7, "f = Flatten (x)\n y = Gemm <transB = 1> (f, f, one)", {"one": [1.0]}),
    (11, "y = MeanVarianceNormalization (x)", {}),
    (9, "y = DepthToSpace <blocksize = 2> (x)", {}),
    (13, "q = QuantizeLinear (x, step)\n y = Cast <to = 1> (q)", {"step": 0.5}),
]


def case(opset, body, constants, inputs="float[2,4,5,6] x"):
    return model(body, inputs, "float[] y", opset=opset, **constants)


@pytest.mark.parametrize("target", [13, 17, 21])
@pytest.mark.parametrize(
    ("opset", "body", "constants"), CASES, ids=[" ".join(c[1].split()) for c in CASES]
)
def test_raising_keeps_the_meaning(opset, body, constants, target):
    before = case(opset, body, constants)
    result = lnfuse_onnx.fuse(before, opset=max(opset + 1, target))
    assert result.model.opset_import[0].version == max(opset + 1, target)
    assert result.report["verification"]["sites"]["status"] == "passed"
    assert_same(before, result.model, 1e-3 if "Cast <to = 10>" in body else 2e-6)


def test_every_adapter_has_a_case():
    tested = {op for _, body, _ in CASES for op in ops(case(11, body, {}))}
    assert {op for op, _ in RAISING_ADAPTERS} - tested == {
        "HammingWindow",
        "Scan",
        *EXPERIMENTAL,
    }  # tested below


def test_no_operator_changes_its_signature_without_an_adapter():
    missing = {
        (schema.name, schema.since_version)
        for schema in onnx.defs.get_all_schemas_with_history()
        if not schema.domain and 7 < schema.since_version <= min(newest_opset(), 28)
        if raising._signature_breaks(schema.name, schema.since_version - 1, schema.since_version)
    }
    assert missing <= set(RAISING_ADAPTERS)


def test_group_norm_keeps_its_float64_arithmetic():
    body = "y = GroupNormalization <num_groups = 2> (x, k, k)"
    before = model(body, "double[2,4,3] x", "double[2,4,3] y", opset=18, dtype=float, k=weights(2))
    after = lnfuse_onnx.fuse(before, opset=21, verify="none").model
    assert_same(before, after, 1e-8, inputs={"x": feeds(before)["x"] + 1000})


@pytest.mark.parametrize("opset", [19, 21, 23])
def test_quantising_int32_stays_valid(opset):
    before = model("y = QuantizeLinear (x, step)", "int32[4] x", "uint8[4] y", step=2.0)
    after = lnfuse_onnx.fuse(before, opset=opset, verify="none").model
    onnx.checker.check_model(after, full_check=True)
    if opset == 23:
        skip_on_old_runtime("has no kernel for it")
    assert session(after).run(None, {"x": np.int32([0, 3, 8, 999])})[0].tolist() == [0, 2, 4, 255]


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 29, reason="this onnx has no opset 29")
def test_a_hamming_window_keeps_its_coefficients():
    made = model("y = HammingWindow (size)", "int64 size", "float[N] y", opset=17)
    index = Model(made, Weights())
    change_opset(index, 29, lambda *_: False)
    index.commit()
    given = attributes(made.graph.node[0])
    assert given == pytest.approx({"alpha": 25 / 46, "beta": 21 / 46})


def test_softmax_of_an_empty_tensor():
    before = case(11, "y = Softmax (x)", {}, "float[2,3,N] x")
    after = lnfuse_onnx.fuse(before, opset=17).model
    assert session(after).run(None, {"x": np.zeros((2, 3, 0), np.float32)})[0].shape == (2, 3, 0)


@pytest.mark.parametrize(
    ("opset", "body", "constants", "target", "why"),
    [
        (7, "y = BatchNormalization <spatial = 0> (x, c, c, c, c)", CHANNELS, 17, "spatial"),
        (9, "a, b2, d, y, e = BatchNormalization (x, c, c, c, c)", CHANNELS, 17, "saved mean"),
        (7, "a, y = Dropout (x)", {}, 17, "mask"),
        (
            11,
            'y = Resize <coordinate_transformation_mode = "tf_half_pixel_for_nn", mode = "linear"> (x, c, c)',
            CHANNELS,
            17,
            "tf_half",
        ),
        (9, "i = Cast <to = 6> (x)\n y = Erf (i)", {}, 17, "type"),
        (9, "y = NoSuchOperator (x)", {}, 17, "does not know"),
        (
            8,
            "y = Scan <num_scan_inputs = 1, body = g (float[5,6] a) => (float[5,6] z) {z = Neg (a)}> (, x)",
            {},
            17,
            "batch axis",
        ),
        (7, "y = Upsample <scales = [2.0, 2.0]> (x)", {}, 17, "2 scales, and needs 4"),
        (7, "y = Upsample <scales = [2.0, 2.0]> (x)", {}, 9, "2 scales, and needs 4"),
        (9, "y = Upsample (x, k)", {"k": [2.0, 2.0]}, 17, "2 scales, and needs 4"),
        (9, "y = Upsample (x, k)", {"k": [1.0, 1.0, 0.5, 0.5]}, 17, "below 1"),
        (10, "y = Resize (x, k)", {"k": [2.0, 2.0]}, 17, "2 scales, and needs 4"),
        (10, "y = Pad <pads = [1, 1]> (x)", {}, 17, "2 pads, and needs 8"),
        (9, "y = Slice <starts = [0, 0], ends = [1]> (x)", {}, 17, "1 ends, and needs 2"),
        (11, "a, y = Split <axis = 3, split = [2, 2, 2]> (x)", {}, 17, "3 lengths"),
        (11, "y = Softmax <axis = 4> (x)", {}, 17, "rank 4"),
        (9, "y, where = TopK (x)", {}, 17, "not those of its operator"),
        (11, "y = Softmax <axis = 1.5> (x)", {}, 17, "not those of its operator"),
        (10, "i = Cast <to = 6> (x)\n y = Clip <max = 1e38> (i)", {}, 17, "malformed"),
        (6, "y = Neg (x)", {}, 17, "from 7"),
    ],
)
def test_a_node_that_cannot_be_raised_is_named(opset, body, constants, target, why):
    with pytest.raises(lnfuse_onnx.LnfuseError, match=f"'[ya]' cannot be raised.*{why}"):
        lnfuse_onnx.fuse(case(opset, body, constants), opset=target)


def test_a_node_that_would_lose_its_kernel_is_named():
    def random(opset):
        return case(opset, "y = RandomUniformLike (x)", {})

    try:
        session(random(23))
    except Exception:
        with pytest.raises(lnfuse_onnx.LnfuseError, match=r"RandomUniformLike 'y'.*no kernel"):
            lnfuse_onnx.fuse(random(17), opset=23)
    else:
        assert lnfuse_onnx.fuse(random(17), opset=23).model.opset_import[0].version == 23


def test_the_newest_opset_works_and_the_next_is_refused():
    assert_same(model(), lnfuse_onnx.fuse(model(), opset=newest_opset()).model)
    with pytest.raises(lnfuse_onnx.LnfuseError, match="newer than the installed"):
        lnfuse_onnx.fuse(model(), opset=newest_opset() + 1)


def test_functions_and_subgraphs_are_raised_with_the_model():
    function = """<domain: "local", opset_import: ["": 11]>
        Total <along> (a) => (z) { s = Softmax (a)\n z = ReduceSum <axes: ints = @along> (s) }"""
    body = (
        CHAIN
        + """one = local.Total <along = [1]> (y)
        other = local.Total <along = [2]> (y)
        z = If <then_branch = a () => (float[2,5,8] p) { p = Softmax (y) },
                else_branch = b () => (float[2,5,8] r) { r = Neg (y) }> (yes)"""
    )
    outputs = "float[2,1,8] one, float[2,5,1] other, float[2,5,8] z"
    before = model(
        body, outputs=outputs, opset=11, imports=', "local": 1', functions=function, yes=True
    )
    after = lnfuse_onnx.fuse(before, verify="model").model
    onnx.checker.check_model(after, full_check=True)
    assert after.functions[0].opset_import[0].version == 17
    assert_same(before, after)


def test_below_ir_4_initializers_are_constants_and_leave_the_inputs():
    before = model(inputs="float[2,5,8] x", opset=8)
    before.ir_version = 3
    for tensor in before.graph.initializer:
        before.graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, 1, tensor.dims))
    after = fused(before, "LayerNormalization").model
    assert ([value.name for value in after.graph.input], after.ir_version) == (["x"], 8)


def test_an_overridable_scale_stays_overridable():
    before = model(inputs="float[2,5,8] x, float[8] g", g=weights(8))
    after = fused(before, "LayerNormalization").model
    assert_same(before, after, inputs=feeds(before) | {"g": np.arange(8, dtype=np.float32)})


def test_an_equal_split_of_a_dynamic_axis_is_checked():
    before = case(13, "a, c, d, y = Split (x)", {}, "float[N,3] x")
    assert lnfuse_onnx.fuse(before, opset=18).report["verification"]["sites"]["status"] == "passed"


def test_a_malformed_node_is_not_adapted():
    with pytest.raises(lnfuse_onnx.LnfuseError, match="not those of its operator"):
        lnfuse_onnx.fuse(case(13, "y = ReduceMean <axes = [1]> (x, x)", {}), opset=18)
