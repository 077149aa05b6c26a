"""onnxruntime's WebGPU provider. scripts/software_gpu.sh lets these run without a GPU."""

import sys

import numpy as np
import pytest

import lnfuse_onnx
from lnfuse_onnx.execute import worker
from lnfuse_onnx.execute.protocol import SessionSettings
from lnfuse_onnx.execute.session import Session
from tests.support import CHAIN, CORE, RMS, model, run, weights

SECONDS = 60


@pytest.fixture
def refusal(source, out):
    """What the command says from a new worker, which sees the environment that the test set."""

    def said():
        worker.stop()
        result = run(source, out, "--provider", "webgpu")
        assert (result.exit_code, out.exists()) == (2, False)
        return result.stderr

    yield said
    worker.stop()


@pytest.mark.parametrize(
    ("plugin", "cause"),
    [
        ("raise ImportError", "onnxruntime-ep-webgpu is not installed"),
        ("def get_library_path(): return __file__", "does not load the plugin"),
    ],
)
def test_a_missing_or_unusable_plugin_is_exit_2(plugin, cause, refusal, tmp_path, monkeypatch):
    (tmp_path / "onnxruntime_ep_webgpu.py").write_text(plugin)
    monkeypatch.syspath_prepend(tmp_path)
    said = refusal()
    assert cause in said
    assert 'pip install ".[webgpu]"' in said


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reaches WebGPU by Vulkan alone")
@pytest.mark.parametrize("software", ["0", "1"])
def test_no_adapter_is_exit_2(software, webgpu, refusal, tmp_path, monkeypatch):
    monkeypatch.setenv("VK_DRIVER_FILES", str(tmp_path / "none.json"))
    monkeypatch.setenv("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", software)
    said = refusal()
    assert "it finds no adapter" in said
    assert "scripts/software_gpu.sh" in said


def test_it_overflows_in_float16_where_the_cpu_does_not(webgpu):
    made = model("q = Mul (x, x)\n y = Sqrt (q)", "float16[2] x", "float16[2] y")
    results = {}
    for provider in ("cpu", "webgpu"):
        session = Session(made.SerializeToString(), provider, SessionSettings(small=True), SECONDS)
        [result] = session.run({"x": np.float16([4, 600])}, SECONDS)
        results[provider] = result.tolist()
    assert results == {"cpu": [4, 600], "webgpu": [4, np.inf]}


@pytest.mark.parametrize(("kind", "on_device"), [("float", True), ("double", False)])
def test_steps_show_where_a_node_ran(kind, on_device, webgpu):
    made = model("y = Mul (x, x)", f"{kind}[2] x", f"{kind}[2] y")
    session = Session(made.SerializeToString(), "webgpu", SessionSettings(traced=True), SECONDS)
    session.run({"x": np.ones(2, "f4" if kind == "float" else "f8")}, SECONDS)
    assert [step.on_device for step in session.profile() if step.op == "Mul"] == [on_device]


@pytest.mark.parametrize(("kind", "dtype"), [("float", np.float32), ("float16", np.float16)])
@pytest.mark.parametrize(
    "body",
    [CHAIN, RMS, CORE.replace("[-1]", "[2, 3]") + "y = Mul (n, c)"],
    ids=["layer", "rms", "instance"],
)
def test_a_fusion_passes_there(body, kind, dtype, webgpu):
    ends = (f"{kind}[B,4,S,8] x", f"{kind}[B,4,S,8] y")
    before = model(body, *ends, dtype=dtype, c=weights(4, 1, 1))
    report = lnfuse_onnx.fuse(before, provider="webgpu", verify="model", opset=23).report
    for found in (report["sites"][0]["verification"], report["verification"]["model"]):
        assert (found["status"], found["provider"]) == ("passed", "webgpu")


def test_a_norm_that_overflows_there_is_cured(webgpu):
    before = model(CHAIN, "float16[2,5,8] x", "float16[2,5,8] y", dtype=np.float16)
    x = weights(2, 5, 8).astype(np.float16)
    x[..., 0] = 600
    report = lnfuse_onnx.fuse(before, provider="webgpu", inputs={"x": x}).report
    found = report["verification"]["model"]
    assert (found["status"], found["cured"]) == ("passed", True)
