"""Raise a model's opset in place, with no node changing its meaning."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import onnx
from onnx import helper

from ..base.dtypes import FLOAT, INT64
from ..base.errors import LnfuseError
from ..base.limits import OLDEST_OPSET
from ..base.protos import STANDARD, function_key, runnable_ir
from ..graph.folding import MALFORMED
from ..graph.graph import Node, drop
from ..graph.model import Model
from ..graph.schemas import schema_of
from .adapters import ADAPTERS, Draft, Stuck

# Standard-domain operators that onnxruntime runs in opsets that onnx does not list them for.
_UNLISTED = {"LayerNormalization", "SimplifiedLayerNormalization", "ThresholdedRelu"}

Loads = Callable[[bytes], bool]
"""Whether onnxruntime loads a small model."""


def raise_opset(model: Model, opset: int, loads: Loads) -> list[Node]:
    """Bring every node to `opset`, and give the old nodes whose operator changed on the way."""
    changed = []
    tried: set[object] = set()
    for graph in model.graphs:
        for node in list(graph.nodes):
            if node.opset is None or node.opset >= opset or not _is_standard(node):
                continue
            if node not in graph.nodes:  # an earlier rewrite left it unread
                continue
            try:
                _raise_and_try(node, node.opset, opset, loads, tried)
            except (Stuck, *MALFORMED) as error:
                cause = error if isinstance(error, Stuck) else f"it is malformed ({error})"
                raise LnfuseError(
                    f"{node} cannot be raised from opset {node.opset} to {opset}: {cause}. "
                    "Replace that node, or choose a lower --opset"
                ) from None
            if _has_adapter(node.proto.op_type, node.opset, opset) and not node.fresh:
                changed.append(node)
    _set_imports(model.proto, opset)
    _follow_with_ir(model, opset)
    return changed


def _is_standard(node: Node) -> bool:
    """Malformed nodes count too, so that one whose operator changes is refused by name."""
    return node.proto.domain in STANDARD and not node.function


def _set_imports(model: onnx.ModelProto, opset: int) -> None:
    for imports in (model.opset_import, *(function.opset_import for function in model.functions)):
        for entry in imports:
            if entry.domain in STANDARD:
                entry.version = max(entry.version, opset)


def _raise_and_try(node: Node, start: int, end: int, loads: Loads, tried: set[object]) -> None:
    """The first node of each operator and set of types is loaded alone, before and after."""
    types = (node.graph.fact(name).dtype for name in (*node.inputs, *node.outputs))
    kind = (node.proto.op_type, start, *types)
    if kind in tried or node.bodies or node.proto.op_type == "Constant":
        _raise_node(node, start, end)
        return
    tried.add(kind)
    before = _alone(node, start)
    if not loads(_alone(_raise_node(node, start, end), end)) and loads(before):
        raise Stuck("the installed onnxruntime has no kernel for it there, with these types")


def _alone(node: Node, opset: int) -> bytes:
    """A model of one node."""
    names = {name: f"t{i}" if name else "" for i, name in enumerate(node.inputs + node.outputs)}
    inputs, outputs = ([names[name] for name in each] for each in (node.inputs, node.outputs))
    proto = helper.make_node(node.proto.op_type, inputs, outputs)
    for attribute in node.proto.attribute:
        if (choice := node.choices(attribute)[0]) is not None:
            proto.attribute.append(choice)
            proto.attribute[-1].name = attribute.name
    graph = onnx.GraphProto(name="alone", node=[proto])
    for name in dict.fromkeys(filter(None, node.inputs)):
        fact = node.graph.fact(name)
        shape = None if fact.shape is None else [None] * len(fact.shape)
        dtype = fact.dtype or _likely_type(node.proto.op_type, opset, node.inputs.index(name))
        graph.input.append(helper.make_tensor_value_info(names[name], dtype, shape))
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in filter(None, outputs))
    model = onnx.ModelProto(graph=graph, opset_import=[helper.make_opsetid("", opset)])
    model.ir_version = runnable_ir(model)
    return model.SerializeToString()


def _likely_type(op: str, opset: int, index: int) -> int:
    return FLOAT if _accepts(op, opset, FLOAT, index) else INT64


def _raise_node(node: Node, start: int, end: int) -> Node:
    """Gives the node as it is in the later opset."""
    if start < OLDEST_OPSET:
        raise Stuck(f"lnfuse reads opsets from {OLDEST_OPSET} on")
    if schema_of(node.proto.op_type, start) is None and node.proto.op_type not in _UNLISTED:
        raise Stuck("onnx does not know this operator")
    raised = node
    if _has_adapter(node.proto.op_type, start, end):
        raised = _adapted(node, start, end)
    elif _signature_breaks(node.proto.op_type, start, end):
        raise Stuck("the operator changed in a way that this release of lnfuse does not know")
    dtype = node.graph.fact(node.input(0)).dtype
    if (
        dtype
        and _accepts(node.proto.op_type, start, dtype)
        and not _accepts(raised.proto.op_type, end, dtype)
    ):
        raise Stuck("the operator no longer takes its input's type")
    return raised


def _adapted(node: Node, start: int, end: int) -> Node:
    if node.malformed or not _fits_schema(
        node, start
    ):  # adapting it would hide that, or change its meaning
        raise Stuck("its inputs or attributes are not those of its operator")
    draft = Draft(node, end)
    for version in range(start + 1, end + 1):
        if adapter := ADAPTERS.get((draft.proto.op_type, version)):
            adapter(draft)
    if draft.proto == node.proto:
        return node
    place = len(draft.build.nodes)
    draft.build.nodes += [draft.proto, *draft.after.nodes]
    return draft.build.replace([node])[place]


def _fits_schema(node: Node, opset: int) -> bool:
    if (schema := schema_of(node.proto.op_type, opset)) is None:
        return True
    types: dict[str, Any] = {name: known.type for name, known in schema.attributes.items()}
    typed = (a.name in types and a.type == types[a.name].value for a in node.proto.attribute)
    given = (
        all(node.input(index) for index in range(schema.min_input)) or node.proto.op_type == "Scan"
    )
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
def _accepts(op: str, opset: int, dtype: int, index: int = 0) -> bool:
    schema = schema_of(op, opset)
    if schema is None or not schema.inputs:
        return True
    kind = schema.inputs[min(index, len(schema.inputs) - 1)].type_str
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
