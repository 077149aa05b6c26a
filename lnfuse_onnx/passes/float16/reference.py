"""Set up the reference of a float16 model: its decisions, its probabilities and its stress."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cache

from ...execute.context import Context
from ...graph import ops
from ...graph.dataflow import Operation
from ...graph.model import Model
from ...inputs.kinds import Kind
from ...reference import decisions
from ...reference.decisions import Decision
from ...reference.float16 import Float16Reference
from .flows import LAYERS, Flows, moves

_KEEPS_PROBABILITIES = ops.MEANS | {"Max", "MaxPool", "Mul", "ReduceMax", "TopK"}


def reference_for(
    original: Model, fused: Flows, kinds: Mapping[str, Kind], context: Context
) -> Float16Reference:
    in_both = original.main.defined
    replayed = [each for each in _decisions(fused) if {each.result, each.operand} <= in_both]
    if context.options.compare:  # the user's metric is to see what the model itself decides
        replayed = [each for each in replayed if each.node.op in ops.RANDOM]
    probabilities = fused.forwards(
        fused.outputs_of({"Sigmoid", "Softmax"}),
        lambda edge: moves(edge) or edge.op in _KEEPS_PROBABILITIES,
    )
    names = {value.name for value in fused.outputs if value in probabilities}
    caches = cache_inputs(fused)
    stressed = {name: kind for name, kind in kinds.items() if name not in caches}
    return Float16Reference(original, context, replayed, stressed, names)


def _decisions(flows: Flows) -> Iterator[Decision]:
    """Give the main graph's random draws and its decisions on data, if an output needs them."""
    dependencies = cache(flows.dependencies)
    for operation in flows.operations:
        node = operation.node
        if node.graph is not flows.model.main or not all(v.fact.dtype for v in operation.outputs):
            continue
        data = [v for v in operation.inputs.values() if v.is_float and v in flows.data]
        if data and _decides(operation):
            operand = data[-1 if node.op == "NonMaxSuppression" else 0]
        elif node.op in ops.RANDOM:
            operand = operation.outputs[-1]
        else:
            continue
        result = operation.outputs[-1]  # a TopK's values are sorted, and compare without help
        if outputs := [value.name for value in flows.outputs if result in dependencies(value)]:
            yield Decision(node, result.name, operand.name, outputs)


def _decides(operation: Operation) -> bool:
    if operation.node.op in ops.CASTS:
        return not operation.outputs[0].is_float
    return operation.node.op in decisions.OPERATORS


def cache_inputs(flows: Flows) -> set[str]:
    """Give the inputs that the model extends, uses and hands back. They are no signals."""
    extended = []
    for operation in flows.operations:
        if operation.node.op in ops.ATTENTIONS:
            extended += list(operation.inputs.values())[3:]
    for value in flows.backwards(flows.outputs, moves):
        producer = flows.producers.get(value)
        if producer and producer.node.op == "Concat":
            uses = flows.uses(flows.forwards([value], flows.scales))
            if any(edge.op in LAYERS for edge in uses):
                extended += producer.inputs.values()
    sources = flows.backwards(extended, moves)
    return {value.name for value in flows.inputs_of(Kind.SIGNAL) if value in sources}
