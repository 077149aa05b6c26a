"""What the passes have done to a model.

A pass is a function `apply(rewrite, context)`. It edits the model, and adds what it did to this
record. It may run models to choose among edits. It never decides whether the result is good enough:
the verifier does that.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import onnx

from ..graph.graph import Node
from ..graph.model import Model
from ..graph.site import Site
from ..reference.float16 import Float16Reference
from ..targets.target import Target


@dataclass
class Float16Models:
    """What the float16 pass hands to the verifier."""

    before: onnx.ModelProto
    """The original, as a plain converter would make it."""
    after: onnx.ModelProto
    """The converted model or, for a check, the fused one as a plain converter would make it."""
    is_written: bool
    """Whether `after` is the model that is written."""
    reference: Float16Reference
    record: dict[str, Any]
    """Keys for the report's `float16`."""
    site_peaks: dict[Site, float]
    warnings: list[str]
    advice: str
    """What a message adds if the model is broken in float16."""


@dataclass
class Rewrite:
    source: onnx.ModelProto
    """The model as it was loaded. Nothing edits it."""
    model: Model
    """An indexed copy, which fusing and the change of opset edit."""
    target: Target
    opset: int
    """The lowest opset that the edited model can have."""
    sites: list[Site] = field(default_factory=list)
    excluded: set[str] = field(default_factory=set)
    """The locations that --exclude has matched."""
    node_names: set[str] = field(default_factory=set)
    """The names and operators that --keep-float32 was tried on."""
    lacks_samples: bool = False
    """Whether it is one of several models, and --float16 has found no sample for it."""
    adapted: list[Node] = field(default_factory=list)
    """The nodes that were rewritten for another opset."""
    opset_warnings: list[str] = field(default_factory=list)
    warnings: Callable[[], Iterable[str]] = tuple
    notes: Callable[[], Iterable[str]] = tuple
    """These two describe the final nodes, and so are asked for after the last pass."""
    float16: Float16Models | Exception | None = None
    """An exception says why that pass gave up. The verifier may find a better cause."""

    @property
    def is_changed(self) -> bool:
        """Whether anything was fused, or the opset or the IR version changes."""
        versions = self.opset, self.model.proto.ir_version
        has_fusions = any(site.boundary for site in self.sites)
        return has_fusions or versions != (self.model.opset, self.source.ir_version)

    @property
    def unaccepted(self) -> list[Site]:
        """The sites that --strict objects to."""
        return [site for site in self.sites if site.objectionable and not site.accepted]

    @property
    def is_converted(self) -> bool:
        return self.written is not self.fused

    @property
    def fused(self) -> onnx.ModelProto:
        """The model before the float16 pass."""
        return self.model.proto if self.is_changed else self.source

    @property
    def written(self) -> onnx.ModelProto:
        """The model that is written if the verifier agrees."""
        if isinstance(self.float16, Float16Models) and self.float16.is_written:
            return self.float16.after
        return self.fused

    @cached_property
    def original(self) -> Model:
        return self.model.reindexed(self.source)
