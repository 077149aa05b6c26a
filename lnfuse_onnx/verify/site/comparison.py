"""Judge a replacement on the CPU, at given sizes. The limit comes from the original alone."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ...base.dtypes import BFLOAT16, DOUBLE, FLOAT, FLOAT16, FLOATS, ULP, narrowest
from ...compare.distance import MARGIN, numbers, typical_error
from ...compare.draws import Run, SiteMeasure
from ...execute.definitions import is_norm
from ...execute.protocol import Unrunnable
from ...graph.node import Node
from ...graph.site import Boundary
from ...inputs import site_values
from ...inputs.site_shapes import Sizing
from ...inputs.site_values import LARGE_MEAN, ORDINARY, OUTLIERS, Case
from ...options import Options
from ..outcome import FAILED, PASSED, SKIPPED, Outcome, worst
from . import assertions
from .cut import Cut
from .cut_model import EXACT_NORMS, OWN, Precision
from .overflow import first_overflow
from .runner import CutRunner, Results, Shared

# float64 is held to float32's rounding of epsilon, which is an attribute of that type.
TOLERANCE = {DOUBLE: 2e-7, FLOAT: 1e-5, FLOAT16: 4 * ULP[FLOAT16], BFLOAT16: 2 * ULP[BFLOAT16]}
_WEAK_KERNEL = 100
"""How far beyond the limit a norm's kernel may be, other than at a large mean."""
_DELIBERATE = 30
"""An original whose rounding moves most elements by this many limits rounds on purpose."""
_BATCHED_ELEMENTS = 1 << 16
"""Cases of smaller inputs go to the worker together."""


class Comparison:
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
        self.measure = SiteMeasure(output_types, self.dtype, is_widened=bool(self.exact.width))
        self._started: tuple[Sequence[Sizing], list[Case]] = [], []

    def _widest(self) -> Precision:
        widths = [DOUBLE] if self.dtype == DOUBLE else [DOUBLE, FLOAT]
        for width in widths:
            if self.before.loads(Precision(width)):
                return Precision(width)
        return OWN

    def start(self, sizings: Sequence[Sizing]) -> None:
        """Have the worker begin the runs that `run` will need, if their inputs are small."""
        if any(sizing.elements > _BATCHED_ELEMENTS for sizing in sizings):
            return
        [batch] = self.batches(sizings)
        self._started = sizings, batch
        self.before.start(batch, self.exact)
        self.after.start(batch, OWN)
        if self._watches_rounding:
            self.before.start([case for case in batch if case.regime == ORDINARY], OWN)

    @property
    def _watches_rounding(self) -> bool:
        """An original in float16 may overflow, which is what the fusion cures."""
        return self.stressed and self.options.tolerance is None and self.dtype != FLOAT16

    def run(self, sizings: Sequence[Sizing]) -> Outcome:
        """Raises Unrunnable if the original does not run on ordinary inputs of these sizes."""
        outcomes, details = [], {}
        meaningful = False
        started_sizings, started = self._started
        batches = [started] if sizings is started_sizings else self.batches(sizings)
        for batch in batches:
            references = self.references(batch)
            for outcome in self._outcomes(references):
                if outcome.status == FAILED:
                    return outcome
                outcomes.append(outcome)
            for case, reference in references:
                if not meaningful:
                    meaningful = any(np.isfinite(array).any() for array in numbers(reference))
                if case.regime == OUTLIERS and self.dtype == FLOAT16 and self.exact.width:
                    details["float16"] = self._overflow(case)
        if self.stressed and not meaningful:
            return Outcome(SKIPPED, "its original nodes give no finite value on the stress inputs")
        outcome = worst(outcomes)
        outcome.details |= details
        return outcome

    def batches(
        self, sizings: Sequence[Sizing], computed_in: int | None = None
    ) -> Iterator[list[Case]]:
        rng = np.random.default_rng(self.options.seed)
        regimes = list(site_values.REGIMES) if self.stressed else [ORDINARY]
        if self.boundary.approximate:
            regimes = [ORDINARY, LARGE_MEAN, OUTLIERS]
        elif self.stressed and any(map(_divides_integers, self.before.cut.nodes)):
            regimes.remove(site_values.ZEROS)  # which would crash the runtime
        if sizings[0].shapes == sizings[-1].shapes:
            sizings = sizings[:1]

        def cases() -> Iterator[Case]:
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
        """Stress may be more than the original takes, as when an index is out of range."""
        found = []
        for case, reference in zip(batch, self.before.run_each(batch, self.exact), strict=True):
            if not isinstance(reference, Unrunnable):
                found.append((case, reference))
            elif case.regime == ORDINARY:
                raise reference
        return found

    def _outcomes(self, references: list[tuple[Case, Results]]) -> Iterator[Outcome]:
        cases = [case for case, _ in references]
        results = self.after.run_each(cases, OWN)
        as_they_run = iter(self._unwidened([case for case in cases if case.regime == ORDINARY]))
        runs = [Run(*pair, result) for pair, result in zip(references, results, strict=True)]
        for run, found in zip(runs, self.measure.errors(runs), strict=True):
            yield self._judge(run, found)
            if self.stressed and run.case.regime == ORDINARY:
                if fault := self._fault(run.case, run.result, next(as_they_run)):
                    yield Outcome(FAILED, fault, math.inf, details={"provider": "cpu"})

    def _unwidened(self, cases: list[Case]) -> Sequence[Results | Unrunnable | None]:
        """The original's results in its own types, where `_lost_rounding` needs them."""
        if not cases or not self._watches_rounding:
            return [None] * len(cases)
        return self.before.run_each(cases, OWN)

    def _fault(
        self, case: Case, result: Any, as_it_runs: Results | Unrunnable | None
    ) -> str | None:
        """What is wrong with a fusion, other than its distance from the reference."""
        if self.options.tolerance is None:
            if fault := self._narrowing or self._lost_rounding(case, result, as_it_runs):
                return fault
        return assertions.unportable(self.before, self.after, case)

    @cached_property
    def _narrowing(self) -> str | None:
        return assertions.narrowing(self.before.cut, self.after.cut)

    def _lost_rounding(
        self, case: Case, result: Results, as_it_runs: Results | Unrunnable | None
    ) -> str | None:
        """The wide reference cannot show what an original does by rounding, as in x + c − c."""
        if as_it_runs is None or isinstance(as_it_runs, Unrunnable):
            return None
        found, limit = typical_error(result, as_it_runs), _DELIBERATE * TOLERANCE[self.dtype]
        if found <= limit:
            return None
        return (
            f"on {case}, the original's own rounding changes its results, and the replacement "
            f"does not round so: error {found:.1e}, limit {limit:.1e}"
        )

    def _judge(self, run: Run, found: float) -> Outcome:
        case, reference, result = run
        details = {"regime": case.regime, "provider": "cpu"}
        limit = self.limit(case)
        if limit < found < math.inf and self.options.tolerance is None and self.stressed:
            limit = self.raised_limit(case, reference)
        if found <= limit:
            return Outcome(PASSED, None, found, limit, details)
        where = f"on {case}, cpu"
        if isinstance(result, Unrunnable):
            return replace(did_not_run(where, result, limit), details=details)
        difference = self.measure.described(run, found, limit)
        if self.kernel_is_to_blame(case, reference, found, limit):
            return imprecise_kernel(where, difference)
        return Outcome(FAILED, f"{where}: {difference}", found, limit, details)

    def limit(self, case: Case) -> float:
        if self.options.tolerance is not None:
            return self.options.tolerance
        if case.regime == LARGE_MEAN and self.dtype == FLOAT:
            return 10 * TOLERANCE[FLOAT]  # the rounding of a mean of 100 is left in data of size 1
        return TOLERANCE[self.dtype]

    def raised_limit(self, case: Case, reference: Results) -> float:
        """A replacement that agrees when nothing is rounded may round as the original does."""
        nudged = case.nudged(ULP[DOUBLE if self.dtype == DOUBLE else FLOAT])
        noise = self._distance(self.before, nudged, reference, self.exact)
        limit = max(self.limit(case), MARGIN * _or_zero(noise))
        for width in dict.fromkeys([self.exact, Precision(FLOAT)]):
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
        return self.measure.error(Run(case, reference, result), precision)

    def _overflow(self, case: Case) -> dict[str, object]:
        node = first_overflow(self.before, case, self.exact)
        return {
            "decomposed_overflows": node is not None,
            "node": node,
            "fused_overflows": first_overflow(self.after, case, self.exact) is not None,
        }


def did_not_run(where: str, cause: Unrunnable, limit: float) -> Outcome:
    reason = f"the replacement does not run (error inf, limit {limit:.1e}): {cause}"
    return Outcome(FAILED, f"{where}: {reason}", math.inf, limit)


def imprecise_kernel(where: str, difference: str) -> Outcome:
    warning = f"the fusion is right, but the runtime's kernel is imprecise {where}: {difference}"
    return Outcome(PASSED, warnings=[warning])


def _divides_integers(node: Node) -> bool:
    return node.op in ("Div", "Mod") and node.graph.fact(node.input(0)).dtype not in FLOATS


def _or_zero(error: float) -> float:
    """An error without a size raises no limit."""
    return error if error < math.inf else 0.0
