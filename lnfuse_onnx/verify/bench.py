"""Time the model before and after, in turns, so that both meet the same load."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator
from typing import Any

from ..runtimes.protocol import Feeds
from .pair import Pair

_SECONDS, _FEWEST_RUNS, _MOST_RUNS = 3, 7, 200


def bench(pair: Pair, inputs: Feeds, provider: str) -> Iterator[dict[str, Any]]:
    """Median seconds for one run of each, and the ratios of the runs taken in pairs."""
    seconds = pair.fused.patience(inputs)
    for optimise in (True, False):
        sessions = [model.session(provider, optimise) for model in (pair.original, pair.fused)]
        for session in sessions:  # the first run allocates
            session.time(inputs, seconds)
        times: tuple[list[float], list[float]] = ([], [])
        end = time.perf_counter() + _SECONDS
        for turn in range(_MOST_RUNS):
            if turn >= _FEWEST_RUNS and time.perf_counter() > end:
                break
            for index in (0, 1) if turn % 2 else (1, 0):
                times[index].append(sessions[index].time(inputs, seconds))
        low, middle, high = statistics.quantiles(old / new for old, new in zip(*times, strict=True))
        yield {
            "provider": provider,
            "optimiser": optimise,
            "runs": len(times[0]),
            "before": statistics.median(times[0]),
            "after": statistics.median(times[1]),
            "speedup": middle,
            "quartiles": [low, high],
        }
