"""The globs that options give."""

from __future__ import annotations

from fnmatch import fnmatchcase


def matches(text: str, glob: str) -> bool:
    """`*` also matches `/`. A text that has brackets of its own still matches itself."""
    return glob == text or fnmatchcase(text, glob)
