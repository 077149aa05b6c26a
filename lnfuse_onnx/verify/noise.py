"""Round a model otherwise, to see how much it amplifies rounding by itself."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from ..base.dtypes import BFLOAT16, DOUBLE, FLOAT, FLOAT16, FLOATS, ULP
from ..base.protos import clone
from ..graph.build import Builder
from ..graph.model import Model
from ..graph.site import Boundary

NUDGES = {DOUBLE: (1e7, 1e8, 1e9), FLOAT: (1, 4, 16, 64), FLOAT16: (1, 2, 4), BFLOAT16: (1, 2)}
"""In units of the last place, up to about what the site check allows."""


def nudged_model(original: Model, sites: Sequence[Boundary], nudge: float) -> onnx.ModelProto:
    """A copy in which the tensors at both ends of each site are slightly off."""
    model = Model(clone(original.proto), original.weights)
    graphs, typed = ({graph.key: graph for graph in each.graphs} for each in (model, original))
    for site in sites:
        graph = graphs[site.scope]
        for name in (*list(site.inputs)[: site.data], *site.outputs):
            node, dtype = graph.producer(name), typed[site.scope].fact(name).dtype
            if node and node.graph is graph and not node.bodies and dtype in FLOATS:
                build, exact = Builder(graph, "noise"), model.new_name("exact")
                build.nodes.append(onnx.NodeProto.FromString(node.proto.SerializeToString()))
                build.nodes[0].output[node.outputs.index(name)] = exact
                build.finish(_nudged(build, exact, dtype, nudge), name)
                build.replace([node])
    model.commit()
    model.proto.ir_version = max(model.proto.ir_version, 4)
    return model.proto


def nudged_inputs(inputs: dict[str, Any], seed: int) -> dict[str, Any]:
    """Each float one step up or down. A mask of ones stays as it is."""
    rng, moved = np.random.default_rng(seed), dict(inputs)
    for name, value in inputs.items():
        if isinstance(value, np.ndarray) and value.dtype.kind == "f" and not (value == 1).all():
            towards = rng.choice([-np.inf, np.inf], value.shape)
            moved[name] = np.asarray(np.nextafter(value, np.asarray(towards, value.dtype)))
    return moved


def _nudged(build: Builder, name: str, dtype: int, nudge: float) -> str:
    """x + x · δ · sin(k · x): a rounding error that is the same in every run."""
    phase = build.op(
        "Mul", build.op("Cast", name, to=FLOAT), build.constant(7919 + nudge, np.float32)
    )
    share = build.op("Mul", build.op("Sin", phase), build.constant(nudge * ULP[dtype], np.float32))
    return build.op("Add", name, build.op("Mul", name, build.op("Cast", share, to=dtype)))
