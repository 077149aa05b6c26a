"""Mask constants, such as the −3.4e38 before a Softmax, and the tensors that they flow into.

Such a number only has to be very low. It is clipped for float16, and is no overflow.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from ...base.dtypes import FLOAT, FLOAT16, Array
from ...base.limits import LARGEST_FLOAT16
from ...base.protos import function_key
from ...graph import ops
from ...graph.graph import Node, Tensor
from ...graph.model import Model

CLIPPED = LARGEST_FLOAT16 / 2
"""What a mask becomes. Two of them can be added, and a padded row stays finite."""

_MASKED_FROM = {False: 1e7, True: CLIPPED / 2}
"""In a tensor that a mask flows into, the size from which an element is taken for masked: without,
and with, float16 on the way."""

_CARRY_MASKS = ops.RESHAPES | ops.CASTS
_CARRY_MASKS |= {"Add", "Sub", "Mul", "Div", "Neg", "Sum", "Max", "Min", "ReduceMax", "Where"}
_CARRY_MASKS |= {"Concat", "Expand", "Gather", "Identity", "Pad", "ScatterND", "Slice", "Split"}
_CARRY_MASKS |= {"Tile", "Transpose", "Trilu"}


def is_mask(values: Array) -> Array:
    """For each element of a constant. A large positive one is the open end of a Clip.

    An infinity is none: float16 holds it, and a model may test for it or for the NaN that it gives.
    """
    if values.dtype == np.float16:
        return np.asarray(np.isfinite(values) & (np.abs(values) >= CLIPPED))
    return np.asarray(np.isfinite(values) & ((values <= -1e9) | (values >= 1e30)))


def reaching_an_output(model: Model, constants: Iterable[Tensor]) -> set[Tensor]:
    """Those of the float32 constants whose value the model's user sees. They are not clipped."""
    sources: dict[Tensor, list[Tensor]] = {}
    for source, result in _all_flows(model):
        sources.setdefault(result, []).append(source)
    seen: set[Tensor] = set()
    pending = [Tensor(model.main.key, name) for name in model.main.outputs]
    while pending:
        if (tensor := pending.pop()) not in seen:
            seen.add(tensor)
            pending += sources.get(tensor, ())
    graphs = model.scopes
    reaching = seen.intersection(constants)
    return {each for each in reaching if graphs[each.scope].fact(each.name).dtype == FLOAT}


def masked_from(model: Model, constants: set[Tensor]) -> dict[Tensor, float]:
    """For each tensor that these constants flow into, the size from which it is masked."""
    graphs = model.scopes
    flows: dict[Tensor, list[Tensor]] = {}
    for source, result in _all_flows(model):
        flows.setdefault(source, []).append(result)
    clipped: dict[Tensor, bool] = {}
    pending = [(tensor, False) for tensor in constants]
    while pending:
        tensor, was_clipped = pending.pop()
        is_clipped = was_clipped or graphs[tensor.scope].fact(tensor.name).dtype == FLOAT16
        if tensor not in clipped or is_clipped > clipped[tensor]:
            clipped[tensor] = is_clipped
            pending += [(result, is_clipped) for result in flows.get(tensor, ())]
    return {tensor: _MASKED_FROM[is_clipped] for tensor, is_clipped in clipped.items()}


def _all_flows(model: Model) -> Iterator[tuple[Tensor, Tensor]]:
    for graph in model.graphs:
        for node in graph.nodes:
            yield from _flows(node)


def _flows(node: Node) -> Iterator[tuple[Tensor, Tensor]]:
    """The pairs of tensors between which a node hands a mask on."""
    inputs, outputs = (
        [Tensor.seen_from(node.graph, name) for name in names]
        for names in (node.inputs, node.outputs)
    )
    if node.op in _CARRY_MASKS:
        sources = inputs[:1] if node.op in ops.CASTS else inputs
        yield from ((source, result) for source in sources for result in outputs)
    bodies = list(node.bodies.values())
    if function := node.function:
        bodies.append(node.graph.model.bodies[function_key(function)])
    for body in bodies:
        results = [Tensor.seen_from(body, name) for name in body.outputs]
        yield from zip(inputs, (Tensor(body.key, name) for name in body.inputs), strict=False)
        yield from zip(results[1:] if node.op == "Loop" else results, outputs, strict=False)
