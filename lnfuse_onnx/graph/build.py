"""Make the nodes that replace others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..base.protos import STANDARD, function_key
from .graph import Graph, Node
from .inference import results, tensor_fact
from .sizes import symbols


class Builder:
    """Collects new nodes. Nothing changes in the graph until they are all made."""

    def __init__(self, graph: Graph, prefix: str) -> None:
        self.graph = graph
        self.prefix = prefix
        self.nodes: list[onnx.NodeProto] = []
        self.tensors: list[onnx.TensorProto] = []
        self.functions: list[onnx.FunctionProto] = []
        self.opset = 0
        """The lowest opset that the new nodes need."""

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

    def function(self, function: onnx.FunctionProto) -> None:
        """Have the model carry a local function that the new nodes call."""
        self.functions.append(function)

    def needs(self, opset: int) -> None:
        self.opset = max(self.opset, opset)

    def finish(self, result: str, name: str) -> None:
        """Give `result` the name of the tensor that it stands for."""
        if not any(result in node.output for node in self.nodes):
            result = self.op("Identity", result)
        for node in self.nodes:
            for names in (node.input, node.output):
                if result in names:
                    names[:] = [name if item == result else item for item in names]

    def replace(self, old: Sequence[Node], opset: int | None = None) -> list[Node]:
        """Put the new nodes in the place of `old`. `opset` is the one that they are written for."""
        graph, model = self.graph, self.graph.model
        for function in self.functions:
            if function_key(function) not in model.functions:
                model.proto.functions.append(function)
                model.functions[function_key(function)] = model.proto.functions[-1]
                for entry in function.opset_import:
                    if entry.domain not in STANDARD:
                        model.import_domain(entry.domain, model.main)
        for proto in self.nodes:
            if proto.domain not in STANDARD:
                model.import_domain(proto.domain, graph)
        added = graph.replace(old, self.nodes, self.tensors)
        for tensor in self.tensors:
            graph.facts[tensor.name] = tensor_fact(model, tensor)
        for node in added:
            node.opset = opset
            if node.op == "Shape":
                model.measured.update(symbols(graph.fact(node.inputs[0]).shape or ()))
            if any(name not in graph.facts for name in node.outputs):
                found = results(node, opset or max(self.opset, graph.opset))
                for name, fact in zip(node.outputs, found, strict=False):
                    graph.facts.setdefault(name, fact)
        return added
