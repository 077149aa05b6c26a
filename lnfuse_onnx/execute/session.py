"""A model that is loaded in the worker, as the parent sees it."""

from __future__ import annotations

import contextlib
import itertools
import math
import weakref
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from ..base import address_space
from ..base.errors import LnfuseError
from ..base.limits import START_SECONDS
from ..base.providers import PROVIDERS
from ..files.scratch import ScratchFolder
from . import worker
from .protocol import (
    PROVIDER_MODULES,
    Feeds,
    ProfiledNode,
    SessionSettings,
    Unrunnable,
    WorkerEnded,
)

_numbers = itertools.count()

_COMPILING_PATIENCE = 10
"""A run may have to compile the model first, which may take this many times as long as loading."""


class SharedFeeds:
    """Feeds that many models are run on. They are sent once, and then stay in the worker."""

    def __init__(self, make: Callable[[], list[Feeds]]) -> None:
        self._number, self._make = next(_numbers), make
        self._child: worker.Worker | None = None

    def number_in(self, child: worker.Worker) -> int:
        """Give the number that the worker knows them by, and send them if it lacks them."""
        if child is not self._child:
            child.send(START_SECONDS, "keep", self._number, self._make())
            self._child = child
            weakref.finalize(self, child.released.append, self._number)
        return self._number


class Session:
    """One model, loaded on a provider in the worker.

    Every method raises Unrunnable if the provider refuses, crashes or takes over `seconds`.
    `meanwhile` is called while the model loads, and may use other sessions.
    """

    def __init__(
        self,
        model: bytes,
        provider: str,
        settings: SessionSettings,
        seconds: float,
        meanwhile: Callable[[], None] | None = None,
    ) -> None:
        self._number = next(_numbers)
        self._model, self._module = model, PROVIDER_MODULES[provider]
        self._settings, self._seconds = settings, seconds
        self._compiles = PROVIDERS[provider].compiles
        self._child: worker.Worker | None = None
        with worker.lock:
            self._loaded(meanwhile)

    def run(self, feeds: Feeds, seconds: float) -> list[Any]:
        return self.run_each([feeds], seconds)[0]

    def run_each(self, batch: list[Feeds], seconds: float) -> list[list[Any]]:
        """Make several runs in one call."""
        return list(self._call(seconds, "run_each", batch))

    def start_stacked(
        self, shared: SharedFeeds, stacked: Feeds, count: int, seconds: float
    ) -> worker.Reply:
        """Begin many runs, so that the caller can do other work in the meantime.

        Each of the `count` rows of `stacked` is run together with each of the shared feeds in turn.
        The reply has one array for each output, with the runs along its first axis.
        """
        with worker.lock:
            child = worker.current()
            if child is not self._child:
                child = self._loaded()
            kept = shared.number_in(child)
            return child.send(seconds, "run_stacked", self._number, kept, stacked, count)

    def time(self, feeds: Feeds, seconds: float) -> float:
        """The seconds that one run takes, without the way to the worker and back."""
        return float(self._call(seconds, "time", feeds))

    def profile(self) -> list[ProfiledNode]:
        """Give the nodes that have run. The session must be traced, and can be asked once."""
        return list(self._call(START_SECONDS, "profile"))

    def _call(self, seconds: float, name: str, *arguments: Any) -> Any:
        if self._compiles:
            seconds += _COMPILING_PATIENCE * self._seconds
        with worker.lock:
            return self._loaded().call(seconds, name, self._number, *arguments)

    def _loaded(self, meanwhile: Callable[[], None] | None = None) -> worker.Worker:
        """Give the worker, with this model in it. Another model's crash means a new load."""
        child = worker.idle()
        if child is not self._child:
            _version(child)  # the time that it takes to start does not count against the model
            with contextlib.ExitStack() as stack:
                settings, seconds = self._settings, self._seconds
                if settings.traced or self._compiles:  # a killed worker could not remove it
                    folder = ScratchFolder()
                    stack.callback(lambda: folder.remove())  # which also keeps it until then
                    settings = settings._replace(scratch=str(folder.path))
                if self._compiles:  # for now, it only imports the provider
                    seconds = START_SECONDS
                    weakref.finalize(self, stack.pop_all().close)
                arguments = self._number, self._module, self._model, settings
                if meanwhile:
                    child.call(seconds, "start_load", *arguments)
                    _call_while_loading(child, meanwhile)
                    child.call(seconds, "finish_load", self._number)
                else:
                    child.call(seconds, "load", *arguments)
            self._child = child
            weakref.finalize(self, child.released.append, self._number)
        return child


def _call_while_loading(child: worker.Worker, meanwhile: Callable[[], None]) -> None:
    """Call `meanwhile`, and raise if the worker has ended by then."""
    try:
        meanwhile()
    except BaseException:
        child.stop()  # or a crash of the load would be blamed on the next model
        raise
    if worker.idle() is not child:
        raise WorkerEnded("the worker ended while it was loading")


def version() -> str:
    """Give the version of onnxruntime."""
    with worker.lock:
        return _version(worker.idle())


@lru_cache(maxsize=1)
def _version(child: worker.Worker) -> str:
    try:
        return str(child.call(START_SECONDS, "version"))
    except (Unrunnable, LnfuseError) as cause:
        if address_space.limit() < math.inf:
            raise address_space.shortage("onnxruntime does not start") from None
        if isinstance(cause, LnfuseError):
            raise
        raise LnfuseError(
            f"onnxruntime does not start: {cause}. Check that `python -c 'import onnxruntime'` "
            "works, and otherwise install it again"
        ) from None
