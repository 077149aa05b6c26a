"""Find, among the samples for several models, those for one of them."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ..base.errors import LnfuseError
from ..graph.model import Model
from .files import StoredSample
from .signature import Signature


def recording_folder(model: Path) -> Path:
    """Give the folder for a model's samples, as `unet/model` for `export/unet/model.onnx`."""
    return Path(model.absolute().parent.name, model.stem)


def recorded_for(path: Path, model: Model, samples: Sequence[StoredSample]) -> list[StoredSample]:
    """Give the samples whose folder is named after a model. Its own folder's name settles a tie."""
    wanted = recording_folder(path)
    named = [each for each in samples if Path(each.name).parent.name == wanted.name]
    closer = [each for each in named if Path(each.name).parent.parent.name == wanted.parent.name]
    return closer or [each for each in named if holds_inputs(each, model)]


def required_inputs(model: Model) -> list[str]:
    defaults = {tensor.name for tensor in model.proto.graph.initializer}
    return [name for name in model.main.inputs if name not in defaults]


def holds_inputs(sample: StoredSample, model: Model) -> bool:
    """Whether a sample has a value of the right type and shape for each of a model's inputs."""
    required = required_inputs(model)
    if sample.is_unnamed and len(required) != 1:
        return False
    given = sample.read(required)
    try:
        return not Signature(model.proto.graph, given, {}).missing()
    except LnfuseError:
        return False
