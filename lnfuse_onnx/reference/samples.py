"""Find inputs that the original runs on, and that take it through every site."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import onnx

from ..base import address_space
from ..base.dtypes import FLOAT16
from ..base.limits import MAX_VARIED_RUNS, TRACING_PATIENCE, VARYING_SECONDS
from ..compare.distance import is_finite, numbers
from ..execute.context import Context
from ..execute.emulate import WIDENED, has_type
from ..execute.memory import refuse_huge_tensors
from ..execute.protocol import Feeds, TooSlow, Unrunnable, WorkerEnded
from ..execute.runner import Runner
from ..graph.model import Model
from ..graph.site import Site
from ..inputs.branches import BranchSearch
from ..inputs.loader import DataLoader
from ..inputs.made_up import InputMaker
from .probes import Observation, ShapeProbes

_WELL_CONDITIONED = 4
"""Fewer random elements are often nearly equal, and a one-pass kernel then loses its precision."""
_MOST_KEPT_BYTES = 1 << 28
"""Samples that are larger together are not kept, and the original runs again for each check."""


class Sample(NamedTuple):
    inputs: Feeds
    expected: list[Any]
    """The original's outputs, in onnxruntime's CPU provider."""
    seen: Observation

    @property
    def is_good(self) -> bool:
        return is_finite(self.expected) and self.seen.fewest >= _WELL_CONDITIONED

    @property
    def place(self) -> str:
        """The inputs, as messages call them."""
        return described(self.inputs)


class Contradicted(Exception):
    """A real shape is not what a fusion took it to be."""

    def __init__(self, reason: str, inputs: Feeds) -> None:
        super().__init__(reason)
        self.inputs = inputs


class SlowToLoad(Unrunnable):
    """The original was stopped as it loaded, so no other check need wait for that."""


class Reference:
    """The samples of one model, each with the original's outputs.

    The shapes at the `sites` are watched. With `needs_all`, a sample that does not run is an error.
    """

    def __init__(
        self, original: Model, context: Context, sites: Sequence[Site] = (), needs_all: bool = False
    ) -> None:
        self.original, self.context, self.sites = original, context, sites
        self._needs_all = needs_all
        self.loader = DataLoader(original, sites, context)
        narrow = WIDENED.widened if context.options.float16 else [FLOAT16]
        self.is_widened = has_type(original, *narrow)
        """Whether the original is run in float32, as its own float16 may overflow."""
        self.reached: set[Site] = set()
        """The sites that have run."""
        self.warning: str | None = None
        self._probes = ShapeProbes(original, sites)

    def runner(self, model: onnx.ModelProto, slack: float = 1, traced: bool = False) -> Runner:
        """Give a runner for a variant of the original, in the precision of the reference."""
        precision = WIDENED if self.is_widened else None
        return Runner(model, self.context, precision=precision, traced=traced, slack=slack)

    def samples(self, doing: str) -> Iterator[Sample]:
        """Give every sample, and show the progress. Raises Unrunnable and Contradicted."""
        return self.loader.with_progress(doing, self._kept or self._found())

    def load_during(self, work: Callable[[], object]) -> bool:
        """Load the original while `work` runs other models, and say whether `work` counts.

        If not, it must be done again: it has not run, or it may have met the original's crash.
        """
        if address_space.limit() < math.inf:  # the load could take the memory that `work` needs
            return False
        done: list[object] = []
        try:
            self._runner.load(meanwhile=lambda: done.append(work()))
        except WorkerEnded:
            return False
        except Unrunnable:
            pass  # the model check meets it again, and reports it
        return bool(done)

    @cached_property
    def _kept(self) -> list[Sample]:
        """All the samples, or none if they take too much memory."""
        kept, size = [], 0
        for sample in self.loader.with_progress("running the original", self._found()):
            kept.append(sample)
            size += sum(a.nbytes for a in numbers([*sample.inputs.values(), *sample.expected]))
            if size > _MOST_KEPT_BYTES and len(kept) > 1:
                return []
        return kept

    def _found(self) -> Iterator[Sample]:
        """Give one sample for each of the user's, then one for each branch that those miss."""
        missed, usable = set(self.sites), None
        rejections = []
        for maker in self.loader.makers():
            self._load()
            try:
                sample = self._first_good(maker)
            except TooSlow:
                raise
            except Unrunnable as cause:
                rejections.append(f"{maker.origin}: {cause}" if maker.origin else str(cause))
                if self._needs_all and not self.loader.is_borrowed:
                    raise Unrunnable(rejections[0]) from None
                continue
            missed, usable = missed - sample.seen.reached, maker
            yield sample
        if usable is None:
            raise Unrunnable(rejections[0])
        if rejections:
            self.warning = (
                f"the model check left out {len(rejections)} of the samples: {rejections[0]}"
            )
        if missed:
            yield from self._varied(usable, missed)
        self.reached = set(self.sites) - missed
        self._runner.unload()

    def _first_good(self, maker: InputMaker) -> Sample:
        """Give the first inputs on which the original runs, if possible with finite outputs."""
        fallback: Sample | None = None
        first_cause = None
        try:
            for inputs in maker.attempts(self.context.options.seed):
                sample = self._attempt(maker, inputs)
                if isinstance(sample, Unrunnable):
                    first_cause = first_cause or sample
                elif sample.is_good:
                    return sample
                else:
                    fallback = fallback or sample
        except TooSlow as cause:
            raise TooSlow(f"the original is slow: {cause}; --verify model waits longer") from None
        except Unrunnable as cause:
            first_cause = cause
        if fallback is None:
            raise Unrunnable(
                f"the original does not run ({first_cause}); give it --inputs or --shape"
            )
        return fallback

    def _varied(self, maker: InputMaker, missed: set[Site]) -> Iterator[Sample]:
        """Change what the conditions depend on, until those sites have run or the budget ends.

        Each site that runs is taken out of `missed`.
        """
        search = BranchSearch(self.original, maker)
        deadline, runs = time.monotonic() + VARYING_SECONDS, 0
        for attempts in search.variations(self.context.options.seed):
            for inputs in attempts:
                runs += 1
                if not missed or runs > MAX_VARIED_RUNS or time.monotonic() > deadline:
                    return
                try:
                    sample = self._attempt(maker, inputs)
                except TooSlow:
                    break
                if isinstance(sample, Unrunnable) or not sample.is_good:
                    continue
                if missed & sample.seen.reached:
                    missed -= sample.seen.reached
                    yield sample
                elif not search.by_shape:
                    break  # other sizes would take the same branches

    def _attempt(self, maker: InputMaker, inputs: Feeds) -> Sample | Unrunnable:
        """Give a sample, or why these inputs give none. Raises TooSlow and Contradicted."""
        self._load()
        try:
            outputs = self._run(inputs)
        except TooSlow:
            raise
        except Unrunnable as cause:
            return cause
        finally:
            profile = self._runner.profile() if self._probes.needs_profile else []
        expected, seen = self._probes.read(outputs, profile)
        if seen.false_fact:
            raise Contradicted(seen.false_fact, inputs)
        if seen.false_assumption and not maker.guesses_lengths:
            raise Contradicted(seen.false_assumption, inputs)
        # Over one element a norm is all rounding, and over none onnxruntime may crash.
        if seen.fewest < 2 or seen.false_assumption:
            return Unrunnable("a normalised axis is empty or has one element")
        return Sample(inputs, expected, seen)

    def _run(self, inputs: Feeds) -> list[Any]:
        """Run the original. A loop that is slow only when it is traced gets more time."""
        try:
            return self._runner.run(inputs)
        except TooSlow:
            nodes = (node for graph in self.original.graphs for node in graph.nodes)
            has_loop = any(node.op in ("Loop", "Scan") for node in nodes)
            if not (has_loop and self._probes.needs_profile):
                raise
        self.runner(self.original.proto).run(inputs)
        return self._runner.run(inputs, TRACING_PATIENCE)

    @cached_property
    def _runner(self) -> Runner:
        refuse_huge_tensors(self.original)
        return self.runner(self._probes.probed(), traced=self._probes.needs_profile)

    def _load(self) -> None:
        try:
            self._runner.load()
        except Unrunnable as cause:
            kind = SlowToLoad if isinstance(cause, TooSlow) else Unrunnable
            helps = "; --verify sites leaves this check out" * (not self._needs_all)
            raise kind(f"the original cannot be loaded ({cause}){helps}") from None


def shapes_of(inputs: Feeds) -> dict[str, list[int] | None]:
    return {name: list(v.shape) if hasattr(v, "shape") else None for name, v in inputs.items()}


def described(inputs: Feeds) -> str:
    names = [f"{name}{shape or ''}" for name, shape in shapes_of(inputs).items()]
    return "inputs " + ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
