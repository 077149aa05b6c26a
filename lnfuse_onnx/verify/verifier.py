"""Run the checks that the options ask for, on the model as it will be written."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx

from ..base.errors import LnfuseError, VerificationError
from ..base.providers import PROVIDERS
from ..base.words import first_of
from ..execute.protocol import Unrunnable
from ..files.load import Source
from ..graph.model import Model
from ..graph.node import Node
from ..graph.site import Boundary, Site, free_inputs
from ..inputs.loader import DataLoader, Progress
from ..options import Options
from ..reference.samples import Contradicted, Sample, Sampler, SlowToLoad
from .bench import bench
from .load_check import check_loading
from .model_check import ModelChecker, shapes_of, shown
from .outcome import FAILED, INCONCLUSIVE, PASSED, SKIPPED, Outcome, worst
from .pair import Pair
from .site.check import SiteChecker


@dataclass
class Verification:
    sites: Outcome
    model: Outcome
    load: Outcome
    each: dict[Site, Outcome] = field(default_factory=dict)
    reached: set[Site] = field(default_factory=set)
    """The sites that ran in the model check."""
    bench: list[dict[str, Any]] = field(default_factory=list)
    objection: LnfuseError | None = None
    """Why the model must not be written."""

    @classmethod
    def skipped(cls, reason: str) -> Verification:
        return cls(Outcome(SKIPPED, reason), Outcome(SKIPPED, reason), Outcome(SKIPPED, reason))

    def skip_the_models(self, reason: str) -> None:
        self.model, self.load = Outcome(SKIPPED, reason), Outcome(SKIPPED, reason)


def verify(
    source: Source,
    edited: Model,
    sites: Sequence[Site],
    raised: Sequence[Node],
    options: Options,
    progress: Progress,
    *,
    one_of_many: bool,
) -> Verification:
    result = Verification.skipped(f"--verify {options.verify}")
    if options.verify == "none" and not options.bench:
        return result
    before = _indexed(source.model, edited)
    try:
        pair = Pair(before, _indexed(edited.proto, edited), source.weights, options)
    except LnfuseError as error:
        result.sites = Outcome(FAILED, f"the edited graph is unsound: {error}", math.inf)
        result.objection = VerificationError(f"verification failed: {result.sites.reason}")
        return result
    fused = [site for site in sites if site.boundary]
    loader = DataLoader(before, fused, options, progress, one_of_many)
    for _ in loader.makers("reading the samples"):  # a bad one is an error in every mode
        pass
    sampler = Sampler(pair, fused)
    if options.verify != "none":
        _check_sites(result, SiteChecker(before, pair.after, options), fused, raised, progress)
        _check_models(result, sampler, loader, progress)
    result.model.warnings += [*loader.warnings, *sampler.warnings]
    result.objection = _objection(result, options)
    if options.bench and not result.objection:
        try:
            inputs = sampler.first(next(loader.makers("timing both models"))).inputs
            result.bench = [row for name in options.provider for row in bench(pair, inputs, name)]
        except (Unrunnable, Contradicted) as cause:
            result.model.warnings.append(f"nothing was timed: {cause}")
    return result


def _indexed(proto: onnx.ModelProto, edited: Model) -> Model:
    """A new index, so that the checks see the protobuf itself and not the record of the edits."""
    model = Model(proto, edited.weights)
    known = edited.scopes
    for graph in model.graphs:
        if graph.key in known:
            twin = known[graph.key]
            graph.facts, graph.lengths, graph.calls = twin.facts, twin.lengths, twin.calls
    return model


def _check_sites(
    result: Verification,
    checker: SiteChecker,
    sites: Sequence[Site],
    raised: Sequence[Node],
    progress: Progress,
) -> None:
    """The fusions whose results are still in the model, and then the nodes of another opset."""
    boundaries = {}
    for site in sites:
        assert site.boundary
        if set(site.boundary.outputs) <= checker.new[site.boundary.scope].defined:
            boundaries[site] = site.boundary
    named: list[tuple[str, Outcome]] = []
    outcomes = checker.check_each(boundaries.values(), stressed=True)
    for count, site in enumerate(boundaries, 1):
        progress(f"checking site {count} of {len(boundaries)}")
        result.each[site] = next(outcomes)
        named.append((f"site {site.location}", result.each[site]))

    progress("checking the nodes whose opset was changed")
    around = _around_each(raised, checker)
    outcomes = checker.check_each((boundary for _, boundary in around), stressed=False)
    for (node, _), outcome in zip(around, outcomes, strict=True):
        named.append((f"{node}, whose opset was changed", outcome))
    result.sites = _summary(named, fusions=len(boundaries))


def _summary(named: list[tuple[str, Outcome]], fusions: int) -> Outcome:
    """The worst of the site checks, each of which comes with the words for its place."""
    where, found = max(named, key=lambda entry: entry[1].severity, default=("", Outcome(PASSED)))
    status = INCONCLUSIVE if found.status == SKIPPED else found.status
    reason = f"{where}: {found.reason}" if found.reason else None
    counts = {
        "fusions": fusions,
        "raised_nodes": len(named) - fusions,
        "not_run": sum(outcome.status == SKIPPED for _, outcome in named),
    }
    summary = Outcome(status, reason, found.error, found.limit, counts)
    if warned := [(where, outcome.warnings[0]) for where, outcome in named if outcome.warnings]:
        where, warning = warned[0]
        summary.warnings.append(f"{first_of(where, len(warned))}: {warning}")
    return summary


def _around_each(raised: Sequence[Node], checker: SiteChecker) -> list[tuple[Node, Boundary]]:
    """The raised nodes whose results are still in the model, each with its boundary."""
    found = []
    for node in raised:
        key = node.graph.key
        if outputs := [name for name in node.outputs if name in checker.new[key].defined]:
            scope = checker.old[key]
            inputs = free_inputs([scope.producers[outputs[0]]])
            for maker in filter(None, map(scope.original_producer, list(inputs))):
                if maker.op == "Constant":  # one whose value comes from a function's caller
                    inputs.pop(maker.outputs[0], None)
            found.append((node, Boundary(key, inputs, outputs, fixed=())))
    return found


def _check_models(
    result: Verification, sampler: Sampler, loader: DataLoader, progress: Progress
) -> None:
    """The model check, where it is asked for, and then the load check."""
    if result.sites.status == FAILED:
        result.skip_the_models("a site failed")
        return
    pair, sample = sampler.pair, None
    if pair.options.verify in ("auto", "model"):
        try:
            sample = _check_samples(result, sampler, loader)
        except Contradicted as cause:
            reason = f"on {shown(cause.inputs)}, {cause}"
            result.model = Outcome(FAILED, reason, details={"inputs": shapes_of(cause.inputs)})
        except SlowToLoad as cause:
            result.skip_the_models(str(cause))
            return
        except Unrunnable as cause:
            result.model = Outcome(SKIPPED, str(cause))
    if result.model.status == FAILED:
        result.load = Outcome(SKIPPED, "the model check failed")
        return
    progress("loading the result with the optimiser on")
    if result.model.status != PASSED or (pair.options.float16 and pair.is_half):
        sample = None  # other numbers would be no news
    limit = result.model.limit or 0
    outcomes = []
    for name in pair.options.provider:
        traits = PROVIDERS[name]
        if traits.in_onnxruntime and (sample or not traits.compiles):  # that needs its shapes
            outcomes.append(check_loading(pair, name, sample, limit))
    none = Outcome(SKIPPED, "it is for onnxruntime's optimiser; add --provider cpu")
    result.load = worst(outcomes or [none])


def _check_samples(result: Verification, sampler: Sampler, loader: DataLoader) -> Sample | None:
    """Gives the first sample. A pass says which sites it reached, and needs at least one."""
    pair = sampler.pair
    providers = pair.options.provider
    if pair.options.float16 and pair.is_half:  # the verdict runs it on the others
        providers = ["cpu"]
    boundaries = [site.boundary for site in sampler.sites if site.boundary]
    checkers = [ModelChecker(pair, boundaries, name) for name in providers]
    first, outcomes, reached = None, [], set()
    for sample in sampler.samples(loader.makers("checking the whole model")):
        first = first or sample
        outcomes.append(worst(checker.check(sample) for checker in checkers))
        reached |= sample.seen.reached
        if outcomes[-1].status == FAILED:
            break
    outcome = result.model = worst(outcomes)
    if outcome.status != SKIPPED:
        result.reached = reached
        outcome.details |= {"reached": len(reached), "samples": len(outcomes)}
        if outcome.status == PASSED and any(each.details.get("cured") for each in outcomes):
            outcome.details["cured"] = True
    if sampler.sites and not reached and outcome.status == PASSED:
        outcome.status = INCONCLUSIVE
        outcome.reason = "no inputs were found that reach a site; give it --inputs that do"
    return first


def _objection(result: Verification, options: Options) -> LnfuseError | None:
    for outcome in (result.sites, result.model, result.load):
        if outcome.status == FAILED:
            remedy = "--exclude leaves a site as it is"
            if outcome is result.load:
                remedy = f"Try a lower --opset, or none; {remedy}"
            return VerificationError(f"verification failed: {outcome.reason}. {remedy}")
    for what, outcome in (("site", result.sites), ("model", result.model)):
        if options.verify == "model" and outcome.status != PASSED:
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
