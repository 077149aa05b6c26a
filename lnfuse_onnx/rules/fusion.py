"""What a rule decides: which extent of a norm becomes which kind of operator."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from ..graph.graph import Node
from ..graph.sizes import Shape, product, static
from ..recognise.norm import Norm
from ..recognise.operand import ROOMY, ZERO, Operand


@dataclass(frozen=True, eq=False)
class Fusion:
    kind: str
    """The row of `emit.targets` that has the operator for it."""
    norm: Norm
    order: tuple[int, ...]
    """The permutation that gives the source the operator's layout."""
    along: tuple[int, ...]
    """The axes of the source that the operator's scale and bias span."""
    groups: int = 0
    last: Node | None = None
    """A node after the norm that the operator takes in."""
    residual: Node | None = None
    """An Add before the norm that the operator takes in, and its operands, the larger first."""
    addends: tuple[str, ...] = ()

    @property
    def output(self) -> str:
        return self.last.outputs[0] if self.last else self.norm.output

    @property
    def affine_shape(self) -> Shape:
        return tuple(self.norm.length(axis) for axis in self.along)

    @cached_property
    def scale_inside(self) -> bool:
        return self._fits(self.norm.scale)

    @cached_property
    def bias_inside(self) -> bool:
        bias = self.norm.bias
        return bias is ZERO or (self.norm.centred and self.scale_inside and self._fits(bias))

    @property
    def whole(self) -> bool:
        """Whether the operator holds the whole affine."""
        return self.scale_inside and self.bias_inside

    @property
    def gain(self) -> int:
        """The nodes taken in around the core, less the Casts and Transposes that it needs."""
        norm, dtype = self.norm, self.norm.dtype
        transposes = (list(self.order) != sorted(self.order)) + (self.order != norm.perm)
        return norm.absorbed - transposes - sum(end != dtype for end in norm.types)

    def _fits(self, operand: Operand) -> bool:
        """Whether it can be given exactly the operator's shape, with no widening of the result."""
        shape, norm = operand.shape, self.norm
        if shape is None or len(shape) > norm.rank or not set(operand.axes) <= set(self.along):
            return False
        for axis in operand.axes:
            # One of unknown length on a normalised axis has that axis's length, or 1.
            stretches = axis in norm.axes and not isinstance(shape[axis], int)
            if shape[axis] != norm.length(axis) and not stretches:
                return False
        if not operand.axes or product(shape) == product(self.affine_shape):
            return operand.reshapes_to(self.along)
        if static(shape) is None:
            return len(self.along) == 1
        return static(self.affine_shape) is not None and product(self.affine_shape) <= ROOMY


@dataclass(frozen=True)
class NormRule:
    name: str
    kind: str
    """The row of `emit.targets` that a target must have for the rule to be of use."""
    plan: Callable[[Sequence[Norm]], Fusion | None]
    """Given every extent of one norm, the fusion, if this rule has one."""
    default: bool = True


def over_last_axes(kind: str, norm: Norm) -> Fusion | None:
    """For an operator that normalises every axis from one to the last."""
    if norm.split or not norm.axes:
        return None
    rank = norm.rank
    moved = sorted(range(rank), key=lambda axis: axis - rank in norm.axes)
    for order in (tuple(range(rank)), norm.perm, tuple(moved)):
        axes = [axis - rank for axis in order]
        along = axes[min(map(axes.index, norm.axes)) :]
        if along == sorted(along) and all(a in norm.axes or norm.shape[a] == 1 for a in along):
            break
    return Fusion(kind, norm, order, tuple(along))


def per_channel(kind: str, norm: Norm, channel: int, groups: int = 0) -> Fusion | None:
    """For an operator over [batch, channel, …] that normalises everything after those two."""
    rank = norm.rank
    if norm.open or not norm.centred or not isinstance(norm.shape[channel], int):
        return None
    rest = [axis for axis in range(1 - rank, 0) if axis != channel]
    spatial = all(axis in norm.axes or norm.shape[axis] == 1 for axis in rest)
    if not rest or not spatial or -rank in (channel, *norm.axes):
        return None
    order = tuple(axis + rank for axis in (-rank, channel, *rest))
    return Fusion(kind, norm, order, (channel,), groups)


def best(fusions: Iterable[Fusion | None]) -> Fusion | None:
    """The one that leaves the fewest nodes, and of those the one that disturbs the least.

    Where no operator holds the whole affine, the first leaves what does not fit outside.
    """
    found = [fusion for fusion in fusions if fusion]
    whole = [fusion for fusion in found if fusion.whole]
    return max(whole, key=lambda fusion: fusion.gain, default=found[0] if found else None)
