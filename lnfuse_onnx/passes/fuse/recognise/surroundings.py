"""Grow a core over its surroundings, one step at a time.

Every extent is offered. A rule picks the one that leaves the fewest nodes.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ....base.dtypes import FLOATS
from ....graph.errors import Unreadable
from ....match.matcher import Matcher
from . import affine, casts, rearranging
from .norm import Norm
from .step import SOURCE

_STEPS_BEFORE = (*casts.BEFORE, *rearranging.BEFORE)
_STEPS_AFTER = (*affine.AFTER, *casts.AFTER, *rearranging.AFTER)
_MOST_EXTENTS = 10
"""The most extents in each direction."""


def extents(core: Norm) -> list[Norm]:
    """The core first, then each way to take in more of what lies before and after it."""
    found = []
    for start in _growing(core, _grow_backward):
        found += _growing(start, _grow_forward)
    return [norm for norm in found if norm.view is None]


def _growing(start: Norm, grow: Callable[[Norm], Norm | None]) -> list[Norm]:
    """A norm, and what it becomes with each further step in one direction."""
    found = [start]
    while len(found) < _MOST_EXTENTS:
        try:
            grown = grow(found[-1])
        except Unreadable:  # nothing is known of the next node, so it stays
            break
        if grown is None:
            break
        found.append(grown)
    return found


def _grow_backward(norm: Norm) -> Norm | None:
    """The norm with the producer of its source absorbed."""
    for step in _STEPS_BEFORE:
        match = Matcher(step.pattern).producing(norm.graph, norm.source)
        if match is None:
            continue
        source = match[SOURCE]
        if norm.graph.fact(source).dtype not in FLOATS:
            return None
        if grown := step.absorb(norm, match):
            return replace(grown, source=source, absorbed=norm.absorbed + step.counts)
    return None


def _grow_forward(norm: Norm) -> Norm | None:
    """The norm with the one consumer of its output absorbed."""
    for step in _STEPS_AFTER:
        match = Matcher(step.pattern).consuming(norm.graph, norm.output)
        if match is None:
            continue
        [node] = match.nodes
        output = node.outputs[0]
        reads_it_twice = node.inputs.count(norm.output) > 1  # y · y is no affine of y
        if reads_it_twice or norm.graph.fact(output).dtype not in FLOATS:
            return None
        if grown := step.absorb(norm, match):
            return replace(grown, output=output, absorbed=norm.absorbed + step.counts)
    return None
