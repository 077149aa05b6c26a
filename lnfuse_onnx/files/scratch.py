"""A temporary file for bytes that are too many to keep in memory."""

from __future__ import annotations

import contextlib
import os
import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path

from ..base.errors import LnfuseError
from .loaded import LoadedFile, Span, Stamp

_ALIGNMENT = 64


class ScratchFile(LoadedFile):
    """An append-only file, removed by `remove`, when it is dropped, or when the process ends.

    It has a path, and is on the drive of `model`, as onnxruntime maps both from one folder.
    """

    def __init__(self, model: Path) -> None:
        folder = Path(tempfile.gettempdir()).resolve()
        if folder.anchor != model.anchor:
            folder = model.parent
        descriptor, name = tempfile.mkstemp(prefix=".lnfuse-", suffix=".tmp", dir=folder)
        self.remove = weakref.finalize(self, _remove, Path(name))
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


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
