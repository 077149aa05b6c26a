"""The subgraph matcher. It finds structure, and knows no arithmetic."""
