"""Spellings and surroundings that the random generator does not make."""

import numpy as np
import pytest

import lnfuse_onnx
from tests.support import CHAIN, CORE, assert_same, attributes, fused, model, ops, refusal, weights

IMAGE = ("float[N,6,4,5] x", "float[N,6,4,5] y")
LAST = "ReduceMean <axes = [-1]>"


def over(axes, body=CHAIN):
    return body.replace("[-1]", str(axes))


def test_the_chain_becomes_one_node_that_reads_the_same_weights():
    after = fused(model(), "LayerNormalization").model
    [node] = after.graph.node
    assert (list(node.input), list(node.output)) == (["x", "g", "b"], ["y"])
    assert attributes(node) == {"axis": -1, "epsilon": pytest.approx(1e-5)}
    assert [tensor.name for tensor in after.graph.initializer] == ["g", "b"]
    assert after.opset_import[0].version == 17


@pytest.mark.parametrize(
    ("old", "new", "constants"),
    [
        ("s = Sqrt (e)", "l = Log (e)\n h = Mul (l, half)\n s = Exp (h)", {"half": 0.5}),
        ("e = Add (v, eps)", "r = Relu (v)\n e = Sum (r, eps, eps)", {}),
        ("e = Add (v, eps)", "r = Clip (v, zero)\n e = Add (r, eps)", {"zero": 0.0}),
        ("e = Add (v, eps)", "r = Sqrt (v)\n w = Mul (r, r)\n e = Add (w, eps)", {}),
        ("e = Add (v, eps)", "e = Add (v, row)", {"row": np.full(8, 1e-5)}),
        ("d = Sub (x, m)", "k = Tile (m, times)\n d = Sub (x, k)", {"times": [1, 1, 8]}),
        (f"m = {LAST}", "m = AveragePool <kernel_shape = [8]>", {}),
        ("t = Mul (n, g)", "k = Add (g, two)\n h = Div (n, k)\n t = Neg (h)", {}),
        ("t = Mul (n, g)", "h = Shape (x)\n k = Expand (g, h)\n t = Mul (n, k)", {}),
        ("y = Add (t, b)", "y = Sub (b, t)", {}),
        (
            f"v = {LAST} (q)",
            'k = Einsum <equation = "...c,...c->..."> (d, d)\n u = Unsqueeze (k, last)\n v = Div (u, eight)',
            {"last": [-1], "eight": 8.0},
        ),
        ("n = Div (d, s)", "k = Mul (d, zeros)\n n = Div (k, s)", {"zeros": np.zeros(8)}),
        (f"v = {LAST} (q)", "v = MatMul (q, column)", {"column": np.full((8, 1), 1 / 8)}),
        (
            "e = Add (v, eps)",
            "k = DequantizeLinear (steps, eps)\n e = Add (v, k)",
            {"steps": np.uint8(3)},
        ),
    ],
)
def test_rare_forms(old, new, constants):
    body = CHAIN.replace(old, new)
    body = body if "(q" in body else body.replace("q = Pow (d, two)", "")
    fused(model(body, "float[B,S,8] x", "float[B,S,8] y", **constants), "LayerNormalization")


def test_a_guard_against_an_empty_axis_is_seen_through():
    guard = """h = Shape (x)
        k = Gather (h, last)
        c = Cast <to = 1> (k)
        some = Greater (c, zero)
        w = Where (some, v, nan)
        e = Add (w, eps)"""
    body = CHAIN.replace("e = Add (v, eps)", guard)
    before = model(body, "float[2,5,C] x", "float[2,5,C] y", last=2, zero=0.0, nan=np.nan)
    fused(before, "LayerNormalization")


def test_keras_batch_normalization_form():
    body = """
        r = Reshape (x, rows)
        m = ReduceMean <axes = [0, 2, 3]> (r)
        d = Sub (r, m)
        q = ReduceSumSquare <axes = [0, 2, 3], keepdims = 0> (d)
        v = Div (q, eight)
        mean = Squeeze (m, others)
        n = BatchNormalization <epsilon = 0.001> (r, ones, zeros, mean, v)
        back = Reshape (n, whole)
        t = Mul (back, g)
        y = Add (t, b)"""
    shapes = {"rows": [1, -1, 8, 1], "others": [0, 2, 3], "whole": [2, 5, 8]}
    before = model(body, eight=8.0, ones=np.ones(10), zeros=np.zeros(10), **shapes)
    fused(before, "LayerNormalization")


def test_statistics_of_a_flattened_view():
    body = f"""
        f = Reshape (x, flat)
        m = {LAST} (f)
        d = Sub (f, m)
        q = Mul (d, d)
        v = {LAST} (q)
        e = Add (v, eps)
        s = Sqrt (e)
        mean = Reshape (m, stat)
        std = Reshape (s, stat)
        c = Sub (x, mean)
        n = Div (c, std)
        y = Mul (n, g)"""
    before = model(body, *IMAGE, flat=[0, 0, -1], stat=[-1, 6, 1, 1], g=weights(6, 1, 1))
    fused(before, "InstanceNormalization")


def test_a_reshape_pair_is_absorbed():
    body = "x = Reshape (u, flat)\n" + CORE + "h = Shape (u)\n r = Reshape (n, h)\n y = Mul (r, g)"
    fused(model(body, "float[B,S,8] u", "float[B,S,8] y", flat=[-1, 8]), "LayerNormalization")


def test_transposes_that_cancel_are_removed_and_others_are_kept():
    around = "x = Transpose <perm = [0, 2, 1]> (u)\n {} z = Transpose <perm = [0, 2, 1]> (y)"
    cancelling = model(
        around.format(over([1])),
        "float[2,5,8] u",
        "float[2,5,8] z",
        g=weights(8, 1),
        b=weights(8, 1),
    )
    fused(cancelling, "LayerNormalization")
    needed = model(around.format(CHAIN), "float[2,8,5] u", "float[2,8,5] z")
    fused(needed, "Transpose LayerNormalization Transpose")


@pytest.mark.parametrize(
    ("scale", "expected"),
    [
        (np.float16(weights(8)).astype(float), "LayerNormalization"),
        (weights(8), "Cast LayerNormalization Cast"),
    ],
)
def test_casts_go_only_if_float16_holds_the_affine(scale, expected):
    body = "x = Cast <to = 1> (u)\n" + CORE + "t = Mul (n, g)\n y = Cast <to = 10> (t)"
    fused(model(body, "float16[2,5,8] u", "float16[2,5,8] y", g=scale), expected, 2e-3)


def test_a_statistic_with_another_reader_stays():
    before = model(outputs="float[2,5,8] y, float[2,5,1] m")
    fused(before, "ReduceMean LayerNormalization")


def test_several_affines_share_one_norm():
    before = model(CHAIN + "z = Mul (n, b)", outputs="float[2,5,8] y, float[2,5,8] z")
    fused(before, "LayerNormalization Mul Add Mul")


@pytest.mark.parametrize("shape", ["2,5,8", "1,1,8"])
def test_a_residual_is_no_bias(shape):
    body = "r = Tanh (x)\n" + CHAIN.replace("(t, b)", "(t, r)")
    fused(model(body, f"float[{shape}] x", f"float[{shape}] y"), "Tanh LayerNormalization Add")


def test_a_scale_that_widens_the_result_stays_outside():
    before = model(inputs="float[1,5,8] x", outputs="float[3,5,8] y", g=weights(3, 1, 8))
    fused(before, "LayerNormalization Mul Add")


@pytest.mark.parametrize("shape", [(), (1,), (1, 1, 8), (5, 1)])
def test_the_affine_has_exactly_the_normalised_shape(shape):
    after = fused(
        model(over([1, 2]), g=weights(*shape), b=weights(*shape)), "LayerNormalization"
    ).model
    assert [list(tensor.dims) for tensor in after.graph.initializer] == [[5, 8], [5, 8]]


def test_a_small_constant_is_not_made_large():
    before = model(CORE, "float[2,100000] x", "float[2,100000] n")
    after = fused(before, "Reshape InstanceNormalization Reshape").model
    assert after.ByteSize() < 1000


def test_a_run_time_scale_of_unknown_length_may_be_one():
    before = model(inputs="float[2,5,8] x, float[K] g")
    after = lnfuse_onnx.fuse(before).model
    assert ops(after) == ["Expand", "LayerNormalization"]
    assert_same(before, after, length=1)
    assert_same(before, after, length=8)


def test_an_unknown_length_is_taken_from_the_scale():
    body = CHAIN.replace(f"m = {LAST} (x)", "k = ReduceSum (x, last)\n m = Mul (k, share)")
    fused(
        model(body, "float[2,5,C] x", "float[2,5,C] y", last=[-1], share=1 / 8),
        "LayerNormalization",
    )


def test_an_unbiased_variance_needs_a_known_length():
    unbiased = """h = Shape (x)
        k = Gather (h, last)
        c = Cast <to = 1> (k)
        less = Sub (c, one)
        total = Mul (v, c)
        w = Div (total, less)
        e = Add (w, eps)"""
    body, numbers = CHAIN.replace("e = Add (v, eps)", unbiased), {"last": 2, "one": 1.0}
    fused(model(body, "float[2,5,C] x", "float[2,5,C] y", **numbers), "LayerNormalization")
    bare = model(body, "float[2,5,C] x", "float[2,5,C] y", g=2.0, b=1.0, **numbers)
    assert refusal(bare)["code"] == "count-not-proven"


def test_an_adaptive_instance_norm_for_a_batch_of_one():
    inputs = "float[1,6,T] x, float[1,6,1] g, float[1,6,1] b"
    fused(model(over([2]), inputs, "float[1,6,T] y"), "Reshape Reshape InstanceNormalization")


def test_float64_has_no_instance_norm_kernel():
    ends = (end.replace("float", "double") for end in IMAGE)
    before = model(over([2, 3]), *ends, dtype=np.float64, g=weights(6, 1, 1), b=weights(6, 1, 1))
    fused(before, "LayerNormalization Mul Add", 1e-7)


def test_a_function_is_fused_with_what_holds_at_every_call():
    function = f"""<domain: "local", opset_import: ["": 13]>
        Norm <epsilon> (x, g, b) => (y) {{
            two = Constant <value_float = 2.0> ()
            eps = Constant <value_float: float = @epsilon> ()
            {CHAIN} }}"""

    def twice(epsilon):
        body = f"""y = local.Norm <epsilon = 0.001> (x, g, b)
            z = local.Norm <epsilon = {epsilon}> (u, wide, wide)"""
        ends = ("float[2,8] x, float[3,4,40] u", "float[2,8] y, float[3,4,40] z")
        return model(body, *ends, imports=', "local": 1', functions=function, wide=weights(40))

    [site] = fused(twice(0.001), "Norm Norm Shape Expand Expand LayerNormalization").report["sites"]
    assert site["calls"] == 2
    [site] = lnfuse_onnx.fuse(twice(0.1)).report["sites"]
    assert site["code"] == "epsilon-not-constant"


def test_a_scan_body():
    body = f"""last, rows = Scan <num_scan_inputs = 1, body = step (float[8] state, float[8] row)
        => (float[8] y, float[8] copy) {{ x = Add (state, row)\n {over([0])} copy = Identity (y) }}> (h, u)"""
    before = model(body, "float[8] h, float[5,8] u", "float[8] last, float[5,8] rows")
    fused(before, "Scan Add LayerNormalization Identity")


def test_a_length_that_grows_in_a_loop_is_not_taken_for_fixed():
    norm = CORE.replace(f"m = {LAST} (x)", "k = ReduceSum (x, axis)\n m = Mul (k, share)")
    body = f"""y = Loop <body = step (int64 i, bool go, float[2,8] x) => (bool on, float[2,W] next) {{
        on = Identity (go)\n {norm} next = Concat <axis = 1> (n, u) }}> (trips, , u)"""
    before = model(body, "float[2,8] u", "float[2,V] y", trips=3, axis=[1], share=1 / 8)
    [site] = lnfuse_onnx.fuse(before).report["sites"]
    assert site["code"] == "count-not-proven"


def test_stale_value_info_is_not_believed():
    body = "x = Relu (u)\n" + CORE
    before = model(body, "float[N,S,T] u", "float[N,S,T] n")
    before.graph.value_info.extend(model().graph.input)  # says that x is [2,5,8]
    result = lnfuse_onnx.fuse(before)
    assert_same(before, result.model, length=6)
    assert result.report["warnings"] == []  # nor does onnxruntime's optimiser get to believe it
    assert [d.dim_value for d in result.model.graph.value_info[0].type.tensor_type.shape.dim] == [
        0,
        0,
        0,
    ]


def test_a_custom_operator_hides_the_type_and_the_rank():
    before = model("x = unknown.Thing (u)\n" + CHAIN, "float[2,5,8] u", imports=', "unknown": 1')
    result = lnfuse_onnx.fuse(before)
    assert ops(result.model) == ["Thing", "LayerNormalization"]
    checks = result.report["verification"]
    assert (checks["sites"]["status"], checks["model"]["status"]) == ("passed", "skipped")


def test_a_stored_length_after_a_dynamic_one_is_not_believed():
    before = model(
        "x = MaxPool <kernel_shape = [3]> (u)\n" + CORE, "float[B,4,T] u", "float[B,4,U] n"
    )
    before.graph.value_info.extend(model(inputs="float[B,4,14] x").graph.input)
    assert_same(before, lnfuse_onnx.fuse(before).model, length=30)


def test_a_name_that_a_loop_shadows_is_not_confused():
    body = f"""g = Reshape (w, row)
        y = Loop <body = step (int64 i, bool go, float[2,5,8] w) => (bool on, float[2,5,8] next) {{
            on = Identity (go)\n x = Neg (w)\n {CORE} next = Mul (n, g) }}> (trips, , u)"""
    before = model(body, "float[2,5,8] u, float[2,4] w", row=[8], trips=2)
    assert_same(before, lnfuse_onnx.fuse(before, verify="model").model)


def test_lengths_of_tensors_with_one_name_in_two_scopes_differ():
    function = """<domain: "local", opset_import: ["": 13]> Norm (x, count, last, eps) => (y) {
        q = Mul (x, x)\n k = ReduceSum (q, last)\n v = Div (k, count)\n e = Add (v, eps)\n s = Sqrt (e)\n y = Div (x, s) }"""
    body = "h = Shape (x)\n k = Gather (h, last)\n c = Cast <to = 1> (k)\n y = local.Norm (u, c, last, eps)"
    before = model(
        body,
        "float[] x, float[] u",
        "float[] y",
        imports=', "local": 1',
        functions=function,
        last=[-1],
    )
    assert refusal(before, opset=23)["code"] == "count-not-proven"


@pytest.mark.parametrize(
    "affine",
    [
        "t = Mul (n, g)  u = Add (n, t)  y = Add (u, b)",
        "t = Mul (n, g)  u = Add (t, b)  y = Add (u, n)",
        "t = Mul (n, g)  u = Sub (b, n)  y = Sub (u, t)",
        "t = Mul (n, g)  u = Div (n, two)  w = Add (t, u)  y = Sum (w, n)",
        "t = Mul (n, g)  u = Add (t, b)  y = Add (u, u)",
    ],
)
def test_an_affine_may_read_the_normalised_value_twice(affine):
    fused(model(CORE + affine), "LayerNormalization")


@pytest.mark.parametrize(
    "affine, more, left",
    [
        ("t = Mul (n, g)  y = Mul (n, t)", "", "Mul Mul"),
        ("t = Relu (n)  y = Add (n, t)", "", "Relu Add"),
        ("t = Mul (n, g)  y = Add (n, t)", ", float[2,5,8] t", "Mul Add"),
        ("t = Mul (n, g)  y = Add (n, t)", ", float[2,5,8] n", "Mul Add"),
        ("k = Constant <value_float = 1.01> ()  t = Mul (n, k)  y = Sub (n, t)", "", "Mul Sub"),
    ],
)
def test_two_reads_stay_if_they_are_no_affine_are_needed_or_cancel(affine, more, left):
    after = lnfuse_onnx.fuse(model(CORE + affine, outputs="float[2,5,8] y" + more)).model
    assert [op for op in ops(after) if op != "Constant"] == ["LayerNormalization", *left.split()]
