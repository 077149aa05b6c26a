"""A searchable view of one scope of a model: the main graph, a subgraph or a function's body."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import TYPE_CHECKING, Any

import onnx
from onnx import helper

from ..base.errors import damaged
from ..base.protos import STANDARD, subgraphs
from .facts import UNKNOWN, Fact
from .schemas import interface_of
from .sizes import Dim, Size, unknown

if TYPE_CHECKING:
    from .model import Model


class Unreadable(Exception):
    """Nothing can be known of what a node computes, and the model is the cause."""


class Varies(Unreadable):
    """An attribute or an operand is not the same in every run or at every call."""


class Malformed(Unreadable):
    """A node's operands or attributes make no sense for its operator."""


_MALFORMED = "malformed::"


class Node:
    """One operator in a graph."""

    __slots__ = (
        "bodies",
        "fresh",
        "graph",
        "inputs",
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
        self.inputs: tuple[str, ...] = tuple(proto.input)
        self.outputs: tuple[str, ...] = tuple(proto.output)
        standard = proto.domain in STANDARD and not self.function
        self.op: str = proto.op_type if standard else f"{proto.domain}::{proto.op_type}"
        """The operator's type, after `domain::` unless it is a standard one.

        A node that must not be looked into has a domain of its own, so that nothing matches it.
        """
        self.bodies: dict[str, Graph] = {}
        self.fresh = False
        """Whether this run made the node. No later rewrite looks into such a node."""
        self.opset: int | None = graph.opset
        """The opset that it is written for; None if it means the same in all later ones."""

    @property
    def function(self) -> onnx.FunctionProto | None:
        """The local function that this node calls."""
        functions, proto = self.graph.model.functions, self.proto
        return functions.get((proto.domain, proto.op_type, proto.overload)) if functions else None

    @property
    def label(self) -> str:
        """The node's name, or that of its result where it has none."""
        return str(self.proto.name or next(filter(None, self.outputs), self.proto.op_type))

    def __str__(self) -> str:
        return f"{self.op.removeprefix(_MALFORMED)} '{self.label}'"

    @property
    def malformed(self) -> bool:
        """Whether it lacks the inputs, outputs or attributes that its operator takes."""
        return self.op.startswith(_MALFORMED)

    def hide_if_malformed(self) -> None:
        interface = interface_of(self.op, self.graph.opset)
        if interface and not interface.admits(self.proto, self.inputs, self.outputs):
            self.op = _MALFORMED + self.op

    def input(self, index: int) -> str:
        return self.inputs[index] if index < len(self.inputs) else ""

    def choices(self, attribute: onnx.AttributeProto) -> Sequence[onnx.AttributeProto | None]:
        """What an attribute is at each call of the enclosing function; None where it is unset."""
        if not attribute.ref_attr_name:
            return [attribute]
        calls = self.graph.root.calls
        return [call.get(attribute.ref_attr_name) for call in calls] or [None]

    def attribute(self, name: str, default: Any = None) -> Any:
        """An attribute's value. One that a function's caller gives may be `Unreadable`."""
        for attribute in self.proto.attribute:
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

    def reads(self) -> Iterator[str]:
        """The names that it needs, with those that its subgraphs take from outside."""
        yield from filter(None, self.inputs)
        for body in self.bodies.values():
            inner = (name for node in body.nodes for name in node.reads())
            yield from (name for name in (*inner, *body.outputs) if name not in body.defined)


def _value_of(attribute: onnx.AttributeProto | None, default: Any) -> Any:
    if attribute is None or attribute.type == attribute.UNDEFINED:
        return default
    if attribute.ref_attr_name:
        raise Malformed(f"the default of attribute '{attribute.name}' is itself a reference")
    return helper.get_attribute_value(attribute)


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


class Graph:
    """The indexes of one scope. Every edit goes through it, so that they stay right."""

    def __init__(
        self,
        proto: onnx.GraphProto | onnx.FunctionProto,
        model: Model,
        key: tuple[str, ...],
        opset: int,
        parent: Graph | None = None,
    ) -> None:
        self.proto = proto
        self.model = model
        self.key = key
        """Names this scope, in the model before and after it is edited."""
        self.opset = opset
        self.parent = parent
        self.root: Graph = parent.root if parent else self
        self.calls: list[dict[str, onnx.AttributeProto]] = []
        """For a function's body, the attributes of its calls, with no set of them twice."""
        self.call_count = 1
        """How many copies of a function's body there would be, with every call inlined."""
        self.facts: dict[str, Fact] = {}
        self.lengths: dict[tuple[str, int], Size] = {}
        self.initializers: dict[str, onnx.TensorProto] = {}
        """Those that are constants: one that is also an input can be overridden."""
        self.producers: dict[str, Node] = {}
        self._readers: dict[str, dict[Node, None]] = {}
        self._removed: dict[Node, None] = {}
        self._changed = False
        if isinstance(proto, onnx.FunctionProto):
            self.inputs, self.outputs = list(proto.input), list(proto.output)
            self.defined = set(self.inputs)
        else:
            self.inputs = [value.name for value in proto.input]
            self.outputs = [value.name for value in proto.output]
            variable = model.trained | set(self.inputs if model.proto.ir_version >= 4 else ())
            self.initializers = {t.name: t for t in proto.initializer if t.name not in variable}
            self.defined = {*self.inputs, *(tensor.name for tensor in proto.initializer)}
            self.defined.update(tensor.values.name for tensor in proto.sparse_initializer)
        self._pinned = set(model.trained)
        self.nodes = {Node(node, self, i): None for i, node in enumerate(proto.node)}
        model.graphs.append(self)
        self._index()

    def _index(self) -> None:
        for node in self.nodes:
            self._define(node)
        for node in self.nodes:
            self._listen(node)
            for name, body in subgraphs(node.proto.attribute):
                key = (*self.key, next(filter(None, node.outputs), ""), name)
                node.bodies[name] = Graph(body, self.model, key, self.opset, self)
        annotations = getattr(self.proto, "quantization_annotation", ())
        annotated = [e.value for note in annotations for e in note.quant_parameter_tensor_names]
        for name in (*self.outputs, *annotated):
            if scope := self.scope_of(name):
                scope._pinned.add(name)
            elif name in self.outputs:
                raise damaged(f"nothing defines the output '{name}'")
        self._sort()

    def _define(self, node: Node) -> None:
        for name in filter(None, node.outputs):
            twin = self.producers.get(name)
            if twin and twin.proto.op_type == node.op == "Constant":
                # onnxruntime takes the last of these. Both are kept, and neither value is used.
                twin.op = node.op = "ambiguous::Constant"
                self._pinned.add(name)
            elif name in self.defined:
                raise damaged(f"tensor '{name}' is defined twice")
            else:
                self.defined.add(name)
                self.producers[name] = node

    def _listen(self, node: Node) -> None:
        for name in filter(None, node.inputs):
            scope = self.scope_of(name)
            if scope is None:
                raise damaged(f"{node} has the undefined input '{name}'")
            scope._readers.setdefault(name, {})[node] = None

    def _sort(self) -> None:
        """Put the nodes in dependency order, moving as few as it takes."""
        nodes = sorted(self.nodes, key=lambda node: node.position)
        for position, node in enumerate(nodes):
            node.position = position
        needs = [
            {int(source.position) for name in node.reads() if (source := self.producers.get(name))}
            for node in nodes
        ]
        if any(need and max(need) >= position for position, need in enumerate(needs)):
            nodes = _ordered(nodes, needs)
            for position, node in enumerate(nodes):
                node.position = position
        self.nodes = dict.fromkeys(nodes)

    def scope_of(self, name: str) -> Graph | None:
        """The graph that defines a name: this one, or one that encloses it."""
        scope: Graph | None = self
        while scope and name not in scope.defined:
            scope = scope.parent
        return scope

    def producer(self, name: str) -> Node | None:
        """The node that makes a tensor, unless this run made it or its inputs are shadowed here."""
        node = self.producers.get(name)
        if node is None and self.parent and name not in self.defined:
            node = self.parent.producer(name)
            # A removed tensor keeps its fact, so its name goes on shadowing the outer one.
            if node and any(read in self.defined or read in self.facts for read in node.inputs):
                return None
            return node
        return None if node is None or node.fresh else node

    def readers(self, name: str) -> list[Node]:
        """The nodes that read a tensor, in subgraphs too."""
        return list((self.scope_of(name) or self)._readers.get(name, ()))

    def sole_reader(self, name: str) -> Node | None:
        """The one node that needs a tensor, if it is an original node of this graph."""
        readers = self._readers.get(name, ())
        if len(readers) != 1 or name in self._pinned:
            return None
        [reader] = readers
        return reader if reader.graph is self and not reader.fresh else None

    def fact(self, name: str) -> Fact:
        return self.facts.get(name) or (self.scope_of(name) or self).facts.get(name, UNKNOWN)

    def trailing(self, name: str, axis: int) -> Size:
        """The length of a negative axis of a tensor whose rank is unknown."""
        return (self.scope_of(name) or self).lengths.setdefault((name, axis), unknown())

    def assumable(self, dim: Dim | None) -> str | None:
        """The symbol of a length that is never known to be 1, and so may be taken for a scale's."""
        if isinstance(dim, Size) and dim.symbol not in self.model.sometimes_one:
            return dim.symbol
        return None

    def between(self, inputs: Iterable[str], outputs: Iterable[str]) -> list[Node]:
        """The nodes that carry data from `inputs` to `outputs`, in order."""
        reached = set(inputs)
        seen, pending, found = set(reached), list(outputs), set()
        # Nothing before the inputs depends on them, so the search stays near the site.
        sources = map(self.producers.get, reached)
        start = min((n.position if n and not n.fresh else -1 for n in sources), default=-1)
        while pending:
            name = pending.pop()
            if name not in seen and (node := self.producers.get(name)) and node.position >= start:
                seen.add(name)
                found.add(node)
                if self.fact(name).value is None:
                    pending += data_inputs(node)
        carrying = []
        for node in sorted(found, key=lambda node: node.position):
            if not reached.isdisjoint(data_inputs(node)):
                reached.update(node.outputs)
                carrying.append(node)
        return carrying

    def replace(
        self,
        old: Sequence[Node],
        new: Sequence[onnx.NodeProto],
        initializers: Iterable[onnx.TensorProto] = (),
    ) -> list[Node]:
        """Put new nodes in the place of old ones, and remove whatever that leaves unread."""
        for tensor in initializers:
            assert isinstance(self.proto, onnx.GraphProto)
            self.proto.initializer.append(tensor)
            self.initializers[tensor.name] = self.proto.initializer[-1]
            self.defined.add(tensor.name)
        last = max(node.position for node in old)
        loosened = [name for node in old for name in self._remove(node)]
        added = []
        for index, proto in enumerate(new, 1):
            self.proto.node.append(proto)
            node = Node(self.proto.node[-1], self, math.ceil(last) - 1 + index / len(new))
            node.fresh = True
            self.nodes[node] = None
            self._define(node)
            added.append(node)
        for node in added:
            self._listen(node)
        self._sweep([*loosened, *(name for node in added[:-1] for name in node.outputs)], old)
        return added

    def _remove(self, node: Node) -> list[str]:
        del self.nodes[node]
        self._removed[node] = None
        self._changed = True
        for name in filter(None, node.inputs):
            (self.scope_of(name) or self)._readers.get(name, {}).pop(node, None)
        for name in filter(None, node.outputs):
            del self.producers[name]
            self.defined.remove(name)
        return list(filter(None, node.inputs))

    def _sweep(self, names: list[str], replaced: Sequence[Node]) -> None:
        results = {name for node in replaced for name in node.outputs}
        while names:
            name = names.pop()
            scope = self.scope_of(name)
            if scope is None or name in results or scope.is_needed(name):
                continue
            if scope.initializers.pop(name, None) is not None:
                scope.defined.remove(name)
                scope._changed = True
            elif (node := scope.producers.get(name)) and not node.bodies:
                if not any(map(scope.is_needed, node.outputs)):
                    names += scope._remove(node)

    def is_output(self, name: str) -> bool:
        """Whether something other than a node needs the tensor."""
        return name in self._pinned

    def is_needed(self, name: str) -> bool:
        return name in self._pinned or bool(self._readers.get(name))

    def commit(self) -> None:
        """Bring the protobuf into line with the edits."""
        if not self._changed:
            return
        self._sort()
        places = {id(node.proto): node.position for node in self.nodes}
        self.proto.node.sort(key=lambda proto: places.get(id(proto), math.inf))
        del self.proto.node[len(places) :]
        gone = {name for node in self._removed for name in node.outputs} - self.defined
        if isinstance(self.proto, onnx.GraphProto):
            gone |= {tensor.name for tensor in self.proto.initializer} - self.defined
            drop(self.proto.initializer, gone)
            drop(self.proto.input, gone)  # below IR 4, constants are inputs too
        drop(self.proto.value_info, gone)
        self._removed, self._changed = {}, False


def data_inputs(node: Node) -> tuple[str, ...]:
    """The inputs whose values a node reads, and not only their shape or type."""
    if node.op in ("Shape", "Size"):
        return ()
    return node.inputs[:1] if node.op == "CastLike" else node.inputs


def drop(entries: Any, names: set[str]) -> None:
    """Remove the named entries from a repeated field, in one pass and without copying the rest."""
    if count := sum(entry.name in names for entry in entries):
        entries.sort(key=lambda entry: entry.name in names)
        del entries[-count:]


def _ordered(nodes: list[Node], needs: list[set[int]]) -> list[Node]:
    waiting: list[list[int]] = [[] for _ in nodes]
    for position, need in enumerate(needs):
        for source in need:
            waiting[source].append(position)
    ready = [position for position, need in enumerate(needs) if not need]
    ordered = []
    while ready:
        source = heapq.heappop(ready)
        ordered.append(nodes[source])
        for position in waiting[source]:
            needs[position].remove(source)
            if not needs[position]:
                heapq.heappush(ready, position)
    if len(ordered) < len(nodes):
        position = next(position for position, need in enumerate(needs) if need)
        for _ in nodes:  # this many steps back must end on the cycle itself
            position = min(needs[position])
        raise damaged(f"the graph has a cycle through {nodes[position]}")
    return ordered
