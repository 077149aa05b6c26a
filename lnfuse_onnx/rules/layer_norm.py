"""layer-norm: scale · (x − mean) / √(variance + ε) + bias, over any axes."""

from __future__ import annotations

from collections.abc import Sequence

from ..recognise.norm import Norm
from .fusion import Fusion, NormRule, best, over_last_axes


def plan(extents: Sequence[Norm]) -> Fusion | None:
    return best(over_last_axes("layer", n) for n in extents if n.centred and not n.fused)


RULE = NormRule("layer-norm", "layer", plan)
