"""Check the axes and lists that a node names, and raise `Malformed` for impossible ones."""

from __future__ import annotations

from collections.abc import Sized

from .errors import Malformed
from .graph import Node, data_inputs

__all__ = ["Node", "axis_index", "data_inputs", "permutation", "same_length"]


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
