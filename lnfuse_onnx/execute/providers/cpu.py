"""onnxruntime's CPU provider: the reference for every other back end."""

from __future__ import annotations

from ..protocol import Settings
from .ort import VERSION as VERSION
from .ort import OrtModel, session_options


def load(model: bytes, settings: Settings) -> OrtModel:
    return OrtModel(model, session_options(settings), "CPUExecutionProvider")
