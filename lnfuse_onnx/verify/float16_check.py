"""The float16 verdict: the float16 model, emulated and really run, against the original."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx

from ..execute.protocol import Unrunnable
from ..passes.rewrite import Float16Models
from ..reference.float16 import EMULATED, Error, Errors, Mode, Run
from .load_check import Expectation, check_loading
from .outcome import FAILED, SKIPPED, Measurement, Outcome, judge, judge_placement, worst

SAFE, CURED, BROKEN = "safe", "cured", "broken"


@dataclass
class Verdict:
    record: dict[str, Any] = field(default_factory=dict)
    """Keys for the report's `float16`."""
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    load: Outcome | None = None
    """The load check of a converted model."""
    failure: Outcome | None = None
    """Why the model is broken in float16."""


class Float16Check:
    def __init__(self, models: Float16Models, fused: onnx.ModelProto) -> None:
        self.models, self.reference = models, models.reference
        self.is_converted = models.is_written and models.after is not fused
        plain = self.reference.plain
        self.baseline = plain.original.proto if plain.is_widened else fused
        """The model whose faults on a provider are not those of float16."""
        self.verdict = Verdict()

    def run(self) -> Verdict:
        """Make every run, and give the verdict. Raises Unrunnable if one lacks the memory."""
        reference, verdict = self.reference, self.verdict
        samples = reference.real_samples("emulating the original")
        before = reference.run(self.models.before, EMULATED, samples)
        self._record(before, reference.run_all(self.models.after, EMULATED))
        modes = reference.modes
        if not self.models.is_written:
            modes = [mode for mode in modes if mode.is_emulated or mode.provider != "cpu"]
        outcome = worst(map(self._judge, modes))
        if self.is_converted and outcome.status != FAILED:
            verdict.load = self._check_loading()
            outcome = verdict.load if verdict.load.status == FAILED else outcome
        elif self.is_converted:
            verdict.load = Outcome(SKIPPED, "the float16 model is broken")
        if outcome.status == FAILED:
            verdict.record["verdict"], verdict.failure = BROKEN, outcome
        else:
            verdict.record["verdict"] = CURED if _worst(before.samples).score > 1 else SAFE
        if all(mode.provider == "cpu" for mode in modes):
            verdict.notes.append(
                "a device's own float16 sums were not measured; --provider runs the model on one"
            )
        if not reference.plain.loader:
            verdict.warnings.append(
                "the float16 verdict rests on made-up inputs, which prove little: real ones reach "
                "far higher peaks. Give --inputs"
            )
        return verdict

    def _record(self, before: Run, after: Run) -> None:
        """Put the errors of the emulation into the record. Stress samples have no part in them."""
        real = [each for each in after.samples if not each.stress]
        by_name: dict[tuple[str, str], Error] = {}
        for error in sorted((e for each in real for e in each.each), key=lambda e: e.score):
            by_name[error.kind, error.name] = error
        outputs = [each for each in by_name.values() if each.name and each.kind != "decision"]
        self.verdict.record |= {
            "error": {"before": _figure(_worst(before.samples)), "after": _figure(_worst(real))},
            "limit": _worst(real).limit,
            "limits": {},
            "worst": f"{_worst(real).kind} '{_worst(real).name}'",
            "samples": len(self.reference.plain.loader),
            "stress": [sample.stress for sample in self.reference.stress_samples],
            "outputs": [
                {"name": each.name, "error": _figure(each), "limit": each.limit}
                for each in sorted(outputs, key=lambda error: -error.score)
            ],
        }
        if self.reference.decisions:
            self.verdict.record["changed_decisions"] = sum(each.changed for each in real)

    def _judge(self, mode: Mode) -> Outcome:
        """Judge one way to run the model. Only a conversion must hold on the stress samples."""
        run, warnings = self.reference.run_all(self.models.after, mode), self.verdict.warnings
        real = [each for each in run.samples if not each.stress]
        result = _measurement(real, mode)
        outcome = judge(result, self._baseline(mode) if result.refusal else None)
        if outcome.status == SKIPPED:
            raise Unrunnable(outcome.reason)
        if outcome.error is None:
            warnings.append(f"float16 is not judged {outcome.reason}")
            return outcome
        if not mode.is_emulated and (mode.is_replayed or not self.reference.decisions):
            self.verdict.record["error"][mode.provider] = _figure(_worst(real))
            self.verdict.record["limits"][mode.provider] = _worst(real).limit
        if outcome.status == FAILED:
            return outcome
        further = [self._placement(result, run, mode)]
        if stressed := [each for each in run.samples if each.stress]:
            further.append(judge(_measurement(stressed, mode)))
        for found in filter(None, further):
            if found.status == FAILED and self.reference.options.float16 == "convert":
                return found
            if found.reason:
                warnings.append(f"float16 does not hold: {found.reason}")
        return outcome

    def _baseline(self, mode: Mode) -> Measurement | None:
        """Measure whether a provider runs the model without float16."""
        if mode.is_emulated:
            return None
        return replace(_measurement(self._run_baseline(mode).samples, mode), limit=math.inf)

    def _run_baseline(self, mode: Mode) -> Run:
        samples = self.reference.samples(f"running the original on {mode.provider}")
        return self.reference.run(self.baseline, mode, samples)

    def _placement(self, result: Measurement, run: Run, mode: Mode) -> Outcome | None:
        """Judge the nodes that ran on the CPU. A Cast is there because its neighbours are."""
        if mode.is_replayed or not (on_cpu := run.on_cpu - {"Cast"}):
            return None
        return judge_placement(result, on_cpu, self._run_baseline(mode).on_cpu - {"Cast"})

    def _check_loading(self) -> Outcome:
        """Run the converted model with the optimiser on, as the devices have run it already."""
        reference, mode = self.reference, Mode("cpu", is_replayed=False)
        sample = next(reference.real_samples("running it with the optimiser on"))
        limit = reference.errors(sample, sample.expected, mode).worst.limit

        def measure(result: list[Any], _: list[Any]) -> float:
            return reference.errors(sample, result, mode).worst.score * limit

        expectation = Expectation(sample.inputs, sample.expected, measure, limit)
        return check_loading(reference.plain, self.models.after, "cpu", expectation)


def _worst(samples: Sequence[Errors]) -> Error:
    return max((each.worst for each in samples), key=lambda error: error.score)


def _measurement(samples: Sequence[Errors], mode: Mode) -> Measurement:
    """Give the measurement of the worst sample."""
    sample = max(samples, key=lambda each: (bool(each.refusal), each.worst.score))
    name, error, limit, kind, mismatch = sample.worst
    where = f"on {sample.place}" if sample.refusal else f"{kind} '{name}' on {sample.place}"
    measured = Measurement("the float16 model", where, mode.provider, limit, error, mismatch)
    measured.refusal, measured.is_emulated = sample.refusal, mode.is_emulated
    return measured


def _figure(error: Error) -> float | None:
    """Give an error as JSON, which has no infinity."""
    return None if error.error == math.inf else error.error
