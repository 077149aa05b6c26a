"""How far two sets of outputs are apart, and how far they may be."""
