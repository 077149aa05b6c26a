"""Export folders: which files are models, and carrying the others along."""

from __future__ import annotations

import os
from pathlib import Path

from ..errors import LnfuseError
from .staging import Staging
from .weights import Span


def contents(folder: Path) -> tuple[list[Path], list[Path]]:
    """The models and the other files under a folder. Links are followed, and .git is left out."""

    def refuse(error: OSError) -> None:
        raise LnfuseError(f"{error.filename}: {error.strerror}. Check its permissions")

    files: list[Path] = []
    for root, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        here = Path(root)
        above = (folder / parent for parent in here.relative_to(folder).parents)
        if any(here.samefile(parent) for parent in above):
            raise LnfuseError(f"{here}: it links back to a folder above it. Remove the link")
        folders[:] = sorted(name for name in folders if name != ".git")
        files += (here / name for name in sorted(names))
    models = [file for file in files if file.suffix.lower() == ".onnx"]
    if not models:
        raise LnfuseError(f"{folder}: this folder holds no .onnx file. Check the path")
    return models, [file for file in files if file.suffix.lower() != ".onnx"]


def check_destination(source: Path, destination: Path) -> None:
    if destination.exists() and not destination.is_dir():
        raise LnfuseError(f"{destination}: it is a file, and {source} is a folder. Name a folder")
    one, other = source.resolve(), destination.resolve()
    if one != other and (one.is_relative_to(other) or other.is_relative_to(one)):
        raise LnfuseError(f"{source} and {destination} lie one inside the other. Keep them apart")


def carry(files: list[Path], source: Path, destination: Path, staging: Staging) -> None:
    for file in files:
        if not file.is_file():
            raise LnfuseError(f"{file}: it is a broken link or no regular file. Remove it")
        staging.write(destination / file.relative_to(source), Span.whole(file).chunks(), like=file)
