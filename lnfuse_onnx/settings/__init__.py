"""Settings files: find them, check their keys, and give each model its options."""
