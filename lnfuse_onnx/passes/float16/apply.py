"""The float16 pass: calibrate the model, choose the nodes that stay float32, and convert it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import onnx

from ...base.errors import LnfuseError
from ...base.protos import clone
from ...execute.context import Context
from ...execute.protocol import Unrunnable
from ...graph.graph import Tensor
from ...graph.model import Model
from ...graph.site import Site
from ...infer.inference import infer
from ...reference.samples import Reference
from ...targets.uses import use_of
from ..rewrite import Float16Models, Rewrite
from . import choice, summary
from .calibrate import Ranges, calibrate
from .convert import convert


def apply(rewrite: Rewrite, context: Context) -> None:
    if not context.options.float16 or (context.options.strict and rewrite.unaccepted):
        return
    try:
        rewrite.float16 = _float16_models(rewrite, context)
    except (Unrunnable, LnfuseError) as cause:
        rewrite.float16 = cause


def _float16_models(rewrite: Rewrite, context: Context) -> Float16Models:
    reference = Reference(rewrite.original, context, needs_all=True)
    original, model = _typed_copy(rewrite.source, context), _typed_copy(rewrite.fused, context)
    before = after = calibrate(original, reference, "measuring the original")
    if rewrite.is_changed:
        after = calibrate(model, reference, "measuring the fused model")
    in_left_norms = _in_left_norms(rewrite.sites)
    kept = choice.at_risk(model, after, in_left_norms)
    record = summary.of_ranges(model, after, kept)
    record["overflows_before"] = summary.overflows(original, before)
    warnings = summary.untyped_warnings(model)
    site_peaks = _site_peaks(rewrite.sites, original, before)

    is_written = context.options.float16 == "convert" or choice.computes_in_float16(model)
    if context.options.float16 == "convert":
        refused = (n for n in choice.nodes_of(model) if not rewrite.target.takes_float16(use_of(n)))
        in_left_norms |= {Tensor(node.graph.key, node.outputs[0]) for node in refused}
        new_types = choice.new_types(model, after, in_left_norms)
        record["converted"] = len(new_types)
        convert(model, new_types, after, context.weights)
        result = model.proto if new_types else rewrite.fused
    else:
        warnings += summary.unnamed_warnings(kept)
        result = rewrite.fused if is_written else _plainly_converted(model, after)
    plain = _plainly_converted(original, before)
    return Float16Models(
        plain, result, is_written, reference, record, site_peaks, warnings, _advice(record)
    )


def _typed_copy(proto: onnx.ModelProto, context: Context) -> Model:
    model = Model(clone(proto), context.weights)
    infer(model)
    return model


def _plainly_converted(model: Model, ranges: Ranges) -> onnx.ModelProto:
    """Convert a model as a converter that knows no ranges would, unless it is float16."""
    if not choice.computes_in_float16(model):
        convert(model, choice.everything(model), ranges, weights=None)
    return model.proto


def _in_left_norms(sites: Sequence[Site]) -> set[Tensor]:
    left = (s for s in sites if s.refusal and s.refusal.code != "rule-not-matched")
    nodes = [node for site in left for node in site.before]
    nodes += [node for site in sites if site.rule == "expand" for node in site.after]
    return {Tensor(node.graph.key, node.outputs[0]) for node in nodes}


def _site_peaks(sites: Sequence[Site], original: Model, ranges: Ranges) -> dict[Site, float]:
    """Give the largest value that goes into each site."""
    scopes, peaks = original.scopes, {}
    for site in sites:
        if site.before:
            node = site.before[0]
            found = (ranges.peak(scopes[node.graph.key], name) for name in node.inputs)
            peaks[site] = max(filter(math.isfinite, found), default=0.0)
    return peaks


def _advice(record: dict[str, Any]) -> str:
    if "converted" in record:
        return ", though the measured ranges fit. Ship it in float32"
    if not record["keep_float32"]:
        return ", and no peak explains it. Try --float16 convert"
    cause = ""
    if record["overflows"]:
        first = record["overflows"][0]
        cause = f"; '{first['node']}' overflows first, at {first['peak']:,.0f}"
    return f"{cause}. --float16 convert keeps the nodes at risk in float32"
