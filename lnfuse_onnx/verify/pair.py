"""The original and the fused model, each ready to be run."""

from __future__ import annotations

from functools import cached_property

from ..graph.model import Model
from ..limits import RESULT_PATIENCE
from ..options import Options
from .runnable import Runnable


class Pair:
    """Asking for `original` or `fused` raises Unrunnable if no runtime can be given that model."""

    def __init__(self, before: Model, after: Model, options: Options) -> None:
        self.before, self.after, self.options = before, after, options

    @cached_property
    def original(self) -> Runnable:
        return Runnable(self.before.proto, self.before.weights, self.options)

    @cached_property
    def fused(self) -> Runnable:
        return Runnable(self.after.proto, self.after.weights, self.options, RESULT_PATIENCE)
