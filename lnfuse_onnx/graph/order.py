"""Put nodes into dependency order."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Mapping

from ..base.errors import damaged
from .node import Node


def in_dependency_order(unsorted: Iterable[Node], producers: Mapping[str, Node]) -> list[Node]:
    """The nodes, of which as few as possible have moved. Each gets its index as its position."""
    nodes = sorted(unsorted, key=lambda node: node.position)
    _renumber(nodes)
    needs = [_source_positions(node, producers) for node in nodes]
    in_order = all(max(need, default=-1) < position for position, need in enumerate(needs))
    if not in_order:
        nodes = _ordered(nodes, needs)
        _renumber(nodes)
    return nodes


def _source_positions(node: Node, producers: Mapping[str, Node]) -> set[int]:
    sources = filter(None, map(producers.get, node.reads()))
    return {int(source.position) for source in sources}


def _renumber(nodes: list[Node]) -> None:
    for position, node in enumerate(nodes):
        node.position = position


def _ordered(nodes: list[Node], needs: list[set[int]]) -> list[Node]:
    """Sort topologically, taking the earliest ready node each time. `needs` holds positions."""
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
