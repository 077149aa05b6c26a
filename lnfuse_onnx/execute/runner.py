"""Whole models, in the form in which they are given to a runtime."""

from __future__ import annotations

import math
import zlib
from typing import Any, Literal

import onnx
from google.protobuf.message import EncodeError
from onnx import helper

from ..base import limits, protos
from ..base.protos import clone
from ..compare.distance import numbers
from ..files.weights import Weights
from ..options import Options
from .emulate import widened, widened_values
from .memory import available_memory
from .protocol import Feeds, SessionSettings, Unrunnable
from .session import Session
from .stand_ins import add_stand_ins

_COPIES_IN_MEMORY = 3


class Runnable:
    """A copy of a model that onnxruntime can load: seeded, and pointed at its weights."""

    def __init__(
        self,
        proto: onnx.ModelProto,
        weights: Weights,
        options: Options,
        slack: float = 1,
        float16: Literal["kept", "widened", "rounded"] = "kept",
    ) -> None:
        """`slack` multiplies the time that it is given. `widen.py` explains the ways of float16."""
        self._is_wide = float16 != "kept"
        self._patient, self._slack = options.verify == "model", slack
        copy = widened(proto, weights, float16 == "rounded") if self._is_wide else clone(proto)
        add_stand_ins(copy)
        nodes, tensors = list(protos.nodes(copy)), list(protos.tensors(copy))
        self.random = _seed(nodes, options.seed)
        self._nodes = len(nodes)
        spans = [weights.span(tensor) for tensor in tensors]
        self._folder = weights.refer(tensors)
        if not self._folder and any(each.data_location == each.EXTERNAL for each in tensors):
            raise Unrunnable("its external data is not loaded; use fuse_file")
        try:
            self._bytes = copy.SerializeToString()
        except (EncodeError, ValueError):
            raise Unrunnable("a model in memory is limited to 2 GiB; use fuse_file") from None
        self._size = len(self._bytes) + sum(span.length for span in spans if span)

    def session(
        self, provider: str, optimise: bool = False, traced: bool = False, load_only: bool = False
    ) -> Session:
        if not load_only and self._size * _COPIES_IN_MEMORY > (room := available_memory()):
            raise Unrunnable(
                f"its {self._size / 1e9:.1f} GB of weights are too large for "
                f"{room / 1e9:.1f} GB of memory"
            )
        folder = str(self._folder) if self._folder else None
        settings = SessionSettings(folder, optimise, load_only=load_only, traced=traced)
        start = limits.LOAD_SECONDS + limits.LOAD_SECONDS_PER_NODE * self._nodes
        return Session(self._bytes, provider, settings, self._seconds(start, self._size))

    def run(self, session: Session, inputs: Feeds, slack: float = 1) -> list[Any]:
        """The outputs, with float16 as float32, so that those of any two models compare."""
        feeds = widened_values(inputs) if self._is_wide else inputs
        return list(widened_values(session.run(feeds, slack * self.patience(inputs))))

    def patience(self, inputs: Feeds) -> float:
        """The seconds that one run may take."""
        size = self._size + sum(array.nbytes for array in numbers(list(inputs.values())))
        return self._seconds(limits.RUN_SECONDS, size)

    def _seconds(self, start: float, size: int) -> float:
        scaled = math.inf if self._patient else start + limits.RUN_SECONDS_PER_MB * size / 1e6
        return self._slack * min(scaled, limits.MAX_RUN_SECONDS)


def _seed(nodes: list[onnx.NodeProto], seed: int) -> bool:
    """Seed each random operator by its result's name, and say whether there is one."""
    random = False
    for node in nodes:
        if protos.is_random(node) and node.output:
            dropout = node.op_type == "Dropout"
            random = True
            value = (zlib.crc32(node.output[0].encode()) + seed) % 2**20
            if all(attribute.name != "seed" for attribute in node.attribute):
                node.attribute.append(
                    helper.make_attribute("seed", value if dropout else float(value))
                )
    return random
