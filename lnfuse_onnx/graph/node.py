"""Read the axes, lists and equations that a node names. Impossible ones raise `Malformed`."""

from __future__ import annotations

from collections.abc import Sized

from .errors import Malformed
from .graph import Node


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


def einsum_terms(node: Node) -> tuple[list[str], str, bool]:
    """The labels of each of an Einsum's inputs, those of its output, and whether it names those.

    The ellipsis is one label, ".". An output that is not named has it first, and then the letters
    that come once, sorted.
    """
    equation = node.attribute("equation", b"").decode(errors="replace").replace(" ", "")
    left, arrow, output = equation.replace("...", ".").partition("->")
    terms = left.split(",")
    if len(terms) != len(node.inputs) or "." in equation.replace("...", ""):
        raise Malformed("its equation does not fit its inputs")
    if not arrow:
        once = sorted(label for label in left if label.isalpha() and left.count(label) == 1)
        output = ("." if "." in left else "") + "".join(once)
    return terms, output, bool(arrow)
