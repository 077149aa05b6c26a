"""Which operator each back end wants for each kind of fusion, and within which limits."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ..base.dtypes import BFLOAT16, DOUBLE, FLOAT, FLOAT16, FLOATS
from . import operators
from .operators import Maker


@dataclass(frozen=True)
class Operator:
    name: str
    make: Maker
    opset: int
    """The lowest opset that has it."""
    dtypes: frozenset[int] = FLOATS
    raises_opset: bool = True
    """Whether a model is raised to that opset unasked."""


@dataclass(frozen=True)
class Target:
    operators: Mapping[str, Operator]
    opsets: range = range(7, 1000)
    keeps_opset: bool = False
    stored_affine: bool = False
    """Whether the scale and the bias must be initializers."""


# onnxruntime has no InstanceNormalization for float64 or bfloat16.
_STANDARD = {
    "layer": Operator("LayerNormalization", operators.layer, 17),
    "instance": Operator(
        "InstanceNormalization", operators.instance, 7, frozenset({FLOAT, FLOAT16})
    ),
    "group": Operator("GroupNormalization", operators.group, 21),
    # Several back ends stop below opset 23, and onnxruntime loses kernels there.
    "rms": Operator("RMSNormalization", operators.rms, 23, raises_opset=False),
}
_GATED = {"sigmoid-mul": Operator("LayerNormSigmoidMul", operators.sigmoid_mul, 17)}
_NO_DOUBLE = frozenset({FLOAT, FLOAT16, BFLOAT16})
_ONNXRUNTIME = {
    "rms": Operator("SimplifiedLayerNormalization", operators.rms, 7),
    "skip-layer": Operator("SkipLayerNormalization", operators.skip, 7, _NO_DOUBLE),
    "skip-rms": Operator("SkipSimplifiedLayerNormalization", operators.skip, 7, _NO_DOUBLE),
}

TARGETS = {
    "onnx": Target(_STANDARD | _GATED),
    "onnxruntime": Target(_STANDARD | _GATED | _ONNXRUNTIME),
    "tensorrt": Target(
        {kind: replace(op, dtypes=op.dtypes - {DOUBLE}) for kind, op in _STANDARD.items()},
        opsets=range(9, 25),
    ),
    "ncnn": Target(
        {
            "layer": Operator("mmdeploy::LayerNorm", operators.mmdeploy, 7, frozenset({FLOAT})),
            "instance": replace(_STANDARD["instance"], dtypes=frozenset({FLOAT})),
        },
        keeps_opset=True,
        stored_affine=True,
    ),
}
