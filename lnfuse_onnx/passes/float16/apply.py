"""The float16 pass: calibrate the model, choose the nodes that stay float32, and convert it."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import onnx

from ...base.dtypes import FLOAT16
from ...base.errors import LnfuseError
from ...base.globs import matches
from ...base.protos import clone, function_key
from ...execute.context import Context
from ...execute.protocol import Unrunnable
from ...graph.graph import Node, Tensor
from ...graph.model import Model
from ...graph.site import Site
from ...infer.inference import infer
from ...inputs.kinds import input_kinds
from ...inputs.loader import DataLoader
from ...reference.samples import Reference
from ..rewrite import Float16Models, Rewrite
from . import device_sums, ends, summary
from .calibrate import Ranges, calibrate
from .convert import MARK, converted
from .flows import Flows
from .operands import own_type
from .plan import Plan, make_plan
from .reasons import Reason
from .reference import cache_inputs, reference_for
from .search import Search


def apply(rewrite: Rewrite, context: Context) -> None:
    if not context.options.float16 or (context.options.strict and rewrite.unaccepted):
        return
    try:
        loader = DataLoader(rewrite.original, (), context)
        if loader.is_borrowed and context.options.inputs and not _has_samples(rewrite, context):
            rewrite.lacks_samples = True
            names = rewrite.model.main.inputs + rewrite.model.main.outputs
            if not any(matches(name, glob) for glob in _io_globs(context) for name in names):
                return
            # Its ends must match those of its neighbours, so made-up inputs have to do for them.
            context = context._replace(options=copy.copy(context.options))
            context.options.inputs = ()
        rewrite.float16 = _float16_models(rewrite, context)
    except (Unrunnable, LnfuseError) as cause:
        rewrite.float16 = cause


def _has_samples(rewrite: Rewrite, context: Context) -> bool:
    """Whether one of the samples that hold a model's inputs runs on it."""
    reference = Reference(rewrite.original, context)
    try:
        return bool(reference.loader) and any(reference.samples("trying the samples"))
    except Unrunnable:
        return False


def _io_globs(context: Context) -> Sequence[str]:
    return context.options.float16_io if context.options.float16 == "convert" else ()


def _float16_models(rewrite: Rewrite, context: Context) -> Float16Models:
    options = context.options
    makers = DataLoader(rewrite.original, (), context).makers()
    kinds = input_kinds(next(maker.attempts(options.seed)) for maker in makers)
    original = fused = Flows(rewrite.original, kinds)
    if rewrite.is_changed:
        fused = Flows(_typed_copy(rewrite.fused, context), kinds)
    reference = reference_for(original.model, fused, kinds, context)
    before = ranges = calibrate(fused, reference.samples("measuring the ranges"), context)
    if rewrite.is_changed:
        before = calibrate(original, reference.real_samples("measuring the original"), context)

    is_float16 = _is_float16(original.model)
    plan = make_plan(fused, ranges, _demanded(fused.model, rewrite, context), is_float16)
    if rewrite.lacks_samples:
        plan = plan.keeping((node for node in plan.types if not is_float16), Reason.UNMEASURED)
    narrowed = ends.narrowed_ends(fused, _io_globs(context))
    ends.refuse_misfits(narrowed, ranges)
    # A cache is moved in float16 with or without --float16-io, so that both files compute alike.
    caches = cache_inputs(fused) if not any(options.float16_tolerance) else set()
    moved = [*narrowed, *(value for value in fused.fed if value.name in caches)]
    plan = replace(plan, pinned=ends.moving(fused, moved))
    boundary = ends.with_branch_outputs(narrowed)
    record: dict[str, Any] = {
        "overflows": summary.overflows(fused.model, ranges, is_float16),
        "overflows_before": summary.overflows(original.model, before, is_float16),
        "peaks": summary.peaks(fused.model, ranges),
    }

    def build(plan: Plan) -> onnx.ModelProto:
        if (new_types := plan.new_types) or boundary:
            return converted(fused.model, new_types, ranges, context.weights, boundary)
        return rewrite.fused

    if options.float16 == "convert":
        search = Search(plan, build, reference)
        is_at_risk = device_sums.is_at_risk(search.model, reference)
        search.run()
        warnings: list[str] = []
        if is_at_risk and search.is_within_limits():
            device_sums.search_on(search, reference)
            warnings += device_sums.warnings(search.model, reference)
        after, kept = search.model, summary.all_kept(search.plan)
        share = summary.share_in_float16(after)
        warnings += summary.search_warnings(search, plan, share)
        warnings += summary.default_warnings(fused.model)
        warnings += summary.branch_warnings(search.plan)
        record |= {
            "converted": len(search.plan.new_types),
            "bytes": {
                "before": summary.size(rewrite.source, context.weights),
                "after": summary.size(after, context.weights),
            },
            "weights_in_float16": round(share, 4),
            "casts": summary.casts(after) - summary.casts(rewrite.fused),
            "trials": search.trials,
        }
    else:
        named = {node for node, reason in plan.chosen.items() if reason is Reason.USER}
        after = rewrite.fused if is_float16 else _plainly_converted(fused.model, ranges, named)
        kept = summary.all_kept(plan)
        warnings = list(summary.check_warnings(kept))
    return Float16Models(
        before=rewrite.source if is_float16 else _plainly_converted(original.model, before),
        after=after,
        is_written=options.float16 == "convert" or is_float16,
        reference=reference,
        record=record | summary.of_kept(kept),
        site_peaks=_site_peaks(rewrite.sites, original.model, before),
        warnings=[*summary.untyped_warnings(kept), *warnings],
        advice=_advice(record),
    )


def _typed_copy(proto: onnx.ModelProto, context: Context) -> Model:
    model = Model(clone(proto), context.weights)
    infer(model)
    return model


def _is_float16(model: Model) -> bool:
    """Whether lnfuse has converted a model, or more than half of its weights are float16."""
    is_marked = any(entry.key == MARK for entry in model.proto.metadata_props)
    return is_marked or summary.share_in_float16(model.proto) > 0.5


def _demanded(model: Model, rewrite: Rewrite, context: Context) -> dict[Node, Reason]:
    """Give the nodes that stay float32 for the user, for the target, or as parts of a norm."""
    left = (s for s in rewrite.sites if s.refusal and s.refusal.code != "rule-not-matched")
    in_norms = [node for site in left for node in site.before]
    in_norms += [node for site in rewrite.sites if site.rule == "expand" for node in site.after]
    outputs = {Tensor(node.graph.key, node.outputs[0]) for node in in_norms}
    demanded: dict[Node, Reason] = {}
    for node in (node for graph in model.graphs for node in graph.nodes):
        names = (node.label, node.proto.op_type)
        rewrite.node_names.update(names)
        if any(matches(name, glob) for glob in context.options.keep_float32 for name in names):
            demanded |= dict.fromkeys(_with_inner_nodes(node, model), Reason.USER)
        elif Tensor(node.graph.key, node.outputs[0]) in outputs:
            demanded.setdefault(node, Reason.DECOMPOSED_NORM)
        elif not rewrite.target.takes_float16(node) and own_type(node):
            demanded.setdefault(node, Reason.TARGET)
    return demanded


def _with_inner_nodes(node: Node, model: Model) -> Iterator[Node]:
    """Give a node, and all those of its subgraphs or of the function that it calls."""
    yield node
    bodies = [model.bodies[function_key(node.function)]] if node.function else node.bodies.values()
    for inner in (inner for body in bodies for inner in body.nodes):
        yield from _with_inner_nodes(inner, model)


def _plainly_converted(
    model: Model, ranges: Ranges, kept: Collection[Node] = ()
) -> onnx.ModelProto:
    """Convert every node that has a float16 form, as a converter that knows no ranges would."""
    graphs = (graph for graph in model.graphs if graph.is_editable)
    nodes = (node for graph in graphs for node in graph.nodes if node not in kept)
    new_types = {node: FLOAT16 for node in nodes if own_type(node) not in (None, FLOAT16)}
    return converted(model, new_types, ranges, weights=None)


def _site_peaks(sites: Sequence[Site], original: Model, ranges: Ranges) -> dict[Site, float]:
    """Give the largest value that goes into each site."""
    scopes, peaks = original.scopes, {}
    for site in sites:
        if site.before:
            graph, names = scopes[site.before[0].graph.key], site.before[0].inputs
            peaks[site] = max((ranges.peak(Tensor.seen_from(graph, n)) for n in names), default=0)
    return peaks


def _advice(record: dict[str, Any]) -> str:
    """Give what a message adds if the model is broken in float16."""
    if "converted" in record:
        return (
            ". The search found no part that can be float16 within the limit. Give a wider "
            "--float16-tolerance, or ship it in float32"
        )
    cause = ""
    if record["overflows"]:
        first = record["overflows"][0]
        cause = f"; '{first['node']}' overflows first, at {first['peak']:,.0f}"
    return f"{cause}. --float16 convert keeps the nodes at risk in float32"
