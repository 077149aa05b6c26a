"""OpenCV's dnn module, on the CPU."""

from __future__ import annotations

import numpy as np
import onnx

from ..protocol import Feeds, SessionSettings
from .fixed import Program, compiles_when_run, not_installed

try:
    import cv2
except ImportError as error:
    raise not_installed("opencv", error) from None


@compiles_when_run
def load(model: onnx.ModelProto, settings: SessionSettings) -> Program:
    net = cv2.dnn.readNetFromONNX(np.frombuffer(model.SerializeToString(), np.uint8))
    outputs = [output.name for output in model.graph.output]

    def run(feeds: Feeds) -> list[object]:
        for name, value in feeds.items():  # a bare array of rank 3 would be read as an image
            net.setInput(cv2.Mat(value, wrap_channels=False), name)
        return list(net.forward(outputs))

    return Program(run)
