"""A float16 model as float32: exact, to be the reference, or rounded as a GPU would round it.

onnxruntime's CPU provider does neither. It computes some float16 nodes in float32 and skips the
rounding between them, and runs others in float16.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx
from onnx import inliner, numpy_helper

from ..base import protos
from ..base.dtypes import FLOAT, FLOAT16
from ..graph.graph import Graph
from ..graph.insertions import Insertions
from ..graph.model import Model
from ..infer.inference import infer

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "precision")
_MOST_COPIED = 4096
"""An initializer with more elements stays on disk, and gets a Cast."""


def has_float16(model: Model) -> bool:
    facts = (graph.fact(name) for graph in model.graphs for name in graph.producers)
    return any(fact.dtype == FLOAT16 for fact in facts)


def widened(
    proto: onnx.ModelProto, weights: protos.TensorReader, rounded: bool = False
) -> onnx.ModelProto:
    """A copy in float32, inputs and outputs too. `rounded` rounds each float16 result."""
    model = Model(protos.clone(proto), weights)
    if rounded:
        model = _typed(model)
    on_disk = []
    for graph in model.graphs:
        insertions = Insertions(graph)
        on_disk += _cast_large_initializers(graph, insertions)
        _widen_declarations(graph)
        if rounded:
            _round_results(graph, insertions)
        insertions.commit()
    kept = set(on_disk)
    for tensor in protos.tensors(model.proto):
        if tensor.data_type == FLOAT16 and tensor.name not in kept:
            if (values := weights.read(tensor)) is not None:
                tensor.CopyFrom(numpy_helper.from_array(values.astype(np.float32), tensor.name))
    return model.proto


def _typed(model: Model) -> Model:
    """With its types inferred. A function that is called with several has none, and is inlined."""
    infer(model)
    for body in model.bodies.values():
        if any(not body.fact(name).dtype for name in body.inputs):
            inlined = Model(inliner.inline_local_functions(model.proto), model.weights)
            infer(inlined)
            return inlined
    return model


def widened_values(values: Any) -> Any:
    """Inputs or outputs, with each float16 array as float32."""
    if isinstance(values, dict):
        return {name: widened_values(value) for name, value in values.items()}
    if isinstance(values, list):
        return [widened_values(value) for value in values]
    is_half = isinstance(values, np.ndarray) and values.dtype == np.float16
    return values.astype(np.float32) if is_half else values


def _cast_large_initializers(graph: Graph, insertions: Insertions) -> list[str]:
    """Gives their new names."""
    names = []
    for name, tensor in graph.initializers.items():
        is_large = math.prod(tensor.dims) > _MOST_COPIED
        if tensor.data_type == FLOAT16 and is_large and name not in graph.inputs:
            tensor.name = graph.model.new_name(f"{name}/float16")
            insertions.op("Cast", tensor.name, result=name, to=FLOAT)
            names.append(tensor.name)
    return names


def _widen_declarations(graph: Graph) -> None:
    declared = list(graph.proto.value_info)
    if isinstance(graph.proto, onnx.GraphProto):
        declared += [*graph.proto.input, *graph.proto.output]
    for value in declared:
        kind = value.type
        while (held := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
            kind = getattr(kind, held).elem_type
        if kind.tensor_type.elem_type == FLOAT16:
            kind.tensor_type.elem_type = FLOAT
    for node in graph.nodes:
        for attribute in node.proto.attribute:
            if attribute.name in _TYPE_ATTRIBUTES and attribute.i == FLOAT16:
                attribute.i = FLOAT


def _round_results(graph: Graph, insertions: Insertions) -> None:
    for node in graph.nodes:
        # A random node is seeded by its result's name, which must stay for two models to compare.
        if node.op == "Constant" or protos.is_random(node.proto):
            continue
        insertions.at = node
        for name in node.outputs:
            if name and graph.fact(name).dtype == FLOAT16:
                half = insertions.op("Cast", insertions.rename_result(node, name), to=FLOAT16)
                insertions.op("Cast", half, result=name, to=FLOAT)
