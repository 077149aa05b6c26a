"""Export folders: which files are models, and carrying the others along."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from ..base.errors import LnfuseError
from .load import data_files, is_model
from .loaded import LoadedFile, Stamp
from .staging import Staging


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
    models = [file for file in files if is_model(file)]
    if not models:
        raise LnfuseError(f"{folder}: this folder holds no .onnx file. Check the path")
    return models, [file for file in files if not is_model(file)]


def check_destination(source: Path, destination: Path) -> None:
    if destination.exists() and not destination.is_dir():
        raise LnfuseError(f"{destination}: it is a file, and {source} is a folder. Name a folder")
    one, other = source.resolve(), destination.resolve()
    if one != other and (one.is_relative_to(other) or other.is_relative_to(one)):
        raise LnfuseError(f"{source} and {destination} lie one inside the other. Keep them apart")


def check_overwrites(files: list[Path], source: Path, destination: Path) -> None:
    """Refuse to write through a linked folder, or over the data of a model that stays."""
    root = destination.resolve()
    targets = {root / file.relative_to(source) for file in files}
    for folder in sorted({target.parent for target in targets}):
        if folder.resolve() != folder:
            raise LnfuseError(f"{folder}: it is a link to another folder. Remove the link")
    for model in sorted(filter(is_model, root.rglob("*"))):
        if model in targets:
            continue
        for real in data_files(model).values():
            if real in targets:
                raise LnfuseError(f"{real}: it holds the data of {model}. Choose another folder")


def carry(
    files: list[Path], source: Path, destination: Path, staging: Staging
) -> dict[Path, Stamp]:
    """Stage a copy of each file, and give the stamps of the originals."""
    stamps = {}
    for file in files:
        if not file.is_file():
            raise LnfuseError(f"{file}: it is a broken link or no regular file. Remove it")
        with contextlib.closing(LoadedFile(file)) as loaded:
            staging.write(
                destination / file.relative_to(source), loaded.whole().chunks(), like=file
            )
        stamps[file] = loaded.stamp
    return stamps
