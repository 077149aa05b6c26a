"""Read a norm that is one node already into the same record as a decomposed one."""

from __future__ import annotations

from dataclasses import replace

from ....base.dtypes import FLOATS
from ....base.limits import MAX_RANK
from ....graph.errors import Malformed, Unreadable
from ....graph.node import Node, axis_index
from ....graph.sizes import Shape
from .norm import Norm
from .operand import ONE, ZERO, Operand, joint_shape
from .reading import read

FUSED = {
    "LayerNormalization": True,
    "InstanceNormalization": True,
    "RMSNormalization": False,
    "SimplifiedLayerNormalization": False,
}
"""The operators that are norms already, and whether each centres its input."""

SKIPS = {
    "com.microsoft::SkipLayerNormalization": True,
    "com.microsoft::SkipSimplifiedLayerNormalization": False,
}
"""Those that normalise a sum, likewise."""


def read_fused(node: Node) -> Norm | None:
    """The record of a node that is one of FUSED or SKIPS, or a GroupNormalization."""
    try:
        if node.op in SKIPS:
            return _read_skip(node)
        if node.op == "GroupNormalization":
            return _read_groups(node)
        return _read_plain(node)
    except Unreadable:
        return None


def _read_plain(node: Node) -> Norm | None:
    graph, source, output = node.graph, node.inputs[0], node.outputs[0]
    gives_statistics = any(node.outputs[1:])
    if gives_statistics or not {graph.fact(source).dtype, graph.fact(output).dtype} <= FLOATS:
        return None
    per_channel = node.op == "InstanceNormalization"
    first_axis = 2 if per_channel else node.attribute("axis", -1)
    shape = graph.fact(source).shape
    is_open = shape is None
    if shape is None:
        if not -MAX_RANK <= first_axis < 0:
            return None
        shape = tuple(graph.trailing(source, axis) for axis in range(first_axis, 0))
    rank = len(shape)
    last_axes = range(axis_index(first_axis, rank) - rank, 0)
    axes = tuple(axis for axis in last_axes if shape[axis] != 1)
    if not axes:
        return None

    if per_channel:
        scale = _per_channel(node, node.input(1), shape, ONE)
        bias = _per_channel(node, node.input(2), shape, ZERO)
    else:
        scale = read(graph, node.input(1), shape)
        bias = read(graph, node.input(2), shape) if node.input(2) else ZERO
    if scale is None or bias is None:
        return None
    joint_shape(scale, bias)  # they must fit each other
    return Norm(
        graph,
        source=source,
        output=output,
        shape=shape,
        axes=axes,
        epsilon=node.attribute("epsilon", 1e-5),
        centred=FUSED[node.op],
        perm=tuple(range(rank)),
        scale=scale,
        bias=bias,
        open=is_open,
        fused=node,
    )


def _read_skip(node: Node) -> Norm | None:
    graph, source, centred = node.graph, node.inputs[0], SKIPS[node.op]
    shape = graph.fact(source).shape
    is_open = shape is None
    shape = shape or (graph.trailing(source, -1),)
    gives_statistics = any(graph.is_needed(name) for name in node.outputs[1:3] if name)
    if gives_statistics or graph.fact(source).dtype not in FLOATS or shape[-1] == 1:
        return None
    has_bias = centred and bool(node.input(3))
    addends = (node.input(1), node.input(4 if centred else 3))
    total = node.outputs[3] if len(node.outputs) > 3 else ""
    norm = Norm(
        graph,
        source=source,
        output=node.outputs[0],
        shape=shape,
        axes=(-1,),
        epsilon=node.attribute("epsilon", 1e-12),
        centred=centred,
        perm=tuple(range(len(shape))),
        scale=read(graph, node.input(2), shape),
        bias=read(graph, node.input(3), shape) if has_bias else ZERO,
        open=is_open,
        fused=node,
        addends=tuple(filter(None, addends)),
        total=total if total and graph.is_needed(total) else "",
    )
    return replace(norm, lengths=norm.assuming(norm.scale))


def _read_groups(node: Node) -> Norm | None:
    """Before opset 21 the operator had another affine. That version is withdrawn."""
    graph, source = node.graph, node.inputs[0]
    shape, groups = graph.fact(source).shape or (), node.attribute("num_groups", 0)
    if graph.opset < 21 or len(shape) < 3 or graph.fact(source).dtype not in FLOATS:
        return None
    if not isinstance(shape[1], int) or groups < 1 or shape[1] % groups:
        return None
    scale = _per_channel(node, node.input(1), shape, ONE)
    bias = _per_channel(node, node.input(2), shape, ZERO)
    if scale is None or bias is None:
        return None
    rank = len(shape)
    return Norm(
        graph,
        source=source,
        output=node.outputs[0],
        shape=shape,
        axes=tuple(axis for axis in range(2 - rank, 0) if shape[axis] != 1),
        epsilon=node.attribute("epsilon", 1e-5),
        centred=True,
        perm=tuple(range(rank)),
        scale=scale,
        bias=bias,
        split=(1 - rank, groups),
        fused=node,
    )


def _per_channel(node: Node, name: str, shape: Shape, neutral: Operand) -> Operand | None:
    """The scale or the bias of a norm per channel, as it is broadcast against the input."""
    channels = shape[1:2]
    operand = read(node.graph, name, channels)
    if len(operand.shape or ()) > 1:
        raise Malformed(f"the scale or the bias of {node} is no vector")
    if operand.is_all(1 if neutral is ONE else 0):
        return neutral  # PyTorch's GroupNorm has ones and zeros here, and its affine later
    return operand.reshaped((*(operand.shape or channels), *[1] * (len(shape) - 2)))
