"""One file for each fusion: its formula, and when it applies."""

from . import group_norm, instance_norm, layer_norm, rms_norm, sigmoid_mul, skip_norm

RULES = tuple(
    module.RULE
    for module in (sigmoid_mul, skip_norm, group_norm, instance_norm, layer_norm, rms_norm)
)
"""In the order in which they are tried: the rule that takes in the most comes first."""
