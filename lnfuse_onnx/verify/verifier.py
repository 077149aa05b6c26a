"""The verifier: run the checks that the options ask for, once all the passes are done."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..base.errors import LnfuseError, VerificationError
from ..base.providers import PROVIDERS
from ..compare.distance import error
from ..execute.context import Context
from ..execute.protocol import Unrunnable
from ..graph.model import Model
from ..graph.site import Site
from ..passes.rewrite import Rewrite
from ..reference.samples import Contradicted, Reference, SlowToLoad, described, shapes_of
from . import placement_advice
from .bench import bench
from .float16_check import Float16Check, Verdict
from .load_check import Expectation, check_loading
from .model_check import ModelCheck
from .outcome import FAILED, INCONCLUSIVE, PASSED, SKIPPED, Outcome, worst
from .site.check import SiteCheck

_MANY_SITES = 100
"""Fewer are checked too soon to be worth the memory of a second model meanwhile."""


@dataclass
class Verification:
    sites: Outcome
    model: Outcome
    load: Outcome
    each: dict[Site, Outcome] = field(default_factory=dict)
    reached: set[Site] = field(default_factory=set)
    """The sites that ran in the model check."""
    float16: Verdict | None = None
    bench: list[dict[str, Any]] = field(default_factory=list)
    objection: LnfuseError | None = None
    """Why the model must not be written."""

    @classmethod
    def skipped(cls, reason: str) -> Verification:
        return cls(Outcome(SKIPPED, reason), Outcome(SKIPPED, reason), Outcome(SKIPPED, reason))

    def skip_the_models(self, reason: str) -> None:
        self.model, self.load = Outcome(SKIPPED, reason), Outcome(SKIPPED, reason)


def verify(rewrite: Rewrite, context: Context) -> Verification:
    """Hold the model before float16 to the tight limits, and then judge the float16 one."""
    options = context.options
    if not (rewrite.is_changed or options.bench):
        result = Verification.skipped("nothing was fused" if options.float16 else "nothing changed")
    else:
        result = Verification.skipped(f"--verify {options.verify}")
        if options.verify != "none" or options.bench:
            _check_fused_model(result, rewrite, context)
    if rewrite.float16 and not result.objection:
        try:
            _check_float16(result, rewrite)
        except Unrunnable as cause:
            remedy = "Give it more memory" if cause.for_memory else "Check --inputs"
            raise LnfuseError(
                f"--float16 must run the model in onnxruntime, and cannot: {cause}. {remedy}, or "
                "leave --float16 out"
            ) from None
    return result


def _check_fused_model(result: Verification, rewrite: Rewrite, context: Context) -> None:
    options = context.options
    try:
        edited = rewrite.model.reindexed(rewrite.model.proto)
    except LnfuseError as cause:
        result.sites = Outcome(FAILED, f"the edited graph is unsound: {cause}", math.inf)
        result.objection = VerificationError(f"verification failed: {result.sites.reason}")
        return
    fused = [site for site in rewrite.sites if site.boundary]
    reference = Reference(rewrite.original, context, fused)
    reference.loader.check_all()  # a bad sample is an error in every mode
    if options.verify != "none":
        _check_sites(result, rewrite, edited, reference)
        _check_whole_model(result, rewrite, reference)
    result.model.warnings += [*reference.loader.warnings, *filter(None, [reference.warning])]
    result.objection = _objection(result, rewrite, options.verify)
    if options.bench and not result.objection:
        try:
            for name in options.provider:
                result.bench += bench(reference, rewrite.model.proto, name)
        except (Unrunnable, Contradicted) as cause:
            result.model.warnings.append(f"nothing was timed: {cause}")


def _check_sites(
    result: Verification, rewrite: Rewrite, edited: Model, reference: Reference
) -> None:
    """Make the site check. During a long one, the original is loaded for the model check."""

    def check() -> None:
        site_check = SiteCheck(rewrite.original, edited, reference.context)
        result.sites, result.each = site_check.run(reference.sites, rewrite.adapted)

    is_long = len(reference.sites) >= _MANY_SITES
    needs_original = reference.context.options.verify in ("auto", "model")
    if not (is_long and needs_original and reference.load_during(check)):
        check()


def _check_whole_model(result: Verification, rewrite: Rewrite, reference: Reference) -> None:
    """Make the model check, where it is asked for, and then the load check."""
    if result.sites.status == FAILED:
        result.skip_the_models("a site failed")
        return
    options = reference.context.options
    # The rounding of a float16 model, on every provider, is left to the float16 verdict.
    has_verdict = rewrite.float16 and reference.is_widened
    if options.verify in ("auto", "model"):
        try:
            _check_samples(result, rewrite, reference, ["cpu"] if has_verdict else options.provider)
        except Contradicted as cause:
            reason = f"on {described(cause.inputs)}, {cause}"
            result.model = Outcome(FAILED, reason, details={"inputs": shapes_of(cause.inputs)})
        except SlowToLoad as cause:
            result.skip_the_models(str(cause))
            return
        except Unrunnable as cause:
            result.model = Outcome(SKIPPED, str(cause))
    if result.model.status == FAILED:
        result.load = Outcome(SKIPPED, "the model check failed")
    elif not rewrite.is_converted:  # or this model is not the one that is written
        expectation = None
        if result.model.status == PASSED and not has_verdict:
            sample = next(reference.samples("running it with the optimiser on"))
            expectation = Expectation(
                sample.inputs, sample.expected, error, result.model.limit or 0
            )
        result.load = _check_loading(rewrite, reference, options.provider, expectation)


def _check_samples(
    result: Verification, rewrite: Rewrite, reference: Reference, providers: Sequence[str]
) -> None:
    """Make the model check. A pass says which sites it reached, and needs at least one."""
    outcomes = (ModelCheck(reference, name).run(rewrite.model.proto) for name in providers)
    outcome = result.model = worst(outcomes)
    if outcome.status == SKIPPED:
        outcome.details = {}
        return
    result.reached = reference.reached
    outcome.details["reached"] = len(reference.reached)
    if reference.sites and not reference.reached and outcome.status == PASSED:
        outcome.status = INCONCLUSIVE
        outcome.reason = "no inputs were found that reach a site; give it --inputs that do"


def _check_loading(
    rewrite: Rewrite,
    reference: Reference,
    providers: Sequence[str],
    expectation: Expectation | None,
) -> Outcome:
    reference.context.progress("loading the result with the optimiser on")
    outcomes = []
    for name in providers:
        traits = PROVIDERS[name]
        if traits.in_onnxruntime and (expectation or not traits.compiles):  # that needs its shapes
            outcomes.append(check_loading(reference, rewrite.written, name, expectation))
    none = Outcome(SKIPPED, "it is for onnxruntime's optimiser; add --provider cpu")
    return worst(outcomes or [none])


def _check_float16(result: Verification, rewrite: Rewrite) -> None:
    """Give the float16 verdict, and make the load check of a converted model."""
    models = rewrite.float16
    if isinstance(models, Exception):
        raise models
    assert models
    verdict = result.float16 = Float16Check(models, rewrite.fused).run()
    result.load = verdict.load or result.load
    if failure := verdict.failure:
        advice = models.advice
        if failure.moved and rewrite.is_converted:
            advice = f". {placement_advice.after_float16(failure, rewrite)}"
        elif failure.moved:
            advice = f". {placement_advice.after_fusing(failure, rewrite)}"
        cause = f"the model is broken in float16: {failure.reason}"
        result.objection = VerificationError(cause + advice)


def _objection(result: Verification, rewrite: Rewrite, mode: str) -> LnfuseError | None:
    for outcome in (result.sites, result.model, result.load):
        if outcome.status == FAILED:
            remedy = "--exclude leaves a site as it is"
            if outcome is result.load:
                remedy = f"Try a lower --opset, or none; {remedy}"
            elif outcome.moved:
                remedy = placement_advice.after_fusing(outcome, rewrite, outcome is result.sites)
            return VerificationError(f"verification failed: {outcome.reason}. {remedy}")
    for what, outcome in (("site", result.sites), ("model", result.model)):
        if mode == "model" and outcome.status != PASSED:
            cause = f"the {what} check is {outcome.status}: {outcome.reason}"
            return VerificationError(f"--verify model needs both checks to pass, and {cause}")
    for site, outcome in result.each.items():
        covered = result.model.status == PASSED and site in result.reached
        if outcome.status == SKIPPED and not covered:
            return LnfuseError(
                f"site {site.location} cannot be verified: {outcome.reason}. Leave it with "
                "--exclude, or write it unchecked with --verify none"
            )
    return None
