"""Add probes to a copy of a model: nodes that reduce each float tensor to its peak.

Every scope gives one vector of peaks, with those of the scopes inside it. That of the main graph
becomes the model's last output.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper

from ...base.dtypes import FLOAT, FLOAT16
from ...base.protos import clone, function_key
from ...graph.build import Builder
from ...graph.graph import Graph, Node, Tensor
from ...graph.model import Model


class _Vector(NamedTuple):
    name: str
    tensors: list[Tensor | None]
    """What each element is the peak of. None pads it, as no vector may be empty."""


def with_peak_probes(
    model: Model, masked_from: Mapping[Tensor, float], known: Collection[Tensor]
) -> tuple[onnx.ModelProto, list[Tensor | None]]:
    """The copy, and the tensor behind each element of its last output. It is to be widened."""
    copy = Model(clone(model.proto), model.weights)
    probes = _Probes(model, masked_from, known)
    vector = probes.scope(copy.main)
    _add_output(copy.main, vector)
    copy.commit()
    return copy.proto, vector.tensors


class _Probes:
    def __init__(
        self, typed: Model, masked_from: Mapping[Tensor, float], known: Collection[Tensor]
    ) -> None:
        self._typed = typed.scopes
        self._masked_from, self._known = masked_from, known
        self._functions: dict[Graph, _Vector] = {}

    def scope(self, graph: Graph) -> _Vector:
        add = Builder(graph, "lnfuse")
        zero, flat = add.constant_node([0], np.float32), add.constant_node([-1], np.int64)
        parts = [_Vector(zero, [None])]
        magnitudes: dict[Tensor, str] = {}
        for node in (None, *graph.nodes):
            made = node.outputs if node else graph.inputs
            for name in made:
                tensor = Tensor(graph.key, name)
                is_float = self._typed[graph.key].fact(name).dtype in (FLOAT, FLOAT16)
                if name and is_float and tensor not in self._known:
                    sizes = add.op("Reshape", self._sizes(add, tensor, zero), flat)
                    magnitudes[tensor] = add.op("Concat", sizes, zero, axis=0)
            if node:
                parts += self._inside(add, node)
            add.insert_after(node)
        # Last to first, or onnxruntime holds every tensor until the end, as with a probe.
        for tensor, name in reversed(magnitudes.items()):
            parts.append(_Vector(add.op("ReduceMax", name), [tensor]))
        whole = add.op("Concat", *(part.name for part in parts), axis=0)
        add.insert_after(node)
        return _Vector(whole, [tensor for part in parts for tensor in part.tensors])

    def _sizes(self, add: Builder, tensor: Tensor, zero: str) -> str:
        """The magnitudes, with 0 for those that are masked, infinite or NaN."""
        sizes = add.op("Abs", tensor.name)
        has_where = add.graph.opset >= 9
        if not has_where and tensor not in self._masked_from:
            return sizes
        bound = add.constant_node(self._masked_from.get(tensor, np.inf), np.float32)
        counts = add.op("Less", sizes, bound)
        if has_where:
            return add.op("Where", counts, sizes, zero)
        return add.op("Mul", add.op("Min", sizes, bound), add.op("Cast", counts, to=FLOAT))

    def _inside(self, add: Builder, node: Node) -> list[_Vector]:
        """The vectors that a node hands out of its subgraphs or its function."""
        if function := node.function:
            return [self._call(node, node.graph.model.bodies[function_key(function)])]
        if node.op == "If":
            return self._branches(node)
        if node.op == "Loop" or (node.op == "Scan" and node.graph.opset >= 9):
            return [self._iterations(add, node)]
        return []

    def _call(self, node: Node, body: Graph) -> _Vector:
        if body not in self._functions:
            self._functions[body] = self.scope(body)
            _add_output(body, self._functions[body])
        for _ in body.outputs[len(node.outputs) :]:
            _add_result(node)
        return _Vector(_add_result(node), self._functions[body].tensors)

    def _branches(self, node: Node) -> list[_Vector]:
        """Each branch gives its own vector, and zeros for the other's."""
        vectors = {body: self.scope(body) for body in node.bodies.values()}
        for body in vectors:
            add = Builder(body, "lnfuse")
            for owner, vector in vectors.items():
                if owner is not body:
                    zeros = add.constant_node([0] * len(vector.tensors), np.float32)
                    vector = vector._replace(name=zeros)
                _add_output(body, vector)
            add.insert_after(None)
        return [_Vector(_add_result(node), vector.tensors) for vector in vectors.values()]

    def _iterations(self, add: Builder, node: Node) -> _Vector:
        """The body's vector is stacked like any other output, and reduced again."""
        body = node.bodies["body"]
        vector = self.scope(body)
        _add_output(body, vector)
        for attribute in node.proto.attribute:
            if attribute.name in ("scan_output_axes", "scan_output_directions"):
                attribute.ints.append(0)
        zeros = add.constant_node([[0] * len(vector.tensors)], np.float32)
        rows = add.op("Concat", _add_result(node), zeros, axis=0)
        return vector._replace(name=add.reduce("ReduceMax", rows, [0], keepdims=0))


def _add_output(graph: Graph, vector: _Vector) -> None:
    if isinstance(graph.proto, onnx.FunctionProto):
        graph.proto.output.append(vector.name)
    else:
        shape = [len(vector.tensors)]
        graph.proto.output.append(helper.make_tensor_value_info(vector.name, FLOAT, shape))


def _add_result(node: Node) -> str:
    node.proto.output.append(node.graph.model.new_name("lnfuse/peaks"))
    return str(node.proto.output[-1])
