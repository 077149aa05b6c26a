"""The errors for a node that cannot be read. The model is their cause, and never lnfuse."""

from __future__ import annotations


class Unreadable(Exception):
    """Nothing can be known of what a node computes, and the model is the cause."""


class Varies(Unreadable):
    """An attribute or an operand is not the same in every run or at every call."""


class Malformed(Unreadable):
    """A node's operands or attributes make no sense for its operator."""


class Unsupported(Unreadable):
    """The algebra has no useful polynomial for a node's output, so it counts as a parameter."""
