"""A malformed model leaves its nodes as they are. A mistake of lnfuse's own is never hidden so."""

import pytest

import lnfuse_onnx
from lnfuse_onnx.passes.fuse.recognise import affine, core, fused, rearranging
from tests.support import CHAIN, CORE, listing, model, ops, run, saved, weights

FUSED = "y = InstanceNormalization (x, g, b)"
TRANSPOSED = CORE + "y = Transpose <perm = [1, 0, 2]> (n)"


@pytest.mark.parametrize("mistake", [AttributeError, TypeError])
@pytest.mark.parametrize(
    ("module", "function", "body"),
    [
        (core, "classify", CHAIN),
        (core, "record", CHAIN),
        (affine, "combine", CHAIN),
        (rearranging, "permutation", TRANSPOSED),
        (fused, "read_operand", FUSED),
    ],
)
def test_a_mistake_is_an_internal_error(tmp_path, monkeypatch, mistake, module, function, body):
    def broken(*arguments):
        raise mistake("a typo")

    monkeypatch.delenv("LNFUSE_DEBUG", raising=False)
    monkeypatch.setattr(module, function, broken)
    source = saved(model(body, "float[2,8,8] x", "float[] y"), tmp_path / "in.onnx")
    result = run(source, tmp_path / "out.onnx", "--enable", "group-norm")
    assert result.exit_code == 2
    assert f"internal error ({mistake.__name__}: a typo)" in result.stderr
    assert list(listing(tmp_path)) == ["in.onnx"]


@pytest.mark.parametrize(
    ("after", "inputs", "left"),
    [
        ("y = Transpose <perm = [0, 0, 1]> (n)", "float[2,5,8] x", "Transpose"),
        ("t = Mul (n, g)\n y = Mul (t, seven)", "float[] x", "Mul"),
        ("t = Mul (n, g)\n y = Add (t, seven)", "float[] x", "Add"),
    ],
)
def test_a_malformed_node_after_a_norm_stays(after, inputs, left):
    before = model(CORE + after, inputs, "float[] y", seven=weights(7))
    found = ops(lnfuse_onnx.fuse(before, verify="none").model)
    assert "LayerNormalization" in found
    assert found[-1] == left


@pytest.mark.parametrize(
    ("node", "inputs"),
    [
        ("n = LayerNormalization <axis = -9> (x, g)", "float[2,5,8] x"),
        ("n = LayerNormalization <axis = -1000000000000> (x, g)", "float[] x"),
        ("n = InstanceNormalization (x, two, two)", "float[2,5,8] x"),
    ],
)
def test_a_malformed_norm_operator_stays(node, inputs):
    before = model(node + "\n s = Sigmoid (n)\n y = Mul (x, s)", inputs, "float[] y", opset=17)
    result = lnfuse_onnx.fuse(before, verify="none", enable=["sigmoid-mul"])
    assert ops(result.model) == ops(before)
