"""sigmoid-mul: x · sigmoid(LayerNorm(x)), from a decomposed or an already fused norm.

y · sigmoid(y), with y the norm's output, is another function and does not match.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..match.pattern import Matcher, only, op
from ..recognise.norm import Norm
from .fusion import Fusion, NormRule, best, over_last_axes

_GATE = op("Mul", "x", only(op("Sigmoid", only("normalised"))))


def plan(extents: Sequence[Norm]) -> Fusion | None:
    return best(map(_gated, extents))


def _gated(norm: Norm) -> Fusion | None:
    sigmoid = norm.graph.sole_reader(norm.output)
    last = norm.graph.sole_reader(sigmoid.outputs[0]) if sigmoid else None
    fusion = over_last_axes("sigmoid-mul", norm)
    if not (last and fusion and fusion.whole and norm.centred) or list(norm.perm) != sorted(
        norm.perm
    ):
        return None
    for match in Matcher(_GATE).at(last):
        if (match["x"], match["normalised"]) == (norm.source, norm.output):
            return replace(fusion, last=last)
    return None


RULE = NormRule("sigmoid-mul", "sigmoid-mul", plan, default=False)
