"""The options of a run, checked once. Each is named after its flag."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx

from .base.errors import LnfuseError
from .base.rules import RULES
from .execute.protocol import PROVIDER_MODULES
from .targets.catalogue import TARGETS


@dataclass
class Options:
    opset: int | None = None
    target: str = "onnx"
    enable: Sequence[str] = ()
    disable: Sequence[str] = ()
    exclude: Sequence[str] = ()
    approximate: bool = False
    expand: bool = False
    float16: str | None = None
    rules: Sequence[Any] = ()
    verify: str = "auto"
    provider: Sequence[str] = ("cpu",)
    inputs: Any = None
    shape: Mapping[str, Sequence[int]] = field(default_factory=dict)
    seed: int = 0
    tolerance: float | None = None
    bench: bool = False
    strict: bool = False
    accept: Sequence[str] = ()
    report: Sequence[str | os.PathLike[str]] = ()

    def __post_init__(self) -> None:
        from .passes.fuse.rules.custom import Rule

        for name in ("enable", "disable", "exclude", "accept", "provider", "report", "rules"):
            value = getattr(self, name)
            alone = isinstance(value, str | os.PathLike | Rule)
            setattr(self, name, (value,) if alone else tuple(value))
        self.provider = tuple(dict.fromkeys(self.provider)) or ("cpu",)
        self._check_rules()
        _choose("target", [self.target], TARGETS)
        _choose("verification", [self.verify], ("auto", "sites", "model", "none"))
        _choose("float16 job", [self.float16 or "check"], ("check", "convert"))
        if self.float16 == "convert" and not self.inputs:
            raise LnfuseError(
                "--float16 convert needs real samples, as it goes by their ranges. Give --inputs"
            )
        _choose("provider", self.provider, tuple(PROVIDER_MODULES))
        if self.tolerance is not None and not 0 <= self.tolerance < math.inf:
            raise LnfuseError(f"the tolerance is {self.tolerance}. Give a finite number from 0 up")
        if self.seed < 0:
            raise LnfuseError(f"the seed is {self.seed}. Give a whole number from 0 up")
        if not isinstance(self.shape, Mapping):
            raise LnfuseError("`shape` is no mapping. Give one, as in {'input_ids': (1, 128)}")
        for name, shape in self.shape.items():
            if not isinstance(shape, Sequence) or not all(
                isinstance(n, int) and n >= 0 for n in shape
            ):
                raise LnfuseError(f"the shape of '{name}' is {shape}. Give lengths, as in (1, 128)")
        opsets = TARGETS[self.target].opsets
        if self.opset is not None and self.opset not in opsets:
            side = f"at least {opsets[0]}" if self.opset < opsets[0] else f"at most {opsets[-1]}"
            raise LnfuseError(f"--opset is {self.opset}. For the target {self.target}, give {side}")

    def _check_rules(self) -> None:
        from .passes.fuse.rules.custom import Rule

        for rule in self.rules:
            if not isinstance(rule, Rule) or (rule.opset or 0) > onnx.defs.onnx_opset_version():
                raise LnfuseError("each of `rules` must be a Rule, with an opset that onnx knows")
        names = {rule.name for rule in RULES} | {rule.name for rule in self.rules}
        _choose("rule", [*self.enable, *self.disable], names)
        if self.expand and self.enable:
            raise LnfuseError("--expand fuses nothing, so --enable has no effect. Choose one")
        if both := sorted(set(self.enable) & set(self.disable)):
            raise LnfuseError(f"{both[0]} is both enabled and disabled. Choose one")


def _choose(what: str, given: Sequence[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise LnfuseError(
                f"there is no {what} '{name}'. Choose from {', '.join(sorted(known))}"
            )
