"""Forms, data and declarations on which two opsets differ, though few models show it."""

import numpy as np
import onnx
import pytest

import lnfuse_onnx
from lnfuse_onnx.execute.support import newest_opset
from tests.support import CHAIN, assert_same, feeds, model, ops, run, saved, session, weights

needs_29 = pytest.mark.skipif(onnx.defs.onnx_opset_version() < 29, reason="onnx lacks opset 29")
LOCAL = ', "local": 1'


def moved(before, opset, **options):
    after = lnfuse_onnx.fuse(before, opset=opset, **options).model
    onnx.checker.check_model(after, full_check=True)
    return after


@pytest.mark.parametrize(("own", "asked", "version"), [(17, 17, 8), (13, 13, 7), (13, 19, 9)])
def test_the_ir_version_falls_at_any_opset_and_check_accepts_that(own, asked, version, tmp_path):
    before = model("y = Neg (x)", opset=own)
    before.ir_version = 10
    source, out = saved(before, tmp_path / "in.onnx"), tmp_path / "out.onnx"
    assert f"10 -> {version}" in run(source, out, "--opset", asked).output
    assert onnx.load(out).ir_version == version
    assert run("--check", source, "--opset", asked).exit_code == 0
    assert lnfuse_onnx.fuse(before).model == before


def test_the_ir_version_does_not_rise_for_the_models_own_opset():
    before = model("y = Neg (x)", opset=8)
    before.ir_version = 3
    assert lnfuse_onnx.fuse(before, opset=8).model == before


@needs_29
@pytest.mark.parametrize("shape", [(5,), (5, 5), (2, 5, 5), (0, 5, 5)])
@pytest.mark.parametrize("beta", [0.0, 3.0])
def test_a_gemm_of_any_rank(shape, beta):
    body = f"y = Gemm <transA = 1, transB = 1, alpha = 2.0, beta = {beta}> (x, w, c)"
    w, c, x = weights(7, 5), weights(7), np.float32(weights(*shape))
    ends = f"float{list(shape)} x", f"float{[*shape[:-1], 7]} y"
    after = moved(model(body, *ends, opset=29, w=w, c=c if beta else c * np.nan), 13)
    assert ("Gemm" in ops(after)) == (len(shape) == 2)
    wanted = 2 * (x.swapaxes(-1, -2) if x.ndim > 1 else x) @ w.T + beta * c
    np.testing.assert_allclose(session(after).run(None, {"x": x})[0], wanted, 1e-5)


@needs_29
@pytest.mark.parametrize(("attribute", "epsilon"), [("", 1e-9), (", epsilon = 0.5", 0.5)])
def test_a_mean_variance_normalization_keeps_its_epsilon(attribute, epsilon):
    body = f"y = MeanVarianceNormalization <axes = [1]{attribute}> (x)"
    after = moved(model(body, "float[2,2] x", "float[2,2] y", opset=29), 11)
    [found] = session(after).run(None, {"x": np.float32([[1, 1], [1, 3]])})
    np.testing.assert_allclose(found, np.array([[0, 0], [-1, 1]]) / (1 + epsilon), 1e-6)


EMPTY = [(0, 3, 4, 5), (2, 0, 4, 5), (2, 3, 0, 5), (2, 3, 4, 0)]
ANY_LENGTHS = "float[A,B,C,D] x", "float[E,F,G,H] y"


@pytest.mark.parametrize("shape", EMPTY)
@pytest.mark.parametrize(("own", "equation"), [(12, "abcd,abce->adbe"), (17, "abcd,efcd->abef")])
def test_an_einsum_of_no_elements(own, equation, shape):
    """numpy is the judge, as onnxruntime's own Einsum crashes on some of these."""
    before = model(f'y = Einsum <equation = "{equation}"> (x, x)', *ANY_LENGTHS, opset=own)
    x = np.ones(shape, np.float32)
    [found] = session(moved(before, 11)).run(None, {"x": x})
    np.testing.assert_array_equal(found, np.einsum(equation, x, x), strict=True)


@pytest.mark.parametrize("shape", EMPTY)
@pytest.mark.parametrize("axis", [1, 2])
def test_a_softmax_of_no_elements(axis, shape):
    before = model(f"y = Softmax <axis = {axis}> (x)", *ANY_LENGTHS, opset=11)
    assert_same(before, moved(before, 13), shapes={"x": shape})


@pytest.mark.parametrize("lengths", [(5, 5), (1, 5), (5, 1), (1, 1)])
@pytest.mark.parametrize("declared", ["float[2,N] x, float[M,3] w", "float[2,{}] x, float[{},3] w"])
def test_an_einsum_broadcasts_the_axis_that_it_sums(declared, lengths):
    body = 'y = Einsum <equation = "ij,jk"> (x, w)'
    before = model(body, declared.format(*lengths), "float[2,3] y")
    assert_same(before, moved(before, 11), shapes={"x": [2, lengths[0]], "w": [lengths[1], 3]})


def test_an_einsum_of_equal_lengths_is_one_matmul():
    body = 'y = Einsum <equation = "ij,jk"> (x, w)'
    assert ops(moved(model(body, "float[2,N] x, float[N,3] w", "float[2,3] y"), 11)) == ["MatMul"]


@pytest.mark.parametrize("kind", ["Blackman", "Hamming", "Hann"])
def test_a_window_is_verified_at_a_real_length(kind):
    before = model(f"y = {kind}Window (n)", "int32 n", "float[N] y", opset=17)
    assert_same(before, moved(before, 13, verify="model"), inputs={"n": np.array(10, np.int32)})


@pytest.mark.parametrize("kind", ["Average", "Lp", "Max"])
def test_a_length_that_opset_22_contradicts_is_erased(kind):
    pool = "<kernel_shape = [2], strides = [2], pads = [1, 1], ceil_mode = 1>"
    body = f"p = {kind}Pool {pool} (x)\n y = Relu (p)\n z = NonZero (x)"
    before = model(body, "float[1,2,5] x", "float[1,2,4] y, int64[3,10] z", opset=19)
    after = moved(onnx.shape_inference.infer_shapes(before), 22)
    declared = [[d.dim_value for d in o.type.tensor_type.shape.dim] for o in after.graph.output]
    assert declared == [[1, 2, 0], [3, 10]]
    assert_same(before, after)


@pytest.mark.parametrize(
    ("own", "asked", "node"),
    [
        (15, 11, "y, m, v = BatchNormalization <training_mode = 1, momentum = 0.5>"),
        (9, 15, "y, m, v, a, d = BatchNormalization <momentum = 0.5>"),
    ],
)
def test_a_batch_normalization_goes_on_training(own, asked, node):
    constants = {name: weights(5, seed=seed) for seed, name in enumerate("pqrs")}
    outputs = "float[2,5,8] y, float[5] m, float[5] v"
    before = model(f"{node} (x, p, q, r, s)", outputs=outputs, opset=own, **constants)
    assert_same(before, moved(before, asked), inputs=feeds(before))


def test_a_scan_keeps_the_ranks_that_onnxruntime_needs():
    body = """s = Shape (x)\n z = Reshape <allowzero = 1> (x, s)
        y = Scan <num_scan_inputs = 1, body = step (row) => (out) { out = Neg (row) }> (z)"""
    before = model(body, "float[A,B,C] x", "float[A,B,C] y", opset=14)
    assert_same(before, moved(before, 13))


def test_an_optional_value_keeps_its_kernel():
    if newest_opset() != 28:
        pytest.skip("it needs an onnxruntime that reads opset 28, and lacks this kernel there")
    before = model("o = Optional (x)\n y = OptionalHasElement (o)", outputs="bool y", opset=16)
    with pytest.raises(lnfuse_onnx.LnfuseError, match=r"OptionalHasElement 'y' .* no kernel"):
        moved(before, 28)


def with_function(opset, inside, calls, **constants):
    """F takes `a`, and the optional `p` and `q`. G passes them on."""
    header = f'<domain: "local", opset_import: ["": {opset}{LOCAL}]>'
    functions = f"{header} F (a, p, q) => (z) {{ {inside} }}"
    functions += f"{header} G (a, p, q) => (z) {{ z = local.F (a, p, q) }}"
    rest = {"opset": opset, "imports": LOCAL, "functions": functions}
    return model(calls, outputs="float[A,B,C] y", **rest, **constants)


@pytest.mark.parametrize("function", "FG")
@pytest.mark.parametrize(
    ("own", "asked", "inside", "arguments"),
    [
        (17, 18, "z, rest = Split (a, p)", "x"),
        (11, 13, "e = Constant <value = float[0] {}> ()\n z = Resize (a, e, p, q)", "x, k"),
        (13, 11, "z = Resize (a, p, q)", 'x, "", k'),
        (13, 11, "z = ReduceSum (a, p)", "x"),
        (14, 11, "z = Trilu (a, p)", "x"),
    ],
)
def test_an_input_that_every_call_leaves_out(own, asked, inside, arguments, function):
    before = with_function(own, inside, f"y = local.{function} ({arguments})", k=[1.0, 2.0, 2.0])
    assert_same(before, lnfuse_onnx.fuse(before, opset=asked).model)


def test_an_input_that_only_some_calls_leave_out():
    calls = "h = local.F (x)\n y = local.F (h, k)"
    split = with_function(17, "z, rest = Split <axis = 2> (a, p)", calls, k=[1, 3])
    with pytest.raises(lnfuse_onnx.LnfuseError, match="given 'p' differs between calls"):
        lnfuse_onnx.fuse(split, opset=18)
    clip = with_function(13, "z = Clip (a, p)", calls, k=0.5)
    assert_same(clip, lnfuse_onnx.fuse(clip, opset=11).model)


def test_expand_says_why_it_leaves_a_norm():
    before = with_function(17, "z = LayerNormalization (a, p, q)", "y = local.F (x, g)")
    with pytest.raises(lnfuse_onnx.LnfuseError, match="leaves out 'q'") as caught:
        lnfuse_onnx.fuse(before, opset=13, expand=True)
    assert "Add --expand" not in str(caught.value)


@pytest.mark.parametrize("inputs", ["float[5,8] x", "float[5,8] x, float[1,1,8] g"])
def test_an_axis_that_a_scale_adds_and_a_squeeze_removes(inputs):
    inside = "w = Mul (d, g)\n z = Squeeze (w, first)\n t = Div (z, s)"
    body = CHAIN.replace("n = Div (d, s)", "").replace("t = Mul (n, g)", inside)
    scale = {} if " g" in inputs else {"g": weights(1, 1, 8)}
    before = model(body, inputs, "float[5,8] y", first=[0], **scale)
    after = moved(before, 17)
    assert ops(after)[-1] == "LayerNormalization"
    assert_same(before, after)
