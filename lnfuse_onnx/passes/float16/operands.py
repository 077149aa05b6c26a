"""Which operands and results of a node change their type together. The schemas tell."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ...base.dtypes import FLOAT, FLOAT16
from ...base.protos import is_random
from ...graph import ops
from ...graph.graph import Node
from ...graph.schemas import formal_at, schema_of

_OF_ONE_TYPE = {ops.LAYER_NORM, ops.SIMPLIFIED_NORM, ops.GATED_NORM}
_OF_ONE_TYPE |= ops.SKIP_NORMS | ops.ONNXRUNTIME_GELUS
"""Operators for which onnx may have no schema, and that take either type."""


class Tied(NamedTuple):
    """Indexes into a node's inputs and outputs."""

    inputs: Sequence[int]
    outputs: Sequence[int]


def takes_any_type(node: Node, index: int) -> bool:
    return index == 0 and node.op in ("Cast", "CastLike", "Shape", "Size")


def tied(node: Node, dtype: int) -> Tied | None:
    """Those of type `dtype`, float32 or float16, if the node also has a form for the other."""
    inputs, outputs = (
        [node.graph.fact(name).dtype if name else None for name in names]
        for names in (node.inputs, node.outputs)
    )
    # A type of 0 is unknown, or that of a sequence. Quantisers keep their scales exact.
    if node.bodies or 0 in (*inputs, *outputs) or "Quantize" in node.op or "QLinear" in node.op:
        return None
    # A random node is seeded by its result's name, which must stay for two models to compare.
    if is_random(node.proto):
        return None
    if node.op in ("Cast", "ConstantOfShape"):  # an attribute gives the type
        is_own = not any(attribute.ref_attr_name for attribute in node.proto.attribute)
        return Tied((), (0,)) if is_own and outputs == [dtype] else None
    if node.op in _OF_ONE_TYPE:
        alike = set(filter(None, inputs + outputs[:1])) == {dtype}
        results = (0, 3) if node.op in ops.SKIP_NORMS else (0,)  # statistics are float32
        return Tied([i for i, each in enumerate(inputs) if each], results) if alike else None
    return _by_schema(node, dtype, inputs, outputs)


def _by_schema(
    node: Node, dtype: int, inputs: list[int | None], outputs: list[int | None]
) -> Tied | None:
    schema = None if "::" in node.op else schema_of(node.op, node.graph.opset)
    if schema is None:
        return None
    either = {
        entry.type_param_str
        for entry in schema.type_constraints
        if {"tensor(float)", "tensor(float16)"} <= set(entry.allowed_type_strs)
    }
    changing = {}
    for index, each in enumerate(inputs):
        if each == dtype and not takes_any_type(node, index):
            if (parameter := formal_at(schema.inputs, index).type_str) in either:
                changing[index] = parameter
    following = [
        index
        for index, each in enumerate(outputs)
        if each and formal_at(schema.outputs, index).type_str in changing.values()
    ]
    result_is_apart = outputs[:1] in ([FLOAT], [FLOAT16]) and 0 not in following
    return Tied(list(changing), following) if changing and not result_is_apart else None
