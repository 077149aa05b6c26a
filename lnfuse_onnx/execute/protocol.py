"""What the parent and the worker say to each other, and what a provider must offer."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

from ..base.providers import PROVIDERS

PROVIDER_MODULES = {name: f"{__package__}.providers.{name}" for name in PROVIDERS}
"""The module behind each `--provider`. It has `load(model: bytes, settings) -> Loaded`."""

GREETING = b"lnfuse worker ready\n"
"""What the worker writes before its first reply."""

Feeds = dict[str, Any]
"""A value for each of a model's inputs."""


class SessionSettings(NamedTuple):
    folder: str | None = None
    """Where the model's external data lies."""
    optimise: bool = False
    """The optimiser is off unless asked for, as it would fuse the reference too."""
    small: bool = False
    """Whether the model is too small to be worth threads or a memory pool."""
    load_only: bool = False
    """Whether the model will not run, so that its weights need not be read."""
    traced: bool = False
    """Whether `profile` will be asked for."""
    reuses_buffers: bool = True
    """Whether tensors whose lengths have the same names may share memory. Those lengths can differ,
    as in a decoder's dummy cache, and nodes that we have added would then fail."""
    in_order: bool = False
    """Whether the nodes run in the graph's order. Otherwise the CPU provider widens all the weights
    of a float16 model before it uses any."""
    stored: tuple[str, ...] = ()
    """The inputs that stand for constants. A provider that compiles stores what they are fed."""
    scratch: str = ""
    """A folder that exists while a traced or compiled model loads. The session sets it."""


class ProfiledNode(NamedTuple):
    """A node that ran."""

    name: str
    op: str
    on_device: bool
    """False if the provider handed it to the CPU."""
    dtype: str
    shape: tuple[int, ...]
    """The type and the shape of its first output."""


class Loaded(Protocol):
    """A model that a provider has loaded. Whatever it raises counts as a refusal."""

    def run(self, feeds: Feeds) -> list[Any]: ...

    def profile(self) -> list[ProfiledNode]:
        """Give the distinct nodes that have run. It can be asked once."""


class Unrunnable(Exception):
    """A provider does not load or run a model: it refuses, crashes or hangs."""

    @property
    def for_memory(self) -> bool:
        signs = ("Failed to allocate", "bad_alloc", "out of memory", "MemoryError", "in memory is")
        return any(sign in str(self) for sign in signs)


class WorkerEnded(Unrunnable):
    """The provider gave no answer, not even a refusal: it crashed, or was stopped."""


class TooSlow(WorkerEnded):
    """The worker was stopped, as a model may loop for ever."""
