"""What the passes and the verifier are given, beside the model itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ..files.weights import Weights
from ..options import Options

Progress = Callable[[str], None]


class Context(NamedTuple):
    weights: Weights
    options: Options
    progress: Progress
    one_of_many: bool = False
    """Whether the samples serve several models, so that a name in one may be another model's."""
