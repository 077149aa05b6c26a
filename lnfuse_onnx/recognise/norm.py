"""The record of a recognised norm."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from ..base.dtypes import FLOAT, FLOATS, holding
from ..base.limits import MAX_RANK
from ..graph.graph import Graph, Malformed, Node, Unreadable, axis_index
from ..graph.sizes import Dim, Shape, substitute
from .nearness import Nearness
from .operand import ONE, ZERO, Operand, joint_shape, read


@dataclass(frozen=True, eq=False)
class Norm:
    """output = reshape(transpose(scale · normalise(source) + bias, perm), view)"""

    graph: Graph
    source: str
    output: str
    shape: Shape
    """The source's shape; its last axes only, where `open`."""
    axes: tuple[int, ...]
    """The normalised axes: negative, in order, and none of length 1."""
    epsilon: float
    centred: bool
    perm: tuple[int, ...]
    scale: Operand = ONE
    bias: Operand = ZERO
    view: Shape | None = None
    """Set while a Reshape has no partner; such a norm is not emitted."""
    split: tuple[int, int] | None = None
    """An axis and a number of groups, where the norm also runs over each group of that axis."""
    open: bool = False
    """Whether the source's rank is unknown."""
    lengths: Mapping[str, Dim] = field(default_factory=dict)
    """What is assumed: a normalised axis of unknown length has the length of its scale."""
    fused: Node | None = None
    """The operator that it already is, unless it is decomposed."""
    absorbed: int = 0
    """The nodes around its core that it has taken in."""
    addends: tuple[str, ...] = ()
    """What a Skip operator adds to the source before it normalises."""
    total: str = ""
    """The name of that sum, where something reads it."""
    near: Nearness | None = None
    """Set if it is the operator only on rows that are not nearly zero or constant."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    def length(self, axis: int) -> Dim:
        length = self.shape[axis]
        return substitute(length, self.lengths) if self.lengths else length

    @property
    def transposed_shape(self) -> Shape:
        """The shape of the result after `perm`, and before `view`."""
        return tuple(self.shape[axis] for axis in self.perm)

    @cached_property
    def types(self) -> tuple[int, int]:
        """The element types of the source and of the output."""
        return self.graph.fact(self.source).dtype, self.graph.fact(self.output).dtype

    @cached_property
    def dtype(self) -> int:
        """The type to compute in: that of its ends, unless the affine needs a wider one."""
        ends = holding(*self.types)
        if self.scale.survives(ends) and self.bias.survives(ends):
            return ends
        return holding(ends, FLOAT, *filter(None, (self.scale.dtype, self.bias.dtype)))

    def assuming(self, operand: Operand) -> Mapping[str, Dim]:
        """The lengths, with those that this scale or bias gives to normalised axes."""
        lengths = dict(self.lengths)
        for axis in operand.axes:
            assert operand.shape is not None
            if axis in self.axes and isinstance(operand.shape[axis], int):
                if symbol := self.graph.assumable(self.length(axis)):
                    lengths[symbol] = operand.shape[axis]
        return lengths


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


def of_fused(node: Node) -> Norm | None:
    """The record of a node that is one of FUSED or SKIPS, or a GroupNormalization."""
    try:
        if node.op in SKIPS:
            return _of_skip(node)
        if node.op == "GroupNormalization":
            return _of_groups(node)
        return _of_fused(node)
    except Unreadable:
        return None


def _of_fused(node: Node) -> Norm | None:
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


def _of_skip(node: Node) -> Norm | None:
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


def _of_groups(node: Node) -> Norm | None:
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
