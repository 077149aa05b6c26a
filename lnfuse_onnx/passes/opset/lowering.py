"""Write one node in an earlier opset.

A rewrite may add nodes of the opset that it starts from. Those are then lowered in their turn.
"""

from __future__ import annotations

from onnx import helper
from onnx.defs import OpSchema

from ...graph.node import Node
from ...graph.schemas import interface_of, schema_of
from . import types
from .bodies import inline_body
from .edit import Draft, Stuck, require_known, require_sound
from .lowering_adapters import DESCENTS, NEW_VALUES
from .substitutes import SUBSTITUTES

LOWEST = 11
_NEWEST_STUDIED = 29
"""A later opset may change an operator's meaning in its prose alone, which no code can see."""

NORMS = frozenset({"LayerNormalization", "RMSNormalization", "GroupNormalization"})
"""Their bodies lose accuracy, so that only `--expand` writes them out."""


def lower_node(node: Node, start: int, end: int) -> list[Node]:
    """Gives the nodes that stand for it in the earlier opset: itself, if it means the same."""
    op = node.proto.op_type
    require_known(op, start)
    schema = schema_of(op, start)
    if schema is None or schema.since_version <= end:
        return [node]
    if schema.since_version > _NEWEST_STUDIED:
        raise Stuck("the operator changed in a way that this release of lnfuse does not know")
    require_sound(node, start)
    older = schema_of(op, end)
    if op in NORMS:
        raise Stuck("that opset has no such norm")
    draft = Draft(node, end)
    written_in = start
    if older is None:
        written_in = _substitute(draft, schema, start)
    else:
        _descend(draft, schema, older)
    own, added = draft.apply()
    lowered = []
    if own and older:
        types.require_allowed(own, older)
        lowered.append(own)
    for part in reversed(added):
        if part in part.graph.nodes:
            lowered += _lower_part(part, written_in, end)
    return lowered


def _lower_part(part: Node, start: int, end: int) -> list[Node]:
    try:
        return lower_node(part, start, end)
    except Stuck as stuck:
        raise Stuck(f"written out, it has a {part.op}, for which {stuck}") from None


def _substitute(draft: Draft, schema: OpSchema, start: int) -> int:
    """Write out an operator that is yet to come, and give the opset of the new nodes."""
    if substitute := SUBSTITUTES.get(schema.name):
        substitute(draft)
        return start
    return inline_body(draft, schema, start)


def _descend(draft: Draft, schema: OpSchema, older: OpSchema) -> None:
    """Undo each change to the operator, from the latest back."""
    for version in range(schema.since_version, draft.opset, -1):
        if (schema.name, version) in NEW_VALUES:
            _refuse_new_value(draft, *NEW_VALUES[schema.name, version])
        if descent := DESCENTS.get((schema.name, version)):
            descent(draft)
        if draft.replaced:
            return
    for name, attribute in schema.attributes.items():
        if name not in older.attributes:
            _drop_default(draft, attribute)
    for names in (draft.proto.input, draft.proto.output):
        while names and not names[-1] and draft.proto != draft.node.proto:
            names.pop()
    types.widen(draft, older)
    interface = interface_of(schema.name, draft.opset)
    if interface and not interface.admits(draft.proto, draft.proto.input, draft.proto.output):
        raise Stuck("the operator does not take these inputs and outputs there")


def _refuse_new_value(draft: Draft, name: str, earlier: tuple[str, ...]) -> None:
    value = draft.get(name, earlier[0].encode()).decode(errors="replace")
    if value not in earlier:
        raise Stuck(f"that opset has no {name}={value}")


def _drop_default(draft: Draft, attribute: OpSchema.Attribute) -> None:
    """An attribute that was added later keeps the old behaviour at its default."""
    if all(given.name != attribute.name for given in draft.proto.attribute):
        return
    default = None
    if attribute.default_value.type:
        default = helper.get_attribute_value(attribute.default_value)
    value = draft.pop(attribute.name, default)
    if value != default:
        shown = value.decode(errors="replace") if isinstance(value, bytes) else value
        raise Stuck(f"that opset has no {attribute.name}={shown}")
