"""instance-norm: a LayerNorm over all spatial axes, with an affine for each channel.

Channels may be first or last. With no affine both operators fit, and this one is taken where
LayerNormalization would need large or run-time ones and zeros.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..graph.sizes import product
from ..recognise.norm import Norm
from . import layer_norm
from .fusion import Fusion, NormRule, best, per_channel

_LARGE = 4096


def plan(extents: Sequence[Norm]) -> Fusion | None:
    fusion = best(
        per_channel("instance", norm, channel)
        for norm in extents
        if norm.rank > 2 and not (norm.fused or norm.split)
        for channel in (1 - norm.rank, -1)
        if channel not in norm.axes and norm.shape[channel] != 1
        if set(norm.scale.axes + norm.bias.axes) <= {channel}
    )
    if not (fusion and fusion.whole and _suits(fusion)):
        return None
    rival = layer_norm.plan(extents)
    return None if rival and rival.whole and rival.gain > fusion.gain else fusion


def _suits(fusion: Fusion) -> bool:
    norm = fusion.norm
    if norm.scale.axes or norm.bias.axes or _scaled_by_channel(fusion):
        return True
    count = product(norm.length(axis) for axis in norm.axes)
    source = norm.graph.producer(norm.source)
    spatial = norm.rank > 3 or (source is not None and source.op == "Reshape")
    return spatial and not (isinstance(count, int) and count <= _LARGE)


def _scaled_by_channel(fusion: Fusion) -> bool:
    """Whether the affines that stay outside, as there are several, are per channel."""
    norm, [channel] = fusion.norm, fusion.along
    if list(norm.perm) != sorted(norm.perm):
        return False
    readers = (node for node in norm.graph.readers(norm.output) if node.op == "Mul")
    shapes = (norm.graph.fact(name).shape or () for node in readers for name in node.inputs)
    return any([a for a in range(-len(s), 0) if s[a] != 1] == [channel] for s in shapes)


RULE = NormRule("instance-norm", "instance", plan)
