"""The command: its flags, and what it prints."""

from .command import main

__all__ = ["main"]
