"""Rules that users write: a pattern, and a function that builds its replacement."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ..graph.build import Builder
from ..match.pattern import Match, Pattern


@dataclass(frozen=True)
class Rule:
    """Replace each match of `pattern`. The result is verified like any other fusion."""

    name: str
    pattern: Pattern
    replace: Callable[[Builder, Match], str]
    """Adds the new nodes, and gives the tensor that stands for the pattern's last node."""
    check: Callable[[Match], bool] | None = None
    """Rejects a match by giving False."""
    opset: int | None = None
    """The opset that the new nodes are written for; by default, the model's own."""
