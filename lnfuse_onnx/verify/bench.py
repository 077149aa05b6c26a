"""Time the model before and after, in turns, so that both meet the same load."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator
from typing import Any

import onnx

from ..base.limits import RESULT_PATIENCE
from ..base.providers import PROVIDERS
from ..execute.protocol import Feeds
from ..execute.runner import Runner
from ..execute.session import Session
from ..reference.samples import Reference

_SECONDS, _FEWEST_RUNS, _MOST_RUNS = 3, 7, 200


def bench(reference: Reference, model: onnx.ModelProto, provider: str) -> Iterator[dict[str, Any]]:
    """Give the median seconds for one run of each, and the ratios of the runs taken in pairs."""
    inputs, context = next(reference.samples("timing both models")).inputs, reference.context
    modes = (True, False) if PROVIDERS[provider].in_onnxruntime else (True,)
    for optimise in modes:
        original = Runner(reference.original.proto, context, provider, optimise=optimise)
        fused = Runner(model, context, provider, optimise=optimise, slack=RESULT_PATIENCE)
        patience = fused.patience(inputs)
        before, after = _time_in_turns(original.load(), fused.load(), inputs, patience)
        speedups = [old / new for old, new in zip(before, after, strict=True)]
        low, median, high = statistics.quantiles(speedups)
        yield {
            "provider": provider,
            "optimiser": optimise,
            "runs": len(speedups),
            "before": statistics.median(before),
            "after": statistics.median(after),
            "speedup": median,
            "quartiles": [low, high],
        }


def _time_in_turns(
    original: Session, fused: Session, inputs: Feeds, patience: float
) -> tuple[list[float], list[float]]:
    """Give the seconds of each run of the two. One may take `patience` at most."""
    for session in (original, fused):  # the first run allocates
        session.time(inputs, patience)
    before: list[float] = []
    after: list[float] = []
    order = [(fused, after), (original, before)]
    deadline = time.perf_counter() + _SECONDS
    for turn in range(_MOST_RUNS):
        if turn >= _FEWEST_RUNS and time.perf_counter() > deadline:
            break
        for session, times in order:
            times.append(session.time(inputs, patience))
        order.reverse()  # so that neither always goes first
    return before, after
