"""One model, from the loaded graph to the verdict: recognise, emit, change the opset, verify."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import onnx

from .base.errors import LnfuseError, StrictError
from .base.globs import matches
from .base.protos import clone, functions_of
from .base.words import counted, first_of
from .execute import support
from .execute.session import version
from .files.load import Source
from .graph.model import Model, count_nodes
from .graph.site import Site
from .infer.inference import infer
from .inputs.files import missing_paths
from .options import Options
from .passes.float16.job import Job
from .passes.fuse.rules.driver import Driver
from .passes.opset.change import change_opset
from .passes.opset.lowering import LOWEST
from .report.findings import findings
from .report.record import Report
from .targets.uses import use_of
from .verify.verifier import Verification, verify

Progress = Callable[[str], None]
Glob = tuple[str, str]
"""A flag, and a glob that was given to it."""


_MOST_NAMED = 5


class Processed(NamedTuple):
    model: onnx.ModelProto
    """The source's own model where nothing changed, and otherwise an edited copy."""
    report: Report
    objection: LnfuseError | None
    """Why it must not be written."""
    globs: dict[Glob, bool]
    """Whether each glob of the options has matched anything in this model."""


def process(
    source: Source, options: Options, progress: Progress, one_of_many: bool = False
) -> Processed:
    progress("looking for norms")
    model = Model(clone(source.model), source.weights)
    _check_opset(model.opset, options.opset)
    infer(model)
    driver = Driver(model, options)
    sites = driver.run()
    _mark_accepted(sites, options.accept)

    changed = driver.opset != model.opset or any(site.boundary for site in sites)
    plugins = driver.target.plugins
    adapted = change_opset(model, driver.opset, support.loads, plugins) if changed else []
    model.commit()

    verification = Verification.skipped(
        "nothing was fused" if options.float16 else "nothing changed"
    )
    left = [site for site in sites if site.objectionable and not site.accepted]
    if options.strict and left:
        verification = Verification.skipped("--strict objects")
        verification.objection = _strict_objection(left)
    elif changed or options.bench:
        verification = verify(
            source, model, sites, adapted, options, progress, one_of_many=one_of_many
        )

    result = model.proto if changed else source.model
    half = None
    if options.float16 and not verification.objection:
        half = Job(source, sites, options, progress, one_of_many).run(
            result, lambda node: driver.target.takes_float16(use_of(node))
        )
        result, verification.objection = half.model, half.objection

    report = {
        "target": options.target,
        "opset": {"before": model.opset, "after": driver.opset},
        "nodes": {"before": model.size, "after": count_nodes(result.graph, functions_of(result))},
        **findings(sites, verification, half),
    }
    report["warnings"][:0] = [*driver.warnings(), *_unread_inputs(options)]
    report["notes"] = list(driver.notes())
    locations = driver.excluded | {site.location for site in sites}
    return Processed(result, report, verification.objection, _tried_globs(options, locations))


def _mark_accepted(sites: Sequence[Site], globs: Sequence[str]) -> None:
    for site in sites:
        if site.objectionable:
            site.accepted = any(matches(site.location, glob) for glob in globs)


def _strict_objection(left: Sequence[Site]) -> StrictError:
    """It names the sites, as --quiet prints nothing else."""
    named = [
        f"{site.location} ({site.refusal.code})" for site in left[:_MOST_NAMED] if site.refusal
    ]
    where = first_of(", ".join(named), 1 + len(left) - len(named))
    return StrictError(
        f"--strict: {counted(len(left), 'norm')} left decomposed, at {where}. "
        "--accept lets a location pass"
    )


def _unread_inputs(options: Options) -> Iterator[str]:
    """A run that needs its samples has stopped by now if one is missing."""
    for path in missing_paths(options.inputs):
        yield f"--inputs {path} does not exist, though this run did not need it"


def _tried_globs(options: Options, locations: set[str]) -> dict[Glob, bool]:
    tried = {}
    for flag, globs in (("--exclude", options.exclude), ("--accept", options.accept)):
        for glob in globs:
            tried[flag, glob] = any(matches(location, glob) for location in locations)
    return tried


def idle_globs(models: Sequence[dict[Glob, bool]]) -> Iterator[str]:
    """A warning for each glob that has matched nothing in any of the models."""
    for flag, glob in dict.fromkeys(key for tried in models for key in tried):
        if not any(tried.get((flag, glob)) for tried in models):
            yield (
                f"{flag} '{glob}' matches no site where it applies. "
                "Compare it with the locations in a report"
            )


def _check_opset(own: int, asked: int | None) -> None:
    if asked is not None and asked < min(own, LOWEST):
        raise LnfuseError(
            f"its opset is {own}, and lnfuse lowers none below {LOWEST}. "
            f"Give --opset {min(own, LOWEST)} or more"
        )
    if (opset := asked or own) > (newest := support.newest_opset()):
        raise LnfuseError(
            f"opset {opset} is newer than the installed onnxruntime {version()} runs "
            f"({newest}). Run `pip install --upgrade onnx onnxruntime`"
            + (", or give a lower --opset" if asked else "")
        )
