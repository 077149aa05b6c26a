"""Give nodes another float type, with a Cast wherever two types meet.

What goes in and out of the model, a subgraph or a function keeps its type. Only a function's input
changes along with the nodes that read it, as it may be a weight.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ...base.dtypes import FLOAT, FLOAT16, numpy_type
from ...base.protos import OWN_DOMAIN, function_key
from ...files.weights import Weights
from ...graph import folding
from ...graph.build import Builder
from ...graph.graph import Graph, Node, Tensor
from ...graph.model import Model
from . import masks
from .calibrate import Ranges
from .operands import takes_any_type, tied

_OTHER = {FLOAT: FLOAT16, FLOAT16: FLOAT}


def convert(
    model: Model, new_types: Mapping[Node, int], ranges: Ranges, weights: Weights | None
) -> None:
    """Edit the model, whose index is spent after. With no `weights`, these keep their type."""
    conversion = _Conversion(model, new_types, ranges, weights)
    for graph in model.graphs:
        for name in sorted(graph.defined):
            if graph.fact(name).dtype in _OTHER:
                conversion.tensor(graph, name)
    for node, dtype in new_types.items():
        _set_type_attribute(node, dtype, ranges)
    model.commit()


class _Conversion:
    def __init__(
        self, model: Model, new_types: Mapping[Node, int], ranges: Ranges, weights: Weights | None
    ) -> None:
        self._ranges, self._weights = ranges, weights
        self._changing = {node: tied(node, _OTHER[dtype]) for node, dtype in new_types.items()}
        self._parameters: dict[Tensor, int] = {}
        self._declared: dict[Tensor, list[onnx.ValueInfoProto]] = {}
        for graph in model.graphs:
            values = list(graph.proto.value_info)
            if isinstance(graph.proto, onnx.GraphProto):  # below IR 4, constants are inputs too
                values += (value for value in graph.proto.input if value.name in graph.initializers)
            for value in values:
                self._declared.setdefault(Tensor.seen_from(graph, value.name), []).append(value)

    def tensor(self, graph: Graph, name: str) -> None:
        """Have each reader of a tensor get it in the type that it needs."""
        old, made = graph.fact(name).dtype, self._made_as(graph, name)
        add, maker = Builder(graph, name), graph.producers.get(name)
        names = {made: name}
        if made != old and maker and graph.is_output(name):
            names = {made: add.rename_output(maker, name), old: name}
            add.op("Cast", names[made], output=name, to=old)
        elif made != old:
            for value in self._declared.get(Tensor(graph.key, name), ()):
                value.type.tensor_type.elem_type = made
        for reader, index in _reads(graph, name):
            needed = made if takes_any_type(reader, index) else self._needed(reader, index)
            if needed not in names:
                names[needed] = self._cast(add, Tensor(graph.key, name), names[made], needed)
            reader.proto.input[index] = names[needed]
        add.insert_after(maker)

    def _made_as(self, graph: Graph, name: str) -> int:
        """A tensor's new type. A constant gets it here, if all of its readers agree on it."""
        old, maker = graph.fact(name).dtype, graph.producers.get(name)
        if maker and (change := self._changing.get(maker)):
            return _OTHER[old] if maker.outputs.index(name) in change.outputs else old
        if isinstance(graph.proto, onnx.FunctionProto) and name in graph.inputs:
            return self._parameter(graph, name)
        stored = graph.initializers.get(name) or _literal(maker)
        if stored is None or self._weights is None or self._agreed(graph, name) == old:
            return old
        is_clipped = old == FLOAT and Tensor(graph.key, name) in self._ranges.masked_from
        self._weights.cast(stored, _OTHER[old], masks.CLIPPED if is_clipped else None)
        return _OTHER[old]

    def _agreed(self, graph: Graph, name: str) -> int:
        """The type that every reader needs; the old one if they differ."""
        old = graph.fact(name).dtype
        needs = {self._needed(reader, index) for reader, index in _reads(graph, name)}
        return _OTHER[old] if needs == {_OTHER[old]} and not graph.is_output(name) else old

    def _parameter(self, body: Graph, name: str) -> int:
        key = Tensor(body.key, name)
        if key not in self._parameters:
            self._parameters[key] = self._agreed(body, name)
        return self._parameters[key]

    def _needed(self, reader: Node, index: int) -> int:
        old = reader.graph.fact(reader.inputs[index]).dtype
        if change := self._changing.get(reader):
            return _OTHER[old] if index in change.inputs else old
        if (function := reader.function) and function.domain != OWN_DOMAIN:
            body = reader.graph.model.bodies[function_key(function)]
            if index < len(body.inputs) and body.fact(body.inputs[index]).dtype == old:
                return self._parameter(body, body.inputs[index])
        return old

    def _cast(self, add: Builder, tensor: Tensor, name: str, dtype: int) -> str:
        if dtype == FLOAT16 and tensor in self._ranges.masked_from:  # or it would be infinite
            if add.graph.opset < 11:
                name = add.op("Clip", name, min=-masks.CLIPPED, max=masks.CLIPPED)
            else:
                ends = [add.constant_node(sign * masks.CLIPPED, np.float32) for sign in (-1, 1)]
                name = add.op("Clip", name, *ends)
        return add.op("Cast", name, to=dtype)


def _reads(graph: Graph, name: str) -> list[tuple[Node, int]]:
    readers = graph.consumers(name)
    return [(node, i) for node in readers for i, read in enumerate(node.inputs) if read == name]


def _literal(node: Node | None) -> onnx.TensorProto | None:
    """The tensor inside a Constant node, if it has one of its own."""
    if node is None or node.op != "Constant" or not node.proto.attribute[0].HasField("t"):
        return None
    return None if node.proto.attribute[0].ref_attr_name else node.proto.attribute[0].t


def _set_type_attribute(node: Node, dtype: int, ranges: Ranges) -> None:
    if node.op == "Cast":
        next(each for each in node.proto.attribute if each.name == "to").i = dtype
    elif node.op == "ConstantOfShape":
        value = folding.filler(node).reshape(1)
        if dtype == FLOAT16 and Tensor(node.graph.key, node.outputs[0]) in ranges.masked_from:
            value = np.clip(value, -masks.CLIPPED, masks.CLIPPED)
        with np.errstate(over="ignore"):
            tensor = numpy_helper.from_array(value.astype(numpy_type(dtype)))
        del node.proto.attribute[:]
        node.proto.attribute.append(helper.make_attribute("value", tensor))
