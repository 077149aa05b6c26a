"""Build replacements: what each target takes, and the nodes that fit a norm to its operator."""
