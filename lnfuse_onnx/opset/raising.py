"""Raise a model's opset in place, with no node changing its meaning."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cache

import onnx
from onnx import helper

from ..base.dtypes import FLOAT, INT64
from ..base.errors import LnfuseError
from ..base.limits import OLDEST_OPSET
from ..base.protos import STANDARD, function_key, runnable_ir
from ..graph.graph import Malformed, Node, Unreadable, drop
from ..graph.model import Model
from ..graph.schemas import attribute_types, schema_of
from .adapters import ADAPTERS
from .draft import Draft, Stuck

# Standard-domain operators that onnxruntime runs in opsets that onnx does not list them for.
_UNLISTED = {"LayerNormalization", "SimplifiedLayerNormalization", "ThresholdedRelu"}

Loads = Callable[[bytes], bool]
"""Whether onnxruntime loads a small model."""


def raise_opset(model: Model, opset: int, loads: Loads) -> list[Node]:
    """Bring every node to `opset`, and give the old nodes whose operator changed on the way."""
    changed = []
    tried: set[Hashable] = set()
    for graph in model.graphs:
        for node in list(graph.nodes):
            if node.opset is None or node.opset >= opset or not _is_standard(node):
                continue
            if node not in graph.nodes:  # an earlier rewrite left it unread
                continue
            try:
                _raise_and_load(node, node.opset, opset, loads, tried)
            except (Stuck, Unreadable) as error:
                cause = f"it is malformed ({error})" if isinstance(error, Malformed) else error
                raise LnfuseError(
                    f"{node} cannot be raised from opset {node.opset} to {opset}: {cause}. "
                    "Replace that node, or choose a lower --opset"
                ) from None
            if _has_adapter(node.proto.op_type, node.opset, opset) and not node.fresh:
                changed.append(node)
    _set_imports(model.proto, opset)
    _raise_ir_version(model, opset)
    return changed


def _is_standard(node: Node) -> bool:
    """Malformed nodes count too, so that one whose operator changes is refused by name."""
    return node.proto.domain in STANDARD and not node.function


def _set_imports(model: onnx.ModelProto, opset: int) -> None:
    for imports in (model.opset_import, *(function.opset_import for function in model.functions)):
        for entry in imports:
            if entry.domain in STANDARD:
                entry.version = max(entry.version, opset)


def _raise_and_load(node: Node, start: int, end: int, loads: Loads, tried: set[Hashable]) -> None:
    """Raise a node. The first of each operator and set of types must keep its kernel."""
    op = node.proto.op_type
    types = [node.graph.fact(name).dtype for name in (*node.inputs, *node.outputs)]
    kind = (op, start, *types)
    if kind in tried or node.bodies or node.malformed or op == "Constant":
        _raise_node(node, start, end)
        return
    tried.add(kind)
    before = _alone(node, start)
    after = _alone(_raise_node(node, start, end), end)
    if not loads(after) and loads(before):
        raise Stuck("the installed onnxruntime has no kernel for it there, with these types")


def _alone(node: Node, opset: int) -> bytes:
    """A model of one node. Its names are numbered, so that like nodes give equal bytes."""
    names = {name: f"t{index}" for index, name in enumerate(node.inputs + node.outputs)} | {"": ""}
    proto = node.at_first_call()
    proto.input[:] = [names[name] for name in node.inputs]
    proto.output[:] = [names[name] for name in node.outputs]
    graph = onnx.GraphProto(name="alone", node=[proto])
    for name in dict.fromkeys(filter(None, node.inputs)):
        fact = node.graph.fact(name)
        shape = None if fact.shape is None else [None] * len(fact.shape)
        dtype = fact.dtype or _likely_type(proto.op_type, opset, node.inputs.index(name))
        graph.input.append(helper.make_tensor_value_info(names[name], dtype, shape))
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in filter(None, proto.output))
    model = onnx.ModelProto(graph=graph, opset_import=[helper.make_opsetid("", opset)])
    model.ir_version = runnable_ir(model)
    return model.SerializeToString()


def _likely_type(op: str, opset: int, index: int) -> int:
    return FLOAT if _accepts(op, opset, FLOAT, index) else INT64


def _raise_node(node: Node, start: int, end: int) -> Node:
    """Gives the node as it is in the later opset."""
    op = node.proto.op_type
    if start < OLDEST_OPSET:
        raise Stuck(f"lnfuse reads opsets from {OLDEST_OPSET} on")
    if schema_of(op, start) is None and op not in _UNLISTED:
        raise Stuck("onnx does not know this operator")
    raised = node
    if _has_adapter(op, start, end):
        raised = _adapted(node, start, end)
    elif _signature_breaks(op, start, end):
        raise Stuck("the operator changed in a way that this release of lnfuse does not know")
    dtype = node.graph.fact(node.input(0)).dtype
    if dtype and _accepts(op, start, dtype) and not _accepts(raised.proto.op_type, end, dtype):
        raise Stuck("the operator no longer takes its input's type")
    return raised


def _adapted(node: Node, start: int, end: int) -> Node:
    # Adapting a malformed node would hide that it is one, or change its meaning.
    if not node.fits(start) or _has_stray_attribute(node, start):
        raise Stuck("its inputs or attributes are not those of its operator")
    draft = Draft(node, end)
    for version in range(start + 1, end + 1):
        if adapter := ADAPTERS.get((draft.proto.op_type, version)):
            adapter(draft)
    return draft.apply()


def _has_stray_attribute(node: Node, opset: int) -> bool:
    """Whether it has an attribute that its operator lacks in this opset, or has in another type."""
    schema = schema_of(node.proto.op_type, opset)
    if schema is None:
        return False
    types = attribute_types(schema)
    return any(attribute.type != types.get(attribute.name) for attribute in node.proto.attribute)


@cache
def _has_adapter(op: str, start: int, end: int) -> bool:
    return any((op, version) in ADAPTERS for version in range(start + 1, end + 1))


@cache
def _signature_breaks(op: str, start: int, end: int) -> bool:
    """Whether an attribute went or changed its default: the guard for opsets yet to come."""
    old, new = schema_of(op, start), schema_of(op, end)
    if old is None or new is None:
        return False
    if new.deprecated and not old.deprecated:
        return True
    for name, was in old.attributes.items():
        if name not in new.attributes or new.attributes[name].default_value != was.default_value:
            return True
    return False


@cache
def _accepts(op: str, opset: int, dtype: int, index: int = 0) -> bool:
    """Whether an operator's input may have this element type."""
    schema = schema_of(op, opset)
    if schema is None or not schema.inputs:
        return True
    formal = schema.inputs[min(index, len(schema.inputs) - 1)]  # the last may be a list
    variables = {entry.type_param_str: entry.allowed_type_strs for entry in schema.type_constraints}
    allowed = variables.get(formal.type_str, [formal.type_str])
    return f"tensor({onnx.TensorProto.DataType.Name(dtype).lower()})" in allowed


def _raise_ir_version(model: Model, opset: int) -> None:
    """To the lowest that allows the new opset, and the constants and functions that were added."""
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
