"""Evaluate the nodes downstream of a tensor x into polynomials."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..base.dtypes import FLOATS
from ..graph import folding
from ..graph.graph import Graph, Node, data_inputs
from ..graph.sizes import Dim, Size, product, substitute, unrounded
from . import domain
from . import layout as layouts
from . import polynomial as poly
from .layout import Layout, Slot
from .meanings import MEANING, POINTWISE_MEANING, understands
from .polynomial import Polynomial
from .value import Flaw, Unsupported, Value, doubted, flawed

_DEEPEST = 48
_MOST_TENSORS = 400
_OPEN_RANK = 6
"""An x of unknown rank is given this many axes, and only negative ones may be named."""

_RESCALING = frozenset({"Mul", "Div", "Pow", "Einsum", *folding.CASTS})

_ON_LENGTHS = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
}


class Algebra:
    """The values of a graph's tensors in terms of x. `lengths` are assumed for its symbols."""

    def __init__(
        self,
        graph: Graph,
        x: str,
        lengths: Mapping[str, Dim] | None = None,
        *,
        pointwise: bool = False,
    ) -> None:
        self.pointwise = pointwise
        self.graph = graph
        self.x = x
        self.lengths = dict(lengths or {})
        shape = graph.fact(x).shape
        self.open = shape is None
        self.shape = (
            tuple(graph.trailing(x, a) for a in range(-_OPEN_RANK, 0)) if shape is None else shape
        )
        layout = layouts.own(self.shape)
        self.input = poly.Input(frozenset(layouts.full_axes(layout)))
        self._values: dict[str, Value | None] = {x: Value(poly.atom(self.input), layout)}
        self._start = self._add_views()

    def _add_views(self) -> float:
        """What x was reshaped from is x too, where its axes are merged ones of x."""
        value = self._values[self.x]
        node = self.graph.producers.get(self.x)
        while value and node and node.op in folding.RESHAPES and not node.fresh and not self.open:
            shape = self.graph.fact(node.inputs[0]).shape
            if shape is None or not (view := layouts.regrouped(value.layout, self.shape, shape)):
                break
            self._values[node.inputs[0]] = value._replace(layout=view)
            node = self.graph.producers.get(node.inputs[0])
        return node.position if node else -1

    def value(self, name: str, depth: int = 0) -> Value | None:
        """A tensor in terms of x; None if it is free of x or made in some other way."""
        if name in self._values:
            return self._values[name]
        node, result = self.graph.producers.get(name), None
        near = depth < _DEEPEST and len(self._values) < _MOST_TENSORS
        if near and node and node.position > self._start and understands(node, self.pointwise):
            values = [self.value(operand, depth + 1) for operand in data_inputs(node)]
            if any(values):
                try:
                    meanings = POINTWISE_MEANING if self.pointwise else MEANING
                    result = meanings[node.op](self, node, values)
                except folding.MALFORMED:
                    result = None
            if result and node.op in _RESCALING:
                result = self._within_range(node, result)
        self._values[name] = result
        return result

    def _within_range(self, node: Node, value: Value) -> Value:
        dtype = self.graph.fact(node.outputs[0]).dtype
        outside = domain.leaves_range(value.polynomial, dtype, self._peak)
        return doubted(value, "range", node) if outside else value

    def _peak(self, name: str, exponent: float) -> float:
        """The largest magnitude in a power of a parameter; 1 unless that is a finite constant."""
        array = folding.constant(self.graph, name)
        if array is None:
            return 1.0
        with np.errstate(all="ignore"):
            peak = float((np.abs(array.astype(np.float64)) ** exponent).max(initial=0))
        return peak if math.isfinite(peak) else 1.0

    def count(self, axes: Sequence[int] | frozenset[int]) -> Polynomial:
        return poly.number(substitute(product(self.shape[axis] for axis in axes), self.lengths))

    def operands(
        self, node: Node, values: Sequence[Value | None], pad: Sequence[int] = ()
    ) -> tuple[list[Polynomial], Value]:
        """The polynomials of a node's operands, and all else that their broadcast has.

        `pad` gives the axes of length 1 that each operand is taken to have after its own.
        """
        pad = pad or [0] * len(values)
        known = [(v, v.layout + (Slot(),) * n) for v, n in zip(values, pad, strict=True) if v]
        layout = known[0][1]
        flaw = next((value.flaw for value, _ in known if value.flaw), None)
        for _, other in known[1:]:
            if not (both := layouts.merged(layout, other)):
                flaw = flaw or Flaw("misaligned", node)
            layout = both or max(layout, other, key=len)
        floor = max(value.floor for value, _ in known)
        polynomials = []
        for name, value, extra in zip(node.inputs, values, pad, strict=False):
            if value:
                polynomials.append(value.polynomial)
                continue
            polynomial, layout = self._free(name, layout, extra, factor=node.op == "Mul")
            polynomials.append(polynomial)
            floor = max(floor, self.graph.fact(name).rank or 0)
        summed = any(value.summed for value, _ in known)
        doubt = next((value.doubt for value, _ in known if value.doubt), None)
        return polynomials, Value({}, layout, flaw, summed, floor, doubt)

    def _free(self, name: str, layout: Layout, pad: int, factor: bool) -> tuple[Polynomial, Layout]:
        """An operand that is free of x: a number, a length or a parameter."""
        shape = self.graph.fact(name).shape
        if shape is None:  # it may lie along any axis, so each must be in its place
            if [slot.axes for slot in layout] != [s.axes for s in layouts.own(self.shape)]:
                raise Unsupported
            along = tuple(slot.axes for slot in layout)
            return poly.atom(poly.Parameter(name, along)), layouts.own(self.shape)
        slots = list(layouts.padded(layout, len(shape) + pad))
        along_axes, fits = [], True
        for index, dim in enumerate(shape, -len(shape) - pad):
            if dim != 1:
                beyond = index < -len(self.shape) and len(layout) >= len(self.shape)
                axes = slots[index].axes or ((index,) if beyond else ())
                if not axes:
                    raise Unsupported
                fits = fits and not beyond and dim == product(self.shape[a] for a in axes)
                slots[index] = Slot(axes, True)
            along_axes.append(slots[index].axes if dim != 1 else ())
        number = self.uniform(name) if fits else None
        if number is None or (factor and number == 0):  # a scale of zeros must not erase the norm
            return poly.atom(poly.Parameter(name, tuple(along_axes))), tuple(slots)
        return poly.number(number), tuple(slots)

    def uniform(self, name: str) -> Any:
        """The finite number, or the length, that every element of a tensor is."""
        fact = self.graph.fact(name)
        value = fact.uniform
        if value is None and fact.value is None:
            array = folding.constant(self.graph, name)
            if array is not None and array.size and (array == array.flat[0]).all():
                value = array.flat[0]
        if value is None and self.lengths and (node := self.graph.producer(name)):
            if node.op in _ON_LENGTHS and folding.measures(self.graph, name):
                # N − 1 is no Size, and is a number once N is assumed.
                operands = [self.uniform(operand) for operand in node.inputs]
                numbers = all(isinstance(operand, int | float) for operand in operands)
                value = (
                    _ON_LENGTHS[node.op](*operands) if numbers and fact.dtype in FLOATS else None
                )
        if value is None or isinstance(value, Size):
            return substitute(value, self.lengths)
        if not math.isfinite(value := float(value)):
            return None
        if fact.dtype not in FLOATS:
            return value
        shape = tuple(substitute(dim, self.lengths) for dim in self.shape)
        # It is allowed the rounding of the type that it is used in, whatever it was stored as.
        return unrounded(value, fact.dtype, shape)

    def positions(
        self, node: Node, value: Value, axes: list[int], rank: int
    ) -> tuple[set[int], Value]:
        """Axes that a node names, as indexes into a layout of `rank` slots."""
        if self.open and any(axis >= 0 for axis in axes):
            value = flawed(value, "rank", node)
        elif not self.open and self.graph.fact(node.inputs[0]).rank != len(value.layout):
            raise Unsupported
        return {range(rank)[axis] for axis in axes}, value

    def added(self, node: Node, rest: Value, addends: Sequence[Polynomial]) -> Value:
        """The sum of some polynomials, with all else taken from `rest`."""
        total = rest._replace(polynomial=poly.add(*addends))
        return (
            doubted(total, "cancels", node) if domain.rounds(addends, total.polynomial) else total
        )

    def raised(self, node: Node, value: Value, exponent: float) -> Value:
        base, summed = value.polynomial, value.summed
        if exponent % 1 and not poly.is_non_negative(base):
            value = doubted(value, "sign", node)
        if (exponent % 1 or exponent < 0) and (factor := poly.leading_factor(base)):
            summed = any(poly.equal(factor, self.count(m.axes)) for m in poly.moments(base))
        return value._replace(polynomial=poly.power(base, exponent), summed=summed)
