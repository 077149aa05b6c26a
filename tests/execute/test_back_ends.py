"""The back ends that compile. A test that runs in one is skipped unless that is installed."""

import numpy as np
import onnx
import pytest

import lnfuse_onnx
from lnfuse_onnx import VerificationError
from lnfuse_onnx.base.providers import PROVIDERS
from lnfuse_onnx.execute import placement, worker
from lnfuse_onnx.execute.protocol import SessionSettings
from lnfuse_onnx.execute.session import Session
from tests.support import CHAIN, feeds, model, run, weights

MODULES = {
    "pnnx": "ncnn",
    "qnn": "onnxruntime_qnn",
    "openvino": "openvino",
    "opencv": "cv2",
    "tvm": "tvm",
}
SEVERAL_AXES = model(
    CHAIN.replace("[-1]", "[1, 2]").replace("Pow (d, two)", "Mul (d, d)"),
    "float[1,5,8] x",
    "float[1,5,8] y",
    g=weights(5, 8),
    b=weights(5, 8, seed=1),
)


@pytest.mark.parametrize("name", MODULES)
def test_a_missing_one_is_exit_2_and_its_import_had_telemetry_off(
    name, source, out, tmp_path, monkeypatch
):
    (tmp_path / f"{MODULES[name]}.py").write_text(
        "from os import environ as e\n"
        "raise ImportError('off: ' + e['OPENVINO_TELEMETRY_OPTOUT'] + e['ORT_DISABLE_TELEMETRY'])"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("OPENVINO_TELEMETRY_OPTOUT", "0")
    worker.stop()
    result = run(source, out, "--provider", name)
    worker.stop()
    assert (result.exit_code, out.exists()) == (2, False)
    assert f'pip install ".[{name}]"' in result.stderr
    assert "off: 11" in result.stderr


@pytest.mark.parametrize("name", MODULES)
def test_a_model_with_open_shapes_and_external_data_passes_there(name, installed, tmp_path, out):
    installed(name)
    source = tmp_path / "in.onnx"
    made = model(CHAIN, "float[B,S,8] x", "float[B,S,8] y")
    onnx.save(made, source, save_as_external_data=True, size_threshold=0)
    result = run(source, out, "--provider", name, "--target", name, "--verify", "model")
    assert result.exit_code == 0, result.output
    assert f"ran on {PROVIDERS[name].title}" in result.stdout
    assert ("each new node" in result.stdout) == (name == "qnn")


@pytest.mark.parametrize(
    ("name", "said"), [("pnnx", "pnnx: error"), ("qnn", "LayerNormalization ran on the CPU")]
)
def test_a_norm_over_several_axes_fails_there_without_the_target(name, said, installed):
    installed(name)
    with pytest.raises(VerificationError, match=said):
        lnfuse_onnx.fuse(SEVERAL_AXES, provider=name)


def test_qnn_is_given_the_original_as_it_is_spelt(installed):
    """Had onnxruntime fused it on the way, this norm would leave the NPU."""
    installed("qnn")
    body = CHAIN.replace("[-1]", "[1, 2]")
    made = model(
        body, "float[1,5,8] x", "float[1,5,8] y", opset=17, g=weights(5, 8), b=weights(5, 8)
    )
    session = Session(made.SerializeToString(), "qnn", SessionSettings(traced=True), 60)
    assert np.isfinite(session.run(feeds(made), 60)[0]).all()
    assert not placement.off_device(session.profile())
