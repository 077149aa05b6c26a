"""The fused node of each kind. Its input already has the operator's layout and type."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import onnx

from ..base.dtypes import DOUBLE, FLOAT
from ..graph.site import Declined

if TYPE_CHECKING:
    from .emitter import Emitter

Maker = Callable[["Emitter", str, str], str]
"""From the emitter, the operator's name and its input, to its output."""

DOMAIN = "ai.lnfuse"

_SIGMOID_MUL = f"""
<domain: "{DOMAIN}", opset_import: ["": 17]>
LayerNormSigmoidMul <axis, epsilon> (X, Scale, B) => (Y) {{
    Normalised = LayerNormalization <axis: int = @axis, epsilon: float = @epsilon> (X, Scale, B)
    Gate = Sigmoid (Normalised)
    Y = Mul (X, Gate)
}}"""


def layer(emit: Emitter, name: str, x: str) -> str:
    return emit.build.op(name, x, emit.scale(), emit.bias(), axis=emit.axis, epsilon=emit.epsilon)


def rms(emit: Emitter, name: str, x: str) -> str:
    # Inside a function, onnxruntime's own operator crashes it unless stash_type is given.
    stash = FLOAT if name == "SimplifiedLayerNormalization" else None
    scale = emit.scale()
    return emit.build.op(name, x, scale, axis=emit.axis, epsilon=emit.epsilon, stash_type=stash)


def instance(emit: Emitter, name: str, x: str) -> str:
    return emit.build.op(name, x, emit.scale(), emit.bias(), epsilon=emit.epsilon)


def group(emit: Emitter, name: str, x: str) -> str:
    # Unlike the other operators, this one narrows float64 to float32 unless it is told not to.
    stash = DOUBLE if emit.dtype == DOUBLE else None
    inputs = (x, emit.scale(), emit.bias())
    groups = emit.fusion.groups
    return emit.build.op(name, *inputs, num_groups=groups, epsilon=emit.epsilon, stash_type=stash)


def sigmoid_mul(emit: Emitter, name: str, x: str) -> str:
    emit.build.function(onnx.parser.parse_function(_SIGMOID_MUL))
    inputs = (x, emit.scale(), emit.bias())
    return emit.build.op(name, *inputs, domain=DOMAIN, axis=emit.axis, epsilon=emit.epsilon)


def skip(emit: Emitter, name: str, x: str) -> str:
    fusion = emit.fusion
    affine = [emit.scale(), emit.bias()] if fusion.norm.centred else [emit.scale()]
    if any(x in node.input for node in emit.build.nodes):
        raise Declined("target-unsupported", "its last axis is dynamic", "a known length")
    result = emit.build.op(
        name, *fusion.addends, *affine, domain="com.microsoft", epsilon=emit.epsilon
    )
    if emit.keeps_sum:
        emit.build.nodes[-1].output.extend(["", "", x])
    return result


def mmdeploy(emit: Emitter, name: str, x: str) -> str:
    """The operator has no axis: mmdeploy's converter takes the size from the weight's length."""
    fusion, norm = emit.fusion, emit.fusion.norm
    if len(fusion.along) > 1:
        found = f"it normalises {len(fusion.along)} axes"
        raise Declined("target-unsupported", found, f"one, as {name} has no axis")
    if fusion.order[0] != 0:
        found = "it normalises the batch axis"
        raise Declined("target-unsupported", found, "another, as ncnn's tensors have no batch")
    if (norm.scale.is_all(1) and norm.bias.is_all(0)) or not fusion.whole:
        found = "it has no scale or bias along its axis other than ones and zeros"
        needed = "one, as mmdeploy's converter drops the size along with such an affine"
        raise Declined("target-unsupported", found, needed)
    domain, op_type = name.split("::")
    inputs = (x, emit.scale(), emit.bias())
    return emit.build.op(op_type, *inputs, domain=domain, affine=1, epsilon=emit.epsilon)
