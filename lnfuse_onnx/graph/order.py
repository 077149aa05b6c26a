"""Sort nodes topologically."""

from __future__ import annotations

import heapq
from typing import TypeVar

from ..base.errors import damaged

T = TypeVar("T")


def topological_order(nodes: list[T], needs: list[set[int]]) -> list[T]:
    """The nodes with each after its producers, and as few of them moved as possible.

    `needs` holds the positions of each node's producers, and is used up.
    """
    if all(max(need, default=-1) < position for position, need in enumerate(needs)):
        return nodes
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
