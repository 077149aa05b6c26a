"""Cut the nodes between some tensors out of a model, as a small model of their own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..dtypes import BFLOAT16, DOUBLE, FLOAT, FLOATS, Array, numpy_type
from ..emit.operators import stand_ins
from ..graph import folding
from ..graph.facts import Fact
from ..graph.graph import STANDARD, Graph, Node, data_inputs
from ..graph.model import function_key
from .runtime import runnable_ir


class Loose(Exception):
    """The nodes read a tensor that is neither one of the inputs nor a constant."""


class Cut:
    """Tensors are renamed in order of appearance, so that equal sites give equal models."""

    def __init__(
        self,
        graph: Graph,
        inputs: Iterable[str],
        outputs: Sequence[str],
        forbidden: Callable[[str], bool] = lambda name: False,
    ) -> None:
        self.graph = graph
        self.names = {name: f"t{index}" for index, name in enumerate(inputs)}
        self.inputs = list(self.names.values())
        self.constants: dict[str, tuple[Array, int]] = {}
        """Each with the narrowest type that it has been stored in."""
        self.measures: dict[str, Fact] = {}
        """Lengths of tensors outside the cut, which get numbers when its inputs get shapes."""
        self.nodes: list[Node] = []
        self._collect(outputs, forbidden)
        self.outputs = [self.names[name] for name in outputs]

    def _collect(self, outputs: Sequence[str], forbidden: Callable[[str], bool]) -> None:
        pending, measuring = [(self.graph, name) for name in outputs], []
        found: dict[Node, None] = {}
        while pending:
            graph, name = pending.pop()
            if not name or name in self.names:
                continue
            if forbidden(name):
                raise Loose(name)
            short = self.names[name] = f"t{len(self.names)}"
            node, fact = graph.producer(name), graph.fact(name)
            if (array := self._constant(graph, name, node)) is not None:
                self.constants[short] = (array, folding.stored_type(graph, name))
            elif node and node.op in ("Shape", "Size"):
                measuring.append((node, fact))
            elif _is_known(fact) and not (node and all(map(_is_known, _facts(node)))):
                self.measures[short] = fact
            elif node:
                found[node] = None
                pending += ((node.graph, operand) for operand in data_inputs(node))
            else:
                raise Loose(name)
        for node, fact in measuring:
            if node.inputs[0] in self.names:
                found[node] = None
            elif _is_known(fact):
                self.measures[self.names[node.outputs[0]]] = fact
            else:
                raise Loose(node.inputs[0])
        self.nodes = sorted(found, key=lambda node: (len(node.graph.key), node.position))

    def _constant(self, graph: Graph, name: str, node: Node | None) -> Array | None:
        if (tensor := folding.stored(graph, name)) is not None:
            return graph.model.weights.read(tensor)
        # A constant's Cast rounds it, also when the rest is run in a wider type.
        if node and node.op in folding.CASTS:
            return folding.constant(graph, name)
        return None if node else graph.fact(name).constant  # the same at every call of a function

    def float_types(self) -> set[int]:
        return {self.graph.fact(name).dtype for name in self.names} & FLOATS

    def model(self, types: Sequence[int], width: int | None, expose: Sequence[str] = ()) -> bytes:
        """The model, for inputs of these types. `width` is the type that every float then has."""
        nodes = [made for node in self.nodes for made in self._copy(node, width)]
        typed = dict(zip(self.inputs, types, strict=True))
        typed |= {name: fact.dtype for name, fact in self.measures.items()}
        fixed = []
        for name, (array, _) in self.constants.items():
            typed[name] = helper.np_dtype_to_tensor_dtype(array.dtype)
            if typed[name] not in FLOATS:
                del typed[name]
                fixed.append(numpy_helper.from_array(array, name))
        inputs = [
            helper.make_tensor_value_info(n, widened(t, width), None) for n, t in typed.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in expose or self.outputs]
        owner = self.graph.model
        imports = [entry for entry in owner.proto.opset_import if entry.domain not in STANDARD]
        model = onnx.ModelProto(
            graph=helper.make_graph(nodes, "site", inputs, outputs, fixed),
            opset_import=[helper.make_opsetid("", self.graph.opset), *imports],
        )
        if any("::" in node.op for node in self.nodes):
            bodies = {function_key(f): f for f in stand_ins(owner.proto)} | owner.functions
            model.functions.extend(_called(nodes, bodies))
        model.ir_version = runnable_ir(model)
        return model.SerializeToString()

    def _copy(self, node: Node, width: int | None) -> Iterator[onnx.NodeProto]:
        inputs = [self.names.get(name, "") for name in node.inputs]
        outputs = [
            name and self.names.get(name, f"unread{len(self.names)}.{node.position}.{index}")
            for index, name in enumerate(node.outputs)
        ]
        if width == DOUBLE and node.op in ("GlobalAveragePool", "InstanceNormalization"):
            if rank := node.graph.fact(node.inputs[0]).rank:
                yield from _definition(node, inputs, outputs[0], rank, self.graph.opset)
                return
        if node.op in folding.CASTS:
            to = node.attribute("to") or node.graph.fact(node.outputs[0]).dtype
            yield helper.make_node("Cast", inputs[:1], outputs, to=widened(to, width))
            return
        source = node.proto
        proto = onnx.NodeProto(op_type=source.op_type, input=inputs, output=outputs)
        if "::" in node.op:
            proto.domain, proto.overload = source.domain, source.overload
        for attribute in source.attribute:
            if (choice := node.choices(attribute)[0]) is not None:
                proto.attribute.append(choice)
                proto.attribute[-1].name = attribute.name
                self._widen(proto.attribute[-1], width)
        if width == DOUBLE and node.op == "GroupNormalization" and self.graph.opset >= 21:
            if node.attribute("stash_type") is None:
                proto.attribute.append(helper.make_attribute("stash_type", DOUBLE))
        yield proto

    def _widen(self, attribute: onnx.AttributeProto, width: int | None) -> None:
        if attribute.HasField("t") and attribute.t.data_type in FLOATS:
            values = self.graph.model.weights.read(attribute.t)
            wide = numpy_type(widened(attribute.t.data_type, width))
            attribute.t.CopyFrom(numpy_helper.from_array(np.asarray(values).astype(wide)))


def widened(dtype: int, width: int | None) -> int:
    """onnxruntime has few bfloat16 kernels, so that type is always run as float32 at least."""
    if width and dtype in FLOATS:
        return width
    return FLOAT if dtype == BFLOAT16 else dtype


def _is_known(fact: Fact) -> bool:
    return fact.value is not None and not any(item is None for item in fact.value.flat)


def _facts(node: Node) -> list[Fact]:
    return [node.graph.fact(name) for name in data_inputs(node) if name]


def _called(
    nodes: Iterable[onnx.NodeProto], bodies: dict[tuple[str, str, str], onnx.FunctionProto]
) -> Iterator[onnx.FunctionProto]:
    for node in nodes:
        if function := bodies.pop((node.domain, node.op_type, node.overload), None):
            yield function
            yield from _called(function.node, bodies)


def _definition(
    node: Node, inputs: list[str], output: str, rank: int, opset: int
) -> list[onnx.NodeProto]:
    """The specification's formula, for two operators that have no float64 kernel."""
    nodes: list[onnx.NodeProto] = []

    def add(op: str, *operands: str, **attributes: object) -> str:
        nodes.append(helper.make_node(op, operands, [f"{output}.{len(nodes)}"], **attributes))  # type: ignore[arg-type]
        return nodes[-1].output[0]

    def constant(values: object, dtype: type) -> str:
        return add("Constant", value=numpy_helper.from_array(np.array(values, dtype)))

    def mean(name: str) -> str:
        axes = list(range(2, rank))
        if opset < 18:
            return add("ReduceMean", name, axes=axes)
        return add("ReduceMean", name, constant(axes, np.int64))

    average = mean(inputs[0])
    if node.op == "InstanceNormalization":
        centred = add("Sub", inputs[0], average)
        epsilon = constant(node.attribute("epsilon", 1e-5), np.float64)
        root = add("Sqrt", add("Add", mean(add("Mul", centred, centred)), epsilon))
        column = constant([-1] + [1] * (rank - 2), np.int64)
        scale, bias = (add("Reshape", name, column) for name in inputs[1:])
        add("Add", add("Mul", add("Div", centred, root), scale), bias)
    nodes[-1].output[0] = output
    return nodes
