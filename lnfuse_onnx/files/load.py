"""Read a model's graph, leave its weights on disk, and say what a file is when it is no model."""

from __future__ import annotations

import contextlib
import warnings
from dataclasses import dataclass
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from ..base.errors import LnfuseError, damaged, first_line
from ..base.protos import clone, tensors
from . import wire
from .loaded import Window, changed
from .weights import Weights

_EXPORT = "Export it to ONNX first"
_SIGNATURES = (
    (b"version https://git-lfs", "a Git LFS pointer, not the model. Run `git lfs pull`"),
    (b"<!doctype", "an HTML page. Download the raw file, not the page that shows it"),
    (b"<html", "an HTML page. Download the raw file, not the page that shows it"),
    (b"<?xml", f"an XML document. {_EXPORT}"),
    (b"pk\x03\x04", f"a zip archive or PyTorch checkpoint. Unpack it, or {_EXPORT.lower()}"),
    *((bytes([0x80, v]), f"a pickle or PyTorch checkpoint. {_EXPORT}") for v in range(2, 6)),
    (b"\x1f\x8b", "a gzip archive. Unpack it"),
    (b"\x89hdf", f"an HDF5 (Keras) file. {_EXPORT}"),
    (b"gguf", f"a GGUF file. {_EXPORT}"),
)
_MAX_BRACKETS = 200


@dataclass(frozen=True)
class Source:
    """A model whose large tensors are placeholders, and the means to read them."""

    model: onnx.ModelProto
    weights: Weights

    def whole(self) -> onnx.ModelProto:
        """A copy with every weight in memory."""
        model = clone(self.model)
        self.weights.embed(model)
        return model


def text_format(path: Path) -> str | None:
    """onnx's name for the text format that the file's ending stands for."""
    name = onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower())
    return None if name == "protobuf" else name


def load(path: Path) -> Source:
    """The model. Its files stay open until its weights are closed or dropped."""
    weights = _open(path)
    try:
        model = _parse(weights)
        _find_data(model, weights)
    except BaseException:
        weights.close()
        raise
    return Source(model, weights)


def _open(path: Path) -> Weights:
    if not path.exists():
        cause = "it is a link to a file that is gone" if path.is_symlink() else "no such file"
        raise LnfuseError(f"{cause}. Check the path")
    if not path.is_file():
        raise LnfuseError("it is not a regular file. Save the model to a file first")
    if path.stat().st_size == 0:
        raise LnfuseError("the file is empty. Download or copy it again")
    return Weights(path)


def _parse(weights: Weights) -> onnx.ModelProto:
    path, file = weights.path, weights.file
    assert path and file
    head = file.read(0, min(256, file.size))
    try:
        if (format_name := text_format(path)) and not head.startswith(b"\x08"):
            return parse_text(file.read(0, file.size), format_name)
        return onnx.ModelProto.FromString(wire.lift(Window(file), weights.key))
    except (DecodeError, ValueError) as error:
        raise LnfuseError(_identify(head) or _unreadable(head, error)) from None


def _find_data(model: onnx.ModelProto, weights: Weights) -> None:
    file = weights.file
    assert file
    if not (model.ir_version and model.HasField("graph") and model.opset_import):
        cause = "it is truncated or no ONNX model: it lacks an IR version, a graph or an opset"
        head = file.read(0, min(256, file.size))
        raise LnfuseError(_identify(head) or f"{cause}. Download or copy it again")
    for tensor in tensors(model):
        if any(dim < 0 for dim in tensor.dims):
            raise damaged(f"tensor '{tensor.name}' has a negative dimension")
        weights.span(tensor)  # refuses a missing, short or misplaced data file now
    if weights.files and not file.is_at_its_path():  # the data may be its successor's
        raise changed(file.path)


def is_model(path: Path) -> bool:
    """Whether a file that was found in a folder, and not named, counts as a model."""
    return path.suffix.lower() == ".onnx"


def data_files(path: Path) -> dict[str, Path]:
    """A model's data files by their location; none if it is no model that loads."""
    try:
        weights = load(path).weights
    except (LnfuseError, OSError):
        return {}
    weights.close()
    return {location: file.path for location, file in weights.files.items()}


def named_data(path: Path) -> set[Path]:
    """The paths that a model names as its data, even if some are missing or would be refused."""
    try:
        with contextlib.closing(_open(path)) as weights:
            model = _parse(weights)
    except (LnfuseError, OSError):
        return set()
    found: set[Path] = set()
    for tensor in tensors(model):
        for entry in tensor.external_data:
            if entry.key == "location" and isinstance(entry.value, str) and "\0" not in entry.value:
                found.add(path.parent / entry.value)
    return found


def parse_text(data: bytes, format_name: str) -> onnx.ModelProto:
    text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    depth = 0
    for character in text if format_name == "onnxtxt" else "":  # its parser has no limit
        depth += (character in "{(") - (character in "})")
        if depth > _MAX_BRACKETS:
            raise ValueError("brackets are nested too deeply")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            lines = text.replace("\r\n", "\n").replace("\r", "\n")
            return onnx.load_model_from_string(lines.encode(), format_name)
    except Exception as error:  # each format has a parser, and errors, of its own
        detail = error.args[0] if error.args else ""
        if isinstance(detail, bytes):
            raise ValueError(" ".join(detail.decode(errors="replace").split())) from None
        raise ValueError(first_line(error)) from None


def _identify(head: bytes) -> str | None:
    start = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if head[4:8] == b"ORTM":
        return "it is a .ort file, onnxruntime's own format. Use the .onnx that it was made from"
    if head[4:8] == b"TFL3":
        return f"it is a TensorFlow Lite model. {_EXPORT}"
    if head[8:10] == b'{"' and head[5:8] == b"\0\0\0":
        return f"it is a safetensors file, which has weights and no graph. {_EXPORT}"
    return next((f"it is {what}" for magic, what in _SIGNATURES if start.startswith(magic)), None)


def _unreadable(head: bytes, error: Exception) -> str:
    if isinstance(error, ValueError):
        return f"it is not a model in the text format of its ending: {first_line(error)}. Mend it"
    if head.startswith(b"\x08"):  # ir_version comes first
        return "it is a truncated or damaged ONNX model. Download or copy it again"
    return (
        "it is not an ONNX model. Check the path; a model in a text format needs the ending "
        ".onnxtxt, .textproto or .json"
    )
