"""An editable copy of a node, on which the adapters work."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from onnx import helper

from ...base.dtypes import Array, numpy_type
from ...graph import folding, ops
from ...graph.build import Builder
from ...graph.elements import call_numpy
from ...graph.errors import Malformed, Varies
from ...graph.facts import Fact
from ...graph.graph import Node
from ...graph.schemas import attribute_types, schema_of
from ...infer.splice import splice


class ConvertError(Exception):
    """The node cannot be written in the other opset."""


UNKNOWN_CHANGE = "the operator changed in a way that this release of lnfuse does not know"


# Standard-domain operators that onnxruntime runs in opsets that onnx does not list them for.
_UNLISTED = {ops.LAYER_NORM, ops.SIMPLIFIED_NORM, "ThresholdedRelu"}


_CONSTANTS = {
    onnx.AttributeProto.INT: ("value_int", onnx.TensorProto.INT64),
    onnx.AttributeProto.INTS: ("value_ints", onnx.TensorProto.INT64),
    onnx.AttributeProto.FLOAT: ("value_float", onnx.TensorProto.FLOAT),
    onnx.AttributeProto.FLOATS: ("value_floats", onnx.TensorProto.FLOAT),
}
"""For each type of attribute, the one of Constant that holds it, and the type of that tensor."""


def require_known(op: str, opset: int) -> None:
    if schema_of(op, opset) is None and op not in _UNLISTED:
        raise ConvertError("onnx does not know this operator; for a plugin, give --target tensorrt")


def require_well_formed(node: Node, opset: int) -> None:
    """Refuse a malformed node. Adapting it would hide that it is one, or change its meaning."""
    if not node.fits(opset) or _has_stray_attribute(node, opset):
        raise ConvertError("its inputs or attributes are not those of its operator")


def _has_stray_attribute(node: Node, opset: int) -> bool:
    """Whether it has an attribute that its operator lacks in this opset, or has in another type."""
    schema = schema_of(node.proto.op_type, opset)
    if schema is None:
        return False
    types = attribute_types(schema)
    return any(attribute.type != types.get(attribute.name) for attribute in node.proto.attribute)


class NodeEdit:
    """A node on its way to another opset, with the nodes that it gains before and after it."""

    def __init__(self, node: Node, opset: int) -> None:
        self.node = node
        self.opset = opset
        """The opset that it ends in."""
        self.proto = onnx.NodeProto()
        self.proto.CopyFrom(node.proto)
        self.before = Builder(node.graph, node.label)
        self.after = Builder(node.graph, node.label)
        self.replaced = False
        """Whether the nodes before it do all of its work, so that it is left out."""

    @property
    def dtype(self) -> int:
        """The type of the node's first input."""
        return self.node.graph.fact(self.node.inputs[0]).dtype

    @property
    def rank(self) -> int | None:
        """The rank of the node's first input."""
        return self.node.graph.fact(self.node.inputs[0]).rank

    def fact(self, index: int) -> Fact:
        """What is known of one of the original node's inputs."""
        return self.node.graph.fact(self.node.input(index))

    def value(self, index: int) -> Array | None:
        """One of the original node's inputs, if it is there and constant."""
        name = self.node.input(index)
        return folding.constant(self.node.graph, name) if name else None

    def integers(self, index: int, what: str) -> list[int] | None:
        """An input that must be constant; None if it is left out."""
        if not self.node.input(index):
            return None
        value = self.value(index)
        if value is None:
            raise ConvertError(f"its input '{what}' is not constant")
        if value.dtype.kind not in "iu":
            raise Malformed(f"its input '{what}' holds no integers")
        return list(value.ravel().tolist())

    def known_rank(self) -> int:
        if self.rank is None:
            raise ConvertError("the rank of its input is unknown")
        return self.rank

    def known_type(self, index: int = 0) -> int:
        if not self.fact(index).dtype:
            raise ConvertError("the type of an input is unknown, or differs between calls")
        return self.fact(index).dtype

    def ints(self, value: Any) -> str:
        """Add an int64 constant before the node."""
        return self.before.constant(value, np.int64)

    def length(self, axis: int | list[int]) -> str:
        """Add nodes that measure the first input: a scalar for one axis, a vector for a list."""
        shape = self.before.op("Shape", self.node.inputs[0])
        return self.before.op("Gather", shape, self.ints(axis))

    def get(self, name: str, default: Any = None) -> Any:
        """An attribute as earlier adapters have left it, or else as the original node has it."""
        for attribute in self.proto.attribute:
            if attribute.name == name and not attribute.ref_attr_name:
                return helper.get_attribute_value(attribute)
        return self.node.attribute(name, default)

    def pop(self, name: str, default: Any = None) -> Any:
        value = self.get(name, default)
        self.drop(name)
        return value

    def drop(self, name: str) -> None:
        for attribute in [found for found in self.proto.attribute if found.name == name]:
            self.proto.attribute.remove(attribute)

    def set(self, name: str, value: Any) -> None:
        self.drop(name)
        self.proto.attribute.append(helper.make_attribute(name, value))

    def become(self, op_type: str, *inputs: str) -> None:
        """Turn into a node of another operator, with no attributes."""
        self.proto.op_type = op_type
        self.proto.input[:] = inputs
        del self.proto.attribute[:]

    def set_input(self, index: int, name: str) -> None:
        self.proto.input.extend([""] * (index + 1 - len(self.proto.input)))
        self.proto.input[index] = name

    def to_input(self, name: str, index: int, dtype: Any = np.int64, default: Any = None) -> None:
        """Turn an attribute into an input."""
        try:
            value = self.pop(name, default)
        except Varies:
            self.set_input(index, self._by_reference(name, dtype))
            return
        if value is not None and value != []:
            with np.errstate(over="ignore"):
                array = call_numpy(np.asarray, value, dtype)
            self.set_input(index, self.before.constant(array, role=name))

    def _by_reference(self, name: str, dtype: Any) -> str:
        """A Constant that takes the function's attribute, where every call gives one."""
        attribute = next(found for found in self.proto.attribute if found.name == name)
        if attribute.type not in _CONSTANTS or None in self.node.choices(attribute):
            raise Varies(f"attribute '{name}' differs between calls")
        if self.opset < 12:
            raise ConvertError(
                f"its attribute '{name}' differs between calls, which needs opset 12"
            )
        holder, own_type = _CONSTANTS[attribute.type]
        result = self.before.op("Constant")
        self.before.nodes[-1].attribute.add(
            name=holder, type=attribute.type, ref_attr_name=attribute.ref_attr_name
        )
        self.drop(name)
        wanted = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return result if wanted == own_type else self.before.op("Cast", result, to=wanted)

    def to_typed_input(self, name: str, index: int, default: float | None = None) -> None:
        """Turn a float attribute into an input of the data's type."""
        if self.dtype == onnx.TensorProto.STRING:
            raise Malformed("its input is text")
        if self.dtype:
            self.to_input(name, index, numpy_type(self.dtype), default)
        elif (value := self.pop(name, default)) is not None:
            if self.opset < 15:
                raise ConvertError("the type of its input is unknown")
            bound = self.before.constant(value, np.float32, name)
            self.set_input(index, self.before.op("CastLike", bound, self.node.inputs[0]))

    def varies(self, name: str) -> bool:
        """Whether an attribute differs between the calls of the node's function."""
        try:
            self.node.attribute(name)
        except Varies:
            return True
        return False

    def count(self, name: str) -> int | None:
        """How many items a list attribute has; None if it is absent or differs between calls."""
        try:
            return len(self.get(name, ())) or None
        except Varies:
            return None

    def drop_outputs(self, why: str) -> None:
        """Keep the first output alone. Refuses with `why` if another has a consumer."""
        if any(map(self.node.graph.is_needed, self.proto.output[1:])):
            raise ConvertError(why)
        del self.proto.output[1:]

    def take_output(self) -> tuple[str, str]:
        """Rename the first output, so that a new node can make it. Gives the old and new names."""
        output = self.proto.output[0]
        self.proto.output[0] = self.node.graph.model.new_name(f"{output}/inner")
        return output, self.proto.output[0]

    def follow_with(self, op_type: str, *others: str, position: int = 0, **attributes: Any) -> None:
        """Pass the first output through a new node, at `position` among its other inputs."""
        output, inner = self.take_output()
        inputs = (*others[:position], inner, *others[position:])
        self.after.op(op_type, *inputs, output=output, **attributes)

    def cast_inputs(self, dtype: int) -> None:
        """Give every input one type. A small constant stays a constant."""
        for index, name in enumerate(self.node.inputs):
            fact = self.fact(index)
            if not name or fact.dtype == dtype:
                continue
            if fact.constant is None:
                self.set_input(index, self.before.op("Cast", name, to=dtype))
            else:
                self.set_input(index, self.before.constant(fact.constant.astype(numpy_type(dtype))))

    def replace_by(self, *results: str) -> None:
        """Leave the node out. These outputs of the nodes before it stand for its own."""
        for result, name in zip(results, self.proto.output, strict=False):
            if name:
                self.before.finish(result, name)
        self.replaced = True

    def apply(self) -> tuple[Node | None, list[Node]]:
        """Put the edit in the node's place. Gives the new node, if one is left, and the others."""
        if not self.replaced and self.proto == self.node.proto:
            return self.node, []
        place = len(self.before.nodes)
        if not self.replaced:
            self.before.nodes.append(self.proto)
        self.before.nodes += self.after.nodes
        self.before.tensors += self.after.tensors
        graph = self.node.graph
        added = splice(graph, [self.node], self.before.nodes, self.before.tensors, graph.opset)
        for node in added:
            node.opset = None  # what an adapter adds means the same in all later opsets
        own = None if self.replaced else added.pop(place)
        return own, added
