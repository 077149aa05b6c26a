"""The model check: both whole models on the same inputs.

The reference is always the original in onnxruntime's CPU provider.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..base.dtypes import BFLOAT16, DOUBLE, FLOAT, FLOAT16, FLOATS, LEAST_NORMAL, narrowest
from ..base.limits import RESULT_PATIENCE
from ..base.providers import PROVIDERS
from ..compare.distance import MARGIN, describe, error, is_finite, numbers, overall_error
from ..execute import placement
from ..execute.protocol import Feeds, Unrunnable
from ..execute.runner import Runnable
from ..graph.model import Model
from ..graph.site import Boundary
from ..reference.noise import NUDGES, nudged_inputs, nudged_model
from ..reference.samples import Sample
from .outcome import FAILED, INCONCLUSIVE, PASSED, SKIPPED, Outcome, worst
from .pair import Pair
from .site.elsewhere import WORKING

TOLERANCE = {DOUBLE: 1e-6, FLOAT: 1e-4, FLOAT16: 1e-2, BFLOAT16: 5e-2}
_QUIET = 10
"""A model whose noise raises the limit by more than this factor cannot show a fusion right,
unless only its small channels are noisy, as after a Sigmoid."""


class ModelChecker:
    """The check on one back end, whose limit follows from the type that it computes in."""

    def __init__(self, pair: Pair, sites: Sequence[Boundary], provider: str) -> None:
        self.pair, self.sites, self.options = pair, sites, pair.options
        self.provider, self.traits = provider, PROVIDERS[provider]
        self.dtype = _narrowest_computed(pair.before)
        self.limit = TOLERANCE[self.dtype]
        if self.traits.computes_in:
            self.dtype = narrowest(self.dtype, self.traits.computes_in)
            self.limit = WORKING[self.dtype]
        if self.options.tolerance is not None:
            self.limit = self.options.tolerance
        self.working = self.limit if self.traits.computes_in else _QUIET * self.limit
        """An original that is no further off than this on the back end is right there."""
        self._noises: dict[float, list[float]] = {}
        """Those of the sample in hand."""

    def check(self, sample: Sample) -> Outcome:
        self._noises = {}
        if self.options.float16 and self.pair.is_half:  # the verdict judges its rounding
            fused = self.pair.reference(self.pair.after.proto, RESULT_PATIENCE)
            return self._run(fused, "fused model", sample)[0]
        return self._check(sample)

    def _check(self, sample: Sample) -> Outcome:
        """Wherever the original may differ from the reference, it is run too."""
        fused, on_cpu = self._run(self.pair.fused, "fused model", sample)
        if self.provider == "cpu" and not self.pair.is_half:
            return fused
        original, on_cpu_before = self._run(self.pair.original, "original", sample)
        own = math.inf if original.error is None else original.error
        is_right_there = original.status != FAILED or own <= self.working
        if fused.status in (FAILED, INCONCLUSIVE) and self.options.tolerance is None:
            if own <= self.working and (fused.error or math.inf) <= MARGIN * own:
                fused = Outcome(PASSED, None, fused.error, MARGIN * own, fused.details)
        if fused.status == FAILED and not is_right_there:
            reason = f"the original fails on {self.traits.title} too: {original.reason}"
            return Outcome(INCONCLUSIVE, reason, details=fused.details)
        if not is_right_there:
            fused.details["cured"] = fused.status == PASSED
        if fused.status != FAILED and (moved := on_cpu - on_cpu_before):
            reason = f"in the fused model, {placement.moved_off(moved, self.traits.title)}"
            if is_right_there and on_cpu_before <= on_cpu:  # what was replaced was on the device
                return Outcome(FAILED, reason, math.inf, details=fused.details)
            fused.details.pop("cured", None)
            reason += "; but the original fails there too"
            return Outcome(INCONCLUSIVE, reason, details=fused.details)
        if self.provider != "cpu":
            fused.details["ran_on"] = self.traits.title
            fused.details["placed"] = self.traits.shows_placement
        return fused

    def _run(self, model: Runnable, called: str, sample: Sample) -> tuple[Outcome, set[str]]:
        """How one model does on a back end, and which of its operators fell back to the CPU."""
        details = {"provider": self.provider, "inputs": shapes_of(sample.inputs)}
        traced = self.traits.shows_placement
        try:
            session = model.session(self.provider, traced=traced)
            result = model.run(session, sample.inputs)
            on_cpu = placement.off_device(session.profile()) if traced else set()
        except Unrunnable as cause:
            if cause.for_memory:
                reason = f"there is too little memory to run the {called} ({cause})"
                return Outcome(SKIPPED, reason), set()
            reason = f"the {called} does not run on {self.traits.title}: {cause}"
            return Outcome(FAILED, reason, math.inf, details=details), set()
        del session  # measuring the noise may need its memory
        outcome = self._judge(sample, result)
        outcome.details |= details
        return outcome, on_cpu

    def _judge(self, sample: Sample, result: list[Any]) -> Outcome:
        names = self.pair.before.main.outputs
        if not names:
            return Outcome(INCONCLUSIVE, "the model has no output")
        errors = np.array(self._errors(result, sample))
        noise = np.zeros_like(errors)
        is_strict = self.options.tolerance is not None
        for nudge in NUDGES[self.dtype]:
            if is_strict or (errors <= np.maximum(self.limit, MARGIN * noise)).all():
                break
            noise = np.maximum(noise, self._noise(sample, nudge))
        inputs = f"{shown(sample.inputs)}, {self.traits.title}"
        outcome = worst(
            self._judge_output(*each, inputs)
            for each in zip(names, result, sample.expected, errors, noise, strict=True)
        )
        has_numbers = any(np.isfinite(array).any() for array in numbers(sample.expected))
        if outcome.status == PASSED and not has_numbers:
            reason = "the original gives no finite number on these inputs; give it --inputs"
            return Outcome(INCONCLUSIVE, reason)
        return outcome

    def _judge_output(
        self, name: str, got: Any, wanted: Any, found: float, noise: float, inputs: str
    ) -> Outcome:
        limit = self.limit if found <= self.limit else max(self.limit, MARGIN * noise)
        outcome = Outcome(PASSED, None, float(found), float(limit), {"output": name})
        where = f"output '{name}' on {inputs}"
        if found > limit and not is_finite(wanted) and is_finite(got):
            outcome.status = INCONCLUSIVE
            outcome.reason = f"{where}: only the original gives NaN or infinity; give it --inputs"
        elif found > limit:
            outcome.status = FAILED
            outcome.reason = f"{where}: {describe(got, wanted, found, limit)}"
        elif limit > _QUIET * self.limit and overall_error(got, wanted) > self.limit:
            outcome.status, outcome.details["noise"] = INCONCLUSIVE, float(noise)
            outcome.reason = (
                f"output '{name}' {_moves(found)}, and in the original it {_moves(noise)} from "
                "rounding alone"
            )
        return outcome

    def _noise(self, sample: Sample, nudge: float) -> list[float]:
        """How far the original's outputs move when the ends of each site are rounded otherwise."""
        if nudge not in self._noises:
            proto = nudged_model(self.pair.before, self.sites, nudge)
            try:
                nudged = self.pair.reference(proto, RESULT_PATIENCE)
                result = nudged.run(nudged.session("cpu"), nudged_inputs(sample.inputs, int(nudge)))
            except Unrunnable:
                result = sample.expected
            self._noises[nudge] = self._errors(result, sample)
        return self._noises[nudge]

    def _errors(self, result: list[Any], sample: Sample) -> list[float]:
        floor = LEAST_NORMAL[FLOAT16] if self.dtype == FLOAT16 else 0
        return [error(*pair, floor) for pair in zip(result, sample.expected, strict=True)]


def _narrowest_computed(original: Model) -> int:
    """The least precise type that the original computes in. A stored weight rounds nothing."""
    types = set()
    for graph in original.graphs:
        for name, node in graph.producers.items():
            if node.op != "Constant":
                types.add(graph.fact(name).dtype)
    floats = types & FLOATS
    return narrowest(*floats) if floats else FLOAT


def _moves(share: float) -> str:
    return f"moves by {share:.1e}" if share < math.inf else "changes its shape"


def shapes_of(inputs: Feeds) -> dict[str, list[int] | None]:
    return {n: list(v.shape) if isinstance(v, np.ndarray) else None for n, v in inputs.items()}


def shown(inputs: Feeds) -> str:
    names = [f"{name}{shape or ''}" for name, shape in shapes_of(inputs).items()]
    return "inputs " + ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
