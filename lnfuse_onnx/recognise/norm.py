"""The record of a recognised norm."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..base.dtypes import FLOAT, holding
from ..graph import folding
from ..graph.graph import Graph, Node
from ..graph.sizes import Dim, Shape, substitute
from .operand import ONE, ZERO, Operand, read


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

    @property
    def rank(self) -> int:
        return len(self.shape)

    def length(self, axis: int) -> Dim:
        return substitute(self.shape[axis], self.lengths)

    @property
    def types(self) -> tuple[int, int]:
        return self.graph.fact(self.source).dtype, self.graph.fact(self.output).dtype

    @property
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


def of_fused(node: Node) -> Norm | None:
    """The record of a norm operator, for the rules that merge it with its neighbours."""
    graph = node.graph
    try:
        source, axis = node.inputs[0], node.attribute("axis", -1)
        epsilon = node.attribute("epsilon", 1e-5)
    except folding.MALFORMED:
        return None
    shape, per_channel = graph.fact(source).shape, node.op == "InstanceNormalization"
    typed = graph.fact(source).dtype and graph.fact(node.outputs[0]).dtype
    if any(node.outputs[1:]) or not typed or (shape is None and (per_channel or axis >= 0)):
        return None
    frame = tuple(graph.trailing(source, a) for a in range(axis, 0)) if shape is None else shape
    first = 2 if per_channel else axis
    axes = tuple(a for a in range(-len(frame), 0)[first:] if frame[a] != 1)
    affine: list[Operand | None] = [ONE, ZERO]
    for index, name in enumerate(node.inputs[1:3]):
        if name and per_channel and len(frame) > 2:
            operand = read(graph, name, frame[1:2])
            affine[index] = operand.reshaped(
                (*(operand.shape or frame[1:2]), *[1] * (len(frame) - 2))
            )
        elif name:
            affine[index] = read(graph, name, frame)
    scale, bias = affine
    if not (axes and scale and bias):
        return None
    if per_channel:  # PyTorch's GroupNorm has ones and zeros here, and its affine later
        scale, bias = ONE if scale.is_all(1) else scale, ZERO if bias.is_all(0) else bias
    return Norm(
        graph,
        source,
        node.outputs[0],
        frame,
        axes,
        epsilon,
        FUSED[node.op],
        tuple(range(len(frame))),
        scale,
        bias,
        open=shape is None,
        fused=node,
    )
