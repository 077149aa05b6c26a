"""The subgraph matcher and the algebra. Neither knows any rule."""
