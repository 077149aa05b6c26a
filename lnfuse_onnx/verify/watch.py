"""Watch the real shapes at each site as the original runs, and hold them against the facts.

A fusion rests on what inference says of some tensors. The site check makes up its inputs from
those same facts, so only a run of the whole model can show one of them false.

A shape cannot leave a Loop or a function as an output. It can leave in the runtime's profile,
which lists the shape of every node's result. So each site gets a *probe*: an empty tensor whose
own shape spells out the shapes that are watched.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..base.limits import MAX_RANK
from ..base.protos import clone
from ..graph.graph import Graph
from ..graph.model import Model
from ..graph.site import Site
from ..graph.sizes import Dim, Size, substitute
from ..runtimes.protocol import Step

PROBE = "lnfuse.probe."
_OFFSET = 2
"""Added to each length, as Reshape gives 0 a meaning. That leaves 1 free to start each shape."""

Shapes = dict[str, tuple[int, ...]]


@dataclass
class Sighting:
    """What one run of the original showed of the sites."""

    reached: set[Site] = field(default_factory=set)
    """The sites that ran, on tensors that were not empty."""
    fewest: float = math.inf
    """The fewest elements that a norm of a dynamic length had to normalise."""
    false_fact: str | None = None
    false_assumption: str | None = None
    """A normalised axis that had not the length of its scale."""


class Watch:
    def __init__(self, original: Model, sites: Sequence[Site]) -> None:
        self.original = original
        graphs = {graph.key: graph for graph in original.graphs}
        self._probes = []
        for site in sites:
            assert site.boundary
            graph = graphs[site.boundary.scope]
            self._probes.append((site, graph, _watched(graph, site)))

    def probed(self) -> onnx.ModelProto:
        """A copy of the original, with the probes in it."""
        if not self._probes:
            return self.original.proto
        copy = Model(clone(self.original.proto), self.original.weights)
        bodies = {graph.key: graph.proto for graph in copy.graphs}
        prefixes: dict[tuple[str, ...], str] = {}
        for number, (_, graph, names) in enumerate(self._probes):
            if graph.key not in prefixes:
                prefixes[graph.key] = f"lnfuse.scope.{len(prefixes)}"
                bodies[graph.key].node.extend(_constants(prefixes[graph.key]))
            bodies[graph.key].node.extend(_probe(f"{PROBE}{number}.", names, prefixes[graph.key]))
        return copy.proto

    def read(self, steps: Sequence[Step]) -> Sighting:
        sighting = Sighting()
        for step in steps:
            if found := re.search(rf"{PROBE}(\d+)\.", step.name):
                site, graph, names = self._probes[int(found[1])]
                _note(sighting, site, graph, dict(zip(names, _decoded(step.shape), strict=True)))
        return sighting


def _watched(graph: Graph, site: Site) -> list[str]:
    """The site's ends, and the tensors outside it whose lengths go into it."""
    assert site.boundary
    names = dict.fromkeys([*site.boundary.inputs, *site.boundary.outputs])
    pending = [name for node in site.before for name in node.inputs]
    seen = set()
    while pending:
        name = pending.pop()
        if name in seen or graph.fact(name).uniform is graph.fact(name).value is None:
            continue
        seen.add(name)
        if node := graph.producer(name):
            if node.op in ("Shape", "Size"):
                names[node.inputs[0]] = None
            else:
                pending += node.inputs
    return [name for name in names if graph.fact(name).dtype and graph.scope_of(name)]


def _constants(prefix: str) -> Iterator[onnx.NodeProto]:
    for role, value in (
        ("empty", np.zeros(0, np.float32)),
        ("first", np.array([-_OFFSET], np.int64)),
        ("start", np.array([1 - _OFFSET], np.int64)),
        ("offset", np.array([_OFFSET], np.int64)),
    ):
        tensor = numpy_helper.from_array(value)
        yield helper.make_node("Constant", [], [f"{prefix}.{role}"], value=tensor)


def _probe(name: str, tensors: Sequence[str], prefix: str) -> Iterator[onnx.NodeProto]:
    """For the shapes [3, 8] and [8], an empty tensor of shape [0, 1, 5, 10, 1, 10]."""
    parts = [f"{prefix}.first"]
    for index, tensor in enumerate(tensors):
        parts += [f"{prefix}.start", f"{name}shape{index}"]
        yield helper.make_node("Shape", [tensor], parts[-1:])
    yield helper.make_node("Concat", parts, [f"{name}lengths"], axis=0)
    yield helper.make_node("Add", [f"{name}lengths", f"{prefix}.offset"], [f"{name}target"])
    yield helper.make_node("Reshape", [f"{prefix}.empty", f"{name}target"], [name], name)


def _decoded(spelt: tuple[int, ...]) -> list[tuple[int, ...]]:
    shapes: list[tuple[int, ...]] = []
    for length in spelt[1:]:
        if length == 1:
            shapes.append(())
        else:
            shapes[-1] += (length - _OFFSET,)
    return shapes


def _note(sighting: Sighting, site: Site, graph: Graph, shapes: Shapes) -> None:
    boundary = site.boundary
    assert boundary
    data = shapes.get(next(iter(boundary.inputs), ""), ())
    if boundary.dynamic and len(data) >= -min(boundary.dynamic):
        sighting.fewest = min(sighting.fewest, math.prod(data[axis] for axis in boundary.dynamic))
    if 0 in data:
        return
    sighting.reached.add(site)
    if found := _contradiction(graph, shapes, {}):
        sighting.false_fact = sighting.false_fact or f"site {site.location}: {found}"
    elif boundary.assumed and (found := _contradiction(graph, shapes, boundary.assumed)):
        sighting.false_assumption = sighting.false_assumption or f"site {site.location}: {found}"


def _contradiction(graph: Graph, shapes: Shapes, assumed: Mapping[str, Dim]) -> str | None:
    """The first real shape that differs from what was believed of it."""
    claims = []
    for name, shape in shapes.items():
        believed = graph.fact(name).shape
        if believed is None:
            believed = tuple(graph.trailing(name, a) for a in range(-len(shape), 0)[-MAX_RANK:])
        elif len(believed) != len(shape):
            return f"'{name}' has the shape {list(shape)}, and was taken for rank {len(believed)}"
        for dim, length in zip(believed[::-1], shape[::-1], strict=False):
            claims.append((name, substitute(dim, assumed), length))
    symbols: dict[str, int] = {}
    for _, dim, length in claims:
        if isinstance(dim, Size) and dim.symbol and length:
            symbols.setdefault(dim.symbol, length)
    products: dict[Size, int] = {}
    for name, dim, length in claims:
        expected = substitute(dim, symbols)
        if isinstance(expected, Size):
            expected = products.setdefault(expected, length)
        if expected != length:
            return (
                f"'{name}' has the shape {list(shapes[name])}, with {length} where the fusion "
                f"took the length to be {expected}"
            )
    return None
