"""Replace a node by the body with which onnx defines its operator."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import onnx
from onnx import helper
from onnx.defs import OpSchema

from ...base.protos import subgraphs
from .edit import Draft, Stuck


def inline_body(draft: Draft, schema: OpSchema, start: int) -> int:
    """Gives the opset that the body is written in."""
    definition: Any = schema  # onnx's stubs lack the methods for bodies
    fixed = definition.function_opset_versions
    versions = [*fixed, *definition.context_dependent_function_opset_versions]
    version = max((version for version in versions if version <= start), default=None)
    # Bernoulli's body draws other numbers than the operator, so it could not be verified.
    if version is None or schema.name == "Bernoulli":
        raise Stuck("that opset has no such operator")
    call = _call(draft, schema)
    if version in fixed:
        data = definition.get_function_with_opset_version(version)
    else:
        kinds = [kind.SerializeToString() for kind in _input_types(draft)]
        build = definition.get_context_dependent_function_with_opset_version
        data = build(version, call.SerializeToString(), kinds)
    body = onnx.FunctionProto.FromString(data)
    if not body.node or any(list(subgraphs(node.attribute)) for node in body.node):
        raise Stuck("that opset has no such operator")
    _inline(draft, body, call)
    return int(version)


def _call(draft: Draft, schema: OpSchema) -> onnx.NodeProto:
    """The node with every attribute written out: the defaults, and those from a caller."""
    for attribute in draft.proto.attribute:
        draft.get(attribute.name)  # raises if it differs between calls
    call = draft.node.at_first_call()
    given = {attribute.name for attribute in call.attribute}
    for name, known in schema.attributes.items():
        if name not in given and known.default_value.type:
            call.attribute.append(known.default_value)
    return call


def _input_types(draft: Draft) -> Iterator[onnx.TypeProto]:
    for index, name in enumerate(draft.node.inputs):
        if not name:
            yield onnx.TypeProto()
            continue
        shape = draft.fact(index).shape
        lengths = None if shape is None else [n if isinstance(n, int) else None for n in shape]
        yield helper.make_tensor_type_proto(draft.known_type(index), lengths)


def _inline(draft: Draft, body: onnx.FunctionProto, call: onnx.NodeProto) -> None:
    model, label = draft.node.graph.model, draft.node.label
    given = {attribute.name: attribute for attribute in call.attribute}
    names = dict.fromkeys(["", *body.input], "") | dict(zip(body.input, call.input, strict=False))
    for node in body.node:
        names |= {name: model.new_name(f"{label}/{name}") for name in node.output if name}
        inputs = [names[name] for name in node.input]
        outputs = [names[name] for name in node.output]
        copy = helper.make_node(
            node.op_type, inputs, outputs, model.new_name(f"{label}/{node.op_type}")
        )
        for attribute in node.attribute:
            value = given.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
            if value is not None:
                copy.attribute.append(value)
                copy.attribute[-1].name = attribute.name
        draft.before.nodes.append(copy)
    draft.replace_by(*(names.get(name, "") for name in body.output))
