"""How far two results are apart, and the record of a check."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

PASSED, FAILED, INCONCLUSIVE, SKIPPED = "passed", "failed", "inconclusive", "skipped"

MARGIN = 4
"""A result may be this many times further off than the original's own rounding moves it."""


@dataclass
class Outcome:
    status: str
    reason: str | None = None
    error: float | None = None
    limit: float | None = None
    details: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @property
    def severity(self) -> tuple[int, float]:
        rank = (PASSED, SKIPPED, INCONCLUSIVE, FAILED).index(self.status)
        return rank, (self.error or 0) / (self.limit or 1e-300)


def mismatch(actual: Any, expected: Any) -> str | None:
    """A difference that no tolerance forgives: of type, shape, NaN or infinity."""
    if isinstance(expected, dict) and isinstance(actual, dict) and list(actual) == list(expected):
        return mismatch(np.array(list(actual.values())), np.array(list(expected.values())))
    if isinstance(expected, list) and isinstance(actual, list) and len(actual) == len(expected):
        return next(filter(None, map(mismatch, actual, expected)), None)
    if not isinstance(expected, np.ndarray) or not isinstance(actual, np.ndarray):
        return None if actual is expected else "its structure differs"
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"{expected.dtype}{list(expected.shape)} became {actual.dtype}{list(actual.shape)}"
    if expected.dtype.kind != "f":
        differs = expected.dtype.kind in "OSU" and not np.array_equal(actual, expected)
        return "its strings differ" if differs else None
    odd = ~(np.isfinite(actual) & np.isfinite(expected))
    same = np.array_equal(actual[odd], expected[odd], equal_nan=True)
    return None if same else "it has NaN or infinity in other places"


def error(actual: Any, expected: Any) -> float:
    """The largest difference, as a share of the largest magnitude that was expected."""
    if mismatch(actual, expected):
        return math.inf
    worst = 0.0
    for got, wanted in zip(numbers(actual), numbers(expected), strict=True):
        if not (finite := np.isfinite(wanted)).all():
            got, wanted = got[finite], wanted[finite]
        wanted = wanted.astype(np.float64, copy=False)
        if gap := np.abs(got - wanted).max(initial=0):
            worst = max(worst, float(gap / (np.abs(wanted).max() or gap)))
    return worst


def numbers(result: Any) -> list[Any]:
    """The numeric arrays in a result, which may be a sequence or a map."""
    if isinstance(result, dict):
        return numbers(np.array(list(result.values())))
    if isinstance(result, list):
        return [array for item in result for array in numbers(item)]
    return [result] if isinstance(result, np.ndarray) and result.dtype.kind in "fiub" else []


def describe(actual: Any, expected: Any, limit: float) -> str:
    if found := mismatch(actual, expected):
        return f"{found} (error inf, limit {limit:.1e})"
    return f"error {error(actual, expected):.1e}, limit {limit:.1e}"
