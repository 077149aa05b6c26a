import onnx
import onnx_graphsurgeon as gs
import pytest

import lnfuse_onnx
from tests.files.models import external, heavy
from tests.support import RMS, assert_same, model, ops, saved


def test_the_callers_model_is_untouched_and_never_returned():
    for before in (model(), model("y = Neg (x)")):
        data = before.SerializeToString()
        assert lnfuse_onnx.fuse(before).model is not before
        assert before.SerializeToString() == data


def test_a_graphsurgeon_graph_goes_in_and_comes_out():
    graph = gs.import_onnx(model())
    result = lnfuse_onnx.fuse(graph, verify="model").model
    assert ([node.op for node in result.nodes], result.opset) == (["LayerNormalization"], 17)
    assert (len(graph.nodes), graph.opset) == (9, 13)
    assert_same(model(), gs.export_onnx(result))


def test_a_graph_that_was_built_with_graphsurgeon():
    imported = gs.import_onnx(model())
    graph = gs.Graph(imported.nodes, imported.inputs, imported.outputs, opset=13)
    assert len(lnfuse_onnx.fuse(graph, verify="model").model.nodes) == 1


def test_the_model_of_fuse_file_has_its_weights(tmp_path, out):
    for source in (saved(heavy(), tmp_path / "a.onnx"), external(tmp_path / "b.onnx")):
        for result in (lnfuse_onnx.fuse_file(source), lnfuse_onnx.fuse_file(str(source), str(out))):
            assert ops(result.model) == ["MatMul", "LayerNormalization"]
            assert_same(heavy(), result.model)


def test_unloaded_external_data_stays_so(tmp_path):
    onnx.save(heavy(), tmp_path / "m.onnx", save_as_external_data=True)
    result = lnfuse_onnx.fuse(onnx.load(tmp_path / "m.onnx", load_external_data=False))
    assert ops(result.model) == ["MatMul", "LayerNormalization"]
    checks = result.report["verification"]
    assert checks["sites"]["status"] == "passed" and "fuse_file" in checks["model"]["reason"]


def test_errors_carry_the_exit_status_and_the_report():
    with pytest.raises(lnfuse_onnx.StrictError) as caught:
        lnfuse_onnx.fuse(model(RMS), strict=True)
    assert (caught.value.exit_status, caught.value.report["sites"][0]["code"]) == (
        1,
        "opset-too-low",
    )
    with pytest.raises(lnfuse_onnx.LnfuseError, match="use fuse_file"):
        lnfuse_onnx.fuse("model.onnx")


def test_everything_that_is_listed_exists():
    assert all(callable(getattr(lnfuse_onnx, name)) for name in lnfuse_onnx.__all__)
