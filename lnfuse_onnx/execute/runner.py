"""Run a whole model on a provider. Every pass and every check of a whole model does so here."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import onnx
from google.protobuf.message import EncodeError
from onnx import helper

from ..base import limits, protos
from ..base.dtypes import FLOAT16
from .context import Context
from .emulate import Precision, emulated, has_narrow_types, widened_values, with_float32_ends
from .memory import available_memory
from .protocol import Feeds, ProfiledNode, SessionSettings, Unrunnable
from .session import Session
from .stand_ins import add_stand_ins

Result = list[Any] | Unrunnable
"""A model's outputs, or why it gave none."""

_COPIES_IN_MEMORY = 3
_MOST_TRACED_RUNS = 16
"""onnxruntime holds a profile in memory until it is read."""


class HasInputs(Protocol):
    @property
    def inputs(self) -> Feeds: ...


Sample = TypeVar("Sample", bound=HasInputs)


class _Prepared(NamedTuple):
    """A copy of a model that onnxruntime can load: seeded, and pointed at its weights."""

    serialised: bytes
    folder: str
    nodes: int
    size: int
    """In bytes, with the weights."""
    is_random: bool


@dataclass
class Runner:
    """One model on one provider, in one mode. It is loaded when it is first run."""

    model: onnx.ModelProto
    context: Context
    provider: str = "cpu"
    precision: Precision | None = None
    """How it is emulated. With None, it runs as it is."""
    optimise: bool = False
    traced: bool = False
    in_order: bool = False
    slack: float = 1
    """Multiplies the time that it is given."""
    _session: Session | None = field(default=None, init=False)
    _runs: int = field(default=0, init=False)
    _has_profile: bool = field(default=False, init=False)
    """Whether the last run was traced to its end."""
    _profile: dict[ProfiledNode, None] = field(default_factory=dict, init=False)

    def run_each(self, samples: Iterable[Sample]) -> Iterator[tuple[Sample, Result]]:
        """Give each sample with its result, and unload the model at the end."""
        for sample in samples:
            yield sample, self.attempt(sample.inputs)
        self.unload()

    def attempt(self, inputs: Feeds) -> Result:
        """Run the model, and give a refusal in place of raising it."""
        try:
            return self.run(inputs)
        except Unrunnable as cause:
            return cause

    def run(self, inputs: Feeds, slack: float = 1) -> list[Any]:
        """Give the outputs, with float16 as float32, so that those of any two models compare."""
        # Each run moves the random generators on, and only a new session seeds them again.
        if self._runs and self._prepared.is_random:
            self.unload()
        if self.traced and self._runs == _MOST_TRACED_RUNS:
            self.unload()
        session = self.load()
        self._runs, self._has_profile = self._runs + 1, False
        outputs = session.run(self._feeds(inputs), slack * self.patience(inputs))
        self._has_profile = self.traced
        return list(widened_values(outputs))

    def _feeds(self, inputs: Feeds) -> Feeds:
        """Give a sample in the types of this copy. One for the original may be wider."""
        feeds = dict(inputs)
        for value in self.model.graph.input:
            if value.type.tensor_type.elem_type == FLOAT16 and value.name in feeds:
                with np.errstate(over="ignore"):
                    feeds[value.name] = np.asarray(feeds[value.name], np.float16)
        return dict(
            widened_values(feeds) if self.precision else widened_values(feeds, ["bfloat16"])
        )

    def load(self, meanwhile: Callable[[], None] | None = None) -> Session:
        """Give the model's session. If there is none, `meanwhile` is called while it is made."""
        if self._session is None:
            size = self._prepared.size
            if size * _COPIES_IN_MEMORY > (room := available_memory()):
                raise Unrunnable(
                    f"its {size / 1e9:.1f} GB of weights are too large for "
                    f"{room / 1e9:.1f} GB of memory"
                )
            self._session = self._new_session(meanwhile=meanwhile)
        return self._session

    def refusal_to_load(self) -> Unrunnable | None:
        """Load the model without reading its weights, and give the refusal if there is one."""
        try:
            self._new_session(load_only=True)
        except Unrunnable as cause:
            return cause
        return None

    def unload(self) -> None:
        """Free the session's memory, and keep its profile."""
        if self._session and self._has_profile:
            self._profile |= dict.fromkeys(self._session.profile())
        self._session, self._runs, self._has_profile = None, 0, False

    def profile(self) -> list[ProfiledNode]:
        """Give the nodes that have run since this was last asked, and unload the model."""
        self.unload()
        found, self._profile = self._profile, {}
        return list(found)

    def patience(self, inputs: Feeds) -> float:
        """Give the seconds that one run may take."""
        size = self._prepared.size + sum(getattr(value, "nbytes", 0) for value in inputs.values())
        return self._seconds(limits.RUN_SECONDS, size)

    def _new_session(
        self, load_only: bool = False, meanwhile: Callable[[], None] | None = None
    ) -> Session:
        model = self._prepared
        settings = SessionSettings(
            model.folder,
            self.optimise,
            load_only=load_only,
            traced=self.traced,
            in_order=self.in_order,
            reuses_buffers=not self.precision,
        )
        start = limits.LOAD_SECONDS + limits.LOAD_SECONDS_PER_NODE * model.nodes
        seconds = self._seconds(start, model.size)
        return Session(model.serialised, self.provider, settings, seconds, meanwhile)

    def _seconds(self, start: float, size: int) -> float:
        is_patient = self.context.options.verify == "model"
        scaled = math.inf if is_patient else start + limits.RUN_SECONDS_PER_MB * size / 1e6
        return self.slack * min(scaled, limits.MAX_RUN_SECONDS)

    @cached_property
    def _prepared(self) -> _Prepared:
        weights = self.context.weights
        copy = protos.clone(self.model)
        if self.precision and has_narrow_types(copy):
            copy = emulated(copy, weights, self.precision)
        with_float32_ends(copy, weights)
        add_stand_ins(copy)
        nodes, tensors = list(protos.nodes(copy)), list(protos.tensors(copy))
        is_random = _seed(nodes, self.context.options.seed)
        on_disk = sum(span.length for span in map(weights.span, tensors) if span)
        folder = weights.make_external(tensors)
        if not folder and any(each.data_location == each.EXTERNAL for each in tensors):
            raise Unrunnable("its external data is not loaded; use fuse_file")
        try:
            serialised = copy.SerializeToString()
        except (EncodeError, ValueError):
            raise Unrunnable("a model in memory is limited to 2 GiB; use fuse_file") from None
        size = len(serialised) + on_disk
        return _Prepared(serialised, str(folder or ""), len(nodes), size, is_random)


def _seed(nodes: list[onnx.NodeProto], seed: int) -> bool:
    """Seed each random operator by its output's name, and say whether there is one."""
    random = [node for node in nodes if protos.is_random(node) and node.output]
    for node in random:
        if all(attribute.name != "seed" for attribute in node.attribute):
            value = (zlib.crc32(node.output[0].encode()) + seed) % 2**20
            typed = value if node.op_type == "Dropout" else float(value)
            node.attribute.append(helper.make_attribute("seed", typed))
    return bool(random)
