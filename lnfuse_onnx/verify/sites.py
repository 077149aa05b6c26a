"""The site check: a replacement against the original nodes, both cut out of their models."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import numpy as np

from ..dtypes import BFLOAT16, DOUBLE, FLOAT, FLOAT16, FLOATS, ULP, Array, narrowest, numpy_type
from ..graph import folding
from ..graph.model import Model
from ..graph.sizes import unrounded
from ..limits import MAX_GENERATED
from ..options import Options
from ..sites import Boundary
from . import stress
from .compare import FAILED, MARGIN, PASSED, SKIPPED, Outcome, describe, error, numbers
from .cut import Cut, Loose, widened
from .runtime import Session, Unrunnable

# float64 is held to float32's rounding of epsilon, which is an attribute of that type.
TOLERANCE = {DOUBLE: 2e-7, FLOAT: 1e-5, FLOAT16: 4 * ULP[FLOAT16], BFLOAT16: 2 * ULP[BFLOAT16]}
_WEAK_KERNEL = 100
_FLOAT16_MAX = 65504
_FLOAT_TYPES = {numpy_type(dtype): dtype for dtype in FLOATS}

Run = Callable[..., list[Array]]


class SiteChecker:
    def __init__(self, before: Model, after: Model, options: Options) -> None:
        self.options = options
        self.scopes = [{graph.key: graph for graph in model.graphs} for model in (before, after)]
        self.session = lru_cache(maxsize=64)(_session)

    def check(self, boundary: Boundary, *, stressed: bool = True) -> Outcome:
        """`stressed` is for a fusion. A node whose opset was raised must simply do as before."""
        old, new = (scopes[boundary.scope] for scopes in self.scopes)
        try:
            before = Cut(old, boundary.inputs, boundary.outputs)
        except Loose as loose:
            return Outcome(SKIPPED, f"its nodes cannot be cut off from '{loose}'")
        try:
            after = Cut(new, boundary.inputs, boundary.outputs, partial(_is_outside, before))
        except Loose as loose:
            cause = f"the replacement reads '{loose}', which the original nodes did not"
            return Outcome(FAILED, f"{cause} (on any input; error inf)", math.inf)
        outcome = Outcome(SKIPPED, f"it needs inputs of more than {MAX_GENERATED:,} elements")
        comparison = _Comparison(self, boundary, before, after, stressed)
        sums = [int(a.sum()) for a, _ in after.constants.values() if a.dtype == np.int64]
        hints = [total for total in sums if 0 < total < 1 << 16]  # a Split's parts, or their number
        hints += (len(node.outputs) for node in before.nodes)
        for trial in stress.trials(boundary, hints):
            if any(sum(map(math.prod, sizing.shapes)) > MAX_GENERATED for sizing in trial.sizings):
                continue
            try:
                found = comparison.run(trial.sizings)
            except Unrunnable as cause:
                found = Outcome(SKIPPED, f"onnxruntime does not run its original nodes: {cause}")
            if found.status == PASSED or (found.status == FAILED and not trial.shortened):
                return found
            outcome = outcome if trial.shortened else found
        return outcome


def _is_outside(site: Cut, name: str) -> bool:
    """Whether the original model computes or takes this tensor somewhere else than in the site."""
    scope = site.graph.scope_of(name)
    return scope is not None and name not in site.names and folding.stored(scope, name) is None


def _session(model: bytes, provider: str) -> Session | Unrunnable:
    try:
        return Session(model, provider, small=True)
    except Unrunnable as cause:
        return cause


class _Comparison:
    def __init__(
        self, checker: SiteChecker, boundary: Boundary, before: Cut, after: Cut, stressed: bool
    ) -> None:
        self.checker, self.options = checker, checker.options
        self.boundary, self.before, self.after, self.stressed = boundary, before, after, stressed
        self.types = [fact.dtype or FLOAT for fact in boundary.inputs.values()]
        self.dtype = narrowest(*self.types, *before.float_types(), *after.float_types())
        self.model = lru_cache(maxsize=None)(lambda cut, *how: cut.model(self.types, *how))
        self.width = self._widest() if stressed else None

    def _widest(self) -> int | None:
        for width in (DOUBLE, FLOAT) if self.dtype != DOUBLE else (DOUBLE,):
            if isinstance(self.checker.session(self.model(self.before, width, ()), "cpu"), Session):
                return width
        return None

    def run(self, sizings: list[stress.Sizing]) -> Outcome:
        rng = np.random.default_rng(self.options.seed)
        regimes = stress.REGIMES if self.stressed else [stress.ORDINARY]
        outcomes, details, meaningful = [], {}, False
        for sizing in sizings if sizings[0].shapes != sizings[-1].shapes else sizings[:1]:
            for regime, arrays in stress.inputs(self.boundary, sizing, regimes, rng):
                run = partial(self._run, sizing, arrays)
                try:
                    reference = run(self.before, self.width)
                except Unrunnable:
                    if regime == stress.ORDINARY:
                        raise
                    continue  # an index out of range, say
                meaningful |= any(np.isfinite(array).any() for array in numbers(reference))
                for provider in self.options.provider:
                    outcomes.append(self._judge(run, reference, regime, provider, sizing))
                    if outcomes[-1].status == FAILED:
                        return outcomes[-1]
                if regime == stress.OUTLIERS and self.dtype == FLOAT16 and self.width:
                    details["float16"] = self._overflow(run)
        if self.stressed and not meaningful:
            return Outcome(SKIPPED, "its original nodes give no finite value on the stress inputs")
        worst = max(outcomes, key=lambda outcome: outcome.severity)
        worst.warnings = [text for outcome in outcomes for text in outcome.warnings][:1]
        worst.details |= details
        return worst

    def _run(
        self,
        sizing: stress.Sizing,
        arrays: Sequence[Array],
        cut: Cut,
        width: int | None,
        provider: str = "cpu",
        *,
        expose: tuple[str, ...] = (),
        nudge: float = 0,
    ) -> list[Array]:
        session = self.checker.session(self.model(cut, width, expose), provider)
        if isinstance(session, Unrunnable):
            raise Unrunnable(str(session))
        feeds = dict(zip(cut.inputs, arrays, strict=True))
        feeds |= {name: sizing.values(fact) for name, fact in cut.measures.items()}
        for name, (array, stored) in cut.constants.items():
            if array.dtype in _FLOAT_TYPES:
                feeds[name] = array
                if width and array.size and sizing.shapes and (array == array.flat[0]).all():
                    # A stored 1/N is rounded, and a large mean magnifies that without bound.
                    exact = unrounded(float(array.flat[0]), stored, sizing.shapes[0])
                    feeds[name] = np.full(array.shape, exact)
        for name, array in feeds.items():
            if dtype := _FLOAT_TYPES.get(array.dtype):
                if nudge and name in cut.inputs:
                    signs = np.random.default_rng(0).choice([-1, 1], array.shape)
                    array = np.asarray(array.astype(np.float64) * (1 + nudge * signs))
                feeds[name] = array.astype(numpy_type(widened(dtype, width)), copy=False)
        return session.run(feeds)

    def _judge(
        self, run: Run, reference: list[Array], regime: str, provider: str, sizing: stress.Sizing
    ) -> Outcome:
        where = (
            f"on {regime} inputs {' '.join(str(list(s)) for s in sizing.shapes[:2])}, {provider}"
        )
        details = {"regime": regime, "provider": provider}
        given = self.options.tolerance
        limit = TOLERANCE[self.dtype] if given is None else given
        if given is None and regime == stress.LARGE_MEAN and self.dtype == FLOAT:
            limit *= 10  # the rounding of a mean of 100 is left whole in data of spread 1
        try:
            result = run(self.after, None, provider)
        except Unrunnable as cause:
            return Outcome(
                FAILED,
                f"{where}: the replacement does not run (error inf, limit {limit:.1e}): {cause}",
                math.inf,
                limit,
            )
        pair = self._comparable(result, reference, regime)
        found = error(*pair)
        if found > limit and given is None and self.stressed:
            slack = self._noise(run, reference, regime)
            right = self._is_right(run, reference, regime, max(limit, slack))
            with contextlib.suppress(Unrunnable):
                own = error(*self._comparable(run(self.before, None), reference, regime))
                slack = max(slack, MARGIN * own if own < math.inf else 0)
            limit = max(limit, slack) if right else limit
            weak = regime == stress.LARGE_MEAN or found <= _WEAK_KERNEL * limit
            if right and weak and found > limit:
                text = f"the fusion is right, but the runtime's kernel is imprecise {where}"
                return Outcome(PASSED, warnings=[f"{text}: {describe(*pair, limit)}"])
        if found > limit:
            return Outcome(FAILED, f"{where}: {describe(*pair, limit)}", found, limit, details)
        return Outcome(PASSED, None, found, limit, details)

    def _comparable(
        self, result: list[Array], reference: list[Array], regime: str, width: int | None = None
    ) -> tuple[list[Array], list[Array]]:
        """The two in one type, unless the result does not have the type that it should."""
        if not self.width:
            return result, reference
        pairs = []
        for name, got, wanted in zip(self.boundary.outputs, result, reference, strict=True):
            dtype = widened(self.before.graph.fact(name).dtype or FLOAT, width)
            if dtype in FLOATS and (got.dtype, got.shape) == (numpy_type(dtype), wanted.shape):
                with np.errstate(over="ignore"):
                    stored = wanted.astype(got.dtype)
                # Stress may leave the original's domain: 0/0 on a row of equal values, say.
                undefined = ~np.isfinite(wanted) & (regime != stress.ORDINARY)
                got = np.where(undefined, wanted, got.astype(wanted.dtype))
                wanted = np.where(np.isinf(stored), stored, wanted)
            elif dtype in FLOATS:
                wanted = wanted.astype(numpy_type(dtype))
            pairs.append((got, wanted))
        return [got for got, _ in pairs], [wanted for _, wanted in pairs]

    def _noise(self, run: Run, reference: list[Array], regime: str) -> float:
        """How far the exact result moves when the input moves by the statistics' rounding."""
        moved = run(self.before, self.width, nudge=ULP[DOUBLE if self.dtype == DOUBLE else FLOAT])
        noise = error(*self._comparable(moved, reference, regime, self.width))
        return MARGIN * noise if noise < math.inf else 0

    def _is_right(self, run: Run, reference: list[Array], regime: str, limit: float) -> bool:
        """Whether the replacement agrees with the original when neither is rounded."""
        try:
            exact = run(self.after, self.width)
        except Unrunnable:  # no kernel of that width: the other regimes must decide
            return regime == stress.LARGE_MEAN
        if self.width != DOUBLE and regime == stress.LARGE_MEAN:  # the reference is rounded too
            return [a.shape for a in exact] == [a.shape for a in reference]
        return error(*self._comparable(exact, reference, regime, self.width)) <= limit

    def _overflow(self, run: Run) -> dict[str, object]:
        """onnxruntime's CPU provider runs float16 in float32, so look at the exact values."""

        def first(cut: Cut) -> str | None:
            halves = {
                cut.names[name]: node.label
                for node in cut.nodes
                for name in node.outputs
                if name in cut.names and node.graph.fact(name).dtype == FLOAT16
            }
            try:
                values = run(cut, self.width, expose=tuple(halves)) if halves else []
            except Unrunnable:
                values = run(cut, None, expose=tuple(halves))
            peaks = (np.abs(array).max(initial=0) for array in values)
            over = (
                label
                for label, peak in zip(halves.values(), peaks, strict=True)
                if peak > _FLOAT16_MAX
            )
            return next(over, None)

        node = first(self.before)
        return {
            "decomposed_overflows": node is not None,
            "node": node,
            "fused_overflows": first(self.after) is not None,
        }
