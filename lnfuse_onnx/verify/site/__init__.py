"""The site check: each replacement against the original nodes, both cut out of their models."""
