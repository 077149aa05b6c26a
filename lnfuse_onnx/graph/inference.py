"""Carry facts through a whole model: its subgraphs, its loops and each call of its functions."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import onnx

from ..dtypes import BOOL, FLOATS, INT64, TYPES
from ..limits import MAX_RANK
from . import folding, shapes
from .facts import SMALL, UNKNOWN, Fact, common, declared, signature
from .graph import Graph, Node
from .model import Model, function_key
from .sizes import Dim, Shape, Size, product, static, unknown

_KEEPS_TYPE = shapes.ARITHMETIC | shapes.REDUCTIONS | shapes.UNARY | folding.RESHAPES
_KEEPS_TYPE |= {"Pow", "Transpose", "Expand", "GlobalAveragePool"}
_DEEPEST_FIXPOINT = 3

Attributes = dict[str, onnx.AttributeProto]


def infer(model: Model) -> None:
    """Fill in every graph's facts. Stored shapes are used only if none of them proves stale."""
    trusting = _Inference(model, use_stored=True)
    trusting.run()
    if trusting.stale:
        _Inference(model, use_stored=False).run()


def tensor_fact(model: Model, tensor: onnx.TensorProto) -> Fact:
    shape = tuple(tensor.dims)
    if tensor.data_type not in TYPES:
        return UNKNOWN
    if len(shape) > MAX_RANK:
        return Fact(tensor.data_type)
    numeric = tensor.data_type in FLOATS or tensor.data_type <= BOOL
    small = numeric and tensor.data_type != onnx.TensorProto.STRING and math.prod(shape) <= SMALL
    return Fact(tensor.data_type, shape, model.weights.read(tensor) if small else None)


def results(node: Node, opset: int) -> list[Fact]:
    """The facts of a node with no subgraph or function body. Later results may be left out."""
    graph = node.graph
    facts = [graph.fact(name) if name else UNKNOWN for name in node.inputs]
    try:
        if node.op == "Constant":
            tensor = folding.literal(node)
            return [] if tensor is None else [tensor_fact(graph.model, tensor)]
        if lengths := _lengths(node, facts):
            return [lengths]
        if node.op not in shapes.RULES:
            return shapes.by_onnx(node, facts, opset)
        fact = shapes.RULES[node.op](node, facts)
    except folding.MALFORMED:
        return [Fact(facts[0].dtype)] if facts and node.op in _KEEPS_TYPE else []
    if fact.dtype not in TYPES:
        return []
    if len(fact.shape or ()) > MAX_RANK:
        return [Fact(fact.dtype)]
    try:
        return [_with_values(node, fact)]
    except folding.MALFORMED:
        return [fact]


def _lengths(node: Node, facts: list[Fact]) -> Fact | None:
    """The result of a node that measures a tensor."""
    items: object
    if node.op == "Size" and facts[0].shape is not None:
        items = product(facts[0].shape)
    elif node.op == "Shape":
        start, end = node.attribute("start", 0), node.attribute("end")
        if facts[0].shape is not None:
            items = facts[0].shape[start:end]
        elif start == -1 and end is None:
            items = [node.graph.trailing(node.inputs[0], -1)]
        else:
            return Fact(INT64, (unknown(),))
    elif node.op == "Gather" and facts[0].value is None and facts[1].constant is not None:
        source, axes = node.graph.producer(node.inputs[0]), facts[1].constant
        if not (
            source and source.op == "Shape" and not source.proto.attribute and (axes < 0).all()
        ):
            return None
        items = np.reshape(
            [node.graph.trailing(source.inputs[0], a) for a in axes.flat], axes.shape
        )
    else:
        return None
    array = np.array(items, dtype=object)
    return Fact(INT64, array.shape, folding.settled(array, INT64))


def _with_values(node: Node, fact: Fact) -> Fact:
    """Add a small result's elements, or the one number that fills a result of any size."""
    op, graph = node.op, node.graph
    if op not in folding.FOLDED and op != "ReduceSum":
        return fact
    facts = [graph.fact(name) for name in folding.operands(node)]
    if op != "Concat" and any(f.value is None and f.fill is None for f in facts):
        return fact
    shape = static(fact.shape)
    if op != "ReduceSum" and shape is not None and math.prod(shape) <= SMALL:
        if op == "Concat" and fact.dtype not in FLOATS:
            facts = [
                f if f.value is not None else f._replace(value=np.full(static(f.shape) or (), None))
                for f in facts
            ]
        arrays = [f.value for f in facts if f.value is not None]
        if len(arrays) == len(facts):
            return fact._replace(value=folding.fold(node, arrays, fact.dtype, shape))
    fills = [f.uniform for f in facts]
    if op == "ReduceSum" and (source := facts[0].shape) is not None and fills[0] is not None:
        count = product(source[axis] for axis in shapes.reduced_axes(node, len(source)))
        return fact._replace(fill=count * fills[0])
    if op in ("Expand", "Transpose"):
        return fact._replace(fill=fills[0])
    if op in ("Concat", "Gather", "Range", "ReduceProd", "ReduceSum", "Slice") or None in fills:
        return fact
    fill = folding.fold(node, [np.array(fill) for fill in fills], fact.dtype, ())
    return fact._replace(fill=None if fill is None else fill.item())


class _Inference:
    def __init__(self, model: Model, use_stored: bool) -> None:
        self.model = model
        self.use_stored = use_stored
        self.stale = False
        self.calls: dict[Graph, list[tuple[list[Fact], Attributes]]] = defaultdict(list)
        self.call_depth: dict[Graph, int] = {}
        self.depth = self.loops = 0
        self.inputs = signature(model.proto.graph.input)
        self.dynamic = any(static(fact.shape) is None for fact in self.inputs)

    def run(self) -> None:
        self.graph(self.model.main, self.inputs)
        # Each function is left with what holds at all of its calls. Its callers go first, as
        # going through them overwrites that.
        calls = {body: list(found) for body, found in self.calls.items()}
        for body in sorted(calls, key=self.call_depth.__getitem__):
            merged: dict[Shape, Dim] = {}
            columns = zip(*(facts for facts, _ in calls[body]), strict=True)
            body.calls = [attributes for _, attributes in calls[body]]
            self.graph(body, [common(column, merged) for column in columns])

    def graph(self, graph: Graph, inputs: Sequence[Fact]) -> list[Fact]:
        facts = graph.facts = dict(zip(graph.inputs, inputs, strict=False))
        graph.lengths = {}
        for name, tensor in graph.initializers.items():
            facts[name] = tensor_fact(self.model, tensor)
        stored = {}
        if isinstance(graph.proto, onnx.GraphProto):
            stored = {v.name: v.type for v in (*graph.proto.value_info, *graph.proto.output)}
        for node in graph.nodes:
            found = self.node(node)
            for index, name in enumerate(node.outputs):
                fact = found[index] if index < len(found) else UNKNOWN
                if name in stored:
                    fact = self.reconcile(node, fact, declared(stored[name]))
                if name:
                    facts[name] = fact
            if node.op in shapes.ARITHMETIC and found and found[0].dtype:
                _share_type(graph, node.inputs, found[0].dtype)
        return [graph.fact(name) for name in graph.outputs]

    def reconcile(self, node: Node, fact: Fact, stored: Fact) -> Fact:
        """Fill the gaps in a fact from value_info, and notice where the two disagree."""
        fact = fact._replace(dtype=fact.dtype or stored.dtype)
        if not self.use_stored or not stored.shape:  # writers put [] for "unknown" too
            return fact
        if fact.shape is None:
            # A stored length may be left from before an input was made dynamic, or from one trace
            # of a data-dependent operator. Only the rank is sure to outlast those.
            fixed = "::" in node.op and not self.dynamic
            return fact._replace(shape=tuple(dim if fixed else unknown() for dim in stored.shape))
        pairs = zip(fact.shape, stored.shape, strict=False)
        differs = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)
        self.stale |= differs or fact.rank != stored.rank
        return fact

    def node(self, node: Node) -> list[Fact]:
        function = node.function
        if not node.bodies and not function:
            return results(node, node.graph.opset)
        facts = [node.graph.fact(name) for name in node.inputs]
        try:
            if node.op == "If":
                branches = [self.graph(body, []) for body in node.bodies.values()]
                return [common(column) for column in zip(*branches, strict=True)]
            if node.op == "Loop":
                return self.loop(node.bodies["body"], [Fact(INT64, ()), Fact(BOOL)], facts[2:], [])
            if node.op == "Scan" and node.graph.opset >= 9:
                return self.scan(node, facts)
        except folding.MALFORMED:
            pass
        for body in node.bodies.values():
            self.graph(body, [Fact(fact.dtype) for fact in _declared_inputs(body)])
        return self.call(node, function, facts) if function else []

    def call(self, node: Node, function: onnx.FunctionProto, facts: list[Fact]) -> list[Fact]:
        body = self.model.bodies[function_key(function)]
        attributes = {default.name: default for default in function.attribute_proto}
        for attribute in node.proto.attribute:
            if (choice := node.choices(attribute)[0]) is not None:
                attributes[attribute.name] = choice
        facts = (facts + [UNKNOWN] * len(body.inputs))[: len(body.inputs)]
        self.calls[body].append((facts, attributes))
        self.call_depth[body] = max(self.depth, self.call_depth.get(body, 0))
        body.calls = [attributes]
        self.depth += 1
        found = self.graph(body, facts)
        self.depth -= 1
        return found

    def scan(self, node: Node, facts: list[Fact]) -> list[Fact]:
        count = node.attribute("num_scan_inputs")
        rows = []
        for fact, axis in zip(
            facts[-count:], node.attribute("scan_input_axes") or [0] * count, strict=True
        ):
            shape = fact.shape and tuple(np.delete(np.array(fact.shape, object), axis))
            rows.append(Fact(fact.dtype, shape))
        found = self.loop(node.bodies["body"], [], facts[:-count], rows)
        if any(node.attribute("scan_output_axes", ())):
            return [Fact(fact.dtype) for fact in found]
        return found

    def loop(
        self, body: Graph, counters: list[Fact], state: list[Fact], rows: list[Fact]
    ) -> list[Fact]:
        """Widen the facts of the carried values until an iteration keeps them."""
        typed = _declared_inputs(body)[len(counters) :]
        deep = self.loops >= _DEEPEST_FIXPOINT  # each level multiplies the work
        state = [
            Fact(fact.dtype or kind.dtype, None if deep else fact.shape)
            for fact, kind in zip(state, typed, strict=False)
        ]
        widened: set[Dim] = set()
        self.loops += 1
        try:
            for attempt in range(4):
                found = self.graph(body, [*counters, *state, *rows])[1 if counters else 0 :]
                new = [_widen(*pair, widened) for pair in zip(state, found, strict=False)]
                if [fact.shape for fact in new] == [fact.shape for fact in state]:
                    break
                state = new if attempt < 2 else [Fact(fact.dtype) for fact in new]
        finally:
            self.loops -= 1
        stacked = found[len(state) :]
        # A length that varies between iterations must not be taken for the same outside.
        return [
            *(Fact(f.dtype, f.shape and _renewed(f.shape, widened)) for f in state),
            *(Fact(f.dtype, f.shape and (unknown(), *_renewed(f.shape, widened))) for f in stacked),
        ]


def _renewed(shape: Shape, widened: set[Dim]) -> Shape:
    return tuple(unknown() if isinstance(dim, Size) and widened else dim for dim in shape)


def _widen(before: Fact, after: Fact, widened: set[Dim]) -> Fact:
    if before.shape is None or after.shape is None or before.rank != after.rank:
        return Fact(before.dtype)
    dims = []
    for old, new in zip(before.shape, after.shape, strict=True):
        if old != new and old not in widened:
            widened.add(old := unknown())
        dims.append(old)
    return Fact(before.dtype, tuple(dims))


def _declared_inputs(body: Graph) -> list[Fact]:
    assert isinstance(body.proto, onnx.GraphProto)
    return [declared(value.type) for value in body.proto.input]


def _share_type(graph: Graph, names: Sequence[str], dtype: int) -> None:
    """Operands of one Add have one type, which tells that of a custom operator's result."""
    pending = list(names)
    while pending:
        name = pending.pop()
        fact = graph.facts.get(name)
        if fact is not None and not fact.dtype:
            graph.facts[name] = fact._replace(dtype=dtype)
            if (node := graph.producers.get(name)) and node.op in _KEEPS_TYPE:
                pending += node.inputs if node.op in shapes.ARITHMETIC else node.inputs[:1]
