"""The calls of local functions: their attributes, their order, and which of them are alike."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from graphlib import TopologicalSorter

import onnx

from ..base.protos import function_key
from ..graph.facts import Fact, renamed, symbols_of
from ..graph.graph import Graph, Node
from ..graph.model import Model
from ..graph.sizes import unknown

Attributes = dict[str, onnx.AttributeProto]


def callee(node: Node) -> Graph | None:
    """The body of the local function that a node calls."""
    function = node.function
    return node.graph.model.bodies[function_key(function)] if function else None


def callers_first(model: Model) -> list[tuple[Graph, list[Node]]]:
    """Each function that is called, with its calls, after all the functions that call it."""
    callers: dict[Graph, list[Node]] = defaultdict(list)
    within: dict[Graph, list[Node]] = defaultdict(list)
    for graph in model.graphs:
        within[graph.root] += graph.nodes
    reached = [model.main]
    for root in reached:  # grows as it is walked
        for node in within[root]:
            if body := callee(node):
                if body not in callers:
                    reached.append(body)
                callers[body].append(node)
    needs = {body: [node.graph.root for node in nodes] for body, nodes in callers.items()}
    order = TopologicalSorter(needs).static_order()
    return [(body, callers[body]) for body in order if body is not model.main]


def arguments(node: Node, body: Graph) -> list[Fact]:
    """What a call passes for each input of its function."""
    return [node.graph.fact(node.input(index)) for index in range(len(body.inputs))]


def omitted(body: Graph, callers: Sequence[Node]) -> dict[str, bool]:
    """The inputs that some of these calls leave out, each with whether all of them do."""
    found = {}
    for index, name in enumerate(body.inputs):
        omissions = {not n.input(index) or n.graph.omission(n.input(index)) for n in callers}
        if omissions != {None}:
            found[name] = omissions == {True}
    return found


def bindings(node: Node) -> Iterator[Attributes]:
    """The attributes that a call visits, for each call of the function that it is in."""
    assert node.function
    for outer in node.graph.root.calls or [{}]:
        bound = {default.name: default for default in node.function.attribute_proto}
        for attribute in node.proto.attribute:
            if not attribute.ref_attr_name:
                bound[attribute.name] = attribute
            elif attribute.ref_attr_name in outer:
                bound[attribute.name] = outer[attribute.ref_attr_name]
        yield bound


def distinct(calls: Iterable[Attributes]) -> list[Attributes]:
    """The attributes of these calls, with no set of them twice."""
    return list({_attributes_key(attributes): attributes for attributes in calls}.values())


def call_key(facts: Sequence[Fact], attributes: Attributes) -> Hashable:
    """What two calls share if they differ only in the names of their run-time lengths."""
    numbered = {symbol: unknown(f"#{i}") for i, symbol in enumerate(symbols_of(facts))}
    inputs = tuple(_fact_key(renamed(fact, numbered)) for fact in facts)
    return inputs, _attributes_key(attributes)


def _fact_key(fact: Fact) -> Hashable:
    elements = None if fact.value is None else fact.value.tolist()
    return fact.dtype, fact.shape, repr(elements), repr(fact.fill)


def _attributes_key(attributes: Attributes) -> Hashable:
    return frozenset((name, value.SerializeToString()) for name, value in attributes.items())
