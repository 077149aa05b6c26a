"""Emulate a model in wider types: exactly, for a reference, or rounded as a GPU would round it.

onnxruntime's CPU provider does neither. It computes some float16 nodes in float32 and skips the
rounding between them, runs others in float16, and lacks most bfloat16 kernels.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import inliner, numpy_helper

from ..base import protos
from ..base.dtypes import BFLOAT16, DOUBLE, FLOAT, FLOAT16, FLOATS, numpy_type
from ..graph.build import Builder
from ..graph.graph import Graph, Node
from ..graph.model import Model
from ..infer.inference import infer
from . import definitions

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "precision")
_MOST_COPIED = 4096
"""An initializer with more elements stays on disk, and gets a Cast."""


class Precision(NamedTuple):
    """The types that a model is run in."""

    widened: frozenset[int]
    """The types that `width` stands in for."""
    width: int = FLOAT
    rounded: bool = False
    """Whether each node's outputs are then rounded to their own type."""
    exact_norms: bool = False
    """Whether the norm operators alone are run in float64."""

    def of(self, dtype: int) -> int:
        """Give the type that a tensor of `dtype` is run in."""
        return self.width if dtype in self.widened else dtype


WIDENED = Precision(frozenset({FLOAT16}))
ROUNDED = Precision(frozenset({FLOAT16, BFLOAT16}), rounded=True)
OWN = Precision(frozenset({BFLOAT16}), rounded=True)
"""A model's own types, as far as onnxruntime has kernels for them."""
EXACT_NORMS = OWN._replace(exact_norms=True)
ALL_FLOAT32, ALL_FLOAT64 = Precision(FLOATS, FLOAT), Precision(FLOATS, DOUBLE)


def has_float16(model: Model) -> bool:
    facts = (graph.fact(name) for graph in model.graphs for name in graph.producers)
    return any(fact.dtype == FLOAT16 for fact in facts)


def emulated(
    copy: onnx.ModelProto, weights: protos.TensorReader, precision: Precision
) -> onnx.ModelProto:
    """Emulate a whole model, whose types are inferred first if the rounding needs them."""
    model = Model(copy, weights)
    return emulate(_with_types(model) if precision.rounded else model, precision)


def emulate(model: Model, precision: Precision) -> onnx.ModelProto:
    """Edit a model so that it runs in this precision. Its inputs and outputs change type too."""
    on_disk: set[str] = set()
    for graph in model.graphs:
        on_disk.update(_cast_large_initializers(graph, precision))
        _retype_declarations(graph, precision)
        for node in list(graph.nodes):
            is_exact = precision.exact_norms and definitions.is_norm(node)
            if is_exact or (precision.width == DOUBLE and definitions.lacks_float64(node)):
                _compute_in_float64(node, precision)
            elif precision.rounded:
                _round_outputs(node, precision)
    model.commit()
    for tensor in protos.tensors(model.proto):
        dtype = precision.of(tensor.data_type)
        if dtype != tensor.data_type and tensor.name not in on_disk:
            if (values := model.weights.read(tensor)) is not None:
                wide = values.astype(numpy_type(dtype))
                tensor.CopyFrom(numpy_helper.from_array(wide, tensor.name))
    return model.proto


def widened_values(values: Any) -> Any:
    """Give inputs or outputs with each float16 array as float32."""
    if isinstance(values, dict):
        return {name: widened_values(value) for name, value in values.items()}
    if isinstance(values, list):
        return [widened_values(value) for value in values]
    is_half = isinstance(values, np.ndarray) and values.dtype == np.float16
    return values.astype(np.float32) if is_half else values


def _with_types(model: Model) -> Model:
    """Infer the types. A function that is called with several has none, and is inlined."""
    infer(model)
    if any(not body.fact(name).dtype for body in model.bodies.values() for name in body.inputs):
        model = Model(inliner.inline_local_functions(model.proto), model.weights)
        infer(model)
    return model


def _cast_large_initializers(graph: Graph, precision: Precision) -> list[str]:
    """Put a Cast after each large initializer whose type changes, and give their new names."""
    build, names = Builder(graph, "lnfuse"), []
    for name, tensor in graph.initializers.items():
        is_large = math.prod(tensor.dims) > _MOST_COPIED
        if tensor.data_type in precision.widened and is_large and name not in graph.inputs:
            tensor.name = graph.model.new_name(f"{name}/stored")
            graph.defined.add(tensor.name)
            build.op("Cast", tensor.name, output=name, to=precision.width)
            names.append(tensor.name)
    build.insert_after(None)
    return names


def _retype_declarations(graph: Graph, precision: Precision) -> None:
    declared = list(graph.proto.value_info)
    if isinstance(graph.proto, onnx.GraphProto):
        declared += [*graph.proto.input, *graph.proto.output]
    for value in declared:
        kind = value.type
        while (held := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
            kind = getattr(kind, held).elem_type
        if kind.tensor_type.elem_type in precision.widened:
            kind.tensor_type.elem_type = precision.width
    for node in graph.nodes:
        for attribute in node.proto.attribute:
            if attribute.name in _TYPE_ATTRIBUTES and attribute.i in precision.widened:
                attribute.i = precision.width


def _round_outputs(node: Node, precision: Precision) -> None:
    """Send each output of a widened type through a Cast to that type and back."""
    # A random node is seeded by its output's name, which must stay for two models to compare.
    if node.op == "Constant" or protos.is_random(node.proto):
        return
    build = Builder(node.graph, "lnfuse")
    for name in filter(None, node.outputs):
        if (dtype := node.graph.fact(name).dtype) in precision.widened:
            narrow = build.op("Cast", build.rename_output(node, name), to=dtype)
            build.op("Cast", narrow, output=name, to=precision.width)
    build.insert_after(node)


def _compute_in_float64(node: Node, precision: Precision) -> None:
    """Replace a node by its definition in float64, with Casts around that."""
    graph, build = node.graph, Builder(node.graph, "lnfuse")
    inputs = [
        build.op("Cast", name, to=DOUBLE) if graph.fact(name).dtype in FLOATS else name
        for name in node.inputs
    ]
    results = definitions.in_float64(build, node, inputs)
    for name, result in zip(node.outputs, results, strict=False):
        if name and result:
            dtype = graph.fact(name).dtype or graph.fact(node.outputs[0]).dtype
            if precision.rounded:
                result = build.op("Cast", result, to=dtype)
            build.op("Cast", result, output=name, to=precision.of(dtype))
    graph.replace([node], build.nodes)
