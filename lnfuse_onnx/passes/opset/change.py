"""Bring a whole model to another opset, in place, or name every node that stands in the way."""

from __future__ import annotations

from collections import defaultdict

import onnx

from ...base.errors import LnfuseError
from ...base.protos import STANDARD
from ...graph.errors import Malformed, Unreadable, Varies
from ...graph.graph import Node
from ...graph.model import Model
from .edit import ConvertError
from .experimental import EXPERIMENTAL
from .ir import lower_ir_version, raise_ir_version
from .kernels import KernelCheck, Loads
from .lowering import NORMS, lower_node
from .raising import has_adapter, raise_node

Refusals = list[tuple[Node, str]]
"""Nodes that cannot be converted, each with the cause."""


def change_opset(model: Model, opset: int, loads: Loads, plugins: bool = False) -> list[Node]:
    """Bring every node to `opset`, and give the old nodes that were rewritten on the way.

    With `plugins`, a node that onnx knows in no opset is found by its name, and stays as it is.
    """
    lowering = opset < model.opset
    nodes = [node for graph in model.graphs for node in graph.nodes if _is_standard(node)]
    if plugins:
        nodes = [node for node in nodes if not _is_plugin(node)]
    kernels = KernelCheck(loads)
    changed: list[Node] = []
    refusals: Refusals = []
    # Backwards, so that an input which becomes an attribute is gone before its producer's turn.
    for node in reversed(nodes):
        if node.opset is None or node not in node.graph.nodes:
            continue
        if node.opset == opset or (node.opset > opset and not lowering):
            continue
        try:
            if _change(node, node.opset, opset, kernels) and not node.is_new:
                changed.append(node)
        except (ConvertError, Unreadable) as error:
            refusals.append((node, _cause(node, error)))
    if refusals:
        raise LnfuseError(_explanation(refusals[::-1], opset, lowering))
    _set_imports(model.proto, opset, lowering)
    if lowering:
        lower_ir_version(model)
    raise_ir_version(model, opset)
    return changed[::-1]


def _is_standard(node: Node) -> bool:
    """Whether a node is in the standard domain. A malformed one is, so that it can be refused."""
    return node.proto.domain in STANDARD and not node.function


def _is_plugin(node: Node) -> bool:
    op = node.proto.op_type
    return not onnx.defs.has(op) and op not in EXPERIMENTAL


def _change(node: Node, start: int, end: int, kernels: KernelCheck) -> bool:
    """Write a node in another opset, and say whether that needs to be verified."""
    if start < end:
        new = [raise_node(node, start, end)]
        rewritten = has_adapter(node.proto.op_type, start, end)
    else:
        new = lower_node(node, start, end)
        rewritten = new != [node]
    kernels.require(node, start, new, end)
    return rewritten


def _set_imports(model: onnx.ModelProto, opset: int, lowering: bool) -> None:
    for imports in (model.opset_import, *(function.opset_import for function in model.functions)):
        for entry in imports:
            if entry.domain in STANDARD:
                entry.version = opset if lowering else max(entry.version, opset)


def _cause(node: Node, error: Exception) -> str:
    """The cause of a refusal, in words that do not name the node, so that like nodes share it."""
    cause = str(error).replace(f" of {node}", "")
    if isinstance(error, Varies) and "between calls" in cause:
        return f"{cause}; onnx.inliner.inline_local_functions gives each call its own nodes"
    return f"it is malformed ({cause})" if isinstance(error, Malformed) else cause


def _explanation(refusals: Refusals, opset: int, lowering: bool) -> str:
    """One sentence for each operator and cause, which names all of its nodes."""
    groups: dict[tuple[str, int | None, str], list[str]] = defaultdict(list)
    for node, cause in refusals:
        groups[node.proto.op_type, node.opset, cause].append(_name(node))
    sentences = []
    for (op, start, cause), names in groups.items():
        verb = "lowered" if start and start > opset else "raised"
        sentences.append(
            f"{op} {', '.join(names)} cannot be {verb} from opset {start} to {opset}: {cause}."
        )
    others = sum(node.op not in NORMS for node, _ in refusals)
    remedies = []
    if lowering and others < len(refusals):
        remedies.append("add --expand, which writes norms as primitive operators")
    if others or not lowering:
        which = "the other nodes" if remedies else "those nodes"
        remedies.append("replace that node" if len(refusals) == 1 else f"replace {which}")
    direction = "higher" if lowering else "lower"
    sentences.append(f"{', and '.join(remedies).capitalize()}, or choose a {direction} --opset")
    return " ".join(sentences)


def _name(node: Node) -> str:
    """A node's name for a message, with that of its function, as names may recur in functions."""
    function = node.graph.root.proto
    if isinstance(function, onnx.FunctionProto):
        return f"'{node.label}' in {function.name}"
    return f"'{node.label}'"
