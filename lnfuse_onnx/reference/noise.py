"""Round a model otherwise, to see how much it amplifies rounding by itself."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from ..base.dtypes import BFLOAT16, DOUBLE, FLOAT, FLOAT16, FLOATS, ULP
from ..base.protos import clone
from ..graph.build import Builder
from ..graph.graph import Node
from ..graph.model import Model
from ..graph.site import Boundary
from ..infer.splice import splice

NUDGES = {DOUBLE: (1e7, 1e8, 1e9), FLOAT: (1, 4, 16, 64), FLOAT16: (1, 2, 4), BFLOAT16: (1, 2)}
"""In units of the last place, up to about what the site check allows."""


def nudged_model(original: Model, sites: Sequence[Boundary], nudge: float) -> onnx.ModelProto:
    """A copy in which the tensors at both ends of each site are slightly off."""
    model = Model(clone(original.proto), original.weights)
    copies = model.scopes
    originals = original.scopes  # only these know the types
    for site in sites:
        graph = copies[site.scope]
        data = list(site.inputs)[: site.data]
        for name in (*data, *site.outputs):
            producer = graph.original_producer(name)
            if producer is None or producer.graph is not graph or producer.bodies:
                continue
            dtype = originals[site.scope].fact(name).dtype
            if dtype in FLOATS:
                _nudge_result(producer, name, dtype, nudge)
    model.commit()
    model.proto.ir_version = max(model.proto.ir_version, 4)
    return model.proto


def nudged_inputs(inputs: dict[str, Any], seed: int) -> dict[str, Any]:
    """Each float one step up or down. A mask of ones stays as it is."""
    rng = np.random.default_rng(seed)
    nudged = dict(inputs)
    for name, value in inputs.items():
        is_float = isinstance(value, np.ndarray) and value.dtype.kind == "f"
        if is_float and not (value == 1).all():
            towards = np.asarray(rng.choice([-np.inf, np.inf], value.shape), value.dtype)
            nudged[name] = np.asarray(np.nextafter(value, towards))
    return nudged


def _nudge_result(node: Node, name: str, dtype: int, nudge: float) -> None:
    """Turn a node's result x into x + x · δ · sin(k · x): an error that each run repeats."""
    exact = node.graph.model.new_name("exact")
    renamed = onnx.NodeProto()
    renamed.CopyFrom(node.proto)
    renamed.output[node.outputs.index(name)] = exact

    build = Builder(node.graph, "noise")
    build.nodes.append(renamed)
    as_float = build.op("Cast", exact, to=FLOAT)
    phase = build.op("Mul", as_float, build.constant(7919 + nudge, np.float32))
    share = build.op("Mul", build.op("Sin", phase), build.constant(nudge * ULP[dtype], np.float32))
    error = build.op("Mul", exact, build.op("Cast", share, to=dtype))
    build.finish(build.op("Add", exact, error), name)
    splice(node.graph, [node], build.nodes, build.tensors, node.graph.opset)
