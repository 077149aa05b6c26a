"""How the algebra gives up on a node."""

from ..graph.errors import Unreadable


class Unsupported(Unreadable):
    """A node's result is no polynomial that is of use, and so counts as a parameter."""
