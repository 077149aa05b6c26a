"""Whether there is room to run a model."""

from __future__ import annotations

import contextlib
import math
import os
from pathlib import Path

from ..base import address_space, limits
from ..graph.model import Model
from .protocol import Unrunnable


def refuse_huge_tensors(model: Model) -> None:
    """Raise Unrunnable if the model is known to compute a tensor that is too large."""
    for graph in model.graphs:
        shapes = {name: graph.fact(name).shape or () for name in graph.producers}
        sparse = [a.sparse_tensor for node in graph.nodes for a in node.proto.attribute[:]]
        sparse += getattr(graph.proto, "sparse_initializer", ())
        shapes |= {tensor.values.name: tuple(tensor.dims) for tensor in sparse if tensor.dims}
        for name, shape in shapes.items():
            if math.prod(dim for dim in shape if isinstance(dim, int)) > limits.MAX_COMPUTED:
                raise Unrunnable(
                    f"its tensor '{name}' has more than {limits.MAX_COMPUTED:,} elements"
                )


def available_memory() -> float:
    """Give the bytes that this process may still take, as far as the system tells."""
    room = float("inf")
    with contextlib.suppress(AttributeError, ValueError, OSError):
        room = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, IndexError):
        room = int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) * 1024
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            room = min(room, int(Path(limit).read_text()))
    return min(room, address_space.limit())
