"""Raise a model's opset in place, with no node changing its meaning."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import onnx
from onnx import helper

from ..errors import LnfuseError
from .adapters import ADAPTERS, Draft, Stuck
from .folding import MALFORMED
from .graph import STANDARD, Node, drop
from .model import Model, function_key
from .shapes import schema_of

OLDEST = 7
"""Earlier opsets broadcast differently, and onnxruntime does not run them."""

# Standard-domain operators that onnxruntime runs in opsets that onnx does not list them for.
_UNLISTED = {"LayerNormalization", "SimplifiedLayerNormalization", "ThresholdedRelu"}

KernelLoss = Callable[[str, int, int], bool]


def raise_opset(model: Model, opset: int, loses_kernel: KernelLoss) -> list[Node]:
    """Bring every node to `opset`, and give the old nodes whose operator changed on the way."""
    changed = []
    for graph in model.graphs:
        for node in list(graph.nodes):
            if node.opset is None or node.opset >= opset or "::" in node.op:
                continue
            if node not in graph.nodes:  # an earlier rewrite left it unread
                continue
            try:
                if _raise_node(node, node.opset, opset, loses_kernel) and not node.fresh:
                    changed.append(node)
            except (Stuck, *MALFORMED) as error:
                cause = error if isinstance(error, Stuck) else f"it is malformed ({error})"
                raise LnfuseError(
                    f"{node} cannot be raised from opset {node.opset} to {opset}: {cause}. "
                    "Replace that node, or choose a lower --opset"
                ) from None
    for imports in (model.proto.opset_import, *(f.opset_import for f in model.proto.functions)):
        for entry in imports:
            if entry.domain in STANDARD:
                entry.version = max(entry.version, opset)
    _follow_with_ir(model, opset)
    return changed


def _raise_node(node: Node, start: int, end: int, loses_kernel: KernelLoss) -> bool:
    if start < OLDEST:
        raise Stuck(f"lnfuse reads opsets from {OLDEST} on")
    if schema_of(node.op, start) is None and node.op not in _UNLISTED:
        raise Stuck("onnx does not know this operator")
    op = node.op
    if has_adapter := _has_adapter(op, start, end):
        if not _fits_schema(node, start):  # adapting it would hide that, or change its meaning
            raise Stuck("its inputs or attributes are not those of its operator")
        draft = Draft(node, end)
        for version in range(start + 1, end + 1):
            if adapter := ADAPTERS.get((draft.proto.op_type, version)):
                adapter(draft)
        op = draft.proto.op_type
        if draft.proto != node.proto:
            draft.build.nodes += [draft.proto, *draft.after.nodes]
            draft.build.replace([node])
    elif _signature_breaks(op, start, end):
        raise Stuck("the operator changed in a way that this release of lnfuse does not know")
    dtype = node.graph.fact(node.input(0)).dtype
    if dtype and _accepts(node.op, start, dtype) and not _accepts(op, end, dtype):
        raise Stuck("the operator no longer takes its input's type")
    if loses_kernel(op, start, end):
        raise Stuck("the installed onnxruntime has no kernel for it there")
    return has_adapter


def _fits_schema(node: Node, opset: int) -> bool:
    if (schema := schema_of(node.op, opset)) is None:
        return True
    types: dict[str, Any] = {name: known.type for name, known in schema.attributes.items()}
    typed = (a.name in types and a.type == types[a.name].value for a in node.proto.attribute)
    given = all(node.input(index) for index in range(schema.min_input)) or node.op == "Scan"
    return given and len(node.inputs) <= schema.max_input and all(typed)


@cache
def _has_adapter(op: str, start: int, end: int) -> bool:
    return any((op, version) in ADAPTERS for version in range(start + 1, end + 1))


@cache
def _signature_breaks(op: str, start: int, end: int) -> bool:
    """Whether an attribute went or changed its default: the guard for opsets yet to come."""
    old, new = schema_of(op, start), schema_of(op, end)
    if old is None or new is None:
        return False
    return (new.deprecated and not old.deprecated) or any(
        name not in new.attributes or new.attributes[name].default_value != was.default_value
        for name, was in old.attributes.items()
    )


@cache
def _accepts(op: str, opset: int, dtype: int) -> bool:
    schema = schema_of(op, opset)
    if schema is None or not schema.inputs:
        return True
    kind = schema.inputs[0].type_str
    allowed = {entry.type_param_str: entry.allowed_type_strs for entry in schema.type_constraints}
    return f"tensor({onnx.TensorProto.DataType.Name(dtype).lower()})" in allowed.get(kind, [kind])


def _follow_with_ir(model: Model, opset: int) -> None:
    proto = model.proto
    needed = 4  # for initializers that are not inputs
    if opset > model.opset:
        needed = max(needed, helper.find_min_ir_version_for([helper.make_opsetid("", opset)]))
    if any(function_key(function) not in model.bodies for function in proto.functions):
        needed = max(needed, 8)
    if proto.ir_version < 4:  # constants had to be inputs; from now on that makes them variables
        for graph in model.graphs:
            if isinstance(graph.proto, onnx.GraphProto):
                drop(graph.proto.input, {tensor.name for tensor in graph.proto.initializer})
    proto.ir_version = max(proto.ir_version, needed)
