"""The site check: a replacement against the original nodes, both cut out of their models."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from copy import deepcopy
from typing import NamedTuple

import numpy as np

from ...base.limits import MAX_GENERATED
from ...base.providers import PROVIDERS
from ...execute.protocol import Unrunnable
from ...graph import folding
from ...graph.graph import Tensor
from ...graph.model import Model
from ...graph.site import Boundary
from ...inputs.site_shapes import Sizing, Trial, trials
from ...options import Options
from ..outcome import FAILED, INCONCLUSIVE, PASSED, SKIPPED, Outcome, worst
from .comparison import Comparison
from .cut import Cut, Loose
from .elsewhere import Elsewhere
from .runner import Shared


class _Begun(NamedTuple):
    comparison: Comparison
    trials: Iterator[Trial]


class SiteChecker:
    def __init__(self, before: Model, after: Model, options: Options) -> None:
        self.options = options
        self.old, self.new = before.scopes, after.scopes
        self._shared = Shared()
        self._compiled: dict[tuple[object, ...], Outcome] = {}
        """How each spelling and shape did on each back end that compiles."""

    def check_each(self, boundaries: Iterable[Boundary], *, stressed: bool) -> Iterator[Outcome]:
        """`stressed` is for fusions. A node whose opset was raised must simply do as before.

        The worker runs each site while the one before it is judged.
        """
        in_hand = None
        for boundary in boundaries:
            following = self._begin(boundary, stressed)
            if in_hand:
                yield self._finish(in_hand)
            in_hand = following
        if in_hand:
            yield self._finish(in_hand)

    def _begin(self, boundary: Boundary, stressed: bool) -> _Begun | Outcome:
        try:
            before = Cut(self.old[boundary.scope], boundary.inputs, boundary.outputs)
        except Loose as loose:
            return Outcome(SKIPPED, f"its nodes cannot be cut off from '{loose}'")
        try:
            after = Cut(
                self.new[boundary.scope],
                boundary.inputs,
                boundary.outputs,
                forbidden=lambda tensor: self._is_outside(before, tensor),
            )
        except Loose as loose:
            cause = f"the replacement reads '{loose}', which the original nodes did not"
            return Outcome(FAILED, f"{cause} (on any input; error inf)", math.inf)
        comparison = Comparison(boundary, before, after, self.options, self._shared, stressed)
        ways = trials(boundary, list(_demanded_lengths(before, after)))
        first = next(ways)
        comparison.start(first.sizings)
        return _Begun(comparison, itertools.chain([first], ways))

    def _finish(self, begun: _Begun | Outcome) -> Outcome:
        if isinstance(begun, Outcome):
            return begun
        outcome = Outcome(SKIPPED, f"it needs inputs of more than {MAX_GENERATED:,} elements")
        for trial in begun.trials:
            if any(sizing.elements > MAX_GENERATED for sizing in trial.sizings):
                continue
            found = self._attempt(begun.comparison, trial.sizings)
            if found.status in (PASSED, INCONCLUSIVE):
                return found
            if found.status == FAILED and not trial.shortened:
                return found
            outcome = outcome if trial.shortened else found
        return outcome

    def _attempt(self, comparison: Comparison, sizings: list[Sizing]) -> Outcome:
        """The CPU provider shows the fusion right, and then the others show that it runs there."""
        try:
            on_cpu = comparison.run(sizings)
            if on_cpu.status != PASSED:
                return on_cpu
            outcomes = []
            for provider in self.options.provider:
                if provider == "cpu":
                    outcomes.append(on_cpu)
                elif not PROVIDERS[provider].compiles:
                    outcomes.append(Elsewhere(comparison, provider).run(sizings))
                elif comparison.stressed:  # a raised node is left to the model check
                    outcomes.append(self._compiled_once(comparison, provider, sizings[0]))
        except Unrunnable as cause:
            return Outcome(SKIPPED, f"onnxruntime does not run its original nodes: {cause}")
        outcome = worst(outcomes or [on_cpu])
        outcome.details = on_cpu.details | outcome.details
        return outcome

    def _compiled_once(self, comparison: Comparison, provider: str, sizing: Sizing) -> Outcome:
        """Compiling is slow, so the first site of a spelling and shape stands for the others."""
        spellings = comparison.before.spelling(), comparison.after.spelling()
        key = (provider, *spellings, *sizing.shapes)
        if key not in self._compiled:
            self._compiled[key] = Elsewhere(comparison, provider).run([sizing])
        return deepcopy(self._compiled[key])

    def _is_outside(self, site: Cut, tensor: Tensor) -> bool:
        """Whether the original model computes or takes this tensor elsewhere than in the site."""
        scope = self.old[tensor.scope]
        if tensor in site.names or tensor.name not in scope.defined:
            return False
        return folding.stored(scope, tensor.name) is None


def _demanded_lengths(before: Cut, after: Cut) -> Iterator[int]:
    """Lengths that the nodes may insist on: the sum of a Split's parts, or their number."""
    for value, _ in after.constants.values():
        if isinstance(value, np.ndarray) and value.dtype == np.int64 and 0 < value.sum() < 1 << 16:
            yield int(value.sum())
    yield from (len(node.outputs) for node in before.nodes)
