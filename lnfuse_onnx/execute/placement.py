"""Where a back end ran a model's nodes. One that lacks a kernel uses the CPU, and says nothing."""

from __future__ import annotations

import math
from collections.abc import Iterable

from .protocol import ProfiledNode


def off_device(steps: Iterable[ProfiledNode]) -> set[str]:
    """The operators that computed on the CPU. Arithmetic on shapes belongs there."""
    found = set()
    for step in steps:
        is_float = "float" in step.dtype.lower() or step.dtype == "double"
        if is_float and math.prod(step.shape) > 1 and not step.on_device:
            found.add(step.op)
    return found


def moved_off(operators: set[str], provider: str) -> str:
    return f"{', '.join(sorted(operators))} ran on the CPU, and not on {provider}"
