"""The globs that options give."""

from __future__ import annotations

from fnmatch import fnmatchcase


def matches(text: str, glob: str) -> bool:
    """Whether the glob fits, or is the text itself, brackets and all. `*` also matches `/`."""
    return glob == text or fnmatchcase(text, glob)
