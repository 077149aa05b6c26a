"""Run the checks that the options ask for, on the model as it will be written."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import LnfuseError, VerificationError
from ..files.inputs import read_inputs
from ..files.load import Source
from ..graph.graph import Node
from ..graph.model import Model
from ..options import Options
from ..sites import Boundary, Site, free_inputs
from .bench import bench
from .compare import FAILED, INCONCLUSIVE, PASSED, SKIPPED, Outcome
from .feeds import Feeds
from .runtime import Unrunnable
from .sites import SiteChecker
from .whole import ModelChecker


@dataclass
class Verification:
    sites: Outcome
    model: Outcome
    each: dict[Site, Outcome] = field(default_factory=dict)
    bench: list[dict[str, Any]] = field(default_factory=list)
    objection: LnfuseError | None = None
    """Why the model must not be written."""

    @classmethod
    def skipped(cls, reason: str) -> Verification:
        return cls(Outcome(SKIPPED, reason), Outcome(SKIPPED, reason))


def verify(
    source: Source,
    edited: Model,
    sites: Sequence[Site],
    raised: Sequence[Node],
    options: Options,
    progress: Callable[[str], None],
    *,
    one_of_many: bool,
) -> Verification:
    result = Verification.skipped(f"--verify {options.verify}")
    if options.verify == "none" and not options.bench:
        return result
    before = _indexed(source.model, edited)
    try:
        after = _indexed(edited.proto, edited)
    except LnfuseError as error:
        result.sites = Outcome(FAILED, f"the edited graph is unsound: {error}", math.inf)
        result.objection = VerificationError(f"verification failed: {result.sites.reason}")
        return result
    boundaries = [site.boundary for site in sites if site.boundary]
    feeds = _feeds(before, boundaries, options, one_of_many)
    whole = ModelChecker(before, after, boundaries, feeds, options)
    if options.verify != "none":
        _check_sites(result, SiteChecker(before, after, options), sites, raised, progress)
    if result.sites.status == FAILED:
        result.model = Outcome(SKIPPED, "a site failed")
    elif options.verify in ("auto", "model"):
        progress("checking the whole model")
        outcomes = [whole.check(provider) for provider in options.provider]
        result.model = max(outcomes, key=lambda outcome: outcome.severity)
        result.model.warnings = [text for outcome in outcomes for text in outcome.warnings]
    result.model.warnings += (
        f"it has no input '{name}' for --inputs or --shape" for name in feeds.unused
    )
    result.objection = _objection(result, options)
    if options.bench and not result.objection:
        progress("timing both models")
        try:
            result.bench = [row for name in options.provider for row in bench(whole, name)]
        except Unrunnable as cause:
            result.model.warnings.append(f"nothing was timed: {cause}")
    return result


def _indexed(proto: Any, edited: Model) -> Model:
    """A new index, so that the checks see the protobuf itself and not the record of the edits."""
    model = Model(proto, edited.weights)
    known = {graph.key: graph for graph in edited.graphs}
    for graph in model.graphs:
        if graph.key in known:
            twin = known[graph.key]
            graph.facts, graph.lengths, graph.calls = twin.facts, twin.lengths, twin.calls
    return model


def _feeds(model: Model, sites: list[Boundary], options: Options, one_of_many: bool) -> Feeds:
    given = options.inputs or {}
    arrays = read_inputs(Path(given)) if isinstance(given, str | os.PathLike) else given
    feeds = Feeds(model, arrays, options.shape, sites)
    if feeds.unused and not one_of_many:
        names = [name for name in model.main.inputs if name not in model.main.initializers]
        raise LnfuseError(
            f"the model has no input '{feeds.unused[0]}'; it has {', '.join(names[:8])}. "
            "Mend --inputs or --shape"
        )
    return feeds


def _check_sites(
    result: Verification,
    checker: SiteChecker,
    sites: Sequence[Site],
    raised: Sequence[Node],
    progress: Callable[[str], None],
) -> None:
    old, new = checker.scopes
    named: list[tuple[str, Outcome]] = []
    for count, site in enumerate(sites, 1):
        progress(f"checking site {count} of {len(sites)}")
        if (boundary := site.boundary) and set(boundary.outputs) <= new[boundary.scope].defined:
            result.each[site] = checker.check(boundary)
            named.append((f"site {site.location}", result.each[site]))
    progress("checking the nodes whose opset was raised")
    for node in raised:
        key = node.graph.key
        if outputs := [name for name in node.outputs if name in new[key].defined]:
            inputs = free_inputs([old[key].producers[outputs[0]]])
            outcome = checker.check(Boundary(key, inputs, outputs, fixed=()), stressed=False)
            named.append((f"{node}, whose opset was raised", outcome))
    where, worst = max(named, key=lambda entry: entry[1].severity, default=("", Outcome(PASSED)))
    status = INCONCLUSIVE if worst.status == SKIPPED else worst.status
    reason = worst.reason and f"{where}: {worst.reason}"
    counts = {"fusions": len(result.each), "raised_nodes": len(named) - len(result.each)}
    counts["not_run"] = sum(outcome.status == SKIPPED for _, outcome in named)
    result.sites = Outcome(status, reason, worst.error, worst.limit, dict(counts))
    if warned := [(where, outcome.warnings[0]) for where, outcome in named if outcome.warnings]:
        others = f" and {len(warned) - 1} more" if len(warned) > 1 else ""
        result.sites.warnings.append(f"{warned[0][0]}{others}: {warned[0][1]}")


def _objection(result: Verification, options: Options) -> LnfuseError | None:
    for outcome in (result.sites, result.model):
        if outcome.status == FAILED:
            remedy = "--exclude leaves a site as it is"
            return VerificationError(f"verification failed: {outcome.reason}. {remedy}")
    for what, outcome in (("site", result.sites), ("model", result.model)):
        if options.verify == "model" and outcome.status != PASSED:
            cause = f"the {what} check is {outcome.status}: {outcome.reason}"
            return VerificationError(f"--verify model needs both checks to pass, and {cause}")
    for site, outcome in result.each.items():
        if outcome.status == SKIPPED and result.model.status != PASSED:
            return LnfuseError(
                f"site {site.location} cannot be verified: {outcome.reason}. Leave it with "
                "--exclude, or write it unchecked with --verify none"
            )
    return None
