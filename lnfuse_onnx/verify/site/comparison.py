"""Judge one replacement at given sizes. The limit comes from the original alone."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ...base.dtypes import DOUBLE, FLOAT, FLOAT16, FLOATS, ULP, narrowest
from ...base.providers import PROVIDERS
from ...compare.distance import has_finite, typical_error
from ...compare.draws import Results, Run, SiteMeasure
from ...compare.tolerances import MARGIN, SITE, WORKING
from ...execute.definitions import is_norm
from ...execute.emulate import ALL_FLOAT32, ALL_FLOAT64, EXACT_NORMS, OWN, Precision
from ...execute.placement import off_device
from ...execute.protocol import Unrunnable
from ...graph.graph import Node
from ...graph.site import Boundary
from ...inputs import site_values
from ...inputs.site_shapes import Sizing
from ...inputs.site_values import LARGE_MEAN, ORDINARY, OUTLIERS, Case
from ...options import Options
from ..outcome import FAILED, SKIPPED, Measurement, Outcome, judge, worst
from . import assertions
from .cut import Cut
from .overflow import first_overflow
from .runner import CutRunner, Shared

_WEAK_KERNEL = 100
"""How far beyond the limit a norm's kernel may be, other than at a large mean."""
_DELIBERATE = 30
"""An original whose rounding moves most elements by this many limits rounds on purpose."""
_BATCHED_ELEMENTS = 1 << 16
"""Cases of smaller inputs go to the worker together."""


class Comparison:
    """One site, before and after. `stressed` is for fusions, which get every regime."""

    def __init__(
        self,
        boundary: Boundary,
        before: Cut,
        after: Cut,
        options: Options,
        shared: Shared,
        stressed: bool,
    ) -> None:
        self.boundary, self.options, self.stressed = boundary, options, stressed
        types = [fact.dtype or FLOAT for fact in boundary.inputs.values()]
        self.before, self.after = CutRunner(before, types, shared), CutRunner(after, types, shared)
        output_types = [before.graph.fact(name).dtype for name in boundary.outputs]
        rounded_to = assertions.rounding_types(before) | (set(output_types) & FLOATS)
        self.dtype = narrowest(*(rounded_to or types))
        """The least precise type that the original computes in."""
        self.exact = self._widest() if stressed else OWN
        """The precision of the reference."""
        self.measure = SiteMeasure(output_types, self.dtype, is_widened=self.exact != OWN)
        self._started: tuple[Sequence[Sizing], list[Case]] = [], []

    def _widest(self) -> Precision:
        widths = [ALL_FLOAT64] if self.dtype == DOUBLE else [ALL_FLOAT64, ALL_FLOAT32]
        return next(filter(self.before.loads, widths), OWN)

    def start(self, sizings: Sequence[Sizing]) -> None:
        """Have the worker begin the runs that `run` will need, if their inputs are small."""
        if any(sizing.elements > _BATCHED_ELEMENTS for sizing in sizings):
            return
        [batch] = self.batches(sizings)
        self._started = sizings, batch
        self.before.start(batch, self.exact)
        self.after.start(batch, OWN)
        self.before.start(self._unwidened(batch), OWN)

    def _unwidened(self, cases: list[Case]) -> list[Case]:
        """Give the cases for `_lost_rounding`. None in float16, whose overflow the fusion cures."""
        applies = self.stressed and self.options.tolerance is None and self.dtype != FLOAT16
        return [case for case in cases if applies and case.regime == ORDINARY]

    def run(self, sizings: Sequence[Sizing], provider: str = "cpu") -> Outcome:
        """Judge the site on a provider. Raises Unrunnable if its original does not run."""
        outcomes, details = [], {}
        meaningful, on_cpu = False, provider == "cpu"
        started_sizings, started = self._started
        is_started = on_cpu and sizings is started_sizings
        computed_in = PROVIDERS[provider].computes_in
        for batch in [started] if is_started else self.batches(sizings, computed_in):
            references = self.references(batch)
            for outcome in self._outcomes(references, provider):
                if outcome.status == FAILED:
                    return outcome
                outcomes.append(outcome)
            for case, reference in references:
                meaningful = meaningful or has_finite(reference)
                is_half = self.dtype == FLOAT16 and self.exact != OWN
                if case.regime == OUTLIERS and is_half and on_cpu:
                    details["float16"] = self._overflow(case)
        if self.stressed and not meaningful:
            return Outcome(SKIPPED, "its original nodes give no finite value on the stress inputs")
        outcome = worst(outcomes)
        outcome.details |= details
        return outcome

    def batches(
        self, sizings: Sequence[Sizing], computed_in: int | None = None
    ) -> Iterator[list[Case]]:
        regimes = list(site_values.REGIMES) if self.stressed else [ORDINARY]
        if self.boundary.approximate:
            regimes = [ORDINARY, LARGE_MEAN, OUTLIERS]
        elif self.stressed and any(map(_divides_integers, self.before.cut.nodes)):
            regimes.remove(site_values.ZEROS)  # which would crash the runtime
        if sizings[0].shapes == sizings[-1].shapes:
            sizings = sizings[:1]

        def cases() -> Iterator[Case]:
            rng = np.random.default_rng(self.options.seed)
            for sizing in sizings:
                yield from site_values.cases(self.boundary, sizing, regimes, rng, computed_in)

        facts = self.boundary.inputs.values()
        if any(sizing.elements > _BATCHED_ELEMENTS for sizing in sizings):
            yield from ([case] for case in cases())
        elif any(fact.value is not None for fact in facts):
            yield list(cases())
        else:  # the seed is the same, and so are the draws for inputs of the same kind
            shapes = tuple(tuple(sizing.shapes) for sizing in sizings)
            key = (shapes, *self.before.types, self.boundary.data, tuple(regimes), computed_in)
            shared = self.before.shared.draws
            drawn = iter(shared.once(key, lambda: [case.draws for case in cases()]))
            yield [Case(regime, sizing, next(drawn)) for sizing in sizings for regime in regimes]

    def references(self, batch: list[Case]) -> list[tuple[Case, Results]]:
        """Run the original, and leave out the stress that it refuses, such as a wild index."""
        found = []
        for case, reference in zip(batch, self.before.run_each(batch, self.exact), strict=True):
            if not isinstance(reference, Unrunnable):
                found.append((case, reference))
            elif case.regime == ORDINARY:
                raise reference
        return found

    def _outcomes(self, references: list[tuple[Case, Results]], provider: str) -> Iterator[Outcome]:
        """Judge each case. A provider other than the CPU's runs the original nodes too."""
        cases = [case for case, _ in references]
        results = self.after.run_each(cases, OWN, provider)
        runs = [_run(*pair, result) for pair, result in zip(references, results, strict=True)]
        measured = zip(cases, runs, self.measure.errors(runs), strict=True)
        if provider != "cpu":
            originals = self.before.run_each(cases, OWN, provider)
            for (case, run, found), own in zip(measured, originals, strict=True):
                original = self._measure_original(case, run._replace(result=own), provider)
                yield judge(self._measure(case, run, found, provider, original), original)
            return
        unwidened = iter(self.before.run_each(self._unwidened(cases), OWN))
        for case, run, found in measured:
            yield judge(self._measure(case, run, found, provider))
            if self.stressed and case.regime == ORDINARY:
                if fault := self._fault(case, run.result, next(unwidened, None)):
                    yield Outcome(FAILED, fault, math.inf, details={"provider": "cpu"})

    def _fault(self, case: Case, result: Any, unwidened: Any) -> str | None:
        """Say what is wrong with a fusion, other than its distance from the reference."""
        if self.options.tolerance is None:
            if fault := self._narrowing or self._lost_rounding(case, result, unwidened):
                return fault
        return assertions.unportable(self.before, self.after, case)

    @cached_property
    def _narrowing(self) -> str | None:
        return assertions.narrowing(self.before.cut, self.after.cut)

    def _lost_rounding(self, case: Case, result: Results, unwidened: Any) -> str | None:
        """Find rounding that the replacement drops, as in x + c − c. The reference hides it.

        `unwidened` is the original's result in its own types. Without numbers, it shows nothing.
        """
        found, limit = typical_error(result, unwidened), _DELIBERATE * SITE[self.dtype]
        if found <= limit:
            return None
        return (
            f"on {case}, the original's own rounding changes its results, and the replacement "
            f"does not round so: error {found:.1e}, limit {limit:.1e}"
        )

    def _measure_original(self, case: Case, run: Run, provider: str) -> Measurement:
        limit = max(self._working(provider), self.options.tolerance or 0)
        measured = Measurement("the original", "", provider, limit, self.measure.error(run))
        if not measured.fault:
            measured.moved = self._moved(self.before, case, provider)
        return measured

    def _measure(
        self, case: Case, run: Run, found: float, provider: str, original: Measurement | None = None
    ) -> Measurement:
        """Hold the replacement's error against its limit, which rounding may raise."""
        reference, result, _ = run
        limit, may_rise = self.limit(case), self.options.tolerance is None
        if may_rise and PROVIDERS[provider].computes_in:
            limit = self._working(provider)
        if may_rise and limit < found < math.inf:
            if original and original.error <= original.limit:
                limit = max(limit, min(MARGIN * original.error, self._working(provider)))
            if self.stressed:
                limit = max(limit, self.raised_limit(case, reference))
        measured = Measurement("the replacement", f"on {case}", provider, limit, found)
        measured.details["regime"], measured.is_small = case.regime, True
        if isinstance(result, Unrunnable):
            measured.refusal = result
        elif found > limit:
            measured.mismatch = self.measure.mismatch(run)
            works = not original or case.regime == LARGE_MEAN or found <= self._working(provider)
            if works and self.kernel_is_to_blame(case, reference, found, limit):
                measured.excuse = (
                    "the fusion is right, but the runtime's kernel is imprecise "
                    f"{measured.place}: {measured.difference}"
                )
        if original and not measured.fault:
            measured.moved = self._moved(self.after, case, provider)
        return measured

    def _working(self, provider: str) -> float:
        """Give the error up to which nodes count as working on a provider."""
        return WORKING[narrowest(self.dtype, PROVIDERS[provider].computes_in or self.dtype)]

    def _moved(self, runner: CutRunner, case: Case, provider: str) -> set[str]:
        """Give the operators of a fusion that a provider leaves to the CPU."""
        if case.regime == ORDINARY and self.stressed and PROVIDERS[provider].shows_placement:
            return off_device(runner.profile(case, provider))
        return set()

    def limit(self, case: Case) -> float:
        if self.options.tolerance is not None:
            return self.options.tolerance
        if case.regime == LARGE_MEAN and self.dtype == FLOAT:
            return 10 * SITE[FLOAT]  # the rounding of a mean of 100 is left in data of size 1
        return SITE[self.dtype]

    def raised_limit(self, case: Case, reference: Results) -> float:
        """Give the limit for a replacement that may round as the original does.

        It may if it agrees with the reference when nothing is rounded.
        """
        perturbed = case.perturbed(ULP[DOUBLE if self.dtype == DOUBLE else FLOAT])
        noise = self._distance(self.before, perturbed, reference, self.exact)
        limit = max(self.limit(case), MARGIN * _or_zero(noise))
        for width in dict.fromkeys([self.exact, ALL_FLOAT32]):
            if self.after.loads(width):
                if self._distance(self.after, case, reference, width) > limit:
                    return self.limit(case)
                break
        own = self._distance(self.before, case, reference, OWN)
        return max(limit, MARGIN * _or_zero(own))

    def kernel_is_to_blame(
        self, case: Case, reference: Results, found: float, limit: float
    ) -> bool:
        """Whether the replacement is within the limit once its norm operator alone is exact."""
        if self.options.tolerance is not None or not self.stressed:
            return False
        if case.regime != LARGE_MEAN and found > _WEAK_KERNEL * limit:
            return False
        if not any(map(is_norm, self.after.cut.nodes)):
            return False
        if not self.after.loads(EXACT_NORMS):  # the other regimes must decide
            return case.regime == LARGE_MEAN
        return self._distance(self.after, case, reference, EXACT_NORMS) <= limit

    def _distance(
        self, runner: CutRunner, case: Case, reference: Results, precision: Precision
    ) -> float:
        [result] = runner.run_each([case], precision)
        return self.measure.error(_run(case, reference, result), precision)

    def _overflow(self, case: Case) -> dict[str, object]:
        node = first_overflow(self.before, case, self.exact)
        return {
            "decomposed_overflows": node is not None,
            "node": node,
            "fused_overflows": first_overflow(self.after, case, self.exact) is not None,
        }


def _run(case: Case, reference: Results, result: Results | Unrunnable) -> Run:
    return Run(reference, result, is_stress=case.regime != ORDINARY)


def _divides_integers(node: Node) -> bool:
    return node.op in ("Div", "Mod") and node.graph.fact(node.input(0)).dtype not in FLOATS


def _or_zero(error: float) -> float:
    """Give 0 for an error without a size, so that it raises no limit."""
    return error if error < math.inf else 0.0
