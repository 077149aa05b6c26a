"""Carry facts through a whole model: its subgraphs, its loops and each call of its functions."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
import onnx

from ..base.dtypes import BOOL, FLOATS, INT64, TYPES
from ..base.limits import MAX_RANK
from . import calls, folding, shapes
from .facts import SMALL, UNKNOWN, Fact, common, declared, signature
from .graph import Graph, Node
from .model import Model
from .ones import Ones
from .onnx_shapes import by_onnx
from .schemas import schema_of
from .sizes import Dim, Shape, product, static, symbols, unknown

_KEEPS_TYPE = shapes.ARITHMETIC | shapes.REDUCTIONS | shapes.UNARY | folding.RESHAPES
_KEEPS_TYPE |= {"Pow", "Transpose", "Expand", "GlobalAveragePool"}
_DEEPEST_FIXPOINT = 3
_MOST_PASSES = 256
"""Unlike calls of one function that are followed with their values. As many again go without."""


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
            return by_onnx(node, facts, opset)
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
    if node.op not in folding.FOLDED and node.op != "ReduceSum":
        return fact
    operands = [node.graph.fact(name) for name in folding.operands(node)]
    shape = static(fact.shape)
    if node.op != "ReduceSum" and shape is not None and math.prod(shape) <= SMALL:
        if node.op == "Concat" and fact.dtype not in FLOATS:
            operands = [_with_blanks(operand) for operand in operands]
        arrays = [operand.value for operand in operands if operand.value is not None]
        if len(arrays) == len(operands):
            return fact._replace(value=folding.fold(node, arrays, fact.dtype, shape))
    return fact._replace(fill=_fill(node, operands, fact.dtype))


def _with_blanks(fact: Fact) -> Fact:
    """A part of a shape, with None for each element if they are unknown."""
    if fact.value is not None:
        return fact
    return fact._replace(value=np.full(static(fact.shape) or (), None))


def _fill(node: Node, operands: list[Fact], dtype: int) -> object:
    """The number or length that every element of a node's result is, or None."""
    if node.op in ("Concat", "Gather", "Range", "ReduceProd", "Slice"):
        return None
    fills = [operand.uniform for operand in operands]
    if node.op in ("Expand", "Transpose"):
        return fills[0]
    if node.op == "ReduceSum":
        source = operands[0].shape
        if source is None or fills[0] is None:
            return None
        axes = {range(len(source))[axis] for axis in shapes.reduced_axes(node, len(source))}
        total = product(source[axis] for axis in axes) * fills[0]
        fill = folding.settled(np.array(total, object), dtype)
    elif None in fills:
        return None
    else:
        fill = folding.fold(node, [np.array(fill) for fill in fills], dtype, ())
    return None if fill is None else fill.item()


class _Inference:
    def __init__(self, model: Model, use_stored: bool) -> None:
        self.model = model
        self.use_stored = use_stored
        self.stale = False
        self.loops = 0
        self.ones = Ones()
        self.passes: dict[Graph, dict[Hashable, tuple[list[str], list[Fact]]]] = defaultdict(dict)
        """For each kind of call of a function, the symbols that it was given and its results."""

    def run(self) -> None:
        model = self.model
        self.graph(model.main, signature(model.proto.graph.input))
        for graph in model.training:
            self.graph(graph, _input_types(graph))
        # Each function is left with what holds at all of its calls. Its callers go first, as
        # going through them overwrites that.
        for body, callers in calls.callers_first(model):
            merged: dict[Shape, Dim] = {}
            columns = zip(*(_arguments(node, body) for node in callers), strict=True)
            body.calls = calls.distinct(bound for node in callers for bound in calls.bindings(node))
            body.call_count = sum(node.graph.root.call_count for node in callers)
            self.graph(body, [common(column, merged) for column in columns])
        model.sometimes_one = self.ones.symbols()

    def graph(self, graph: Graph, inputs: Sequence[Fact]) -> list[Fact]:
        facts = graph.facts = dict(zip(graph.inputs, inputs, strict=False))
        graph.lengths = {}
        for name, tensor in graph.initializers.items():
            facts[name] = tensor_fact(self.model, tensor)
        stored = {}
        if graph.root is self.model.main:  # what a function stores may be of one call alone
            assert isinstance(graph.proto, onnx.GraphProto)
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
        self.ones.note(graph)
        return [graph.fact(name) for name in graph.outputs]

    def reconcile(self, node: Node, fact: Fact, stored: Fact) -> Fact:
        """Fill the gaps in a fact from value_info, and notice where the two disagree."""
        fact = fact._replace(dtype=fact.dtype or stored.dtype)
        if not self.use_stored or not stored.shape:  # writers put [] for "unknown" too
            return fact
        if fact.shape is None:
            # A stored shape is that of one trace, so its lengths are never used.
            ranked = _only_the_file_knows(node)
            return fact._replace(shape=tuple(unknown() for _ in stored.shape)) if ranked else fact
        pairs = zip(fact.shape, stored.shape, strict=False)
        differs = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)
        self.stale |= differs or fact.rank != stored.rank
        return fact

    def node(self, node: Node) -> list[Fact]:
        function = calls.callee(node)
        if not node.bodies and not function:
            return results(node, node.graph.opset)
        facts = [node.graph.fact(name) for name in node.inputs]
        try:
            if node.op == "If":
                return self.branches(node, facts[0])
            if node.op == "Loop":
                return self.loop(node, facts)
            if node.op == "Scan" and node.graph.opset >= 9:
                return self.scan(node, facts)
        except folding.MALFORMED:
            pass
        for body in node.bodies.values():
            self.graph(body, _input_types(body))
        if not function:
            return []
        arguments = _arguments(node, function)
        variants = calls.distinct(calls.bindings(node))
        found = [self.call(function, arguments, attributes) for attributes in variants]
        if len(found) == 1:
            return found[0]
        return [common(column) for column in zip(*found, strict=True)]

    def call(self, body: Graph, facts: list[Fact], attributes: calls.Attributes) -> list[Fact]:
        """A function's results. Its body is gone through once for all calls that are alike."""
        passes = self.passes[body]
        key = calls.likeness(facts, attributes)
        if key not in passes and len(passes) >= _MOST_PASSES:
            facts = [Fact(fact.dtype, fact.shape) for fact in facts]
            key = calls.likeness(facts, attributes)
        given = calls.symbols_of(facts)
        if key not in passes:
            if len(passes) >= 2 * _MOST_PASSES:
                return [UNKNOWN] * len(body.outputs)
            body.calls = [attributes]
            passes[key] = given, self.graph(body, facts)
        first_given, found = passes[key]
        # A length that arises inside the function is another one at each call.
        names = {symbol: unknown() for symbol in calls.symbols_of(found)}
        names.update(zip(first_given, map(unknown, given), strict=True))
        return [calls.renamed(fact, names) for fact in found]

    def branches(self, node: Node, condition: Fact) -> list[Fact]:
        then, otherwise = (self.graph(node.bodies[f"{b}_branch"], []) for b in ("then", "else"))
        if condition.constant is not None:
            return then if condition.constant.item() else otherwise
        return [common(pair) for pair in zip(then, otherwise, strict=True)]

    def loop(self, node: Node, facts: list[Fact]) -> list[Fact]:
        body = node.bodies["body"]
        # onnxruntime gives the iteration's number the rank that the body declares for it.
        number = {0: (), 1: (1,), None: None}.get(_declared_inputs(body)[0].rank)
        state, rows = self.iterate(body, [Fact(INT64, number), Fact(BOOL)], facts[2:], [])
        if not _runs_at_least_once(node):
            assert isinstance(body.proto, onnx.GraphProto)
            stated = body.proto.output[1 + len(state) :]
            pairs = zip(rows, stated, strict=True)
            rows = [_even_with_no_rows(row, declared(value.type)) for row, value in pairs]
        return [*state, *(_stacked(row, 0) for row in rows)]

    def scan(self, node: Node, facts: list[Fact]) -> list[Fact]:
        count = node.attribute("num_scan_inputs")
        input_axes = node.attribute("scan_input_axes") or [0] * count
        given = []
        for fact, axis in zip(facts[-count:], input_axes, strict=True):
            shape = tuple(np.delete(np.array(fact.shape, object), axis)) if fact.shape else None
            given.append(Fact(fact.dtype, shape))
        state, rows = self.iterate(node.bodies["body"], [], facts[:-count], given)
        output_axes = node.attribute("scan_output_axes") or [0] * len(rows)
        return [*state, *(_stacked(*pair) for pair in zip(rows, output_axes, strict=True))]

    def iterate(
        self, body: Graph, counters: list[Fact], state: list[Fact], rows: list[Fact]
    ) -> tuple[list[Fact], list[Fact]]:
        """The carried values, widened until an iteration keeps them, and what each one adds."""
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
        # A length that varies between iterations must not be taken for the same outside.
        renewed = {symbol: unknown() for symbol in symbols(widened)}
        return [calls.renamed(fact, renewed) for fact in state], found[len(state) :]


def _only_the_file_knows(node: Node) -> bool:
    """Whether this is an operator with no definition here, on inputs whose ranks never vary.

    If any other node's result has no rank, that may be because the rank depends on the data.
    """
    graph = node.graph
    defined = node.function or node.malformed or schema_of(node.op, graph.opset)
    ranked = all(graph.fact(name).shape is not None for name in node.inputs if name)
    return ranked and not defined and not node.bodies


def _arguments(node: Node, body: Graph) -> list[Fact]:
    return [node.graph.fact(node.input(index)) for index in range(len(body.inputs))]


def _runs_at_least_once(loop: Node) -> bool:
    limits = (loop.graph.fact(name).constant for name in loop.inputs[:2] if name)
    return all(limit is not None and (limit > 0).all() for limit in limits)


def _even_with_no_rows(row: Fact, stated: Fact) -> Fact:
    """A Loop that never runs gives a stack of the shape that its body declares, or of rank 1."""
    if row.shape is None or (row.shape and row.rank != stated.rank):
        return Fact(row.dtype)
    pairs = zip(row.shape, stated.shape or (), strict=True)
    return Fact(row.dtype, tuple(dim if dim == other else unknown() for dim, other in pairs))


def _stacked(row: Fact, axis: int) -> Fact:
    if row.shape is None:
        return Fact(row.dtype)
    place = range(len(row.shape) + 1)[axis]
    return Fact(row.dtype, (*row.shape[:place], unknown(), *row.shape[place:]))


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


def _input_types(body: Graph) -> list[Fact]:
    return [Fact(fact.dtype) for fact in _declared_inputs(body)]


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
