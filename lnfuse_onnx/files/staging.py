"""Write files under temporary names, and put them in place together or not at all."""

from __future__ import annotations

import contextlib
import os
import secrets
import signal
import stat
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..errors import LnfuseError


class Staging:
    """A context in which files are written. What is not committed when it ends is removed."""

    def __init__(self) -> None:
        self._files: list[tuple[Path, Path]] = []
        self._retired: list[Path] = []
        self._folders: list[Path] = []

    def __enter__(self) -> Staging:
        return self

    def __exit__(self, *error: object) -> None:
        for temporary, _ in self._files:
            with contextlib.suppress(OSError):
                temporary.unlink()
        for folder in reversed(self._folders):
            with contextlib.suppress(OSError):
                folder.rmdir()

    def make_folder(self, folder: Path) -> None:
        for step in (*reversed(folder.parents), folder):
            if not step.is_dir():
                step.mkdir()
                self._folders.append(step)

    def write(self, path: Path, chunks: Iterable[bytes], like: Path | None = None) -> Path:
        """Stage a file, with the mode of `like` or its predecessor. Gives its path for now."""
        with _writing(path):
            check_replaceable(path)
            self.make_folder(path.parent)
            temporary = path.with_name(f".lnfuse-{secrets.token_hex(8)}.tmp")
            self._files.append((temporary, path))
            with temporary.open("xb") as file:
                file.writelines(chunks)
                file.flush()
                os.fsync(file.fileno())
            if like or (path.exists() and not path.is_symlink()):
                temporary.chmod(stat.S_IMODE((like or path).stat().st_mode))
        return temporary

    def retire(self, path: Path) -> None:
        """Remove a model first, so that it is never found beside its successor's data."""
        self._retired.append(path)

    def commit(self) -> None:
        """Rename the files into place, in the order in which they were written."""
        with _uninterrupted():
            for path in self._retired:
                with _writing(path):
                    path.unlink(missing_ok=True)
            for temporary, path in self._files:
                with _writing(path):
                    temporary.replace(path)
            self._files, self._retired, self._folders = [], [], []


def check_replaceable(path: Path) -> None:
    if path.exists() and not path.is_file():
        kind = "a folder" if path.is_dir() else "not a regular file"
        raise LnfuseError(f"cannot write {path}: it is {kind}. Name a file")


def same_entry(one: Path, other: Path) -> bool:
    """Whether writing one path would replace the other. A link and its target are two entries."""
    if os.path.lexists(one) and os.path.lexists(other):
        # Equal names aside, this catches a file system that ignores letter case.
        alike = one.name.lower() == other.name.lower() and one.parent.samefile(other.parent)
        return alike and os.path.samestat(one.lstat(), other.lstat())
    return (os.path.realpath(one.parent), one.name) == (os.path.realpath(other.parent), other.name)


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LnfuseError(
            f"cannot write {path}: {error.strerror}. Check the path, its permissions and the "
            "free space"
        ) from None


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """It is too late to stop once the renaming has begun: half of it would be worse than all."""
    numbers = (signal.SIGINT, signal.SIGTERM)
    previous = {}
    if threading.current_thread() is threading.main_thread():  # no other can be interrupted
        previous = {
            n: signal.signal(n, signal.SIG_IGN) for n in numbers if signal.getsignal(n) is not None
        }
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
