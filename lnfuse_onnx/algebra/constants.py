"""The numbers in tensors that are free of x."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from ..base.dtypes import FLOATS, Array
from ..graph import folding
from ..graph.graph import Graph
from ..graph.sizes import Dim, Shape, Size, substitute, unrounded

_ON_LENGTHS = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
}


def uniform(graph: Graph, name: str, shape: Shape, lengths: Mapping[str, Dim]) -> Any:
    """The finite number, or the length, that every element of a tensor is; otherwise None.

    `shape` is that of x, and `lengths` are assumed for its symbols.
    """
    fact = graph.fact(name)
    number = fact.uniform
    if number is None and fact.value is None:  # too large for its fact to hold the elements
        number = _repeated_element(graph, name)
    if number is None and lengths and fact.dtype in FLOATS:
        number = _computed_from_lengths(graph, name, shape, lengths)

    if isinstance(number, Size):
        return substitute(number, lengths)
    if not isinstance(number, int | float | Fraction) or not math.isfinite(number):
        return None
    if fact.dtype not in FLOATS:
        return float(number)
    # It is allowed the rounding of the type that it is used in, whatever it was stored as.
    assumed_shape = tuple(substitute(dim, lengths) for dim in shape) if lengths else shape
    return unrounded(float(number), fact.dtype, assumed_shape)


def _repeated_element(graph: Graph, name: str) -> float | None:
    array = _real_constant(graph, name)
    if array is None or not array.size or not (array == array.flat[0]).all():
        return None
    return float(array.flat[0])


def _computed_from_lengths(
    graph: Graph, name: str, shape: Shape, lengths: Mapping[str, Dim]
) -> float | None:
    """Arithmetic such as N − 1, which is no Size, and is a number once N is assumed."""
    node = graph.original_producer(name)
    if node is None or node.op not in _ON_LENGTHS or not folding.measures(graph, name):
        return None
    left, right = (uniform(graph, operand, shape, lengths) for operand in node.inputs)
    if not isinstance(left, int | float) or not isinstance(right, int | float):
        return None
    if node.op == "Div" and right == 0:
        return None
    return float(_ON_LENGTHS[node.op](left, right))


def peak(graph: Graph, name: str, exponent: float) -> float:
    """The largest magnitude in a power of a parameter; 1 unless that is a finite constant."""
    array = _real_constant(graph, name)
    if array is None:
        return 1.0
    with np.errstate(all="ignore"):
        largest = float((np.abs(array.astype(np.float64)) ** exponent).max(initial=0))
    return largest if math.isfinite(largest) else 1.0


def _real_constant(graph: Graph, name: str) -> Array | None:
    """A constant's elements, unless they are strings or complex numbers."""
    array = folding.constant(graph, name)
    return None if array is None or array.dtype.kind in "OSUc" else array
