"""Put new nodes into a graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..base.protos import STANDARD, function_key
from ..infer.inference import results, tensor_fact
from .graph import Graph
from .model import Model
from .node import Node
from .sizes import symbols


class Builder:
    """Collects plain nodes around one of the model's own, such as one whose opset is raised.

    Nothing changes in the graph until they are all made. A rule's replacement is an `emit.Sketch`.
    """

    def __init__(self, graph: Graph, prefix: str) -> None:
        self.graph = graph
        self.prefix = prefix
        self.nodes: list[onnx.NodeProto] = []
        self.tensors: list[onnx.TensorProto] = []

    def op(self, op_type: str, *inputs: str, domain: str = "", **attributes: Any) -> str:
        """Add a node, and give the name of its result."""
        name = self.graph.model.new_name(f"{self.prefix}/{op_type}")
        result = self.graph.model.new_name(f"{name}_output")
        node = helper.make_node(
            op_type, inputs, [result], name, domain=domain or None, **attributes
        )
        self.nodes.append(node)
        return result

    def constant(self, value: Any, dtype: Any = None, role: str = "constant") -> str:
        """Add a constant, and give its name."""
        array = np.asarray(value, dtype)
        if not isinstance(self.graph.proto, onnx.GraphProto):  # a function has no initializers
            return self.op("Constant", value=numpy_helper.from_array(array))
        name = self.graph.model.new_name(f"{self.prefix}/{role}")
        self.tensors.append(numpy_helper.from_array(array, name))
        return name

    def finish(self, result: str, name: str) -> None:
        """Give `result` the name of the tensor that it stands for."""
        if not any(result in node.output for node in self.nodes):
            result = self.op("Identity", result)
        for node in self.nodes:
            for names in (node.input, node.output):
                if result in names:
                    names[:] = [name if item == result else item for item in names]

    def replace(self, old: Sequence[Node]) -> list[Node]:
        """Put the new nodes in the place of `old`. They mean the same in all later opsets."""
        added = splice(self.graph, old, self.nodes, self.tensors, self.graph.opset)
        for node in added:
            node.opset = None
        return added


def splice(
    graph: Graph,
    old: Sequence[Node],
    nodes: Sequence[onnx.NodeProto],
    tensors: Sequence[onnx.TensorProto],
    opset: int,
    functions: Sequence[onnx.FunctionProto] = (),
) -> list[Node]:
    """Put nodes of an opset in the place of `old`, with their imports and their facts."""
    model = graph.model
    for function in functions:
        _add_function(model, function)
    for proto in nodes:
        if proto.domain not in STANDARD:
            model.import_domain(proto.domain, graph)
    added = graph.replace(old, nodes, tensors)
    for tensor in tensors:
        graph.facts[tensor.name] = tensor_fact(model, tensor)
    for node in added:
        if node.op == "Shape":
            model.measured.update(symbols(graph.fact(node.inputs[0]).shape or ()))
        if any(name not in graph.facts for name in node.outputs):
            for name, fact in zip(node.outputs, results(node, opset), strict=False):
                graph.facts.setdefault(name, fact)
    return added


def _add_function(model: Model, function: onnx.FunctionProto) -> None:
    if function_key(function) in model.functions:
        return
    model.proto.functions.append(function)
    model.functions[function_key(function)] = model.proto.functions[-1]
    for entry in function.opset_import:
        if entry.domain not in STANDARD:
            model.import_domain(entry.domain, model.main)
