"""The operators that onnxruntime does not run in float64, written out by their definitions."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..base.dtypes import DOUBLE, FLOAT
from ..graph.node import Node

_SKIPS = {
    "com.microsoft::SkipLayerNormalization": ("LayerNormalization", 2),
    "com.microsoft::SkipSimplifiedLayerNormalization": ("SimplifiedLayerNormalization", 1),
}
"""The norm inside each, and how many operands its affine has."""


def is_norm(node: Node) -> bool:
    """Whether a node is a norm in one operator, of any domain."""
    return "Norm" in node.proto.op_type and "Random" not in node.proto.op_type


def in_float64(node: Node, proto: onnx.NodeProto) -> list[onnx.NodeProto]:
    """Nodes that do in float64 what `proto` does, which is `node` under other names."""
    rank = node.graph.fact(node.input(0)).rank
    formula = _Formula(proto, node.graph.opset)
    if node.op == "GlobalAveragePool" and rank:
        formula.spatial_mean(proto.input[0], rank)
    elif node.op == "InstanceNormalization" and rank:
        formula.instance_norm(rank, node.attribute("epsilon", 1e-5))
    elif node.op in _SKIPS:
        formula.skip_norm(*_SKIPS[node.op], node.attribute("epsilon", 1e-12))
    else:
        unset = all(attribute.name != "stash_type" for attribute in proto.attribute)
        if node.op == "GroupNormalization" and node.graph.opset >= 21 and unset:
            proto.attribute.append(helper.make_attribute("stash_type", DOUBLE))
        return [proto]
    formula.nodes[-1].output[0] = proto.output[0]
    return formula.nodes


class _Formula:
    """Nodes that stand for `proto`. The last one gives its result."""

    def __init__(self, proto: onnx.NodeProto, opset: int) -> None:
        self.proto, self.opset = proto, opset
        self.nodes: list[onnx.NodeProto] = []

    def add(self, op: str, *operands: str, **attributes: Any) -> str:
        result = f"{self.proto.output[0]}.{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, operands, [result], **attributes))
        return result

    def constant(self, values: object, dtype: type) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.array(values, dtype)))

    def spatial_mean(self, name: str, rank: int) -> str:
        axes = list(range(2, rank))
        if self.opset < 18:
            return self.add("ReduceMean", name, axes=axes)
        return self.add("ReduceMean", name, self.constant(axes, np.int64))

    def instance_norm(self, rank: int, epsilon: float) -> None:
        x, *affine = self.proto.input
        centred = self.add("Sub", x, self.spatial_mean(x, rank))
        variance = self.spatial_mean(self.add("Mul", centred, centred), rank)
        root = self.add("Sqrt", self.add("Add", variance, self.constant(epsilon, np.float64)))
        column = self.constant([-1] + [1] * (rank - 2), np.int64)
        scale, bias = (self.add("Reshape", name, column) for name in affine)
        self.add("Add", self.add("Mul", self.add("Div", centred, root), scale), bias)

    def skip_norm(self, norm: str, operands: int, epsilon: float) -> None:
        x, skip, *rest = self.proto.input
        total = x
        for addend in filter(None, [skip, *rest[operands:]]):
            total = self.add("Add", total, addend)
        for name in filter(None, self.proto.output[3:]):
            self.nodes.append(helper.make_node("Identity", [total], [name]))
        self.add(norm, total, *rest[:operands], axis=-1, epsilon=epsilon, stash_type=FLOAT)
