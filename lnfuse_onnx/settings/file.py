"""Find the settings file, and read its table. What the keys mean is not known here."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

from ..base.errors import LnfuseError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Table = dict[str, Any]
_OWN, _SHARED = "lnfuse.toml", "pyproject.toml"


def read(named: str | os.PathLike[str] | None) -> tuple[Path | None, Table]:
    """The named file, or else the nearest from the current folder upwards, and its settings."""
    for path in _candidates() if named is None else [Path(named)]:
        if (table := _table(path)) is not None:
            return path, table
    if named is not None:
        raise LnfuseError(f"{named} has no [tool.lnfuse] table. Add one, or name another file")
    return None, {}


def _candidates() -> list[Path]:
    """The files that may hold settings, the nearest first."""
    try:
        here = Path.cwd()
    except FileNotFoundError:  # the folder has been deleted, so nothing is above it
        return []
    paths = [folder / name for folder in (here, *here.parents) for name in (_OWN, _SHARED)]
    return [Path(os.path.relpath(path)) for path in paths if os.path.lexists(path)]


def _table(path: Path) -> Table | None:
    """The settings in a file, or None for a pyproject.toml that has no [tool.lnfuse]."""
    document = _document(path)
    tools = document.get("tool")
    table = tools.get("lnfuse") if isinstance(tools, dict) else None
    if table is None:
        return None if path.name == _SHARED else document
    if not isinstance(table, dict):
        raise LnfuseError(f"{path}: tool.lnfuse is no table. Write its keys under [tool.lnfuse]")
    for key in sorted(document.keys() - {"tool"}):
        if key == "overrides" or path.name != _SHARED:  # it is meant for lnfuse, and would be lost
            raise LnfuseError(
                f"{path}: '{key}' is outside [tool.lnfuse]. Move it there; an override is then "
                '[tool.lnfuse.overrides."GLOB"]'
            )
    return table


def _document(path: Path) -> Table:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise LnfuseError(
            f"{path}: {error.strerror}. Check the settings file's path and permissions"
        ) from error
    except UnicodeDecodeError as error:
        raise LnfuseError(f"{path} is not UTF-8 text, as TOML must be. Save it as UTF-8") from error
    except tomllib.TOMLDecodeError as error:
        raise LnfuseError(
            f"{path} is not valid TOML: {error}. Mend that; TOML is UTF-8 text, in which a path "
            "is written with / and a switch is true or false"
        ) from error
