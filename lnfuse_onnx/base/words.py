"""Phrases that messages and reports share."""

from __future__ import annotations

import difflib
from collections.abc import Collection


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_of(first: object, count: int) -> str:
    """The first of `count` things, and how many more there are."""
    return f"{first} and {count - 1:,} more" if count > 1 else str(first)


def suggestion(word: str, known: Collection[str]) -> str:
    """The remedy for an unknown word: the nearest known one, and the list of them all."""
    close = difflib.get_close_matches(word.lower(), known, n=1)
    guess = f"Did you mean '{close[0]}'? " if close else ""
    return f"{guess}Choose from {', '.join(sorted(known))}"
