"""onnxruntime's QNN provider, a plugin for Qualcomm's NPU, which it emulates on x86.

It computes float32 in float16, and hands the nodes that it lacks to the CPU in silence.
"""

from __future__ import annotations

from functools import cache

import onnx

from ...base.providers import QNN_IS_EMULATED
from ..protocol import SessionSettings, Unrunnable
from .fixed import Program, compiles_when_run, not_installed
from .ort import OrtModel, onnxruntime, register_plugin, session_options

_NAME = "QNNExecutionProvider"
_EMULATED_CHIP = {"soc_model": "57", "htp_arch": "75"}
"""Snapdragon 8 Gen 3. With no chip named, the emulator fails with a false memory error."""
_NORM_FUSIONS = "LayerNormFusion;LayerNormFusionL1;SimplifiedLayerNormFusion"

try:
    import onnxruntime_qnn as plugin

    register_plugin(_NAME, plugin.get_library_path())
except Exception as error:  # the plugin itself objects to an onnxruntime that is too old
    raise not_installed("qnn", error) from None


@compiles_when_run
def load(model: onnx.ModelProto, settings: SessionSettings) -> Program:
    options = session_options(settings)
    if not settings.optimise:  # the NPU still needs the arithmetic on shapes to be folded
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.add_session_config_entry("optimization.disable_specified_optimizers", _NORM_FUSIONS)
    chip = _EMULATED_CHIP if QNN_IS_EMULATED else {}
    npu = plugin.get_qnn_htp_path()
    loaded = OrtModel(model.SerializeToString(), options, _NAME, backend_path=npu, **chip)
    if _NAME not in loaded.session.get_providers():
        raise Unrunnable("onnxruntime fell back to the CPU")
    return Program(loaded.run, cache(loaded.profile))
