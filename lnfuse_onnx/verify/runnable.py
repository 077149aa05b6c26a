"""Whole models, in the form in which they are given to onnxruntime."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence

import onnx
from google.protobuf.message import EncodeError
from onnx import helper

from ..emit.operators import stand_ins
from ..files import weights as files
from ..files.load import clone
from ..graph.graph import STANDARD
from ..graph.model import Model
from ..limits import MAX_COMPUTED
from . import runtime
from .runtime import Session, Unrunnable

_RANDOM = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
_RANDOM |= {"Multinomial", "Bernoulli"}
_COPIES_IN_MEMORY = 3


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
        self.random = _seed(copy, seed)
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


def _seed(model: onnx.ModelProto, seed: int) -> bool:
    """Seed each random operator by its result's name, and say whether there is one."""
    random = False
    for node in files.nodes(model):
        dropout = node.op_type == "Dropout" and len(node.input) > 2
        if (dropout or node.op_type in _RANDOM) and node.domain in STANDARD and node.output:
            random = True
            value = (zlib.crc32(node.output[0].encode()) + seed) % 2**20
            if all(attribute.name != "seed" for attribute in node.attribute):
                node.attribute.append(
                    helper.make_attribute("seed", value if dropout else float(value))
                )
    return random


def refuse_huge_tensors(model: Model) -> None:
    for graph in model.graphs:
        shapes = {name: graph.fact(name).shape or () for name in graph.producers}
        sparse = [a.sparse_tensor for node in graph.nodes for a in node.proto.attribute]
        sparse += getattr(graph.proto, "sparse_initializer", ())
        shapes |= {tensor.values.name: tuple(tensor.dims) for tensor in sparse if tensor.dims}
        for name, shape in shapes.items():
            if math.prod(dim for dim in shape if isinstance(dim, int)) > MAX_COMPUTED:
                raise Unrunnable(f"its tensor '{name}' has more than {MAX_COMPUTED:,} elements")
