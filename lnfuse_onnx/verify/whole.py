"""The model check: both whole models on the same inputs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from ..dtypes import BFLOAT16, DOUBLE, FLOAT, FLOAT16, FLOATS, narrowest
from ..graph.model import Model
from ..limits import MAX_RUN_SECONDS, RUN_SECONDS, RUN_SECONDS_PER_MB
from ..options import Options
from ..sites import Boundary
from .compare import (
    FAILED,
    INCONCLUSIVE,
    MARGIN,
    PASSED,
    SKIPPED,
    Outcome,
    describe,
    error,
    numbers,
)
from .feeds import Feeds
from .noise import NUDGES, nudged_inputs, nudged_model
from .runnable import Runnable, refuse_huge_tensors
from .runtime import TooSlow, Unrunnable

TOLERANCE = {DOUBLE: 1e-6, FLOAT: 1e-4, FLOAT16: 1e-2, BFLOAT16: 5e-2}
_WELL_CONDITIONED = 4
"""Fewer random elements are often nearly equal, and a one-pass kernel then loses its precision."""
_QUIET = 10
"""A model whose noise raises the limit by more than this factor cannot show a fusion right."""

Inputs = dict[str, Any]


class ModelChecker:
    def __init__(
        self, before: Model, after: Model, sites: Sequence[Boundary], feeds: Feeds, options: Options
    ) -> None:
        self.before, self.after, self.sites = before, after, sites
        self.feeds, self.options = feeds, options
        self.names = before.main.outputs
        types = {fact.dtype for graph in before.graphs for fact in graph.facts.values()}
        self.dtype = narrowest(*types & FLOATS or [FLOAT])

    def runnable(self, proto: onnx.ModelProto, watched: Sequence[str] = ()) -> Runnable:
        return Runnable(proto, self.before.weights, self.options.seed, watched)

    def check(self, provider: str) -> Outcome:
        try:
            inputs, expected = self.reference(provider)
        except Unrunnable as cause:
            return Outcome(SKIPPED, str(cause))
        details = {"provider": provider, "inputs": _shapes(inputs)}
        try:
            fused = self.runnable(self.after.proto)
            result = fused.session(provider).run(inputs, 2 * MAX_RUN_SECONDS)
        except Unrunnable as cause:
            if cause.for_memory:
                return Outcome(
                    SKIPPED, f"there is too little memory to run the fused model ({cause})"
                )
            reason = f"the original runs on {provider}, and the fused model does not: {cause}"
            return Outcome(FAILED, reason, math.inf, details=details)
        outcome = self._judge(inputs, expected, result, provider)
        outcome.details |= details
        if outcome.status == PASSED:
            assert outcome.limit is not None
            outcome.warnings += self._as_shipped(fused, inputs, expected, provider, outcome.limit)
        return outcome

    def reference(self, provider: str) -> tuple[Inputs, list[Any]]:
        """The first inputs on which the original runs and gives finite numbers, and its results."""
        helps = "--verify sites leaves this check out"
        try:
            refuse_huge_tensors(self.before)
            dynamic = (site for site in self.sites if site.dynamic and not site.scope)
            watched = {next(iter(site.inputs)): list(site.dynamic) for site in dynamic}
            original = self.runnable(self.before.proto, list(watched))
            session = original.session(provider)
        except Unrunnable as cause:
            raise Unrunnable(f"the original cannot be loaded ({cause}); {helps}") from None
        fallback, first = None, None
        try:
            for attempt, inputs in enumerate(self.feeds.attempts(self.options.seed)):
                if attempt and original.random:  # each run moves the generators on
                    session = original.session(provider)
                try:
                    expected = session.run(inputs, self._patience(original, inputs))
                except TooSlow as cause:
                    raise TooSlow(
                        f"the original is slow: {cause}; --verify model waits longer"
                    ) from None
                except Unrunnable as cause:
                    first = first or cause
                    continue
                expected, shapes = expected[: len(self.names)], expected[len(self.names) :]
                # Over one element a norm is all rounding, and over none onnxruntime may crash.
                counts = (s[a].prod() for s, a in zip(shapes, watched.values(), strict=True))
                if (fewest := min(counts, default=_WELL_CONDITIONED)) < 2:
                    first = first or Unrunnable("a normalised axis is empty or has one element")
                    continue
                if _is_sound(expected) and fewest >= _WELL_CONDITIONED:
                    return inputs, expected
                fallback = fallback or (inputs, expected)
        except TooSlow:
            raise
        except Unrunnable as cause:
            first = cause
        if fallback:
            return fallback
        raise Unrunnable(f"the original does not run ({first}); give it --inputs or --shape")

    def _patience(self, original: Runnable, inputs: Inputs) -> float:
        if self.options.verify == "model":
            return MAX_RUN_SECONDS
        size = original.size + sum(array.nbytes for array in numbers(list(inputs.values())))
        return min(MAX_RUN_SECONDS, RUN_SECONDS + RUN_SECONDS_PER_MB * size / 1e6)

    def _judge(
        self, inputs: Inputs, expected: list[Any], result: list[Any], provider: str
    ) -> Outcome:
        given = self.options.tolerance
        base = TOLERANCE[self.dtype] if given is None else given
        errors = np.array([*map(error, result, expected)])
        noise = np.zeros_like(errors)
        for nudge in NUDGES[self.dtype] if given is None else ():
            if (errors <= np.maximum(base, MARGIN * noise)).all():
                break
            noise = np.maximum(noise, self._noise(inputs, expected, provider, nudge))
        outcomes = [Outcome(INCONCLUSIVE, "the model has no output")] if not self.names else []
        for name, got, wanted, found, own in zip(
            self.names, result, expected, errors, noise, strict=True
        ):
            limit = base if found <= base else max(base, MARGIN * own)
            outcome = Outcome(PASSED, None, float(found), float(limit), {"output": name})
            where = f"output '{name}' on {_shown(inputs)}, {provider}"
            if found > limit and not _is_sound([wanted]) and _is_sound([got]):
                outcome.status = INCONCLUSIVE
                outcome.reason = (
                    f"{where}: only the original gives NaN or infinity; give it --inputs"
                )
            elif found > limit:
                outcome.status, outcome.reason = FAILED, f"{where}: {describe(got, wanted, limit)}"
            elif limit > _QUIET * base:
                outcome.status, outcome.details["noise"] = INCONCLUSIVE, float(own)
                outcome.reason = (
                    f"output '{name}' {_moves(found)}, and in the original it {_moves(own)} from "
                    "rounding alone"
                )
            outcomes.append(outcome)
        worst = max(outcomes, key=lambda outcome: outcome.severity)
        if worst.status == PASSED and not any(np.isfinite(a).any() for a in numbers(expected)):
            reason = "the original gives no finite number on these inputs; give it --inputs"
            return Outcome(INCONCLUSIVE, reason)
        return worst

    def _noise(
        self, inputs: Inputs, expected: list[Any], provider: str, nudge: float
    ) -> list[float]:
        """How far the original's outputs move when the ends of each site are rounded otherwise."""
        try:
            session = self.runnable(nudged_model(self.before, self.sites, nudge)).session(provider)
            result = session.run(nudged_inputs(inputs, int(nudge)), MAX_RUN_SECONDS)
        except Unrunnable:
            return [0.0] * len(expected)
        return list(map(error, result, expected))

    def _as_shipped(
        self, fused: Runnable, inputs: Inputs, expected: list[Any], provider: str, limit: float
    ) -> list[str]:
        """Users run with the optimiser on. Say so if it spoils the fused model."""

        def optimised(model: Runnable) -> tuple[float, str]:
            try:
                found = error(
                    model.session(provider, optimise=True).run(inputs, MAX_RUN_SECONDS), expected
                )
            except Unrunnable as cause:
                return math.inf, f"does not run ({cause})"
            return found, f"differs by {found:.1e}"

        found, how = optimised(fused)
        if found <= limit:
            return []
        own = optimised(self.runnable(self.before.proto))[1]
        return [f"with onnxruntime's optimiser on, the fused model {how}; the original {own}"]


def _is_sound(results: list[Any]) -> bool:
    arrays = numbers(results)
    return any(array.size for array in arrays) and all(np.isfinite(a).all() for a in arrays)


def _moves(share: float) -> str:
    return f"moves by {share:.1e}" if share < math.inf else "changes its shape"


def _shapes(inputs: Inputs) -> dict[str, list[int] | None]:
    return {n: list(v.shape) if isinstance(v, np.ndarray) else None for n, v in inputs.items()}


def _shown(inputs: Inputs) -> str:
    shown = [f"{name}{shape or ''}" for name, shape in _shapes(inputs).items()]
    return "inputs " + ", ".join(shown[:3]) + (", ..." if len(shown) > 3 else "")
