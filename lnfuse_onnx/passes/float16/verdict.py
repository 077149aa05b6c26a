"""Run models in true float16, and compare them with the original in float32."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ...base.errors import LnfuseError
from ...compare.distance import error, numbers
from ...execute.protocol import Feeds, Unrunnable
from ...execute.runner import Runnable
from ...execute.session import Session

SAFE, CURED, BROKEN = "safe", "cured", "broken"

LIMIT = 1e-2
DEVICE_ALLOWANCE = 3
"""A device also sums in float16 inside a MatMul, which the emulation does not."""
_BULK = 0.999
_WORST_ALLOWANCE = 25
"""Real networks amplify rounding in a few elements, such as those of an attention sink, while an
overflow wrecks whole rows. So the limit is for the bulk of an output, and any one element may be
this many limits off, as a share of its own channel."""


class Contender(NamedTuple):
    model: Runnable
    provider: str = "cpu"
    optimise: bool = False


def errors(
    reference: Runnable, contenders: Mapping[str, Contender], samples: Iterable[Feeds]
) -> tuple[dict[str, float], dict[str, Unrunnable]]:
    """The worst error of each contender, and why those that did not run did not."""
    exact = reference.session("cpu")
    sessions: dict[str, Session] = {}
    worst, refusals = dict.fromkeys(contenders, 0.0), {}
    meaningful = False
    for inputs in samples:
        expected = reference.run(exact, inputs)
        meaningful |= any(np.isfinite(array).any() for array in numbers(expected))
        for name, (model, provider, optimise) in contenders.items():
            if name in refusals:
                continue
            try:
                if name not in sessions:
                    sessions[name] = model.session(provider, optimise)
                result = model.run(sessions[name], inputs)
                worst[name] = max(worst[name], _distance(result, expected))
            except Unrunnable as cause:
                worst[name], refusals[name] = math.inf, cause
    if not meaningful:
        raise LnfuseError(
            "--float16 has nothing to compare: in float32, these inputs give no finite number. "
            "Give it other --inputs"
        )
    return worst, refusals


def _distance(result: list[Any], expected: list[Any]) -> float:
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
