"""Run models in true float16, and compare them with the original in float32."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ..base.errors import LnfuseError
from ..runtimes.protocol import Feeds, Unrunnable
from ..runtimes.session import Session
from ..verify.compare import error, is_finite, overall_error
from ..verify.runnable import Runnable

SAFE, CURED, BROKEN = "safe", "cured", "broken"

LIMIT = 1e-2
DEVICE_ALLOWANCE = 3
"""A device also sums in float16 inside a MatMul, which the emulation does not."""
_CHANNEL_ALLOWANCE = 10
"""Rounding errors spread from a model's large channels to its small ones, so a channel's own error
counts at this fraction. That still keeps a large channel from hiding garbage in the others."""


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
        meaningful |= any(map(is_finite, expected))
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
            "--float16 has nothing to compare: in float32, no output is finite on these inputs. "
            "Give it other --inputs"
        )
    return worst, refusals


def _distance(result: list[Any], expected: list[Any]) -> float:
    return max(overall_error(result, expected), error(result, expected) / _CHANNEL_ALLOWANCE)
