"""onnxruntime's CPU provider: the reference for every other back end."""

from __future__ import annotations

from .ort import VERSION as VERSION
from .ort import OrtModel, session_options
from .protocol import Settings


def load(model: bytes, settings: Settings) -> OrtModel:
    return OrtModel(model, session_options(settings), "CPUExecutionProvider")
