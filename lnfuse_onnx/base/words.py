"""Phrases that messages and reports share."""

from __future__ import annotations


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_of(first: object, count: int) -> str:
    """One of `count` things, which speaks for them all."""
    return f"{first} and {count - 1:,} more" if count > 1 else str(first)
