"""Time the model before and after, in turns, so that both meet the same load."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator
from typing import Any

from .whole import ModelChecker

_SECONDS, _FEWEST_RUNS, _MOST_RUNS = 3, 7, 200


def bench(models: ModelChecker, provider: str) -> Iterator[dict[str, Any]]:
    """Median seconds for one run of each, and the ratios of the runs taken in pairs."""
    inputs = models.reference(provider)[0]
    for optimise in (True, False):
        runnables = (models.runnable(model.proto) for model in (models.before, models.after))
        sessions = [runnable.session(provider, optimise) for runnable in runnables]
        for session in sessions:  # the first run allocates
            session.run(inputs)
        times: tuple[list[float], list[float]] = ([], [])
        end = time.perf_counter() + _SECONDS
        for turn in range(_MOST_RUNS):
            if turn >= _FEWEST_RUNS and time.perf_counter() > end:
                break
            for index in (0, 1) if turn % 2 else (1, 0):
                start = time.perf_counter()
                sessions[index].run(inputs)
                times[index].append(time.perf_counter() - start)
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
