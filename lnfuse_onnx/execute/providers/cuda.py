"""onnxruntime's CUDA provider, with TF32 off so that float32 means float32."""

from __future__ import annotations

import ctypes
import sys
from functools import cache
from pathlib import Path

from ...base.errors import first_line
from ..protocol import SessionSettings
from .ort import OrtModel, onnxruntime, session_options, unavailable

_NAME = "CUDAExecutionProvider"
_INSTALL = (
    "onnxruntime and onnxruntime-gpu overwrite each other, so after installing lnfuse run "
    "`pip uninstall -y onnxruntime onnxruntime-gpu` and then "
    '`pip install "onnxruntime-gpu[cuda,cudnn]"`'
)


def load(model: bytes, settings: SessionSettings) -> OrtModel:
    _require_installation()
    loaded = OrtModel(model, session_options(settings), _NAME, use_tf32="0")
    if _NAME not in loaded.session.get_providers():  # it falls back with only a warning
        raise unavailable(_NAME, _missing_library() or "onnxruntime fell back to the CPU", _INSTALL)
    return loaded


@cache
def _require_installation() -> None:
    if _NAME not in onnxruntime.get_available_providers():
        raise unavailable(_NAME, "the installed onnxruntime is built without CUDA", _INSTALL)
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        remedy = "Run on a machine with an NVIDIA GPU and its driver, or use --provider cpu"
        cause = f"NVIDIA's driver is missing ({first_line(error)})"
        raise unavailable(_NAME, cause, remedy) from None
    if status := driver.cuInit(0):
        remedy = "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or use --provider cpu"
        raise unavailable(_NAME, f"the driver finds no usable GPU (CUDA error {status})", remedy)
    onnxruntime.preload_dlls()  # finds the CUDA libraries that pip installed


def _missing_library() -> str | None:
    """What the system's loader says of the provider's own library."""
    folder = Path(onnxruntime.__file__).parent / "capi"
    for library in folder.glob("*onnxruntime_providers_cuda.*"):
        try:
            ctypes.CDLL(str(library))
        except OSError as error:
            return f"a library of CUDA or cuDNN is missing ({first_line(error)})"
    return None
