"""Find inputs that the original runs on, and that take it through every site."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ..base.limits import MAX_VARIED_RUNS, TRACING_PATIENCE, VARYING_SECONDS
from ..compare.distance import is_finite
from ..execute.memory import refuse_huge_tensors
from ..execute.protocol import Feeds, TooSlow, Unrunnable
from ..execute.runner import Runnable
from ..execute.session import Session
from ..graph.site import Site
from ..inputs.branches import BranchSearch
from ..inputs.made_up import InputMaker
from ..verify.pair import Pair
from .probes import PROBE, Observation, ShapeProbes

_WELL_CONDITIONED = 4
"""Fewer random elements are often nearly equal, and a one-pass kernel then loses its precision."""


class Sample(NamedTuple):
    inputs: Feeds
    expected: list[Any]
    """The original's outputs, in onnxruntime's CPU provider."""
    seen: Observation

    @property
    def is_good(self) -> bool:
        return is_finite(self.expected) and self.seen.fewest >= _WELL_CONDITIONED


class Contradicted(Exception):
    """A real shape is not what a fusion took it to be."""

    def __init__(self, reason: str, inputs: Feeds) -> None:
        super().__init__(reason)
        self.inputs = inputs


class SlowToLoad(Unrunnable):
    """The original was stopped as it loaded, so no other check need wait for that."""


class Sampler:
    def __init__(self, pair: Pair, sites: Sequence[Site]) -> None:
        self.pair, self.sites = pair, sites
        self.original, self.options = pair.before, pair.options
        self._probes = ShapeProbes(self.original, sites)
        self._runnable: Runnable | None = None
        self._session: Session | None = None
        self.warnings: list[str] = []

    def samples(self, makers: Iterable[InputMaker]) -> Iterator[Sample]:
        """One for each maker, and then one for each branch with sites that those miss."""
        missed, usable = set(self.sites), None
        rejections = []
        for maker in makers:
            self._load()
            try:
                sample = self.first(maker)
            except TooSlow:
                raise
            except Unrunnable as cause:
                rejections.append(f"{maker.origin}: {cause}" if maker.origin else str(cause))
                continue
            missed, usable = missed - sample.seen.reached, maker
            yield sample
        if usable is None:
            raise Unrunnable(rejections[0])
        if rejections:
            self.warnings.append(
                f"the model check left out {len(rejections)} of the samples: {rejections[0]}"
            )
        if missed:
            yield from self._varied(usable, missed)

    def first(self, maker: InputMaker) -> Sample:
        """The first inputs on which the original runs and gives finite numbers."""
        self._load()
        fallback: Sample | None = None
        first_cause = None
        try:
            for inputs in maker.attempts(self.options.seed):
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

    def _varied(self, maker: InputMaker, missed: set[Site]) -> list[Sample]:
        """Change what the conditions depend on, until those sites have run or the budget ends."""
        found: list[Sample] = []
        search = BranchSearch(self.original, maker)
        deadline, runs = time.monotonic() + VARYING_SECONDS, 0
        for attempts in search.variations(self.options.seed):
            for inputs in attempts:
                runs += 1
                if not missed or runs > MAX_VARIED_RUNS or time.monotonic() > deadline:
                    return found
                try:
                    sample = self._attempt(maker, inputs)
                except TooSlow:
                    break
                if isinstance(sample, Unrunnable) or not sample.is_good:
                    continue
                if missed & sample.seen.reached:
                    found.append(sample)
                    missed -= sample.seen.reached
                elif not search.by_shape:
                    break  # other sizes would take the same branches
        return found

    def _attempt(self, maker: InputMaker, inputs: Feeds) -> Sample | Unrunnable:
        """A sample, or why these inputs give none. Raises TooSlow and Contradicted."""
        runnable, session = self._load()
        try:
            outputs = self._run(runnable, session, inputs)
            self._session = None  # the fused model needs its memory, and a profile is read once
            profile = session.profile(PROBE) if self._probes.needs_profile else []
        except TooSlow:
            raise
        except Unrunnable as cause:
            if runnable.random:  # each run moves the generators on
                self._session = None
            return cause
        expected, seen = self._probes.read(outputs, profile)
        if seen.false_fact:
            raise Contradicted(seen.false_fact, inputs)
        if seen.false_assumption and not maker.guesses_lengths:
            raise Contradicted(seen.false_assumption, inputs)
        # Over one element a norm is all rounding, and over none onnxruntime may crash.
        if seen.fewest < 2 or seen.false_assumption:
            return Unrunnable("a normalised axis is empty or has one element")
        return Sample(inputs, expected, seen)

    def _run(self, runnable: Runnable, session: Session, inputs: Feeds) -> list[Any]:
        """Tracing slows a loop of small nodes down, which must not count against the model."""
        try:
            return runnable.run(session, inputs)
        except TooSlow:
            nodes = (node for graph in self.original.graphs for node in graph.nodes)
            has_loop = any(node.op in ("Loop", "Scan") for node in nodes)
            if not (has_loop and self._probes.needs_profile):
                raise
        plain = self.pair.reference(self.original.proto)
        plain.run(plain.session("cpu"), inputs)
        return runnable.run(session, inputs, TRACING_PATIENCE)

    def _load(self) -> tuple[Runnable, Session]:
        try:
            if self._runnable is None:
                refuse_huge_tensors(self.original)
                self._runnable = self.pair.reference(self._probes.probed())
            if self._session is None:
                self._session = self._runnable.session("cpu", traced=self._probes.needs_profile)
        except Unrunnable as cause:
            kind = SlowToLoad if isinstance(cause, TooSlow) else Unrunnable
            helps = "--verify sites leaves this check out"
            raise kind(f"the original cannot be loaded ({cause}); {helps}") from None
        return self._runnable, self._session
