"""One model, from the loaded graph to the record: the passes, and then the verifier."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import onnx

from .base.errors import LnfuseError, StrictError
from .base.globs import matches
from .base.protos import clone
from .base.words import counted, first_of
from .execute.context import Context
from .execute.context import Progress as Progress
from .files.load import Source
from .graph.model import Model
from .graph.site import Site
from .infer.inference import infer
from .inputs.files import missing_paths
from .options import Options
from .passes.float16 import apply as float16
from .passes.fuse import apply as fuse
from .passes.opset import apply as opset
from .passes.rewrite import Rewrite
from .report.findings import findings
from .report.record import Report
from .targets.catalogue import TARGETS
from .verify.verifier import Verification, verify

PASSES = (fuse.apply, opset.apply, float16.apply)

Glob = tuple[str, str]
"""A flag, and a glob that was given to it."""


_MOST_NAMED = 5
_SITES = "site where it applies. Compare it with the locations in a report"
_MATCHED_BY = {
    "--keep-float32": "node's name or operator under --float16. Compare it with a report's peaks",
    "--float16-tolerance": "output under --float16. Compare it with the names in a report",
}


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
    """Rewrite a model and verify the result. Nothing is written."""
    progress("looking for norms")
    context = Context(source.weights, options, progress, one_of_many)
    model = Model(clone(source.model), source.weights)
    opset.check_opset(model.opset, options.opset)
    infer(model)
    rewrite = Rewrite(source.model, model, TARGETS[options.target], model.opset)
    for apply in PASSES:
        apply(rewrite, context)

    if options.strict and (left := rewrite.unaccepted):
        verification = Verification.skipped("--strict objects")
        verification.objection = _strict_objection(left)
    else:
        verification = verify(rewrite, context)

    report = {"target": options.target, **findings(rewrite, verification)}
    report["warnings"][:0] = [*rewrite.warnings(), *_unread_inputs(options)]
    return Processed(
        rewrite.written, report, verification.objection, _tried_globs(options, rewrite)
    )


def _strict_objection(left: Sequence[Site]) -> StrictError:
    """Give the error for --strict. It names the sites, because --quiet prints nothing else."""
    named = [
        f"{site.location} ({site.refusal.code})" for site in left[:_MOST_NAMED] if site.refusal
    ]
    where = first_of(", ".join(named), 1 + len(left) - len(named))
    return StrictError(
        f"--strict: {counted(len(left), 'norm')} left decomposed, at {where}. "
        "--accept lets a location pass"
    )


def _unread_inputs(options: Options) -> Iterator[str]:
    """Warn of samples that do not exist. A run that needs them has stopped by now."""
    for path in missing_paths(options.inputs):
        yield f"--inputs {path} does not exist, though this run did not need it"


def _tried_globs(options: Options, rewrite: Rewrite) -> dict[Glob, bool]:
    locations = rewrite.excluded | {site.location for site in rewrite.sites}
    outputs = rewrite.model.main.outputs if options.float16 else []
    tried = {}
    for flag, globs, names in (
        ("--exclude", options.exclude, locations),
        ("--accept", options.accept, locations),
        ("--keep-float32", options.keep_float32, rewrite.node_names),
        ("--float16-tolerance", list(filter(None, options.float16_tolerance)), outputs),
    ):
        for glob in globs:
            tried[flag, glob] = any(matches(name, glob) for name in names)
    return tried


def idle_globs(models: Sequence[dict[Glob, bool]]) -> Iterator[str]:
    """Warn of each glob that has matched nothing in any of the models."""
    for flag, glob in dict.fromkeys(key for tried in models for key in tried):
        if not any(tried.get((flag, glob)) for tried in models):
            yield f"{flag} '{glob}' matches no {_MATCHED_BY.get(flag, _SITES)}"
