"""Tensors whose bytes stay on disk, whether in the model file or beside it."""

from __future__ import annotations

import math
import os
import secrets
from pathlib import Path, PurePosixPath, PureWindowsPath

import onnx
from onnx import TensorProto, numpy_helper

from ..base.dtypes import Array, numpy_type
from ..base.errors import LnfuseError, damaged
from ..base.protos import tensors
from . import wire
from .loaded import LoadedFile, Span

_HELD_FILES = 64
"""How many of a model's files stay open. A process may be allowed as few as 256."""


class Weights:
    """Finds the bytes of one model's tensors. With no path, only those in memory can be read."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self.key = secrets.token_bytes(16)  # no file can forge a token
        self.file = LoadedFile(path) if path else None
        """The model's own file."""
        self.files: dict[str, LoadedFile] = {}
        """Each external location that the model names, and the real file behind it."""
        self._referred: set[LoadedFile] = set()

    def loaded(self) -> list[LoadedFile]:
        return [self.file, *self.files.values()] if self.file else []

    def close(self) -> None:
        """Let go of the files. They can still be read for as long as they stay at their paths."""
        for file in self.loaded():
            file.close()

    def check(self) -> None:
        """Raise if a file was rewritten, or if a path that `refer` gave out led to another."""
        for file in self.loaded():
            file.check(by_path=file in self._referred)

    def span(self, tensor: TensorProto) -> Span | None:
        """Where the tensor's bytes lie; None if they are in the tensor itself, or out of reach."""
        if self.file is None:
            return None
        if tensor.data_location != TensorProto.EXTERNAL:
            payload = wire.read_token(tensor.raw_data, self.key)
            return Span(self.file, payload.offset, payload.length) if payload else None
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        file = self.files.get(location) or self._locate(location)
        size = file.size
        try:
            offset = int(entries.get("offset") or 0)
            length = int(entries.get("length") or 0) or _byte_size(tensor)
            if not length and 0 not in tensor.dims:  # its type does not tell
                length = size - offset
            if offset < 0 or length < 0:
                raise ValueError
        except ValueError:
            raise damaged(f"tensor '{tensor.name}' has no valid offset and length") from None
        if length and offset + length > size:
            raise LnfuseError(
                f"its data file '{location}' is too short: it has {size:,} bytes, and tensor "
                f"'{tensor.name}' ends at {offset + length:,}. Download or copy that file again"
            )
        return Span(file, offset, length)

    def read(self, tensor: TensorProto) -> Array | None:
        """The tensor's values; None for external data that has no folder to be found in."""
        try:
            if span := self.span(tensor):
                if _byte_size(tensor) not in (0, span.length):
                    raise ValueError
                data = b"".join(span.chunks())
                tensor = TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=data)
            if tensor.data_location == TensorProto.EXTERNAL:
                return None
            return numpy_helper.to_array(tensor)
        except (ValueError, TypeError, KeyError, NotImplementedError):
            raise damaged(f"the data of tensor '{tensor.name}' does not fit its type") from None

    def embed(self, model: onnx.ModelProto) -> None:
        """Read every tensor's bytes into the model."""
        for tensor in tensors(model):
            if span := self.span(tensor):
                tensor.raw_data = b"".join(span.chunks())
                tensor.ClearField("external_data")
                tensor.ClearField("data_location")

    def refer(self, model: onnx.ModelProto) -> Path | None:
        """Make every tensor on disk an external one, relative to the folder that is returned.

        onnxruntime then maps the weights from where they lie, and no copy is written for it.
        What it computes counts only if `check` passes afterwards.
        """
        found = [(tensor, span) for tensor in tensors(model) if (span := self.span(tensor))]
        if not found:
            return None
        folder = Path(os.path.commonpath({span.file.path.parent for _, span in found}))
        for tensor, span in found:
            tensor.ClearField("external_data")
            if span.length < wire.LARGE:  # shape inference reads only what is embedded
                tensor.raw_data = b"".join(span.chunks())
                tensor.ClearField("data_location")
                continue
            self._referred.add(span.file)
            tensor.ClearField("raw_data")
            tensor.data_location = TensorProto.EXTERNAL
            location = span.file.path.relative_to(folder).as_posix()
            tensor.external_data.add(key="location", value=location)
            tensor.external_data.add(key="offset", value=str(span.offset))
            tensor.external_data.add(key="length", value=str(span.length))
        return folder

    def _locate(self, location: str) -> LoadedFile:
        assert self.path and self.file
        if not isinstance(location, str) or not location or "\0" in location:
            raise damaged("an external tensor names no data file")
        ways = (PurePosixPath(location), PureWindowsPath(location))
        if any(way.anchor or ".." in way.parts for way in ways):
            raise LnfuseError(
                f"its data location '{location}' is absolute or climbs out of the model's folder. "
                "Put the data beside the model, and save the model with a relative location"
            )
        file = self.path.parent / location
        if not file.is_file():
            raise LnfuseError(f"its data file '{location}' is missing. Put it beside the model")
        real = file.resolve()
        if not any(map(real.is_relative_to, (self.path.parent.resolve(), self.file.path.parent))):
            raise LnfuseError(
                f"its data file '{location}' is a link to a file outside the model's folder. "
                "Replace the link with a copy"
            )
        self.files[location] = loaded = LoadedFile(real)
        if len(self.files) >= _HELD_FILES:
            loaded.close()
        return loaded


def _byte_size(tensor: TensorProto) -> int:
    """The length that a tensor's shape implies; 0 for types that are packed or unknown."""
    try:
        dtype = numpy_type(tensor.data_type)
    except KeyError:
        return 0
    return math.prod(tensor.dims) * dtype.itemsize if dtype.kind in "fiubc" else 0
