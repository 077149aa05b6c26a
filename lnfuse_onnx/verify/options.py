"""The options that the checks read. Each is named after its flag."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass
class CheckOptions:
    verify: str = "auto"
    provider: Sequence[str] = ("cpu",)
    inputs: Mapping[str, Any] | str | os.PathLike[str] | None = None
    shape: Mapping[str, Sequence[int]] = field(default_factory=dict)
    seed: int = 0
    tolerance: float | None = None
    bench: bool = False
