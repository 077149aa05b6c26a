"""How far a model's outputs in float16 are from those in float32."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .distance import error, numbers

_BULK = 0.999
_WORST_ALLOWANCE = 25
"""Real networks amplify rounding in a few elements, such as those of an attention sink, while an
overflow wrecks whole rows. So the limit is for the bulk of an output, and any one element may be
this many limits off, as a share of its own channel."""


def float16_error(result: list[Any], expected: list[Any]) -> float:
    worst = error(result, expected) / _WORST_ALLOWANCE
    if worst == math.inf:
        return worst
    for got, wanted in zip(numbers(result), numbers(expected), strict=True):
        finite = np.isfinite(wanted)
        if wanted.dtype.kind == "f" and wanted[finite].any():
            gaps = np.abs(got[finite] - wanted[finite])
            bulk = np.quantile(gaps, _BULK, method="higher") / np.abs(wanted[finite]).max()
            worst = max(worst, float(bulk))
    return worst
