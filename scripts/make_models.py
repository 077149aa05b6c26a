#!/usr/bin/env python3
"""Write the example models: make_models.py [FOLDER], by default models/."""

import sys
from pathlib import Path

import numpy as np
import onnx
from synthetic import Net, encoder


def mixed() -> onnx.ModelProto:
    """An instance norm, a channels-first LayerNorm, an RMSNorm, and one look-alike."""
    net, x = Net(), "x"
    for scope, shape, axes, form in (
        ("/stem", [8, 1, 1], [2, 3], "tensorflow"),
        ("/block", [8, 1, 1], [1], "torch"),
        ("/neck", [16], [-1], "rms"),
        ("/head", [16], [-1], "std"),
    ):
        net.scope = scope
        x = net.op("Conv", x, net.weight(8, 8, 3, 3, fan=72), pads=[1] * 4)
        net.scope += "/norm"
        x = net.norm(x, shape, axes, form)
    return net.model(["batch", 8, 16, 16])


def main() -> None:
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent.parent / "models"
    onnx.save(encoder(2, 32), folder / "encoder.onnx")
    onnx.save(encoder(1, 32, "tensorflow", dtype=np.float16), folder / "encoder_float16.onnx")
    onnx.save(mixed(), folder / "mixed.onnx")


if __name__ == "__main__":
    main()
