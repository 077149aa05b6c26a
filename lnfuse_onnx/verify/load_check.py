"""The load check. Users run with onnxruntime's optimiser on, which the other checks turn off."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import onnx

from ..base.limits import RESULT_PATIENCE
from ..compare.float16 import finite_error
from ..execute.memory import refuse_huge_tensors
from ..execute.protocol import Feeds, Unrunnable
from ..execute.runner import Runner
from ..reference.samples import Reference
from .outcome import FAILED, PASSED, SKIPPED, Measurement, Outcome, judge

_HOW = "with onnxruntime's optimiser on"


class Expectation(NamedTuple):
    """A sample that the model is right on with the optimiser off."""

    inputs: Feeds
    expected: list[Any]
    measure: Callable[[list[Any], list[Any]], float]
    limit: float


def check_loading(
    reference: Reference, model: onnx.ModelProto, provider: str, expectation: Expectation | None
) -> Outcome:
    """Load the model that will be written, and run it too if there is an expectation.

    It must load, run and stay finite if the original does. Other numbers are only a warning, as the
    optimiser changes them of its own accord, such as those of a quantised model.
    """
    try:
        refuse_huge_tensors(reference.original)  # the optimiser would compute them
    except Unrunnable as cause:
        return Outcome(SKIPPED, str(cause))
    context = reference.context
    runner = Runner(model, context, provider, optimise=True, slack=RESULT_PATIENCE)
    baseline = Runner(reference.original.proto, context, provider, optimise=True)
    result = _measure(runner, "the result", expectation)
    if not result.fault:
        return Outcome(PASSED, details={"provider": provider})
    original = _measure(baseline, "the original", expectation)
    if result.refusal and (own := baseline.refusal_to_load()):
        return Outcome(SKIPPED, f"the original does not load {_HOW} either ({own})")
    is_new_refusal = result.refusal and (not original.refusal or runner.refusal_to_load())
    if not (is_new_refusal or (result.mismatch and not original.mismatch)):
        warning = f"{_HOW}, the result {_told(result)}; the original {_told(original)}"
        result = replace(result, refusal=None, excuse=warning)
    outcome = judge(result)
    if outcome.status == FAILED:
        outcome.reason = f"{_HOW}, the original loads on {provider}, and the result {_told(result)}"
        outcome.limit = None
    return outcome


def _measure(runner: Runner, subject: str, expectation: Expectation | None) -> Measurement:
    run = Measurement(subject, _HOW, runner.provider, expectation.limit if expectation else 0)
    if expectation is None:
        refusal = runner.refusal_to_load()
        return replace(run, refusal=refusal, error=math.inf if refusal else 0)
    [(_, result)] = runner.run_each([expectation])
    if isinstance(result, Unrunnable):
        return replace(run, refusal=result)
    run.error = expectation.measure(result, expectation.expected)
    if any(map(finite_error, result, expectation.expected)):
        run.mismatch = "gives NaN or infinity"
    return run


def _told(run: Measurement) -> str:
    if run.refusal:
        return f"does not run ({run.refusal})"
    return run.mismatch or f"differs by {run.error:.1e}"
