"""The model check: both whole models on the same inputs."""

from __future__ import annotations

import math
import statistics
import time
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import EncodeError
from onnx import helper

from ..dtypes import BFLOAT16, DOUBLE, FLOAT, FLOAT16, FLOATS, ULP, narrowest
from ..emit.operators import stand_ins
from ..files import weights as files
from ..files.load import clone
from ..graph.build import Builder
from ..graph.model import Model
from ..limits import MAX_COMPUTED, MAX_RUN_SECONDS, RUN_SECONDS, RUN_SECONDS_PER_MB
from ..options import Options
from ..sites import Boundary
from . import runtime
from .compare import (
    FAILED,
    INCONCLUSIVE,
    MARGIN,
    PASSED,
    SKIPPED,
    Outcome,
    describe,
    error,
    numbers,
)
from .feeds import Feeds
from .runtime import Session, TooSlow, Unrunnable

TOLERANCE = {DOUBLE: 1e-6, FLOAT: 1e-4, FLOAT16: 1e-2, BFLOAT16: 5e-2}
_QUIET = 10
"""A model whose noise raises the limit by more than this factor cannot show a fusion right."""
_NUDGES = {DOUBLE: (1e7, 1e8, 1e9), FLOAT: (1, 4, 16, 64), FLOAT16: (1, 2, 4), BFLOAT16: (1, 2)}
"""In units of the last place, up to about what the site check allows."""
_RANDOM = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
_RANDOM |= {"Multinomial", "Bernoulli"}
_COPIES_IN_MEMORY = 3
_BENCH_SECONDS = 3

Inputs = dict[str, Any]


class Runnable:
    """A copy of a model that onnxruntime can load: seeded, and pointed at its weights."""

    def __init__(
        self, proto: onnx.ModelProto, weights: files.Weights, seed: int, watched: Sequence[str] = ()
    ) -> None:
        """The shape of each `watched` tensor follows the model's own outputs."""
        copy = clone(proto)
        for name in watched:
            copy.graph.node.append(helper.make_node("Shape", [name], [f"lnfuse: shape of {name}"]))
            copy.graph.output.add(name=copy.graph.node[-1].output[0])
        copy.functions.extend(stand_ins(copy))
        if copy.functions:
            copy.ir_version = max(copy.ir_version, 8)
        self.random = False
        for node in files.nodes(copy):
            training = node.op_type == "Dropout" and len(node.input) > 2
            if (training or node.op_type in _RANDOM) and node.domain in ("", "ai.onnx"):
                self.random = True
                value = (zlib.crc32(node.output[0].encode()) + seed) % 2**20
                if all(attribute.name != "seed" for attribute in node.attribute):
                    node.attribute.append(
                        helper.make_attribute("seed", value if training else float(value))
                    )
        spans = [weights.span(tensor) for tensor in files.tensors(copy)]
        self._folder = weights.refer(copy)
        if any(t.data_location == t.EXTERNAL for t in files.tensors(copy)) and not self._folder:
            raise Unrunnable("its external data is not loaded; use fuse_file")
        try:
            self._bytes = copy.SerializeToString()
        except (EncodeError, ValueError):
            raise Unrunnable("a model in memory is limited to 2 GiB; use fuse_file") from None
        self.size = size = len(self._bytes) + sum(span.length for span in spans if span)
        if size * _COPIES_IN_MEMORY > (room := runtime.available_memory()):
            sizes = (
                f"{size / 1e9:.1f} GB of weights are too large for {room / 1e9:.1f} GB of memory"
            )
            raise Unrunnable(f"its {sizes}")

    def session(self, provider: str, optimise: bool = False) -> Session:
        return Session(self._bytes, provider, folder=self._folder, optimise=optimise)


class ModelChecker:
    def __init__(
        self, before: Model, after: Model, sites: Sequence[Boundary], feeds: Feeds, options: Options
    ) -> None:
        self.before, self.after, self.sites = before, after, sites
        self.feeds, self.options = feeds, options
        self.names = before.main.outputs
        types = {fact.dtype for graph in before.graphs for fact in graph.facts.values()}
        self.dtype = narrowest(*types & FLOATS or [FLOAT])

    def _runnable(self, proto: onnx.ModelProto, watched: Sequence[str] = ()) -> Runnable:
        return Runnable(proto, self.before.weights, self.options.seed, watched)

    def check(self, provider: str) -> Outcome:
        try:
            inputs, expected = self._reference(provider)
        except Unrunnable as cause:
            return Outcome(SKIPPED, str(cause))
        details = {"provider": provider, "inputs": _shapes(inputs)}
        try:
            fused = self._runnable(self.after.proto)
            result = fused.session(provider).run(inputs, 2 * MAX_RUN_SECONDS)
        except Unrunnable as cause:
            if cause.for_memory:
                return Outcome(
                    SKIPPED, f"there is too little memory to run the fused model ({cause})"
                )
            reason = f"the original runs on {provider}, and the fused model does not: {cause}"
            return Outcome(FAILED, reason, math.inf, details=details)
        outcome = self._judge(inputs, expected, result, provider)
        outcome.details |= details
        if outcome.status == PASSED:
            assert outcome.limit is not None
            outcome.warnings += self._as_shipped(fused, inputs, expected, provider, outcome.limit)
        return outcome

    def _reference(self, provider: str) -> tuple[Inputs, list[Any]]:
        """The first inputs on which the original runs and gives finite numbers, and its results."""
        helps = "--verify sites leaves this check out"
        try:
            self._refuse_huge_tensors()
            dynamic = (site for site in self.sites if site.dynamic and not site.scope)
            watched = {next(iter(site.inputs)): list(site.dynamic) for site in dynamic}
            original = self._runnable(self.before.proto, list(watched))
            session = original.session(provider)
        except Unrunnable as cause:
            raise Unrunnable(f"the original does not load ({cause}); {helps}") from None
        fallback, first = None, None
        try:
            for attempt, inputs in enumerate(self.feeds.attempts(self.options.seed)):
                if attempt and original.random:  # each run moves the generators on
                    session = original.session(provider)
                try:
                    expected = session.run(inputs, self._patience(original, inputs))
                except TooSlow as cause:
                    raise TooSlow(
                        f"the original is slow: {cause}; --verify model waits longer"
                    ) from None
                except Unrunnable as cause:
                    first = first or cause
                    continue
                expected, shapes = expected[: len(self.names)], expected[len(self.names) :]
                # Over one element a norm is all rounding, and over none onnxruntime may crash.
                if any(s[a].prod() < 2 for s, a in zip(shapes, watched.values(), strict=True)):
                    first = first or Unrunnable("a normalised axis is empty or has one element")
                    continue
                if _is_sound(expected):
                    return inputs, expected
                fallback = fallback or (inputs, expected)
        except TooSlow:
            raise
        except Unrunnable as cause:
            first = cause
        if fallback:
            return fallback
        raise Unrunnable(f"the original does not run ({first}); give it --inputs or --shape")

    def _patience(self, original: Runnable, inputs: Inputs) -> float:
        if self.options.verify == "model":
            return MAX_RUN_SECONDS
        size = original.size + sum(array.nbytes for array in numbers(list(inputs.values())))
        return min(MAX_RUN_SECONDS, RUN_SECONDS + RUN_SECONDS_PER_MB * size / 1e6)

    def _refuse_huge_tensors(self) -> None:
        for graph in self.before.graphs:
            shapes = {name: graph.fact(name).shape or () for name in graph.producers}
            sparse = [a.sparse_tensor for node in graph.nodes for a in node.proto.attribute]
            sparse += getattr(graph.proto, "sparse_initializer", ())
            shapes |= {tensor.values.name: tuple(tensor.dims) for tensor in sparse if tensor.dims}
            for name, shape in shapes.items():
                if math.prod(dim for dim in shape if isinstance(dim, int)) > MAX_COMPUTED:
                    raise Unrunnable(f"its tensor '{name}' has more than {MAX_COMPUTED:,} elements")

    def _judge(
        self, inputs: Inputs, expected: list[Any], result: list[Any], provider: str
    ) -> Outcome:
        given = self.options.tolerance
        base = TOLERANCE[self.dtype] if given is None else given
        errors = np.array([*map(error, result, expected)])
        noise = np.zeros_like(errors)
        for nudge in _NUDGES[self.dtype] if given is None else ():
            if (errors <= np.maximum(base, MARGIN * noise)).all():
                break
            noise = np.maximum(noise, self._noise(inputs, expected, provider, nudge))
        outcomes = [Outcome(INCONCLUSIVE, "the model has no output")] if not self.names else []
        for name, got, wanted, found, own in zip(
            self.names, result, expected, errors, noise, strict=True
        ):
            limit = base if found <= base else max(base, MARGIN * own)
            outcome = Outcome(PASSED, None, float(found), float(limit), {"output": name})
            where = f"output '{name}' on {_shown(inputs)}, {provider}"
            if found > limit and not _is_sound([wanted]) and _is_sound([got]):
                outcome.status = INCONCLUSIVE
                outcome.reason = (
                    f"{where}: only the original gives NaN or infinity; give it --inputs"
                )
            elif found > limit:
                outcome.status, outcome.reason = FAILED, f"{where}: {describe(got, wanted, limit)}"
            elif limit > _QUIET * base:
                outcome.status, outcome.details["noise"] = INCONCLUSIVE, float(own)
                outcome.reason = (
                    f"output '{name}' {_moves(found)}, and in the original it {_moves(own)} from "
                    "rounding alone"
                )
            outcomes.append(outcome)
        worst = max(outcomes, key=lambda outcome: outcome.severity)
        if worst.status == PASSED and not any(np.isfinite(a).any() for a in numbers(expected)):
            reason = "the original gives no finite number on these inputs; give it --inputs"
            return Outcome(INCONCLUSIVE, reason)
        return worst

    def _noise(
        self, inputs: Inputs, expected: list[Any], provider: str, nudge: float
    ) -> list[float]:
        """How far the original's outputs move when the ends of each site are rounded otherwise."""
        model = Model(clone(self.before.proto), self.before.weights)
        graphs = {graph.key: graph for graph in model.graphs}
        typed = {graph.key: graph for graph in self.before.graphs}
        for site in self.sites:
            graph = graphs[site.scope]
            for name in (*list(site.inputs)[: site.data], *site.outputs):
                node, dtype = graph.producer(name), typed[site.scope].fact(name).dtype
                if node and node.graph is graph and not node.bodies and dtype in FLOATS:
                    build = Builder(graph, "noise")
                    build.nodes.append(onnx.NodeProto.FromString(node.proto.SerializeToString()))
                    exact = build.nodes[0].output[node.outputs.index(name)] = model.new_name(
                        "exact"
                    )
                    build.finish(_nudged(build, exact, dtype, nudge), name)
                    build.replace([node])
        model.commit()
        model.proto.ir_version = max(model.proto.ir_version, 4)
        rng = np.random.default_rng(int(nudge))
        moved = {
            name: np.asarray(
                np.nextafter(value, rng.choice([-np.inf, np.inf], value.shape).astype(value.dtype))
            )
            if isinstance(value, np.ndarray) and value.dtype.kind == "f" and not (value == 1).all()
            else value
            for name, value in inputs.items()
        }
        try:
            result = self._runnable(model.proto).session(provider).run(moved, MAX_RUN_SECONDS)
        except Unrunnable:
            return [0.0] * len(expected)
        return list(map(error, result, expected))

    def _as_shipped(
        self, fused: Runnable, inputs: Inputs, expected: list[Any], provider: str, limit: float
    ) -> list[str]:
        """Users run with the optimiser on. Say so if it spoils the fused model."""

        def optimised(model: Runnable) -> tuple[float, str]:
            try:
                found = error(
                    model.session(provider, optimise=True).run(inputs, MAX_RUN_SECONDS), expected
                )
            except Unrunnable as cause:
                return math.inf, f"does not run ({cause})"
            return found, f"differs by {found:.1e}"

        found, how = optimised(fused)
        if found <= limit:
            return []
        own = optimised(self._runnable(self.before.proto))[1]
        return [f"with onnxruntime's optimiser on, the fused model {how}; the original {own}"]

    def bench(self, provider: str) -> list[dict[str, Any]]:
        """Median seconds for one run of each model, and the ratios of runs taken in pairs."""
        inputs = self._reference(provider)[0]
        rows = []
        for optimise in (True, False):
            models = (self._runnable(model.proto) for model in (self.before, self.after))
            sessions = [model.session(provider, optimise) for model in models]
            times: list[list[float]] = [[], []]
            end = time.perf_counter() + _BENCH_SECONDS
            while len(times[0]) < 8 or (time.perf_counter() < end and len(times[0]) < 200):
                for index in (0, 1) if len(times[0]) % 2 else (1, 0):
                    start = time.perf_counter()
                    sessions[index].run(inputs)
                    times[index].append(time.perf_counter() - start)
            old, new = (statistics.median(series[1:]) for series in times)
            row: dict[str, Any] = {
                "provider": provider,
                "optimiser": optimise,
                "runs": len(times[0]) - 1,
            }
            ratios = [one / other for one, other in zip(*times, strict=True)][1:]
            low, middle, high = statistics.quantiles(ratios)
            row |= {"before": old, "after": new, "speedup": middle, "quartiles": [low, high]}
            rows.append(row)
        return rows


def _nudged(build: Builder, name: str, dtype: int, nudge: float) -> str:
    """x + x · δ · sin(k · x): a rounding error that is the same in every run."""
    phase = build.op(
        "Mul", build.op("Cast", name, to=FLOAT), build.constant(7919 + nudge, np.float32)
    )
    share = build.op("Mul", build.op("Sin", phase), build.constant(nudge * ULP[dtype], np.float32))
    return build.op("Add", name, build.op("Mul", name, build.op("Cast", share, to=dtype)))


def _is_sound(results: list[Any]) -> bool:
    arrays = numbers(results)
    return any(array.size for array in arrays) and all(np.isfinite(a).all() for a in arrays)


def _moves(share: float) -> str:
    return f"moves by {share:.1e}" if share < math.inf else "changes its shape"


def _shapes(inputs: Inputs) -> dict[str, list[int] | None]:
    return {n: list(v.shape) if isinstance(v, np.ndarray) else None for n, v in inputs.items()}


def _shown(inputs: Inputs) -> str:
    shown = [f"{name}{shape or ''}" for name, shape in _shapes(inputs).items()]
    return "inputs " + ", ".join(shown[:3]) + (", ..." if len(shown) > 3 else "")
