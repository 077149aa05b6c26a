"""The rules, one file each, and the one driver that applies them.

This list imports no rule until it is used, so that `lnfuse --help` does not wait for onnx.
"""

from __future__ import annotations

from importlib import import_module
from typing import Any, NamedTuple


class BuiltIn(NamedTuple):
    """A rule whose file, of the same name, defines ANCHOR, OPERATORS and `propose`."""

    name: str
    default: bool
    """Whether it is on without `--enable`."""
    suggested: bool = False
    """Whether it looks even when it is off, so that the summary can name it where it fits."""

    @property
    def module(self) -> Any:
        return import_module(f".{self.name.replace('-', '_')}", __name__)


RULES = (
    BuiltIn("sigmoid-mul", default=False, suggested=True),
    BuiltIn("skip-norm", default=False, suggested=True),
    BuiltIn("group-norm", default=False, suggested=True),
    BuiltIn("instance-norm", default=True),
    BuiltIn("layer-norm", default=True),
    BuiltIn("rms-norm", default=True),
    BuiltIn("gelu", default=False),
)
"""In the order in which they are tried: the rule that takes in the most comes first."""

EXPAND = BuiltIn("expand", default=True)
"""With `--expand`, it takes the place of all the others."""
