"""From a reduction to the norms that it is the second moment of."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from ..algebra import layout as layouts
from ..algebra import polynomial as poly
from ..algebra.evaluate import Algebra
from ..algebra.meanings import MEANING, reduces, understands
from ..algebra.value import Value
from ..base.dtypes import FLOATS
from ..graph.graph import Graph, Node, data_inputs
from ..graph.site import Refusal
from ..graph.sizes import Dim
from ..match.pattern import op
from .form import Form, classify
from .norm import Norm
from .operand import ONE, ZERO, Operand, combine, read

REDUCTION = op(tuple(MEANING), where=reduces)
"""The anchor of every norm: a node that takes a sum or a mean."""

_MOST_INPUTS = 24
_MOST_NODES = 64
_UNCENTRED = "centring-differs"
"""The one refusal that is not final: x·a may yet have mean·a taken from it."""
# Why the RMSNorm of a difference is not the LayerNorm that it looks like.
_NEAR_LAYER_NORM = frozenset(
    {"axes-differ", "axes-misaligned", "mean-of-another-tensor", "wrong-count", "count-not-proven"}
    | {"shape-unknown", "quantised-inside", "altered-inside", "axes-not-constant"}
)


class LookAlike(NamedTuple):
    """Something that looks like a norm, between two tensors, and is none."""

    source: str
    output: str
    refusal: Refusal


class Finding(NamedTuple):
    norms: list[Norm]
    """One for each value that the moment normalises, each with as little around it as can be."""
    look_alike: LookAlike | None
    """Beside an RMSNorm, why it is not a LayerNorm."""


def examine(anchor: Node) -> Finding:
    """Try the tensors before a reduction as x. A LayerNorm wins over the RMSNorm inside it."""
    uncentred: list[Norm] = []
    misses: list[tuple[bool, LookAlike]] = []
    for x in _inputs(anchor):
        algebra = Algebra(anchor.graph, x)
        moment = algebra.value(anchor.outputs[0])
        if moment is None or not _is_own_moment(moment):
            continue
        norms, miss = _flood(algebra, anchor)
        if miss and miss.refusal.code == "count-not-proven":
            if lengths := _lengths_of_scale(algebra, moment, miss.output):
                norms = _flood(Algebra(anchor.graph, x, lengths), anchor)[0]
        if any(norm.centred for norm in norms):
            return Finding(norms, None)
        uncentred = uncentred or norms
        if miss and not norms:
            impure = any(isinstance(a, poly.Parameter) for a in poly.atoms(moment.polynomial))
            misses.append((impure, miss))
    ranked = [miss for _, miss in sorted(misses, key=lambda entry: entry[0])]
    if uncentred:
        source = anchor.graph.producer(uncentred[0].source)
        difference = source is not None and source.op in ("Sub", "Add")
        ranked = [
            miss
            for miss in ranked
            if difference and miss.refusal.code in _NEAR_LAYER_NORM and _feeds(miss, source)
        ]
    return Finding(uncentred, next(iter(ranked), None))


def _feeds(miss: LookAlike, difference: Node | None) -> bool:
    """Whether the miss is about x in `x − statistic`, and not about something further back."""
    assert difference
    others = [name for name in difference.inputs if name != miss.source]
    if len(others) != 1:
        return False
    node = difference.graph.producer(others[0])
    for _ in range(6):
        if node is None or reduces(node):
            return node is not None
        sources = map(difference.graph.producer, node.inputs) if understands(node) else ()
        node = next((s for s in sources if s and s.op != "Constant"), None)
    return False


def concludes(node: Node) -> bool:
    """Whether a node is the last of a norm that is still decomposed."""
    before = map(node.graph.producers.get, _upstream(node.outputs[0], node.graph))
    found = (
        examine(anchor) for anchor in before if anchor and reduces(anchor) and not anchor.fresh
    )
    return any(norm.output == node.outputs[0] for norms, _ in found for norm in norms)


def _upstream(start: str, graph: Graph) -> list[str]:
    """The nearest tensors that go into one through operators that the algebra knows."""
    found = [start]
    for name in found:  # grows as it is walked
        node = graph.producers.get(name)
        if node and understands(node) and len(found) <= _MOST_INPUTS:
            found += (operand for operand in dict.fromkeys(_varying(node)) if operand not in found)
    return found


def _varying(node: Node) -> list[str]:
    return [name for name in data_inputs(node) if name and node.graph.fact(name).uniform is None]


def _inputs(anchor: Node) -> list[str]:
    """The tensors that may be x: those that another mean is taken of, then the nearest."""
    found = _upstream(anchor.input(0), anchor.graph)
    nodes = [node for node in map(anchor.graph.producers.get, found) if node and understands(node)]
    squares = anchor.op in ("ReduceSumSquare", "ReduceL2", "Einsum") or any(
        node.op == "Pow" or (node.op == "Mul" and len(_varying(node)) == 2) for node in nodes
    )
    averaged = (name for node in nodes if reduces(node) for name in _varying(node)[:1])
    return list(dict.fromkeys([*averaged, *found])) if squares else []


def _is_own_moment(value: Value) -> bool:
    """Whether this is a moment of x itself, and not of a norm further back."""
    means = [item for item in poly.atoms(value.polynomial) if isinstance(item, poly.Mean)]
    averaged = poly.atoms(mean.of for mean in means)
    nested = any(isinstance(item, poly.Power | poly.Function) for item in averaged)
    return not nested and any(poly.degree(mean.of) >= 2 for mean in means)


def _flood(algebra: Algebra, anchor: Node) -> tuple[list[Norm], LookAlike | None]:
    """Follow the moment forward, to each first value that is a norm."""
    graph = algebra.graph
    pending, seen = [(anchor.position, anchor)], {anchor}
    path: list[Node] = []
    norms: list[Norm] = []
    miss = None
    while pending and len(path) < _MOST_NODES:
        _, node = heapq.heappop(pending)
        output = node.outputs[0]
        if (value := algebra.value(output)) is None:
            continue
        path.append(node)
        form = classify(algebra, value, path)
        outcome = _norm(algebra, form, value, node) if isinstance(form, Form) else form
        if isinstance(outcome, Norm):
            norms.append(outcome)
            continue
        if outcome:
            if miss is None or (miss.refusal.code == _UNCENTRED and outcome.code != _UNCENTRED):
                miss = LookAlike(algebra.x, output, outcome)
            if outcome.code != _UNCENTRED:
                continue
        spent = any(map(poly.degree, value.polynomial))
        for reader in graph.readers(output):
            ours = reader.graph is graph and understands(reader) and reader not in seen
            if ours and any(reader.outputs[:1]) and not (spent and reduces(reader)):
                seen.add(reader)
                heapq.heappush(pending, (reader.position, reader))
    return norms, miss


def _lengths_of_scale(algebra: Algebra, moment: Value, output: str) -> Mapping[str, Dim]:
    """The lengths that a scale, within a few nodes of `output`, gives to the normalised axes."""
    graph, axes = algebra.graph, poly.moments(moment.polynomial)[0].axes
    for _ in range(4):
        value = algebra.value(output)
        lengths = {}
        for item in poly.atoms(value.polynomial if value else ()):
            if isinstance(item, poly.Parameter):
                for along, dim in zip(item.along, graph.fact(item.name).shape or (), strict=False):
                    own = algebra.shape[along[0]] if len(along) == 1 and along[0] in axes else None
                    if (symbol := graph.assumable(own)) and isinstance(dim, int):
                        lengths[symbol] = dim
        if lengths or not (reader := graph.sole_reader(output)):
            break
        output = reader.outputs[0]
    return lengths


def _norm(algebra: Algebra, form: Form, value: Value, node: Node) -> Norm | Refusal:
    graph, output = algebra.graph, node.outputs[0]
    if not {graph.fact(algebra.x).dtype, graph.fact(output).dtype} <= FLOATS:
        found = f"the type of '{algebra.x}' is unknown, no float, or differs between calls"
        return Refusal("type-unsupported", found, "one float type", node)
    axes = tuple(sorted(form.axes))
    if algebra.open and axes != tuple(range(-len(axes), 0)):
        found = f"the rank of '{algebra.x}' is unknown, and the axes are not its last"
        return Refusal("shape-unknown", found, "that rank, for a Transpose", node)
    shape = algebra.shape[axes[0] :] if algebra.open else algebra.shape
    scale, bias = (_operand(algebra, part) for part in (form.scale, form.bias))
    if scale and bias:
        identity = tuple(range(len(shape)))
        norm = Norm(
            *(graph, algebra.x, output, shape, axes, form.epsilon, form.centred, identity),
            scale=scale,
            bias=bias,
            open=algebra.open,
            lengths=algebra.lengths,
        )
        if placed := _placed(norm, value, len(algebra.shape)):
            return replace(placed, lengths={**norm.assuming(bias), **norm.assuming(scale)})
    found = "the axes of its result or its affine are rearranged inside it"
    return Refusal("unknown-form", found, "a Transpose, or a Reshape that undoes another", node)


def _placed(norm: Norm, value: Value, rank: int) -> Norm | None:
    """The norm with the layout that its value has."""
    layout = value.layout
    in_place = all(slot.axes == (a,) for a, slot in enumerate(layout, -len(layout)) if slot.full)
    if in_place and len(layout) >= rank:
        floor = value.floor if norm.open else len(layout)
        if floor > max(norm.rank, len(norm.scale.shape or ())):  # a constant added axes in front
            return replace(norm, scale=combine("Mul", norm.scale, Operand.of(np.ones([1] * floor))))
        return norm
    order = layouts.full_axes(layout)
    if norm.open or min(order) < -rank:
        return None
    if len(layout) == rank and all(len(slot.axes) == 1 for slot in layout if slot.full):
        perm = tuple(slot.axes[0] + rank for slot in layouts.labelled(layout, norm.shape))
        plain = all(part.shape is not None for part in (norm.scale, norm.bias))
        return replace(norm, perm=perm) if plain else None
    view = norm.graph.fact(norm.output).shape
    return replace(norm, view=view) if view and order == sorted(order) else None


def _operand(algebra: Algebra, polynomial: poly.Polynomial) -> Operand | None:
    """A polynomial in parameters, as arithmetic on tensors that lie along the axes of x."""
    terms = []
    for monomial in sorted(polynomial, key=sorted):
        term = ONE if polynomial[monomial] == 1 else Operand.of(polynomial[monomial])
        for parameter, times in sorted(monomial, key=lambda factor: (-factor[1], factor[0])):
            if not (operand := _aligned(algebra, parameter)):
                return None
            for _ in range(int(abs(times))):
                term = combine("Mul" if times > 0 else "Div", term, operand)
        terms.append(term)
    return reduce(lambda left, right: combine("Add", left, right), terms, ZERO)


def _aligned(algebra: Algebra, parameter: poly.Parameter) -> Operand | None:
    graph, shape, along = algebra.graph, algebra.shape, parameter.along
    if all(axes in ((), (a,)) for a, axes in enumerate(along, -len(along))):
        return read(graph, parameter.name, () if algebra.open else shape)
    operand = read(graph, parameter.name, ())
    order = [axis for axes in along for axis in axes]
    if operand.shape is None or min(order) < -len(shape):
        return None
    dims: list[Dim] = []
    for axes, dim in zip(along, operand.shape, strict=True):
        dims += [dim] if len(axes) == 1 else [shape[axis] for axis in axes]
    rest = [axis for axis in range(-len(shape), 0) if axis not in order]
    try:
        split = operand.reshaped((*dims, *[1] * len(rest)))
    except (TypeError, ValueError):  # its length is not that of the merged axes
        return None
    return split and split.untransposed([axis + len(shape) for axis in (*order, *rest)])


def anchors(graph: Graph) -> Iterator[Node]:
    """The reductions, last first, so that a variance comes before the mean that goes into it."""
    found = [node for node in graph.nodes if reduces(node) and any(node.outputs[:1])]
    return (node for node in reversed(found) if node in graph.nodes and not node.fresh)
