"""One node of a graph, and the reading of its attributes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Sized
from typing import TYPE_CHECKING, Any

import onnx
from onnx import helper

from ..base.protos import STANDARD
from .errors import Malformed, Varies
from .schemas import interface_of

if TYPE_CHECKING:
    from .graph import Graph


_MALFORMED = "malformed::"


class Node:
    """One operator in a graph."""

    __slots__ = (
        "bodies",
        "graph",
        "inputs",
        "is_new",
        "op",
        "opset",
        "outputs",
        "position",
        "proto",
    )

    def __init__(self, proto: onnx.NodeProto, graph: Graph, position: float) -> None:
        self.proto = proto
        self.graph = graph
        self.position = position
        # Going through a slice of a repeated field takes half as long as going through the field.
        self.inputs: tuple[str, ...] = tuple(proto.input[:])
        self.outputs: tuple[str, ...] = tuple(proto.output[:])
        standard = proto.domain in STANDARD and not self.function
        self.op: str = proto.op_type if standard else f"{proto.domain}::{proto.op_type}"
        """The operator's type, after `domain::` unless it is a standard one.

        A node that must not be looked into has a domain of its own, so that nothing matches it.
        """
        self.bodies: dict[str, Graph] = {}
        self.is_new = False
        """Whether this run made the node. No later rewrite looks into such a node."""
        self.opset: int | None = graph.opset
        """The opset that it is written for; None if it means the same in all later ones."""

    @property
    def function(self) -> onnx.FunctionProto | None:
        """The local function that this node calls."""
        functions, proto = self.graph.model.functions, self.proto
        if not functions:
            return None
        return functions.get((proto.domain, proto.op_type, proto.overload))

    @property
    def label(self) -> str:
        """The node's name, or that of its result where it has none."""
        return str(self.proto.name or next(filter(None, self.outputs), self.proto.op_type))

    def __str__(self) -> str:
        return f"{self.op.removeprefix(_MALFORMED)} '{self.label}'"

    @property
    def malformed(self) -> bool:
        """Whether it was found not to fit its operator, and so is hidden from every match."""
        return self.op.startswith(_MALFORMED)

    def fits(self, opset: int) -> bool:
        """Whether it has the inputs, outputs and attributes that its operator takes in an opset."""
        interface = interface_of(self.op.removeprefix(_MALFORMED), opset)
        return interface is None or interface.admits(self.proto, self.inputs, self.outputs)

    def hide_if_malformed(self) -> None:
        if not self.fits(self.graph.opset):
            self.op = _MALFORMED + self.op

    def input(self, index: int) -> str:
        """The name of an input; empty if it is left out."""
        return self.inputs[index] if index < len(self.inputs) else ""

    def choices(self, attribute: onnx.AttributeProto) -> Sequence[onnx.AttributeProto | None]:
        """What an attribute is at each call of the enclosing function; None where it is unset."""
        if not attribute.ref_attr_name:
            return [attribute]
        calls = self.graph.root.calls
        return [call.get(attribute.ref_attr_name) for call in calls] or [None]

    def attribute(self, name: str, default: Any = None) -> Any:
        """An attribute's value. One that a function's caller gives may be `Unreadable`."""
        for attribute in self.proto.attribute[:]:
            if attribute.name != name:
                continue
            if attribute.ref_attr_name:
                return self._passed_in(attribute, default)
            return _value_of(attribute, default)
        return default

    def _passed_in(self, reference: onnx.AttributeProto, default: Any) -> Any:
        """The value that every call of the enclosing function gives to an attribute."""
        name, choices = reference.name, self.choices(reference)
        interface = interface_of(self.op, self.graph.opset)
        if interface and not all(interface.admits_value(name, choice) for choice in choices):
            raise Malformed(f"a call leaves out attribute '{name}' of {self}, or mistypes it")
        first, *rest = (_value_of(choice, default) for choice in choices)
        if any(other != first for other in rest):
            raise Varies(f"attribute '{name}' of {self} differs between calls")
        return first

    def at_first_call(self) -> onnx.NodeProto:
        """A copy that stands alone: it has the attributes that its function's first call gives."""
        proto = helper.make_node(self.proto.op_type, self.inputs, self.outputs)
        for attribute in self.proto.attribute:
            if (choice := self.choices(attribute)[0]) is not None:
                proto.attribute.append(choice)
                proto.attribute[-1].name = attribute.name
        return proto

    def reads(self) -> Iterator[str]:
        """The names that it needs, with those that its subgraphs take from outside."""
        yield from filter(None, self.inputs)
        for body in self.bodies.values():
            needed = [name for node in body.nodes for name in node.reads()] + body.outputs
            yield from (name for name in needed if name not in body.defined)


def _value_of(attribute: onnx.AttributeProto | None, default: Any) -> Any:
    if attribute is None or attribute.type == attribute.UNDEFINED:
        return default
    if attribute.ref_attr_name:
        raise Malformed(f"the default of attribute '{attribute.name}' is itself a reference")
    return helper.get_attribute_value(attribute)


def data_inputs(node: Node) -> tuple[str, ...]:
    """The inputs whose values a node reads, and not only their shape or type."""
    if node.op in ("Shape", "Size"):
        return ()
    return node.inputs[:1] if node.op == "CastLike" else node.inputs


def axis_index(axis: int, rank: int) -> int:
    """An axis as a position from 0. A negative one counts from the end."""
    if not -rank <= axis < rank:
        raise Malformed(f"a tensor of rank {rank} has no axis {axis}")
    return axis % rank


def permutation(node: Node, rank: int) -> list[int]:
    """For each axis of a Transpose's result, the axis of its input, as a position from 0."""
    perm = node.attribute("perm")
    if not perm:
        return list(reversed(range(rank)))
    order = [axis_index(axis, rank) for axis in perm]
    if sorted(order) != list(range(rank)):
        raise Malformed(f"{perm} is no permutation of {rank} axes")
    return order


def same_length(what: str, *lists: Sized) -> None:
    """Require lists that a node pairs up, such as a Slice's starts and ends, to be equally long."""
    if len(set(map(len, lists))) > 1:
        raise Malformed(f"the {what} differ in length")
