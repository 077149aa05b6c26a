"""The original and the fused model, each ready to be run."""

from __future__ import annotations

from functools import cached_property

import onnx

from ..base.limits import RESULT_PATIENCE
from ..execute.emulate import has_float16
from ..execute.runner import Runnable
from ..files.weights import Weights
from ..graph.model import Model
from ..options import Options


class Pair:
    """Asking for `original` or `fused` raises Unrunnable if no runtime can be given that model."""

    def __init__(self, before: Model, after: Model, weights: Weights, options: Options) -> None:
        self.before, self.after = before, after
        self.weights, self.options = weights, options
        self.is_half = has_float16(before)
        """If so, the reference is the original widened to float32, as its own may overflow."""

    def reference(self, proto: onnx.ModelProto, slack: float = 1) -> Runnable:
        """The original, or a copy of it with something added, as the reference."""
        return Runnable(
            proto, self.weights, self.options, slack, "widened" if self.is_half else "kept"
        )

    @cached_property
    def original(self) -> Runnable:
        return Runnable(self.before.proto, self.weights, self.options)

    @cached_property
    def fused(self) -> Runnable:
        return Runnable(self.after.proto, self.weights, self.options, RESULT_PATIENCE)
