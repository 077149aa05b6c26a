"""The float16 verdict: the float16 model, emulated and really run, against the original."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any

import onnx

from ..base.dtypes import FLOAT16
from ..base.errors import LnfuseError, VerificationError
from ..base.limits import EMULATION_PATIENCE, FLOAT16_DEVICE_PATIENCE
from ..base.providers import PROVIDERS
from ..compare import tolerances
from ..compare.distance import has_finite, mismatch
from ..compare.float16 import float16_error
from ..execute.emulate import ROUNDED
from ..execute.placement import off_device
from ..execute.protocol import Unrunnable
from ..execute.runner import Runner
from ..passes.rewrite import Float16Models
from ..reference.samples import Reference
from .outcome import FAILED, SKIPPED, Measurement, Outcome, judge, judge_placement

SAFE, CURED, BROKEN = "safe", "cured", "broken"


@dataclass
class Verdict:
    record: dict[str, Any]
    """Keys for the report's `float16`."""
    warnings: list[str] = field(default_factory=list)
    objection: LnfuseError | None = None


class Float16Check:
    def __init__(self, models: Float16Models, reference: Reference, fused: onnx.ModelProto) -> None:
        self.models, self.reference, self.context = models, reference, reference.context
        self.baseline = reference.original.proto if reference.is_widened else fused
        """The model whose faults on a provider are not those of float16."""
        tolerance = self.context.options.tolerance
        self.limit = tolerances.MODEL[FLOAT16] if tolerance is None else tolerance

    def run(self) -> Verdict:
        """Make every run, and give the verdict. Raises Unrunnable if one lacks the memory."""
        if not any(has_finite(each.expected) for each in self.reference.samples("running it")):
            raise LnfuseError(
                "--float16 has nothing to compare: in float32, these inputs give no finite number. "
                "Give it other --inputs"
            )
        outcomes = {"before": self._emulate(self.models.before)}
        outcomes["after"] = self._emulate(self.models.after)
        devices = [name for name in self.context.options.provider if name != "cpu"]
        for name in ["cpu", *devices] if self.models.is_written else devices:
            outcomes[name] = self._really_run(name)
        for outcome in outcomes.values():
            if outcome.status == SKIPPED:
                raise Unrunnable(outcome.reason)
        return self._verdict(outcomes)

    def _verdict(self, outcomes: dict[str, Outcome]) -> Verdict:
        errors = {name: each.error for name, each in outcomes.items() if each.error is not None}
        before = outcomes.pop("before")
        failed = next((each for each in outcomes.values() if each.status == FAILED), None)
        verdict = Verdict(
            {
                "verdict": BROKEN if failed else CURED if before.status == FAILED else SAFE,
                "error": {name: None if e == math.inf else e for name, e in errors.items()},
                "limit": self.limit,
                "samples": len(self.reference.loader),
            }
        )
        for outcome in outcomes.values():
            verdict.warnings += outcome.warnings
            if outcome.reason and outcome.status != FAILED:
                verdict.warnings.append(f"float16 is not judged {outcome.reason}")
        if not self.reference.loader:
            verdict.warnings.append(
                "the float16 verdict rests on made-up inputs, which prove little: real ones reach "
                "far higher peaks. Give --inputs"
            )
        if failed:
            cause = f"the model is broken in float16 {failed.reason}"
            verdict.objection = VerificationError(f"{cause}{self.models.advice}")
        return verdict

    def _emulate(self, model: onnx.ModelProto) -> Outcome:
        runner = Runner(model, self.context, precision=ROUNDED, slack=EMULATION_PATIENCE)
        return judge(self._measure(runner, "the emulation", self.limit))

    def _really_run(self, provider: str) -> Outcome:
        """Run the float16 model itself: on a device as it is shipped, with the optimiser on."""
        runner = Runner(
            self.models.after,
            self.context,
            provider,
            optimise=provider != "cpu",
            traced=PROVIDERS[provider].shows_placement,
            slack=FLOAT16_DEVICE_PATIENCE,
        )
        baseline = replace(runner, model=self.baseline)
        limit = tolerances.DEVICE_ALLOWANCE * self.limit
        result = self._measure(runner, "the float16 model", limit)
        if result.refusal:
            original = self._measure(baseline, "the original", math.inf)
            return judge(result, original)
        outcome = judge(result)
        # A Cast between two nodes on the CPU is there because they are.
        on_cpu = off_device(runner.profile()) - {"Cast"}
        if on_cpu and outcome.status != FAILED:
            self._measure(baseline, "the original", math.inf)
            moved = judge_placement(result, on_cpu, off_device(baseline.profile()) - {"Cast"})
            if moved and moved.status == FAILED and self.models.is_written:
                outcome.status, outcome.reason = FAILED, moved.reason
            elif moved:
                outcome.warnings.append(str(moved.reason))
        return outcome

    def _measure(self, runner: Runner, subject: str, limit: float) -> Measurement:
        """Give the measurement of the worst sample."""
        found = []
        for sample, result in runner.run_each(self.reference.samples(f"running {subject}")):
            run = Measurement(subject, f"on {sample.place}", runner.provider, limit)
            found.append(run)
            if isinstance(result, Unrunnable):
                run.refusal = result
                return run
            run.error = float16_error(result, sample.expected)
            run.mismatch = mismatch(result, sample.expected) if run.error == math.inf else None
        return max(found, key=lambda run: run.error)
