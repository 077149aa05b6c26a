"""What the report says of a model's ranges, and of the nodes that they rule out for float16."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx

from ...base.limits import LARGEST_FLOAT16
from ...graph.graph import Node
from ...graph.model import Model
from . import choice
from .calibrate import Ranges


def of_ranges(model: Model, known: Ranges, at_risk: Sequence[Node]) -> dict[str, Any]:
    """What the ranges of the fused model show."""
    kept = list(dict.fromkeys(node.label for node in at_risk))
    listed = [name for name in kept if "," not in name]
    return {
        "overflows": overflows(model, known),
        "keep_float32": kept,
        "layer_precisions": ",".join(f"{name}:fp32" for name in listed),
        "peaks": [_peak(node, known) for node in _computing(model) if known.result_peak(node)],
    }


def overflows(model: Model, known: Ranges) -> list[dict[str, Any]]:
    """In a model that is float16 already, a float32 result is free to be large."""
    nodes = _computing(model)
    if choice.computes_in_float16(model):
        nodes = [node for node in nodes if choice.has_result(node, onnx.TensorProto.FLOAT16)]
    return [_peak(node, known) for node in nodes if known.result_peak(node) > LARGEST_FLOAT16]


def untyped_warnings(model: Model) -> list[str]:
    if not (nodes := choice.untyped(model)):
        return []
    return [
        f"the type that {nodes[0]} gives is unknown ({len(nodes):,} such in all), so --float16 "
        "has no peak for it and does not convert it, and the verdict may miss an overflow there. "
        "Declare the types in value_info"
    ]


def unnamed_warnings(kept: Sequence[Node]) -> list[str]:
    """trtexec knows a layer by its node's name, and splits its list at each comma."""
    nodes = [node for node in kept if not node.proto.name or "," in node.proto.name]
    if not nodes:
        return []
    return [
        f"--layerPrecisions cannot name {nodes[0]} ({len(nodes):,} such in all), which must stay "
        "float32 but has no name, or a comma in it. Name it, or use --float16 convert"
    ]


def _computing(model: Model) -> list[Node]:
    return [node for node in choice.nodes_of(model) if node.op != "Constant"]


def _peak(node: Node, known: Ranges) -> dict[str, Any]:
    return {"node": node.label, "peak": float(f"{known.result_peak(node):.6g}")}
