"""The record of one check."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

PASSED, FAILED, INCONCLUSIVE, SKIPPED = "passed", "failed", "inconclusive", "skipped"


@dataclass
class Outcome:
    status: str
    reason: str | None = None
    error: float | None = None
    limit: float | None = None
    details: dict[str, Any] = field(default_factory=dict)
    """Further keys for the report."""
    warnings: list[str] = field(default_factory=list)

    @property
    def severity(self) -> tuple[int, float]:
        rank = (PASSED, SKIPPED, INCONCLUSIVE, FAILED).index(self.status)
        return rank, (self.error or 0) / (self.limit or 1e-300)


def worst(outcomes: Iterable[Outcome]) -> Outcome:
    """The most severe one, with the warnings of all."""
    outcomes = list(outcomes)
    found = max(outcomes, key=lambda outcome: outcome.severity)
    found.warnings = list(dict.fromkeys(text for each in outcomes for text in each.warnings))
    return found
