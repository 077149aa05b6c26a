"""The original and the fused model, each ready to be run."""

from __future__ import annotations

from functools import cached_property

from ..base.limits import RESULT_PATIENCE
from ..files.weights import Weights
from ..graph.model import Model
from .options import CheckOptions
from .runnable import Runnable


class Pair:
    """Asking for `original` or `fused` raises Unrunnable if no runtime can be given that model."""

    def __init__(
        self, before: Model, after: Model, weights: Weights, options: CheckOptions
    ) -> None:
        self.before, self.after = before, after
        self.weights, self.options = weights, options

    @cached_property
    def original(self) -> Runnable:
        return Runnable(self.before.proto, self.weights, self.options)

    @cached_property
    def fused(self) -> Runnable:
        return Runnable(self.after.proto, self.weights, self.options, RESULT_PATIENCE)
