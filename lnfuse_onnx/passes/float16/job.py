"""`--float16 check` and `--float16 convert`, for one model that has been fused."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx

from ...base.errors import LnfuseError, VerificationError
from ...base.protos import clone
from ...execute.protocol import Feeds, Unrunnable
from ...execute.runner import Runnable
from ...files.load import Source
from ...graph.graph import Tensor
from ...graph.model import Model
from ...graph.node import Node
from ...graph.site import Site
from ...infer.inference import infer
from ...inputs.loader import DataLoader, Progress
from ...options import Options
from ...reference.samples import Sampler
from ...verify.load_check import check_loading
from ...verify.outcome import FAILED
from ...verify.pair import Pair
from . import calibrate, choice, summary, verdict
from .calibrate import Ranges
from .convert import convert
from .verdict import BROKEN, CURED, SAFE, Contender

_DEVICE_SLACK = 20
"""A software driver is far slower than the CPU provider."""


@dataclass
class Judgement:
    model: onnx.ModelProto
    """The fused model that was given, or its converted copy."""
    record: dict[str, Any]
    """The report's `float16`."""
    site_peaks: dict[Site, float]
    warnings: list[str] = field(default_factory=list)
    objection: LnfuseError | None = None


class Job:
    def __init__(
        self,
        source: Source,
        sites: Sequence[Site],
        options: Options,
        progress: Progress,
        one_of_many: bool,
    ) -> None:
        self.weights, self.sites, self.options = source.weights, sites, options
        self._unchanged = source.model
        self.original = self._indexed(source.model)
        self._loader = DataLoader(self.original, sites, options, progress, one_of_many)
        self._made_up: Feeds | None = None

    def run(self, fused: onnx.ModelProto, target_takes: Callable[[Node], bool]) -> Judgement:
        """`target_takes` says whether the target can have a node in float16."""
        try:
            return self._run(fused, target_takes)
        except Unrunnable as cause:
            raise LnfuseError(
                f"--float16 must run the model in onnxruntime, and cannot: {cause}. Check "
                "--inputs, or leave --float16 out"
            ) from None

    def _run(self, fused: onnx.ModelProto, target_takes: Callable[[Node], bool]) -> Judgement:
        before = after = self._measured(self.original, "measuring the original")
        model = self._indexed(fused)
        if fused is not self._unchanged:
            after = self._measured(model, "measuring the fused model")
        in_left_norms = self._in_left_norms()
        kept = choice.at_risk(model, after, in_left_norms)
        record = summary.of_ranges(model, after, kept)
        record["overflows_before"] = summary.overflows(self.original, before)
        result = Judgement(fused, record, self._site_peaks(before), summary.untyped_warnings(model))

        if self.options.float16 == "convert":
            new_types = choice.new_types(
                model, after, in_left_norms | _refused(model, target_takes)
            )
            record["converted"] = len(new_types)
            convert(model, new_types, after, self.weights)
            result.model = in_float16 = model.proto if new_types else fused
        else:
            result.warnings += summary.unnamed_warnings(kept)
            in_float16 = self._all_float16(model, after)
        # A conversion edits the model that it is given, so it gets a copy of the original.
        original_in_float16 = self._all_float16(self._indexed(self._unchanged), before)
        self._judge(result, in_float16, original_in_float16)
        if not self._loader:
            result.warnings.append(
                "the float16 verdict rests on made-up inputs, which prove little: real ones reach "
                "far higher peaks. Give --inputs"
            )
        return result

    def _judge(self, result: Judgement, after: onnx.ModelProto, before: onnx.ModelProto) -> None:
        contenders = {"before": self._emulated(before), "after": self._emulated(after)}
        devices = [name for name in self.options.provider if name != "cpu"]
        for name in devices:
            runnable = Runnable(after, self.weights, self.options, _DEVICE_SLACK)
            contenders[name] = Contender(runnable, name, optimise=True)
        reference = Runnable(self.original.proto, self.weights, self.options, float16="widened")
        found, refusals = verdict.errors(reference, contenders, self._samples("running in float16"))
        for name in ("before", "after"):
            if name in refusals and refusals[name].for_memory:
                raise refusals[name]
        limit = verdict.LIMIT if self.options.tolerance is None else self.options.tolerance
        limits = {"after": limit} | dict.fromkeys(devices, verdict.DEVICE_ALLOWANCE * limit)
        failing = next((name for name in limits if found[name] > limits[name]), None)
        if_it_holds = SAFE if found["before"] <= limit else CURED
        result.record |= {
            "verdict": BROKEN if failing else if_it_holds,
            "error": {name: None if each == math.inf else each for name, each in found.items()},
            "limit": limit,
            "samples": len(self._loader),
        }
        if failing:
            how = str(refusals.get(failing) or _beyond(found[failing], limits[failing]))
            where = "" if failing == "after" else f" on {failing}"
            result.objection = self._objection(
                f"the model is broken in float16{where}: {how}", result
            )
        elif result.record.get("converted"):
            self._check_loading(result)

    def _objection(self, cause: str, result: Judgement) -> VerificationError:
        if self.options.float16 == "convert":
            return VerificationError(f"{cause}, though the measured ranges fit. Ship it in float32")
        if not result.record["keep_float32"]:
            return VerificationError(f"{cause}, and no peak explains it. Try --float16 convert")
        if result.record["overflows"]:
            first = result.record["overflows"][0]
            cause += f"; '{first['node']}' overflows first, at {first['peak']:,.0f}"
        return VerificationError(f"{cause}. --float16 convert keeps the nodes at risk in float32")

    def _check_loading(self, result: Judgement) -> None:
        pair = Pair(self.original, Model(result.model, self.weights), self.weights, self.options)
        outcome = check_loading(pair, "cpu", None, 0)
        if outcome.status == FAILED:
            result.objection = VerificationError(f"{outcome.reason}. Ship it in float32")

    def _indexed(self, proto: onnx.ModelProto) -> Model:
        model = Model(clone(proto), self.weights)
        infer(model)
        return model

    def _measured(self, model: Model, doing: str) -> Ranges:
        return calibrate.measure(model, self.weights, self._samples(doing), self.options)

    def _all_float16(self, model: Model, known: Ranges) -> onnx.ModelProto:
        """The model as it is if it is float16, and otherwise as a plain converter would make it."""
        if not choice.computes_in_float16(model):
            convert(model, choice.everything(model), known, weights=None)
        return model.proto

    def _emulated(self, proto: onnx.ModelProto) -> Contender:
        return Contender(Runnable(proto, self.weights, self.options, calibrate.SLACK, "rounded"))

    def _samples(self, doing: str) -> Iterator[Feeds]:
        for maker in self._loader.makers(doing):
            if self._loader:
                yield next(maker.attempts(self.options.seed))
                continue
            if self._made_up is None:
                pair = Pair(self.original, self.original, self.weights, self.options)
                self._made_up = Sampler(pair, []).first(maker).inputs
            yield self._made_up

    def _in_left_norms(self) -> set[Tensor]:
        left = (s for s in self.sites if s.refusal and s.refusal.code != "rule-not-matched")
        nodes = [node for site in left for node in site.before]
        nodes += [node for site in self.sites if site.rule == "expand" for node in site.after]
        return {Tensor(node.graph.key, node.outputs[0]) for node in nodes}

    def _site_peaks(self, original: Ranges) -> dict[Site, float]:
        """The largest value that goes into each site."""
        scopes, peaks = self.original.scopes, {}
        for site in self.sites:
            if site.before:
                node = site.before[0]
                found = (original.peak(scopes[node.graph.key], name) for name in node.inputs)
                peaks[site] = max(filter(math.isfinite, found), default=0.0)
        return peaks


def _refused(model: Model, target_takes: Callable[[Node], bool]) -> set[Tensor]:
    """The results of the nodes that must stay float32 for the target."""
    nodes = [node for node in choice.nodes_of(model) if not target_takes(node)]
    return {Tensor(node.graph.key, node.outputs[0]) for node in nodes}


def _beyond(found: float, limit: float) -> str:
    if found == math.inf:
        return "its outputs have NaN, infinity or another shape"
    return f"error {found:.1e}, limit {limit:.1e}"
