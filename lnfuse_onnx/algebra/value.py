"""What the algebra knows of one tensor."""

from __future__ import annotations

from typing import NamedTuple

from ..graph.graph import Node
from .layout import Layout
from .polynomial import Polynomial


class Flaw(NamedTuple):
    """A node that was read as if it did no harm, so that what it spoils can still be explained."""

    kind: str
    node: Node


class Value(NamedTuple):
    polynomial: Polynomial
    layout: Layout
    flaw: Flaw | None = None
    summed: bool = False
    """Whether a root was taken of a sum of squares that no count had divided."""
    floor: int = 0
    """The highest rank among the constants that went into it."""
    doubt: Flaw | None = None
    """A node at which floating point parts from the polynomial. It forbids fusing as a flaw does,
    and is given as the reason only where the polynomial is a norm."""


class Unsupported(ValueError):
    """The result is no polynomial that is of use, and so counts as a parameter."""


def flawed(value: Value, kind: str, node: Node) -> Value:
    return value._replace(flaw=value.flaw or Flaw(kind, node))


def doubted(value: Value, kind: str, node: Node) -> Value:
    return value._replace(doubt=value.doubt or Flaw(kind, node))
