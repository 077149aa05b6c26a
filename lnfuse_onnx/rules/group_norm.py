"""group-norm: a LayerNorm over the spatial axes and one group of channels, affine per channel.

It comes as a norm between two Reshapes: by moments, or as PyTorch's InstanceNormalization.
Opt-in, as onnxruntime's CPU provider runs the operator more slowly than PyTorch's form.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..recognise.norm import Norm
from .fusion import Fusion, NormRule, best, per_channel


def plan(extents: Sequence[Norm]) -> Fusion | None:
    core = extents[0]
    fusion = best(fusion for norm in extents for fusion in _groupings(norm, core))
    return fusion if fusion and fusion.whole else None


def _groupings(norm: Norm, core: Norm) -> Iterator[Fusion | None]:
    if norm.split:
        yield per_channel("group", norm, *norm.split)
        return
    # One group, or one channel in each: no axis is split, so the rest must show what was meant.
    pytorch = bool(core.fused and core.fused.op == "InstanceNormalization") and norm.absorbed > 1
    affine = set(norm.scale.axes + norm.bias.axes)
    if norm.rank > 2 and (pytorch or (norm.shape != core.shape and len(affine) == 1)):
        for channel in (1 - norm.rank, -1) if norm.rank > 3 else (-2,):
            if channel in norm.axes:
                yield per_channel("group", norm, channel, 1)
            elif pytorch and isinstance(channels := norm.shape[channel], int):
                reshaped = norm.graph.producer(core.source)
                if reshaped and reshaped.op == "Reshape" and norm.source != core.source:
                    yield per_channel("group", norm, channel, channels)


RULE = NormRule("group-norm", "group", plan, default=False)
