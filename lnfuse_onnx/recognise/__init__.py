"""Find norms with the algebra, and describe each in a frozen record. Nothing here edits a graph."""
