"""Run a float16 model on the user's samples and on stress samples, and measure its errors.

The search for the nodes that must stay float32 and the verdict both go by these figures.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from functools import cached_property
from typing import Any, NamedTuple

import onnx

from ..base.dtypes import FLOAT16
from ..base.errors import CallbackError, LnfuseError
from ..base.globs import matches
from ..base.limits import EMULATION_PATIENCE, FLOAT16_DEVICE_PATIENCE
from ..base.protos import clone
from ..base.providers import PROVIDERS
from ..compare import tolerances
from ..compare.distance import has_finite, mismatch, numbers
from ..compare.float16 import finite_error, float16_error, overall_scale
from ..execute.context import Context
from ..execute.emulate import ROUNDED, ROUNDED_SUMS
from ..execute.placement import off_device
from ..execute.protocol import Feeds, Unrunnable
from ..execute.runner import Result, Runner
from ..graph.model import Model
from ..infer.inference import infer
from ..inputs.kinds import Kind
from ..inputs.stress import stress_samples
from .decisions import RANKINGS, Decision, recording, replaying
from .samples import Reference, described


class Mode(NamedTuple):
    """One way to run a float16 model."""

    provider: str = "cpu"
    is_emulated: bool = False
    is_replayed: bool = True
    """If not, a model that makes decisions is only required to stay finite."""
    rounds_sums: bool = False
    """Whether an emulation adds the estimated error of a device that sums in float16.
    Such an estimate takes no stress samples."""


EMULATED = Mode(is_emulated=True)
SUMMING = EMULATED._replace(rounds_sums=True)


class Sample(NamedTuple):
    inputs: Feeds
    expected: list[Any]
    recorded: list[Any]
    """The result and the operand of each decision."""
    stress: str = ""
    """The name of a stress sample."""
    floors: Sequence[float] = ()
    """For a stress sample, the scale of each output on the sample that it was made from."""


class Error(NamedTuple):
    name: str
    """That of an output, or of a node that decides."""
    error: float
    limit: float
    kind: str = "output"
    mismatch: str | None = None

    @property
    def score(self) -> float:
        """The error in limits."""
        return self.error and (self.error / self.limit if self.limit else math.inf)


class Errors(NamedTuple):
    """How a model did on one sample."""

    place: str
    stress: str
    each: list[Error]
    refusal: Unrunnable | None = None
    guide: float = 0
    """The worst score by lnfuse's own measure, even where `compare` judges."""
    changed: int = 0
    """How many decisions would have come out otherwise."""

    @property
    def worst(self) -> Error:
        return max(self.each, key=lambda error: error.score)


class Run(NamedTuple):
    samples: list[Errors]
    on_cpu: set[str]
    """The operators that a device left to the CPU."""


class Float16Reference:
    """`probabilities` names the outputs that are such, and `kinds` the inputs that are stressed."""

    def __init__(
        self,
        original: Model,
        context: Context,
        decisions: Sequence[Decision],
        kinds: Mapping[str, Kind],
        probabilities: Collection[str],
    ) -> None:
        self.context, self.options = context, context.options
        self.decisions, self._kinds, self._probabilities = decisions, kinds, probabilities
        self._names = original.main.outputs
        self.plain = Reference(original, context, needs_all=True)
        """The original with no records. Nothing is run through it if there are decisions."""
        self._recording = self.plain
        if decisions:
            copy = original.reindexed(recording(original, decisions))
            self._recording = Reference(copy, context, needs_all=True)
        tolerance = self.options.float16_tolerance.get("", self.options.tolerance)
        self.limit = tolerances.MODEL[FLOAT16] if tolerance is None else tolerance
        self._last: dict[Mode, tuple[onnx.ModelProto, Run]] = {}

    @property
    def modes(self) -> list[Mode]:
        """Every way in which a converted model is run."""
        modes = [EMULATED, Mode("cpu", is_replayed=False)]
        for name in (name for name in self.options.provider if name != "cpu"):
            modes += [Mode(name)] * bool(self.decisions) + [Mode(name, is_replayed=False)]
        return modes

    def real_samples(self, doing: str) -> Iterator[Sample]:
        """Give the user's samples, or else one that is made up."""
        outputs = len(self._names)
        for inputs, results, _ in self._recording.samples(doing):
            yield Sample(inputs, results[:outputs], results[outputs:])

    def samples(self, doing: str) -> Iterator[Sample]:
        return itertools.chain(self.real_samples(doing), self.stress_samples)

    @cached_property
    def stress_samples(self) -> list[Sample]:
        """Those on which the original stays finite. They are made from the largest sample."""
        real = self.real_samples("running it")
        usable = (each for each in real if has_finite(each.expected) or not numbers(each.expected))
        base = max(usable, key=_elements, default=None)
        if base is None:
            raise LnfuseError(
                "--float16 has nothing to compare: in float32, these inputs give no finite number. "
                "Give it other --inputs"
            )
        floors, outputs = list(map(overall_scale, base.expected)), len(self._names)
        runner = self._recording.runner(self._recording.original.proto)
        stressed = stress_samples(base.inputs, self._kinds)
        made = (Sample(inputs, [], [], stress, floors) for stress, inputs in stressed)
        found = []
        for sample, result in runner.run_each(made):
            if not isinstance(result, Unrunnable):
                expected, recorded = result[:outputs], result[outputs:]
                if not any(map(finite_error, expected, base.expected)):
                    found.append(sample._replace(expected=expected, recorded=recorded))
        return found

    def run_all(self, model: onnx.ModelProto, mode: Mode) -> Run:
        """Run a model on every sample that a mode takes, unless it has just been run so."""
        if mode not in self._last or self._last[mode][0] is not model:
            doing = "emulating float16" if mode.is_emulated else f"running it on {mode.provider}"
            samples = self.real_samples(doing) if mode.rounds_sums else self.samples(doing)
            self._last[mode] = model, self.run(model, mode, samples)
        return self._last[mode][1]

    def run(self, model: onnx.ModelProto, mode: Mode, samples: Iterable[Sample]) -> Run:
        """Run a model up to its first refusal. A device has the optimiser on, as in use."""
        if mode.is_replayed and self.decisions:
            infer(copy := Model(clone(model), self.context.weights))
            model = replaying(copy, self.decisions)
            samples = map(self._with_recorded_inputs, samples)
        runner = Runner(
            model,
            self.context,
            mode.provider,
            precision={EMULATED: ROUNDED, SUMMING: ROUNDED_SUMS}.get(mode),
            optimise=mode.provider != "cpu",
            traced=PROVIDERS[mode.provider].shows_placement,
            in_order=mode == Mode("cpu", is_replayed=False),
            slack=EMULATION_PATIENCE if mode.is_emulated else FLOAT16_DEVICE_PATIENCE,
        )
        found = []
        for sample, result in runner.run_each(samples):
            found.append(self.errors(sample, result, mode))
            if found[-1].refusal and not sample.stress:
                break
        return Run(found, off_device(runner.profile()))

    def errors(self, sample: Sample, result: Result, mode: Mode) -> Errors:
        """Measure each output, and each decision that was replayed."""
        allowance = 1 if mode == EMULATED else tolerances.DEVICE_ALLOWANCE
        fed = {decision.fed for decision in self.decisions}
        place = described({n: value for n, value in sample.inputs.items() if n not in fed})
        if sample.stress:
            allowance, place = allowance * tolerances.STRESS_ALLOWANCE, f"stress ({sample.stress})"
        limit = allowance * self.limit
        if isinstance(result, Unrunnable):
            return Errors(place, sample.stress, [Error("", math.inf, limit)], result, math.inf)
        outputs, recorded = result[: len(self._names)], result[len(self._names) :]
        is_comparable = mode.is_replayed or not self.decisions
        each = list(self._of_outputs(sample, outputs, allowance, is_comparable))
        changed = 0
        if recorded and not sample.stress:  # on silence, every decision is a tie
            for count, error in self._of_decisions(recorded, sample.recorded, allowance):
                changed += count
                each.append(error)
        guide = max(error.score for error in each)
        if self.options.compare and is_comparable:
            each = list(self._of_outputs(sample, outputs, allowance, is_comparable=False))
            if not sample.stress and not any(error.error for error in each):
                each = [Error("compare", self._compared(sample.expected, outputs), limit, "metric")]
        return Errors(place, sample.stress, each, None, guide, changed)

    def _of_outputs(
        self, sample: Sample, outputs: list[Any], allowance: float, is_comparable: bool
    ) -> Iterator[Error]:
        for index, (name, got) in enumerate(zip(self._names, outputs, strict=True)):
            wanted, limit = sample.expected[index], allowance * self._limit_of(name)
            floor = sample.floors[index] if sample.stress else 0
            if error := finite_error(got, wanted):
                yield Error(name, error, limit, mismatch="it has NaN or infinity")
            elif is_comparable and (floor or not sample.stress):
                error = float16_error(got, wanted, name in self._probabilities, floor)
                yield Error(name, error, limit, mismatch=mismatch(got, wanted))
            else:
                yield Error(name, 0, limit)

    def _of_decisions(
        self, got: list[Any], wanted: list[Any], allowance: float
    ) -> Iterator[tuple[int, Error]]:
        """Give the changes and the error of each decision.

        The error is the share that changes. A few changes are ties only if the operand is right.
        """
        for index, decision in enumerate(self.decisions):
            own, operand = 2 * index, 2 * index + 1
            changed, total = decision.changes(got[own], wanted[own])
            error = changed / total if changed > 1 else 0
            if changed or decision.node.op in RANKINGS:
                error = max(error, float16_error(got[operand], wanted[operand], True))
            limit = allowance * min(map(self._limit_of, decision.outputs))
            yield changed, Error(decision.node.label, error, limit, "decision")

    def _compared(self, expected: list[Any], outputs: list[Any]) -> float:
        """Give the user's own measure. NaN counts as infinite."""
        assert self.options.compare
        wanted, got = (dict(zip(self._names, each, strict=True)) for each in (expected, outputs))
        try:
            error = self.options.compare(deepcopy(wanted), got)
        except Exception as cause:
            raise CallbackError(cause) from None
        try:
            return math.inf if math.isnan(error) else abs(float(error))
        except TypeError:
            kind = type(error).__name__
            raise LnfuseError(f"compare: it gave a {kind}. Have it give the error") from None

    def _limit_of(self, name: str) -> float:
        """Give an output's limit. Of the globs that match it, the last one counts."""
        given = self.options.float16_tolerance.items()
        return [self.limit, *(limit for glob, limit in given if glob and matches(name, glob))][-1]

    def _with_recorded_inputs(self, sample: Sample) -> Sample:
        fed = zip((each.fed for each in self.decisions), sample.recorded[::2], strict=True)
        return sample._replace(inputs=sample.inputs | dict(fed))


def _elements(sample: Sample) -> int:
    return sum(array.size for array in numbers(list(sample.inputs.values())))
