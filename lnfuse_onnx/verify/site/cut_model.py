"""Write a cut as a model of its own, in its own types or in wider ones."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ...base.dtypes import BFLOAT16, DOUBLE, FLOAT, FLOAT16, FLOATS, numpy_type
from ...base.protos import STANDARD, FunctionKey, runnable_ir
from ...execute.definitions import in_float64, is_norm
from ...execute.stand_ins import add_stand_ins
from ...graph import ops
from ...graph.node import Node
from .cut import Cut


class Precision(NamedTuple):
    """The types that a cut is run in."""

    width: int | None = None
    """The type that every float tensor gets. None keeps their own."""
    emulated: tuple[int, ...] = (BFLOAT16,)
    """Types that are run as float32 and rounded after each node. onnxruntime lacks most bfloat16
    kernels, and skips the rounding of float16."""
    exact_norms: bool = False
    """Whether the norm operators alone are run in float64."""

    def of(self, dtype: int) -> int:
        if self.width and dtype in FLOATS:
            return self.width
        return FLOAT if dtype in self.emulated else dtype


OWN = Precision()
ROUNDED = Precision(emulated=(BFLOAT16, FLOAT16))
EXACT_NORMS = Precision(exact_norms=True)


def as_model(cut: Cut, types: Sequence[int], precision: Precision, outputs: Sequence[str]) -> bytes:
    """The model, for inputs of these types. Float constants are inputs, so sites share it."""
    typed = dict(zip(cut.inputs, types, strict=True))
    typed |= {name: fact.dtype for name, fact in cut.measures.items()}
    initializers = []
    for name, (value, dtype) in cut.constants.items():
        if isinstance(value, Cut):
            typed[name] = dtype
        elif (stored_as := helper.np_dtype_to_tensor_dtype(value.dtype)) in FLOATS:
            typed[name] = stored_as
        else:
            initializers.append(numpy_helper.from_array(value, name))
    nodes = [made for node in cut.nodes for made in _written(cut, node, precision)]
    graph = helper.make_graph(
        nodes,
        "site",
        [helper.make_tensor_value_info(n, precision.of(t), None) for n, t in typed.items()],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        initializers,
    )
    owner = cut.graph.model
    imports = [entry for entry in owner.proto.opset_import if entry.domain not in STANDARD]
    model = onnx.ModelProto(
        graph=graph, opset_import=[helper.make_opsetid("", cut.graph.opset), *imports]
    )
    if any("::" in node.op for node in cut.nodes):
        model.functions.extend(_called(nodes, dict(owner.functions)))
    add_stand_ins(model)
    model.ir_version = runnable_ir(model)
    return model.SerializeToString()


def layout(cut: Cut, types: Sequence[int]) -> tuple[object, ...]:
    """All that `as_model` reads of a cut. Cuts with equal layouts can share their models."""
    constants: list[object] = []
    for name, (value, dtype) in cut.constants.items():
        if isinstance(value, Cut):
            constants.append((name, dtype))
        elif helper.np_dtype_to_tensor_dtype(value.dtype) in FLOATS:
            constants.append((name, value.dtype.name))
        else:
            constants.append(numpy_helper.from_array(value, name).SerializeToString())
    measures = tuple((name, fact.dtype) for name, fact in cut.measures.items())
    nodes = tuple(_node_layout(cut, node) for node in cut.nodes)
    return cut.graph.model, cut.graph.opset, tuple(types), tuple(constants), measures, nodes


def _node_layout(cut: Cut, node: Node) -> tuple[object, ...]:
    graph, proto = node.graph, node.proto
    parts: list[object] = [node.op, proto.overload, graph.opset, len(node.inputs)]
    for name in node.inputs + node.outputs:
        fact = graph.fact(name)
        parts.append((bool(name), cut.name_of(graph, name), fact.dtype, fact.rank))
    if node.bodies:
        parts += (cut.name_of(graph, name) for name in node.reads())
    for attribute in proto.attribute:
        if (choice := node.choices(attribute)[0]) is not None:
            parts.append((attribute.name, choice.SerializeToString()))
    return tuple(parts)


def _written(cut: Cut, node: Node, precision: Precision) -> list[onnx.NodeProto]:
    proto = _renamed(cut, node, precision)
    if node.bodies:  # its subgraphs know the tensors around them by their own names
        captured = dict.fromkeys(list(node.reads())[sum(map(bool, node.inputs)) :])
        return [*(_alias(cut, node, name) for name in captured), proto]
    if precision.width == DOUBLE:
        return in_float64(node, proto)
    exact = precision.exact_norms and is_norm(node)
    before = _widen_operands(node, proto) if exact else []
    after = []
    for index, name in enumerate(node.outputs):
        dtype = node.graph.fact(name).dtype
        if dtype in precision.emulated and not precision.width:
            after += _cast_result(proto, index, [dtype, FLOAT])
        elif exact and name:  # onnx leaves the type of a Skip operator's sum unknown
            after += _cast_result(proto, index, [dtype or node.graph.fact(node.outputs[0]).dtype])
    return [*before, *(in_float64(node, proto) if exact else [proto]), *after]


def _alias(cut: Cut, node: Node, name: str) -> onnx.NodeProto:
    return helper.make_node("Identity", [cut.name_of(node.graph, name)], [name])


def _renamed(cut: Cut, node: Node, precision: Precision) -> onnx.NodeProto:
    """A copy with the cut's names, the precision's types, and the attributes of a real call."""
    inputs = [cut.name_of(node.graph, name) for name in node.inputs]
    outputs = []
    for index, name in enumerate(node.outputs):
        unread = f"unread{len(node.graph.key)}.{node.position}.{index}" if name else ""
        outputs.append(cut.name_of(node.graph, name) or unread)
    proto = onnx.NodeProto(op_type=node.proto.op_type, input=inputs, output=outputs)
    if "::" in node.op:
        proto.domain, proto.overload = node.proto.domain, node.proto.overload
    for attribute in node.proto.attribute:
        if (choice := node.choices(attribute)[0]) is not None:
            proto.attribute.append(choice)
            proto.attribute[-1].name = attribute.name
            _retype(node, proto.attribute[-1], precision)
    if node.op in ops.CASTS and node.op != "Cast":  # what it is cast like is not in the cut
        proto.op_type = "Cast"
        del proto.input[1:]
        to = precision.of(node.graph.fact(node.outputs[0]).dtype)
        proto.attribute.append(helper.make_attribute("to", to))
    return proto


def _retype(node: Node, attribute: onnx.AttributeProto, precision: Precision) -> None:
    if node.op == "Cast" and attribute.name == "to":
        attribute.i = precision.of(attribute.i)
    elif attribute.HasField("t") and attribute.t.data_type in FLOATS:
        values = np.asarray(node.graph.model.weights.read(attribute.t))
        wide = numpy_type(precision.of(attribute.t.data_type))
        attribute.t.CopyFrom(numpy_helper.from_array(values.astype(wide)))


def _widen_operands(node: Node, proto: onnx.NodeProto) -> list[onnx.NodeProto]:
    casts = []
    for index, name in enumerate(proto.input):
        if node.graph.fact(node.inputs[index]).dtype in FLOATS:
            proto.input[index] = f"{proto.output[0]}.wide{index}"
            casts.append(helper.make_node("Cast", [name], [proto.input[index]], to=DOUBLE))
    return casts


def _cast_result(proto: onnx.NodeProto, index: int, types: list[int]) -> list[onnx.NodeProto]:
    """Send one result of a node through Casts, the last of which takes its name."""
    name = proto.output[index]
    steps = [*(f"{name}.cast{step}" for step in range(len(types))), name]
    proto.output[index] = steps[0]
    return [helper.make_node("Cast", [steps[i]], [steps[i + 1]], to=t) for i, t in enumerate(types)]


def _called(
    nodes: Iterable[onnx.NodeProto], bodies: dict[FunctionKey, onnx.FunctionProto]
) -> Iterator[onnx.FunctionProto]:
    for node in nodes:
        if function := bodies.pop((node.domain, node.op_type, node.overload), None):
            yield function
            yield from _called(function.node, bodies)
