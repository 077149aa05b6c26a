"""The model check: the whole model before float16, against the original on the CPU provider."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import chain, repeat
from typing import Any

import numpy as np
import onnx

from ..base.dtypes import FLOAT, FLOAT16, FLOATS, LEAST_NORMAL, narrowest
from ..base.limits import RESULT_PATIENCE
from ..base.providers import PROVIDERS
from ..compare import tolerances
from ..compare.distance import error, has_finite, is_finite, mismatch, overall_error
from ..compare.tolerances import MARGIN
from ..execute.placement import off_device
from ..execute.protocol import Unrunnable
from ..execute.runner import Result, Runner
from ..graph.model import Model
from ..reference.noise import STEPS, perturbed_inputs, perturbed_model
from ..reference.samples import Reference, Sample, shapes_of
from .outcome import FAILED, Measurement, Outcome, judge, judge_placement, worst

_QUIET = 10
"""A model whose noise raises the limit by more than this factor cannot show a fusion right,
unless only its small channels are noisy, as after a Sigmoid."""


class ModelCheck:
    """The check on one provider, whose limit follows from the type that it computes in."""

    def __init__(self, reference: Reference, provider: str) -> None:
        self.reference, self.context = reference, reference.context
        self.provider, self.traits = provider, PROVIDERS[provider]
        self.tolerance = self.context.options.tolerance
        self.dtype = _narrowest_computed(reference.original)
        self.limit = tolerances.MODEL[self.dtype]
        if self.traits.computes_in:
            self.dtype = narrowest(self.dtype, self.traits.computes_in)
            self.limit = tolerances.WORKING[self.dtype]
        if self.tolerance is not None:
            self.limit = self.tolerance
        self.working = self.limit if self.traits.computes_in else _QUIET * self.limit
        """An original that is no further off than this on the provider is right there."""

    def run(self, model: onnx.ModelProto) -> Outcome:
        """Run the model on every sample, and the original too where that may not be right."""
        originals: list[Measurement] = []
        runner, baseline = self._runner(model, RESULT_PATIENCE), None
        if self.reference.is_widened and self.context.options.float16:
            runner = self.reference.runner(model, RESULT_PATIENCE)  # the verdict judges rounding
        elif self.reference.is_widened or self.provider != "cpu":
            baseline = self._runner(self.reference.original.proto)
            runs = baseline.run_each(self.reference.samples(f"running it on {self.provider}"))
            originals = [self._measure_original(baseline, *run) for run in runs]

        outcomes = []
        runs = runner.run_each(self.reference.samples("checking the whole model"))
        for (sample, result), original in zip(runs, chain(originals, repeat(None)), strict=False):
            measured = self._measure(runner, sample, result, "the fused model")
            outcomes.append(judge(self._allow_for(original, measured), original))
            if outcomes[-1].status == FAILED:
                break
        samples = len(outcomes)
        on_cpu = off_device(runner.profile())
        if baseline and any(each.status != FAILED and each.error is not None for each in outcomes):
            works = not all(original.fault for original in originals)
            moved = judge_placement(measured, on_cpu, off_device(baseline.profile()), works)
            outcomes += filter(None, [moved])
        outcome = worst(outcomes)
        outcome.details["samples"] = samples
        if self.provider != "cpu":
            outcome.details |= {"ran_on": self.traits.title, "placed": self.traits.shows_placement}
        return outcome

    def _runner(self, model: onnx.ModelProto, slack: float = 1) -> Runner:
        traced = self.traits.shows_placement
        return Runner(model, self.context, self.provider, traced=traced, slack=slack)

    def _measure_original(self, runner: Runner, sample: Sample, result: Result) -> Measurement:
        measured = self._measure(runner, sample, result, "the original")
        return replace(measured, limit=max(measured.limit, self.working))

    def _allow_for(self, original: Measurement | None, result: Measurement) -> Measurement:
        """Raise the limit to what the provider's own rounding does to a working original."""
        if original is None or self.tolerance is not None or original.error > self.working:
            return result
        if (result.fault or result.doubt) and 0 < result.error <= MARGIN * original.error:
            return replace(result, limit=MARGIN * original.error, doubt=None)
        return result

    def _measure(self, runner: Runner, sample: Sample, result: Result, subject: str) -> Measurement:
        """Give the measurement of the worst output."""
        details = {"inputs": shapes_of(sample.inputs)}
        run = Measurement(subject, f"on {sample.place}", self.provider, self.limit, details=details)
        if isinstance(result, Unrunnable):
            return replace(run, refusal=result)
        errors = self._errors(result, sample)
        noise = np.zeros_like(errors)
        for ulps in STEPS[self.dtype] if self.tolerance is None else ():
            if (errors > np.maximum(self.limit, MARGIN * noise)).any():
                runner.unload()  # the perturbed model may need its memory
                noise = np.maximum(noise, self._noise(sample, ulps))
        names = self.reference.original.main.outputs
        outputs = zip(names, result, sample.expected, errors.tolist(), noise.tolist(), strict=True)
        measured = [self._measure_output(run, *output) for output in outputs]
        found = max(measured, key=lambda each: judge(each).severity)
        if not (found.fault or found.doubt or has_finite(sample.expected)):
            found.doubt = "the original gives no finite number on these inputs; give it --inputs"
        return found

    def _measure_output(
        self, run: Measurement, name: str, got: Any, wanted: Any, found: float, noise: float
    ) -> Measurement:
        details = {"output": name, **run.details}
        output = replace(run, where=f"output '{name}' {run.where}", error=found, details=details)
        if found <= self.limit:
            return output
        output.limit, output.mismatch = max(self.limit, MARGIN * noise), mismatch(got, wanted)
        if found > output.limit:
            if is_finite(got) and not is_finite(wanted):
                cause = "only the original gives NaN or infinity"
                output.doubt = f"{output.place}: {cause}; give it --inputs"
        elif output.limit > _QUIET * self.limit and overall_error(got, wanted) > self.limit:
            details["noise"] = noise
            output.doubt = (
                f"output '{name}' {_moves(found)}, and in the original it {_moves(noise)} from "
                "rounding alone"
            )
        return output

    def _noise(self, sample: Sample, ulps: float) -> Any:
        """Give how far each output moves when the inputs and each site's ends are perturbed."""
        boundaries = [site.boundary for site in self.reference.sites if site.boundary]
        perturbed = perturbed_model(self.reference.original, boundaries, ulps)
        inputs = perturbed_inputs(sample.inputs, int(ulps))
        result = self.reference.runner(perturbed, RESULT_PATIENCE).attempt(inputs)
        return 0 if isinstance(result, Unrunnable) else self._errors(result, sample)

    def _errors(self, result: list[Any], sample: Sample) -> Any:
        floor = LEAST_NORMAL[FLOAT16] if self.dtype == FLOAT16 else 0
        pairs = zip(result, sample.expected, strict=True)
        return np.array([error(*pair, floor) for pair in pairs], float)


def _narrowest_computed(original: Model) -> int:
    """Give the least precise type that the original computes in. A weight rounds nothing."""
    types = set()
    for graph in original.graphs:
        for name, node in graph.producers.items():
            if node.op != "Constant":
                types.add(graph.fact(name).dtype)
    floats = types & FLOATS
    return narrowest(*floats) if floats else FLOAT


def _moves(share: float) -> str:
    return f"moves by {share:.1e}" if share < math.inf else "changes its shape"
