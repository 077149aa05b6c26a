"""The subgraph matcher. It yields every binding, and remembers its furthest failed attempt."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..base.dtypes import Array, rounded
from ..base.protos import STANDARD
from ..graph import folding
from ..graph.graph import Graph, Node

_COMMUTATIVE = frozenset({"Add", "Mul", "Sum", "Mean", "Max", "Min", "And", "Or", "Xor", "Equal"})
_MOST_PERMUTED = 4

Predicate = Callable[[Node], bool]


@dataclass(frozen=True)
class Match:
    """One way in which a pattern fits. `match["x"]` is the name of the tensor called x in it."""

    graph: Graph = field(repr=False)
    tensors: Mapping[str, str] = field(default_factory=dict)
    nodes: tuple[Node, ...] = ()
    """The nodes that it covers, the last one of the computation first."""

    def __getitem__(self, name: str) -> str:
        return self.tensors[name]

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def node(self, name: str) -> Node:
        """The node that an `op(..., name=name)` matched."""
        return next(node for node in self.nodes if self[name] in node.outputs)

    def value(self, name: str) -> Array | None:
        """A tensor's value, if it is a constant."""
        return folding.constant(self.graph, self[name])

    def shape(self, name: str) -> tuple[int | None, ...] | None:
        """A tensor's shape, with None for a dynamic length; None if its rank is unknown."""
        shape = self.graph.fact(self[name]).shape
        return None if shape is None else tuple(d if isinstance(d, int) else None for d in shape)


@dataclass(frozen=True)
class Attempt:
    """How far an attempt got, and what stopped it."""

    matched: tuple[Node, ...]
    node: Node | None
    reason: str

    def __str__(self) -> str:
        if not self.matched:
            return self.reason
        return f"matched {', '.join(map(str, self.matched))}; then {self.reason}"


@dataclass(frozen=True)
class _Edge:
    """The place that a pattern is tried in: a tensor, and the operand that it is."""

    tensor: str
    reader: Node | None = None
    index: int = 0

    def __str__(self) -> str:
        return f"operand {self.index} of {self.reader}" if self.reader else f"'{self.tensor}'"


class Matcher:
    """Tries one pattern on nodes."""

    def __init__(self, pattern: Pattern) -> None:
        self.pattern = pattern
        self.furthest = Attempt((), None, f"the model has no {pattern}")
        self._best: tuple[float, int] = (0, 0)

    def at(self, node: Node, **given: str) -> Iterator[Match]:
        """Every match whose last node is this one. `given` binds names to tensors beforehand."""
        for tensor in filter(None, node.outputs[:1]):
            found = self.pattern.fit(_Edge(tensor), Match(node.graph, given), self)
            yield from (match for match in found if match.nodes)

    def making(self, graph: Graph, tensor: str, **given: str) -> Match | None:
        """The first match whose last node makes this tensor."""
        node = graph.producers.get(tensor)
        return next(self.at(node, **given), None) if node else None

    def reading(self, graph: Graph, tensor: str, **given: str) -> Match | None:
        """The first match whose last node reads this tensor, which the pattern calls "value"."""
        for node in graph.readers(tensor):
            if node.graph is graph:
                for match in self.at(node, value=tensor, **given):
                    return match
        return None

    def reject(self, match: Match, reason: str) -> None:
        """Note that a whole match was turned down, which is further than any other attempt."""
        self._best, self.furthest = (math.inf, 0), Attempt(match.nodes, match.nodes[0], reason)

    def fail(self, match: Match, node: Node | None, reason: Callable[[], str]) -> None:
        progress = (len(match.nodes), len(match.tensors))
        if progress > self._best:
            self._best, self.furthest = progress, Attempt(match.nodes, node, reason())


class Pattern:
    """A description of how a tensor is made. Build one with `op`, `const`, `only` and the rest."""

    def fit(self, edge: _Edge, match: Match, matcher: Matcher) -> Iterator[Match]:
        raise NotImplementedError


@dataclass(frozen=True)
class _Tensor(Pattern):
    name: str | None

    def __str__(self) -> str:
        return "node"

    def fit(self, edge: _Edge, match: Match, matcher: Matcher) -> Iterator[Match]:
        if self.name in (None, "_") or match.tensors.get(self.name) == edge.tensor:
            yield match
        elif self.name not in match.tensors:
            yield replace(match, tensors={**match.tensors, self.name: edge.tensor})
        else:
            bound = f"'{match[self.name]}', which is {self.name} elsewhere in the pattern"
            matcher.fail(match, edge.reader, lambda: f"{edge} is '{edge.tensor}', not {bound}")


@dataclass(frozen=True)
class _Constant(Pattern):
    value: Any
    name: str | None

    def fit(self, edge: _Edge, match: Match, matcher: Matcher) -> Iterator[Match]:
        found = folding.constant(match.graph, edge.tensor)
        if found is None:
            matcher.fail(match, edge.reader, lambda: f"{edge} is not a constant")
        elif self.value is not None and not self._is(found, match.graph, edge.tensor):
            shown = np.array2string(found, threshold=6)
            matcher.fail(match, edge.reader, lambda: f"{edge} is {shown}, not {self.value}")
        else:
            yield from _Tensor(self.name).fit(edge, match, matcher)

    def _is(self, found: Array, graph: Graph, tensor: str) -> bool:
        wanted = rounded(self.value, folding.stored_type(graph, tensor))
        return np.array_equal(found.astype(np.float64).ravel(), wanted.ravel())


@dataclass(frozen=True)
class _Op(Pattern):
    types: tuple[str, ...]
    operands: tuple[Pattern, ...]
    name: str | None
    where: Predicate | None

    def __str__(self) -> str:
        return " or ".join(self.types) or "node that the predicate accepts"

    def fit(self, edge: _Edge, match: Match, matcher: Matcher) -> Iterator[Match]:
        node = match.graph.producers.get(edge.tensor)
        if node is None or node.fresh or (self.types and node.op not in self.types):
            source = f"comes from {node}" if node else "is an input or a constant of this graph"
            matcher.fail(match, node or edge.reader, lambda: f"{edge} {source}, not from a {self}")
            return
        accepted = self.where is None or self.where(node)
        if node not in match.nodes and (accepted or self.types):
            match = replace(match, nodes=(*match.nodes, node))
        given = [(index, name) for index, name in enumerate(node.inputs) if name]
        if not accepted:
            matcher.fail(match, node, lambda: f"the predicate rejects {node}")
        elif self.operands and len(given) != len(self.operands):
            counts = f"{len(given)} operands, not {len(self.operands)}"
            matcher.fail(match, node, lambda: f"{node} has {counts}")
        else:
            edges = [_Edge(name, node, index) for index, name in given]
            for named in _Tensor(self.name).fit(edge, match, matcher):
                for order in self._orders(node, edges):
                    yield from _fit_all(self.operands, order, named, matcher)

    def _orders(self, node: Node, edges: list[_Edge]) -> Iterator[Sequence[_Edge]]:
        if node.op not in _COMMUTATIVE or not 1 < len(self.operands) <= _MOST_PERMUTED:
            yield edges
            return
        orders = itertools.permutations(edges)
        yield from {tuple(edge.tensor for edge in order): order for order in orders}.values()


@dataclass(frozen=True)
class _Only(Pattern):
    inner: Pattern

    def __str__(self) -> str:
        return str(self.inner)

    def fit(self, edge: _Edge, match: Match, matcher: Matcher) -> Iterator[Match]:
        graph = match.graph
        alone = edge.reader is None or graph.sole_reader(edge.tensor) is edge.reader
        for found in self.inner.fit(edge, match, matcher):
            if alone:
                yield found
                continue
            other = next((n for n in graph.readers(edge.tensor) if n is not edge.reader), None)
            also = f"{other} reads it too" if other else "it is an output of the graph too"
            why = f"the edge '{edge.tensor}' into {edge.reader} is not exclusive: {also}"
            matcher.fail(found, other or edge.reader, why.__str__)


@dataclass(frozen=True)
class _Either(Pattern):
    choices: tuple[Pattern, ...]

    def __str__(self) -> str:
        return " or ".join(map(str, self.choices))

    def fit(self, edge: _Edge, match: Match, matcher: Matcher) -> Iterator[Match]:
        for choice in self.choices:
            yield from choice.fit(edge, match, matcher)


def _fit_all(
    patterns: Sequence[Pattern], edges: Sequence[_Edge], match: Match, matcher: Matcher
) -> Iterator[Match]:
    if not patterns:
        yield match
        return
    for found in patterns[0].fit(edges[0], match, matcher):
        yield from _fit_all(patterns[1:], edges[1:], found, matcher)


def _pattern(item: Pattern | str) -> Pattern:
    return item if isinstance(item, Pattern) else _Tensor(item)


def op(
    kind: str | Sequence[str] | Predicate,
    *operands: Pattern | str,
    domain: str = "",
    name: str | None = None,
    where: Predicate | None = None,
) -> Pattern:
    """A tensor made by a node of this type (or one of these types, or that a predicate accepts).

    A string among the operands is any tensor, and the same one wherever that string recurs; "_" is
    any tensor at all. With no operands, the node may have any. Commutative operators are tried
    in every order.
    """
    inner = tuple(map(_pattern, operands))
    if callable(kind):
        return _Op((), inner, name, lambda node: kind(node) and (where is None or where(node)))
    prefix = "" if domain in STANDARD else f"{domain}::"
    types = [kind] if isinstance(kind, str) else kind
    return _Op(tuple(prefix + item for item in types), inner, name, where)


def const(value: Any = None, *, name: str | None = None) -> Pattern:
    """A constant, however it is stored; with `value`, one that is that value's rounding."""
    return _Constant(value, name)


def only(pattern: Pattern | str) -> Pattern:
    """An exclusive edge: nothing but this operand's node needs the tensor."""
    return _Only(_pattern(pattern))


def either(*choices: Pattern | str) -> Pattern:
    """Any one of these."""
    return _Either(tuple(map(_pattern, choices)))


def optional(kind: str | Sequence[str], inner: Pattern | str, *others: Pattern | str) -> Pattern:
    """`op(kind, inner, *others)`, or `inner` without that node."""
    return either(op(kind, inner, *others), inner)
