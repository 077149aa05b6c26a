"""skip-norm: LayerNorm(input + skip) or RMSNorm(input + skip) over the last axis, in one operator.

The kernel takes rank 2 or 3, and broadcasts the skip along the batch alone. With the operands the
other way round it gives wrong values and no error, so the shapes must be proved.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..match.pattern import Matcher, op
from ..recognise.core import concludes
from ..recognise.norm import Norm
from .fusion import Fusion, NormRule, best, over_last_axes

_RESIDUAL = op("Add", "input", "skip")


def plan(extents: Sequence[Norm]) -> Fusion | None:
    return best(map(_with_residual, extents))


def _with_residual(norm: Norm) -> Fusion | None:
    graph, shape = norm.graph, norm.shape
    add = graph.producers.get(norm.source)
    fusion = over_last_axes("skip-layer" if norm.centred else "skip-rms", norm)
    if not (add and fusion and fusion.whole) or norm.open or norm.rank not in (2, 3):
        return None
    plain = norm.axes == (-1,) and fusion.order == norm.perm and set(norm.types) == {norm.dtype}
    # An affine that is computed might be computed from the sum.
    given = not any(graph.producer(t.name) for p in (norm.scale, norm.bias) for t in p.tensors())
    skips = (shape, (1, *shape[1:]), shape[1:]) if norm.rank == 3 else (shape,)
    for match in Matcher(_RESIDUAL).at(add) if plain and given and not concludes(add) else ():
        if graph.fact(match["input"]).shape == shape and graph.fact(match["skip"]).shape in skips:
            return replace(fusion, residual=add, addends=(match["input"], match["skip"]))
    return None


RULE = NormRule("skip-norm", "skip-layer", plan, default=False)
