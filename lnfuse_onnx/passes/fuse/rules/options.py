"""The options that the driver reads. Each is named after its flag."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from .custom import Rule


@dataclass
class RuleOptions:
    opset: int | None = None
    target: str = "onnx"
    enable: Sequence[str] = ()
    disable: Sequence[str] = ()
    exclude: Sequence[str] = ()
    approximate: bool = False
    expand: bool = False
    float16: str | None = None
    rules: Sequence[Rule] = ()
