"""The JSON of Polygraphy's --save-inputs: one feed dict, or a list of them.

An array is an object whose "array" holds the bytes of a .npy in base64. Older versions wrote
those of a .npz of one array, and the oldest wrote them as Latin-1 text.
"""

from __future__ import annotations

import base64
import io
import json
import re
from pathlib import Path
from typing import Any

from ..base.dtypes import Array
from ..base.errors import LnfuseError
from .arrays import load_arrays

_REMEDY = "Write it with `polygraphy run MODEL --onnxrt --save-inputs FILE.json`"
_STRING_OR_BRACE = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"|[{}]')


def find_feeds(path: Path) -> list[range]:
    """The bytes of the file in which each feed dict lies."""
    places, outline = _outermost_objects(path)
    parsed = _parse(outline)
    if not places or parsed not in ({}, [{}] * len(places)):
        raise LnfuseError(f"it is not a list of Polygraphy's feed dicts. {_REMEDY}")
    return places


def read_feed(path: Path, place: range) -> dict[str, Array]:
    with path.open("rb") as file:
        file.seek(place.start)
        feed = _parse(file.read(len(place)))
    return {name: _array(name, encoded) for name, encoded in feed.items()}


def _outermost_objects(path: Path) -> tuple[list[range], bytes]:
    """Give the places of a JSON file's outermost objects, and its text with those emptied.

    A JSON parser would hold every sample at once. This holds one line, and no string spans two.
    """
    places = []
    outline = bytearray()
    depth = start = line_start = 0
    with path.open("rb") as file:
        for line in file:
            outside_from = 0
            for token in _STRING_OR_BRACE.finditer(line):
                if line.startswith(b"{", token.start()):
                    depth += 1
                    if depth == 1:
                        start = line_start + token.start()
                        outline += line[outside_from : token.end()]
                elif line.startswith(b"}", token.start()) and depth:
                    depth -= 1
                    if depth == 0:
                        places.append(range(start, line_start + token.end()))
                        outside_from = token.start()
            if depth == 0:
                outline += line[outside_from:]
            line_start += len(line)
    return places, bytes(outline)


def _parse(text: bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise LnfuseError(f"it is cut short, or is not JSON in UTF-8. {_REMEDY}") from None


def _array(name: str, encoded: Any) -> Array:
    if isinstance(encoded, dict) and encoded.get("polygraphy_class") == "Tensor":
        raise LnfuseError(
            f"input '{name}' is a pickled PyTorch tensor, and lnfuse unpickles nothing. Have the "
            "data loader give numpy arrays"
        )
    try:
        loaded = load_arrays(io.BytesIO(_decoded(encoded["array"])))
        if isinstance(loaded, dict):
            (loaded,) = loaded.values()
    except (ValueError, TypeError, KeyError):
        raise LnfuseError(
            f"'{name}' is not a plain array in Polygraphy's encoding. {_REMEDY}"
        ) from None
    return loaded


def _decoded(text: str) -> bytes:
    try:
        return base64.b64decode(text, validate=True)
    except ValueError:
        return text.encode("latin-1")
