"""The options that the checks read. Each is named after its flag."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..inputs.files import Inputs


@dataclass
class CheckOptions:
    verify: str = "auto"
    provider: Sequence[str] = ("cpu",)
    inputs: Inputs = None
    shape: Mapping[str, Sequence[int]] = field(default_factory=dict)
    seed: int = 0
    tolerance: float | None = None
    float16: str | None = None
    bench: bool = False
