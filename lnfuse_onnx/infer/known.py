"""Infer a node once for all that are alike, as the layers of a model are."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from ..graph.facts import Fact, symbols_of
from ..graph.graph import Node

_ALWAYS_INFERRED = frozenset({"Constant", "Gather"})
"""A Constant's attribute may be large, and a Gather looks at where its data comes from."""


class KnownNodes:
    """The results of the nodes that have been inferred in one walk through a model."""

    def __init__(self, infer: Callable[[Node, int], list[Fact]]) -> None:
        self._infer = infer
        self._results: dict[Hashable, list[Fact]] = {}

    def outputs(self, node: Node) -> list[Fact]:
        """Give the facts of a node's outputs, from an earlier node if one is alike."""
        graph = node.graph
        inputs = [graph.fact(name) for name in node.inputs]
        key = _key(node, inputs)
        if found := self._results.get(key):
            return found
        found = self._infer(node, graph.opset)
        # A length that is not in the inputs' facts, as after a NonZero or a Shape of a tensor of
        # unknown rank, is another one each time.
        if key and set(symbols_of(found)) <= set(symbols_of(inputs)):
            self._results[key] = found
        return found


def _key(node: Node, inputs: list[Fact]) -> Hashable | None:
    """Give all that the facts of a node's outputs depend on, or None if that is not simple."""
    if node.op in _ALWAYS_INFERRED or node.graph.root.calls:  # a call may set the attributes
        return None
    parts: list[Hashable] = [node.op, node.graph.opset, *map(bool, node.inputs + node.outputs)]
    for dtype, shape, value, fill in inputs:
        if fill is not None or (value is not None and value.dtype == object):
            return None
        parts.append((dtype, shape, None if value is None else value.tobytes()))
    parts += [attribute.SerializeToString() for attribute in node.proto.attribute[:]]
    return tuple(parts)
