"""Write a model, streaming its weights from the files that they were left in."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import onnx

from ..base.errors import LnfuseError
from ..base.protos import tensors
from . import wire
from .load import Source, data_files, is_model
from .loaded import LoadedFile, Span, Stamp
from .staging import Staging, same_entry
from .text import as_text, text_format
from .weights import Weights

_PROTOBUF_LIMIT = 2**31 - 1


def save(
    source: Source, model: onnx.ModelProto, path: Path, staging: Staging, *, carried: bool = False
) -> Path:
    """Stage `model`, which is the source's own or an edited copy, and give the staged file.

    `carried` says that the caller brings the data files along under the names that they have.
    """
    weights = source.weights
    assert weights.path and weights.file
    _check_not_data(path, weights)
    if path.resolve() == weights.file.path or same_entry(weights.path, path):
        staging.expect(path, weights.file.stamp)
    if carried and weights.files:
        staging.retire(path)
    entries = (entry for tensor in tensors(model) for entry in tensor.external_data)
    locations = [entry for entry in entries if entry.key == "location"]
    needed = {}
    for entry in locations:
        if entry.value in weights.files:
            needed[entry.value] = weights.files[entry.value]
    moved = {} if carried else _stage_data(weights, needed, path, staging)

    format_name = text_format(path)
    unchanged = model is source.model and not moved
    if unchanged and format_name == text_format(weights.path):
        return staging.write(path, weights.file.whole().chunks())
    for entry in locations:
        entry.value = moved.get(entry.value, entry.value)
    chunks = _binary(model, weights)
    if format_name:
        whole = onnx.ModelProto.FromString(b"".join(chunks))
        return staging.write(path, [as_text(whole, format_name, path)])
    return staging.write(path, chunks)


def _check_not_data(path: Path, weights: Weights) -> None:
    assert weights.path
    for location, file in weights.files.items():
        if same_entry(path, weights.path.parent / location) or same_entry(path, file.path):
            raise LnfuseError(f"{path} is one of the model's data files. Choose another name")


def _binary(model: onnx.ModelProto, weights: Weights) -> Iterator[bytes]:
    assert weights.file
    written = 0
    for piece in wire.restore(model.SerializeToString(), weights.key):
        written += len(piece) if isinstance(piece, bytes) else piece.length
        if written > _PROTOBUF_LIMIT:
            raise LnfuseError("the result would exceed 2 GiB. Save the model with external data")
        if isinstance(piece, bytes):
            yield piece
        else:
            yield from Span(weights.file, piece.offset, piece.length).chunks()


def _stage_data(
    weights: Weights, needed: dict[str, LoadedFile], path: Path, staging: Staging
) -> dict[str, str]:
    """Copy each needed data file to lie beside `path`, and give the locations that changed."""
    source = weights.path
    assert source
    home = source.parent.resolve()
    # A model that takes the place of a link can no longer reach data that is linked elsewhere.
    reachable = all(real.path.is_relative_to(home) for real in needed.values())
    if not needed or (same_entry(source, path) and reachable):
        for location, real in needed.items():
            staging.need(path.parent / location, real.stamp)
        return {}
    in_use = {(source.parent / name).resolve() for name in weights.files}
    replaceable = _data_of(path)
    moved: dict[str, str] = {}
    taken = {path}
    for location, real in needed.items():
        for name in _names(location, source, path):
            file = path.parent / name
            occupant = Stamp.at(file)
            free = not os.path.lexists(file) or (
                name in replaceable and file.resolve() not in in_use
            )
            inside = file.parent.resolve().is_relative_to(path.parent.resolve())
            if free and inside and file not in taken:
                break
        if os.path.lexists(file):
            staging.retire(path)
        staging.expect(file, occupant)
        staging.write(file, real.whole().chunks())
        taken.add(file)
        if name != location:
            moved[location] = name
    return moved


def _names(location: str, source: Path, path: Path) -> Iterator[str]:
    """Names for the copy of a data file, the most natural first."""
    flat = PurePosixPath(location).name
    named_after_source = location.startswith((f"{source.stem}.", f"{source.stem}_"))
    if named_after_source and location.startswith(source.name):  # in.onnx.data → out.onnx.data
        yield path.name + location.removeprefix(source.name)
    elif named_after_source:  # in.bin → out.bin
        yield path.stem + location.removeprefix(source.stem)
    elif source.parent.resolve() != path.parent.resolve():
        yield location
    yield f"{path.name}.{flat}"
    yield from (f"{path.name}.{number}.{flat}" for number in itertools.count(1))


def _data_of(path: Path) -> set[str]:
    """The data files that belong to the model at `path` alone. No other file is overwritten."""
    own = data_files(path)
    if not own:
        return set()
    shared: set[Path] = set()
    for sibling in path.parent.iterdir():
        if is_model(sibling) and sibling.name != path.name:
            shared.update(data_files(sibling).values())
    return {location for location, real in own.items() if real not in shared}
