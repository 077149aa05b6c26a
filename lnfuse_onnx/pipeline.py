"""One model, from the loaded graph to the record: the passes, and then the verifier."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import onnx

from .base.dtypes import FLOATS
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
from .inputs.loader import DataLoader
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
    "--inputs": "model's inputs. Check its names, types and shapes",
    "--float16-io": "float input or output under --float16 convert. Check the model's names",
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
    warnings = [*rewrite.warnings(), *rewrite.opset_warnings, *_sample_warnings(options, rewrite)]
    report["warnings"][:0] = warnings
    return Processed(
        rewrite.written, report, verification.objection, _tried_globs(context, rewrite)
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


def _sample_warnings(options: Options, rewrite: Rewrite) -> Iterator[str]:
    """Warn of a model with no samples, and of samples that do not exist and were not needed."""
    if rewrite.lacks_samples:
        yield (
            "no sample holds this model's inputs and runs on it, so it is only fused, and stays "
            "float32. Run it inside lnfuse_onnx.record to get some"
        )
    for path in missing_paths(options.inputs):
        yield f"--inputs {path} does not exist, though this run did not need it"


def _tried_globs(context: Context, rewrite: Rewrite) -> dict[Glob, bool]:
    options, main = context.options, rewrite.model.main
    locations = rewrite.excluded | {site.location for site in rewrite.sites}
    outputs = main.outputs if options.float16 else []
    ends = main.inputs + main.outputs if options.float16 == "convert" else []
    tried = {}
    if context.one_of_many and options.inputs:
        is_read = options.float16 or (rewrite.is_changed and options.verify != "none")
        with contextlib.suppress(LnfuseError):  # a bad sample is an error where it is needed
            usage = DataLoader(rewrite.original, (), context).usage() if is_read else {}
            tried = {("--inputs", name): is_used for name, is_used in usage.items()}
    for flag, globs, names in (
        ("--exclude", options.exclude, locations),
        ("--accept", options.accept, locations),
        ("--keep-float32", options.keep_float32, rewrite.node_names),
        ("--float16-tolerance", list(filter(None, options.float16_tolerance)), outputs),
        ("--float16-io", options.float16_io, [n for n in ends if main.fact(n).dtype in FLOATS]),
    ):
        for glob in globs:
            tried[flag, glob] = any(matches(name, glob) for name in names)
    return tried


def idle_globs(models: Sequence[dict[Glob, bool]]) -> Iterator[str]:
    """Warn of each glob that has matched nothing in any of the models."""
    for flag, glob in dict.fromkeys(key for tried in models for key in tried):
        if not any(tried.get((flag, glob)) for tried in models):
            yield f"{flag} '{glob}' matches no {_MATCHED_BY.get(flag, _SITES)}"
