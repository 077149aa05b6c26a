"""rms-norm: scale · x / √(mean(x²) + ε), over any axes. The operator has no bias."""

from __future__ import annotations

from collections.abc import Sequence

from ..recognise.norm import Norm
from .fusion import Fusion, NormRule, best, over_last_axes


def plan(extents: Sequence[Norm]) -> Fusion | None:
    return best(over_last_axes("rms", n) for n in extents if not n.centred and not n.fused)


RULE = NormRule("rms-norm", "rms", plan)
