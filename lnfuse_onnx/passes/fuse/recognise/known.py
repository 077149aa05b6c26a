"""Prove a core once for all that are spelled alike.

Nodes with the same operators, attributes, wiring, constants, types and shapes compute the same
function, so the proof of one core holds for the others.
"""

from __future__ import annotations

from collections.abc import Hashable

from ....graph import folding
from ....graph.graph import Graph, Node
from .candidates import candidates
from .core import Finding, find_norms
from .norm import Norm
from .operand import ONE, ZERO

_LONGEST_CHAIN = 8


class KnownCores:
    """The centred cores that have been proved in one model."""

    def __init__(self) -> None:
        self._by_ops: dict[tuple[str, ...], dict[Hashable, Norm]] = {}
        """By the operators from the anchor to the core's end, and then by the whole spelling."""

    def find_norms(self, anchor: Node) -> Finding:
        """Give what `core.find_norms` gives, from an earlier proof if there is one."""
        graph, sources = anchor.graph, candidates(anchor)
        if not sources:
            return find_norms(anchor)
        # The first source is tried first, and a centred norm of it ends the search.
        source, ends = sources[0], _chain(anchor)
        for output, ops in ends.items():
            known = self._by_ops.get(ops)
            if known and (norm := known.get(_spelling(graph, source, output))):
                return Finding([norm._replace(source=source, output=output)], None)

        finding = find_norms(anchor)
        for norm in finding.norms:
            if norm.source == source and norm.output in ends and _names_only_its_ends(norm):
                if spelling := _spelling(graph, source, norm.output):
                    self._by_ops.setdefault(ends[norm.output], {})[spelling] = norm
        return finding


def _chain(anchor: Node) -> dict[str, tuple[str, ...]]:
    """Give each tensor after the anchor, with the operators so far, until the path forks.

    Where it does not fork, the moment goes into no other norm.
    """
    ends: dict[str, tuple[str, ...]] = {}
    ops: tuple[str, ...] = ()
    node: Node | None = anchor
    while node and node.outputs and len(ops) < _LONGEST_CHAIN:
        ops = ends[node.outputs[0]] = (*ops, node.op)
        node = node.graph.sole_consumer(node.outputs[0])
    return ends


def _names_only_its_ends(norm: Norm) -> bool:
    """Whether it is centred, and refers to no node, no other tensor and no assumed length."""
    is_bare = norm.scale is ONE and norm.bias is ZERO and norm.approximation is None
    return is_bare and norm.centred and not norm.unranked and not norm.lengths


def _spelling(graph: Graph, source: str, output: str) -> Hashable | None:
    """Give all that the nodes between two tensors are, without their names.

    None if they read anything but the source and small stored constants.
    """
    numbers, fact = {source: 0}, graph.fact(source)
    if fact.value is not None or fact.fill is not None:
        return None
    parts: list[Hashable] = [graph, fact.dtype, fact.shape]
    for node in graph.between([source], [output]):
        if node.is_new or len(node.outputs) != 1:
            return None
        operands: list[Hashable] = []
        for name in node.inputs:
            if name in numbers:
                operands.append(numbers[name])
                continue
            fact = graph.fact(name)
            if (value := fact.constant) is None or folding.stored(graph, name) is None:
                return None
            operands.append((fact.dtype, value.shape, value.tobytes()))
        attributes = [attribute.SerializeToString() for attribute in node.proto.attribute[:]]
        fact = graph.fact(node.outputs[0])
        parts.append((node.op, tuple(attributes), tuple(operands), fact.dtype, fact.shape))
        numbers[node.outputs[0]] = len(numbers)
    return tuple(parts)
