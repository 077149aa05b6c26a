"""What float16_models.py measures of a file, with onnx and onnxruntime alone."""

import functools
import math
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from float16_metrics import Tensors
from onnx import TensorProto

FATAL_ONLY = 4


def read_feeds(folder: Path) -> list[Tensors]:
    return [dict(np.load(path)) for path in sorted(folder.glob("*.npz"))]


def run_on_cpu(path: Path, samples: list[Tensors]) -> list[Tensors]:
    """The outputs for each sample, with the optimiser off."""
    options = _session_options()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return _run(onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]), samples)


def run_on_webgpu(path: Path, samples: list[Tensors]) -> list[Tensors]:
    return _run(session_on_webgpu(path), samples)


def session_on_webgpu(path: Path) -> onnxruntime.InferenceSession:
    """Load a model on WebGPU, with onnxruntime's optimiser on."""
    options = _session_options()
    options.add_provider_for_devices([webgpu_device()], {})
    return onnxruntime.InferenceSession(path, options, enable_fallback=False)


def seconds_of_a_run(path: Path, samples: list[Tensors]) -> float:
    """The time that the model takes for all the samples on the CPU, once loaded and warm."""
    session = onnxruntime.InferenceSession(path, _session_options(), ["CPUExecutionProvider"])
    _run(session, samples[:1])
    start = time.perf_counter()
    _run(session, samples)
    return time.perf_counter() - start


@functools.cache
def webgpu_device() -> Any:
    """onnxruntime's first WebGPU device, or None."""
    import onnxruntime_ep_webgpu as plugin

    name = plugin.get_ep_name()
    onnxruntime.register_execution_provider_library(name, plugin.get_library_path())
    return next((device for device in onnxruntime.get_ep_devices() if device.ep_name == name), None)


def weights_in_float16(model: onnx.ModelProto) -> float:
    """The share of the floats in initializers and Constants that the file stores as float16."""
    counts: Counter[int] = Counter()
    for graph in _graphs(model.graph):
        attributes = [attribute for node in graph.node for attribute in node.attribute]
        for tensor in [*graph.initializer, *(each.t for each in attributes if each.HasField("t"))]:
            counts[tensor.data_type] += math.prod(tensor.dims)
    return counts[TensorProto.FLOAT16] / (counts[TensorProto.FLOAT16] + counts[TensorProto.FLOAT])


def matmuls_in_float16(model: onnx.ModelProto) -> float | None:
    """The share of the MatMuls and Gemms whose result is float16, or None if there are none."""
    graphs = list(_graphs(onnx.shape_inference.infer_shapes(model).graph))
    values = [value for graph in graphs for value in (*graph.value_info, *graph.output)]
    types = {value.name: value.type.tensor_type.elem_type for value in values}
    nodes = [node for graph in graphs for node in graph.node if node.op_type in ("MatMul", "Gemm")]
    in_float16 = sum(types.get(node.output[0]) == TensorProto.FLOAT16 for node in nodes)
    return in_float16 / len(nodes) if nodes else None


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def _session_options() -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = FATAL_ONLY
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


def _run(session: onnxruntime.InferenceSession, samples: list[Tensors]) -> list[Tensors]:
    names = [output.name for output in session.get_outputs()]
    return [dict(zip(names, session.run(names, feeds), strict=True)) for feeds in samples]
