"""Temporary files and folders, which only the process that made them removes."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..base.errors import LnfuseError
from .loaded import LoadedFile, Span, Stamp

_ALIGNMENT = 64


class ScratchFile(LoadedFile):
    """An append-only file, removed by `remove`, when it is dropped, or when the process ends.

    It has a path, and is on the drive of `model`, as onnxruntime maps both from one folder.
    """

    def __init__(self, model: Path) -> None:
        with _creating():
            folder = Path(tempfile.gettempdir()).resolve()
            if folder.anchor != model.anchor:
                folder = model.parent
            descriptor, name = tempfile.mkstemp(prefix=".lnfuse-", suffix=".tmp", dir=folder)
        self.remove = weakref.finalize(self, _remove, Path(name), os.getpid())
        os.close(descriptor)
        super().__init__(Path(name))
        self.close()

    def append(self, chunks: Iterable[bytes]) -> Span:
        try:
            with self.path.open("r+b") as file:
                end = file.seek(0, os.SEEK_END)
                start = file.seek(end + -end % _ALIGNMENT)
                file.writelines(chunks)
                return Span(self, start, file.tell() - start)
        except OSError as error:
            raise LnfuseError(
                f"cannot keep converted weights in {self.path.parent}: {error.strerror}. Free "
                "some space there, or set TMPDIR to another folder"
            ) from None
        finally:
            self.stamp = Stamp.at(self.path) or self.stamp
            self.size = self.stamp.size


class ScratchFolder:
    """A temporary folder, removed by `remove`, when it is dropped, or when the process ends."""

    def __init__(self) -> None:
        with _creating():
            self.path = Path(tempfile.mkdtemp(prefix="lnfuse-"))
        self.remove = weakref.finalize(self, _remove, self.path, os.getpid())


@contextlib.contextmanager
def _creating() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LnfuseError(
            f"cannot write a temporary file: {error.strerror}. Set TMPDIR to a writable folder"
        ) from None


def _remove(path: Path, creator: int) -> None:
    if os.getpid() != creator:  # a forked child inherits the finalizer, but not the file
        return
    shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        path.unlink()
