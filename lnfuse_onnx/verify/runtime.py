"""onnxruntime, with its silent fall-backs turned into errors."""

from __future__ import annotations

import contextlib
import copy
import io
import os
import re
import warnings
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, TimeoutError
from functools import cache
from pathlib import Path
from typing import Any

import onnx
from onnx import helper

from ..errors import LnfuseError, first_line
from ..graph.graph import STANDARD
from ..graph.shapes import schema_of

try:
    import onnxruntime as ort

    version: str = ort.__version__
except (ImportError, AttributeError) as error:
    raise LnfuseError(
        f"onnxruntime does not import ({first_line(error)}). Uninstall both onnxruntime and "
        "onnxruntime-gpu, then install one of them"
    ) from None

_PROVIDERS: dict[str, tuple[str, dict[str, str]]] = {
    "cpu": ("CPUExecutionProvider", {}),
    "cuda": ("CUDAExecutionProvider", {"use_tf32": "0"}),
}
_FATAL_ONLY = 4


class Unrunnable(Exception):
    """onnxruntime cannot load or run a model."""

    @property
    def for_memory(self) -> bool:
        return any(
            words in str(self) for words in ("Failed to allocate", "bad_alloc", "out of memory")
        )


class TooSlow(Unrunnable):
    """A run was stopped, as a model may loop for ever."""


class Session:
    """A loaded model. The optimiser is off unless asked for: it would fuse the reference too."""

    def __init__(
        self,
        model: bytes,
        provider: str = "cpu",
        *,
        folder: Path | None = None,
        optimise: bool = False,
        small: bool = False,
    ) -> None:
        options = ort.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.enable_cpu_mem_arena = not small
        options.intra_op_num_threads = 1 if small else 0
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if not optimise:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if folder:
            key = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(key, str(folder))
        name = _PROVIDERS[provider][0]
        try:
            with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
                warnings.simplefilter("ignore")
                self._session = ort.InferenceSession(
                    model, options, providers=[_PROVIDERS[provider]], enable_fallback=False
                )
        except Exception as error:  # its error types share no other base
            raise Unrunnable(_brief(error)) from None
        if name not in self._session.get_providers():
            raise _missing(name, "onnxruntime fell back to the CPU")
        self._session.disable_fallback()

    def run(self, feeds: Mapping[str, Any], seconds: float = 0) -> list[Any]:
        options = ort.RunOptions()
        options.log_severity_level = _FATAL_ONLY
        try:
            if not seconds:
                return list(self._session.run(None, dict(feeds), options))
            # In a thread, so that this one can still be interrupted, and can stop it.
            with ThreadPoolExecutor(1) as pool:
                try:
                    running = pool.submit(self._session.run, None, dict(feeds), options)
                    # A copy lets the session's memory go with the session.
                    return list(copy.deepcopy(running.result(seconds)))
                finally:
                    options.terminate = True
        except TimeoutError:
            raise TooSlow(f"it was stopped after {seconds:.0f} seconds") from None
        except Exception as error:
            raise Unrunnable(_brief(error)) from None


def silence() -> None:
    """Stop onnxruntime's process-wide log: what it prints of a failed run, we report ourselves."""
    ort.set_default_logger_severity(_FATAL_ONLY)


def _brief(error: Exception) -> str:
    return first_line(Exception(re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error))))


def _missing(name: str, cause: str) -> LnfuseError:
    return LnfuseError(
        f"{name} is not available: {cause}. onnxruntime and onnxruntime-gpu overwrite each other, "
        "so after installing lnfuse run `pip uninstall -y onnxruntime onnxruntime-gpu` and then "
        '`pip install "onnxruntime-gpu[cuda,cudnn]"`'
    )


def _probe(opset: int) -> bytes:
    text = f'<ir_version: 8, opset_import: ["": {opset}]> '
    text += "g (float[1] x) => (float[1] y) {y = Neg(x)}"
    return onnx.parser.parse_model(text).SerializeToString()


def require(provider: str) -> None:
    """Make sure that a session really gets this provider."""
    if provider == "cpu":
        return
    name = _PROVIDERS[provider][0]
    if name in ort.get_available_providers() and hasattr(ort, "preload_dlls"):
        with contextlib.redirect_stdout(io.StringIO()):
            ort.preload_dlls()  # finds the CUDA libraries that pip installed
    try:
        Session(_probe(17), provider, small=True)
    except Unrunnable as error:
        raise _missing(name, str(error)) from None


@cache
def newest_opset() -> int:
    for opset in range(onnx.defs.onnx_opset_version(), 17, -1):
        with contextlib.suppress(Unrunnable):
            Session(_probe(opset), small=True)
            return opset
    return 17


@cache
def _kernels() -> dict[str, list[tuple[int, int]]]:
    found: dict[str, list[tuple[int, int]]] = {}
    for kernel in ort.capi._pybind_state.get_all_opkernel_def():
        if kernel.provider == _PROVIDERS["cpu"][0] and not kernel.domain:
            found.setdefault(kernel.op_name, []).append(kernel.version_range)
    return found


@cache
def loses_kernel(op: str, start: int, end: int) -> bool:
    """Whether onnxruntime runs an operator in one opset, and not in a later one."""

    def runs(opset: int) -> bool:
        schema = schema_of(op, opset)
        if schema is None or schema.has_function or schema.has_context_dependent_function:  # type: ignore[attr-defined]
            return True
        since = schema.since_version
        # A kernel with no last version serves only the schema that it starts at.
        ranges = _kernels().get(op, ())
        return any(first == since or first <= since <= last < 1000 for first, last in ranges)

    return runs(start) and not runs(end)


def runnable_ir(model: onnx.ModelProto) -> int:
    """The lowest IR version for a model that is made only to be run."""
    standard = [entry for entry in model.opset_import if entry.domain in STANDARD]
    return max(8, helper.find_min_ir_version_for(standard, ignore_unknown=True))


def available_memory() -> float:
    """Bytes that this process may still take, as far as the system tells."""
    room = float("inf")
    with contextlib.suppress(AttributeError, ValueError, OSError):
        room = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, IndexError):
        room = int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) * 1024
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            room = min(room, int(Path(limit).read_text()))
    with contextlib.suppress(ImportError):
        import resource

        if (cap := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            room = min(room, cap)
    return room
