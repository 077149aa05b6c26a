"""What an operator's evaluation may ask about x and the tensors around it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any

from ..graph.graph import Graph
from ..graph.sizes import Dim, Shape, substitute
from . import constants
from . import layout as layouts
from . import polynomial as poly
from .polynomial import Polynomial
from .value import Value

_OPEN_RANK = 6
"""An x of unknown rank is given this many axes, and only negative ones may be named."""


class Context(ABC):
    """The tensor x of a graph, with the `lengths` that are assumed for the symbols in its shape."""

    def __init__(self, graph: Graph, x: str, lengths: Mapping[str, Dim]) -> None:
        self.graph = graph
        self.x = x
        self.lengths = {symbol: dim for symbol, dim in lengths.items() if dim != 0}
        """No length is taken to be 0, as a mean divides by it."""
        shape = graph.fact(x).shape
        self.open = shape is None
        """Whether the rank of x is unknown. `shape` then holds only its last axes."""
        if shape is None:
            shape = tuple(graph.trailing(x, axis) for axis in range(-_OPEN_RANK, 0))
        self.shape: Shape = shape
        self.input = poly.Input(frozenset(layouts.full_axes(layouts.own(shape))))
        """x, as an atom."""

    @abstractmethod
    def value(self, name: str) -> Value | None:
        """A tensor in terms of x; None if it is free of x or made in some other way."""

    def count(self, axes: Collection[int]) -> Polynomial:
        """The number of elements along some axes of x."""
        return poly.number(substitute(layouts.length(self.shape, axes), self.lengths))

    def uniform(self, name: str) -> Any:
        """The finite number, or the length, that every element of a tensor is; otherwise None."""
        return constants.uniform(self.graph, name, self.shape, self.lengths)
