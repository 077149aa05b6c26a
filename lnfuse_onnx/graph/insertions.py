"""Add nodes beside a graph's own, which stay the protobufs that they are."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from .graph import Graph
from .node import Node


class Insertions:
    """For one pass over a graph. Its index does not learn of the new nodes, so it is spent after.

    `at` is the node that the next ones follow; None puts them first.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.at: Node | None = None
        self._protos = [node.proto for node in graph.nodes]
        self._places = {id(node.proto): (node.position, 0) for node in graph.nodes}

    def op(self, op_type: str, *inputs: str, result: str = "", **attributes: Any) -> str:
        """Add a node, and give the name of its result."""
        stem = result or next(iter(inputs), "lnfuse")
        name = self.graph.model.new_name(f"{stem}/{op_type}")
        result = result or self.graph.model.new_name(f"{name}_output")
        self.graph.proto.node.append(
            helper.make_node(op_type, inputs, [result], name, **attributes)
        )
        self._protos.append(self.graph.proto.node[-1])  # held, so that its id lasts
        position = self.at.position if self.at else -1
        self._places[id(self._protos[-1])] = (position, len(self._protos))
        return result

    def constant(self, values: Any, dtype: Any) -> str:
        return self.op("Constant", value=numpy_helper.from_array(np.array(values, dtype)))

    def rename_result(self, node: Node, name: str) -> str:
        """Give a node's result another name, so that a new node can take over the old one."""
        new = self.graph.model.new_name(f"{name}/before_cast")
        node.proto.output[node.outputs.index(name)] = new
        return new

    def commit(self) -> None:
        if len(self._protos) > len(self.graph.nodes):
            self.graph.proto.node.sort(key=lambda proto: self._places[id(proto)])
