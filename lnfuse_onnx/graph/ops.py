"""The families of operators, each named once. The names are those of `Node.op`."""

from __future__ import annotations

from ..base.protos import OWN_DOMAIN

CASTS = frozenset({"Cast", "CastLike"})
RESHAPES = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze"})
MOVEMENTS = RESHAPES | {"Concat", "Expand", "Gather", "Identity", "Slice", "Transpose"}
"""Operators that select, repeat or reorder elements, and change none."""
MEASUREMENTS = frozenset({"Shape", "Size"})

ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Div", "Sum", "Mean", "Max", "Min", "Mod"})
COMPARISONS = frozenset({"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
REDUCTIONS = frozenset(
    f"Reduce{kind}" for kind in ("Mean", "Sum", "SumSquare", "L1", "L2", "Max", "Min", "Prod")
)
ONNXRUNTIME_GELUS = frozenset(
    f"com.microsoft::{op}" for op in ("BiasGelu", "FastGelu", "Gelu", "QuickGelu")
)

LAYER_NORM = "LayerNormalization"
RMS_NORM = "RMSNormalization"
INSTANCE_NORM = "InstanceNormalization"
GROUP_NORM = "GroupNormalization"
SIMPLIFIED_NORM = "SimplifiedLayerNormalization"
"""onnxruntime's RMSNorm. It is in the standard domain, though onnx does not define it."""
SKIP_LAYER_NORM = "com.microsoft::SkipLayerNormalization"
SKIP_RMS_NORM = "com.microsoft::SkipSimplifiedLayerNormalization"
MMDEPLOY_NORM = "mmdeploy::LayerNorm"
GATED_NORM = f"{OWN_DOMAIN}::LayerNormSigmoidMul"

LAST_AXES_NORMS = frozenset({LAYER_NORM, RMS_NORM, SIMPLIFIED_NORM, MMDEPLOY_NORM, GATED_NORM})
"""The norms over the axes from `axis` to the last, whose operands are x, a scale and a bias."""
CHANNEL_NORMS = frozenset({INSTANCE_NORM, GROUP_NORM})
SKIP_NORMS = frozenset({SKIP_LAYER_NORM, SKIP_RMS_NORM})
"""The norms of a sum of two operands. That sum is their fourth output."""
NORMS = LAST_AXES_NORMS | CHANNEL_NORMS | SKIP_NORMS
RMS_NORMS = frozenset({RMS_NORM, SIMPLIFIED_NORM, SKIP_RMS_NORM})
"""The norms that do not take the mean away, and have no bias."""
