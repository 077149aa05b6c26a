"""How the reading of a node gives up. The model is the cause, and never lnfuse."""

from __future__ import annotations


class Unreadable(Exception):
    """Nothing can be known of what a node computes, and the model is the cause."""


class Varies(Unreadable):
    """An attribute or an operand is not the same in every run or at every call."""


class Malformed(Unreadable):
    """A node's operands or attributes make no sense for its operator."""


class Unsupported(Unreadable):
    """The algebra has no useful polynomial for a node's output, which so counts as a parameter."""
