"""onnxruntime's WebGPU provider, a plugin. It computes in true float16, even with no GPU."""

from __future__ import annotations

from functools import cache

from ...base.errors import first_line
from ..protocol import SessionSettings, Unrunnable
from .ort import VERSION, OrtModel, devices, register_plugin, session_options, unavailable

_NAME = "WebGpuExecutionProvider"
_INSTALL = 'In a clone of lnfuse, run `pip install ".[webgpu]"`'
_GET_ADAPTER = (
    "Install your GPU's driver, and on Linux the Vulkan loader (libvulkan1). With no GPU, "
    "scripts/software_gpu.sh in a clone of lnfuse sets up a software driver"
)


def load(model: bytes, settings: SessionSettings) -> OrtModel:
    register()
    if not devices(_NAME):
        raise unavailable(_NAME, "it finds no adapter", _GET_ADAPTER)
    try:
        loaded = OrtModel(model, session_options(settings), _NAME)
    except Unrunnable as refusal:
        if "WebGPU adapter" in str(refusal.__cause__):  # a device with no driver
            raise unavailable(_NAME, "it finds no adapter", _GET_ADAPTER) from None
        raise
    if _NAME not in loaded.session.get_providers():
        raise unavailable(_NAME, "onnxruntime fell back to the CPU", _GET_ADAPTER)
    return loaded


@cache
def register() -> None:
    try:
        import onnxruntime_ep_webgpu as plugin
    except ImportError:
        raise unavailable(_NAME, "onnxruntime-ep-webgpu is not installed", _INSTALL) from None
    try:
        register_plugin(_NAME, plugin.get_library_path())
    except Exception as error:  # the plugin itself objects to an onnxruntime that is too old
        cause = f"onnxruntime {VERSION} does not load the plugin ({first_line(error)})"
        raise unavailable(_NAME, cause, _INSTALL) from None
