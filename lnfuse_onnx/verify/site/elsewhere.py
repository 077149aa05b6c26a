"""Judge a site on a back end other than the CPU provider, once it has passed on that.

The back end runs the original nodes too, since a replacement is not to blame for what they fail at.
"""

from __future__ import annotations

import math

from ...base.dtypes import BFLOAT16, DOUBLE, FLOAT, FLOAT16, narrowest
from ...base.providers import PROVIDERS
from ...compare.distance import MARGIN
from ...compare.draws import Run
from ...execute import placement
from ...execute.protocol import Unrunnable
from ...inputs.site_shapes import Sizing
from ...inputs.site_values import LARGE_MEAN, ORDINARY, Case
from ..outcome import FAILED, INCONCLUSIVE, PASSED, Outcome, worst
from .comparison import Comparison, did_not_run, imprecise_kernel
from .cut_model import OWN
from .runner import CutRunner, Results

WORKING = {DOUBLE: 1e-3, FLOAT: 1e-3, FLOAT16: 3e-2, BFLOAT16: 5e-2}
"""The error up to which nodes count as working on a back end, by the type that it computes in."""


class Elsewhere:
    """One site on one back end."""

    def __init__(self, comparison: Comparison, provider: str) -> None:
        self.comparison, self.provider, self.traits = comparison, provider, PROVIDERS[provider]
        self.dtype = narrowest(comparison.dtype, self.traits.computes_in or comparison.dtype)
        self.tolerance = comparison.options.tolerance

    def run(self, sizings: list[Sizing]) -> Outcome:
        comparison, outcomes = self.comparison, []
        for batch in comparison.batches(sizings, self.traits.computes_in):
            references = comparison.references(batch)
            cases = [case for case, _ in references]
            originals = comparison.before.run_each(cases, OWN, self.provider)
            results = comparison.after.run_each(cases, OWN, self.provider)
            for (case, reference), *both in zip(references, originals, results, strict=True):
                outcome = self._judge(case, reference, *both)
                outcome.details |= {"regime": case.regime, "provider": self.provider}
                if outcome.status == FAILED:
                    return outcome
                outcomes.append(outcome)
        outcome = worst(outcomes)
        if outcome.status == PASSED and any(each.details.get("cured") for each in outcomes):
            outcome.details["cured"] = True
        return outcome

    def _judge(
        self,
        case: Case,
        reference: Results,
        original: Results | Unrunnable,
        result: Results | Unrunnable,
    ) -> Outcome:
        own = self.comparison.measure.error(Run(case, reference, original))
        worked = own <= max(WORKING[self.dtype], self.tolerance or 0)
        outcome = self._numbers(Run(case, reference, result), own if worked else 0)
        if case.regime == ORDINARY and self.traits.shows_placement and self.comparison.stressed:
            if worked:
                worked = not self._off_device(self.comparison.before, case)
            if outcome.status == PASSED:
                outcome = self._placed(outcome, case)
        if worked:
            return outcome
        if outcome.status == FAILED:
            reason = f"{outcome.reason}; but its original nodes fail there too"
            return Outcome(INCONCLUSIVE, reason)
        if not outcome.warnings:
            outcome.details["cured"] = True
        return outcome

    def _numbers(self, run: Run, own: float) -> Outcome:
        """`own` is how far the back end's rounding moves the original."""
        case, reference, result = run
        comparison, where = self.comparison, f"on {case}, {self.traits.title}"
        limit = comparison.limit(case)
        if self.tolerance is None and self.traits.computes_in:
            limit = WORKING[self.dtype]
        if isinstance(result, Unrunnable):
            return did_not_run(where, result, limit)
        found = comparison.measure.error(run)
        if limit < found < math.inf and self.tolerance is None:
            limit = max(limit, min(MARGIN * own, WORKING[self.dtype]))
            if comparison.stressed:
                limit = max(limit, comparison.raised_limit(case, reference))
        if found <= limit:
            return Outcome(PASSED, None, found, limit)
        difference = comparison.measure.described(run, found, limit)
        if case.regime == LARGE_MEAN or found <= WORKING[self.dtype]:
            if comparison.kernel_is_to_blame(case, reference, found, limit):
                return imprecise_kernel(where, difference)
        return Outcome(FAILED, f"{where}: {difference}", found, limit)

    def _placed(self, passed: Outcome, case: Case) -> Outcome:
        if moved := self._off_device(self.comparison.after, case):
            reason = f"in the replacement, {placement.moved_off(moved, self.traits.title)}"
            return Outcome(FAILED, reason, math.inf)
        return passed

    def _off_device(self, runner: CutRunner, case: Case) -> set[str]:
        return placement.off_device(runner.profile(case, OWN, self.provider))
