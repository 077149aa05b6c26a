"""Whether a model is right in float16, and the conversion that keeps it so."""
