"""What the original gives on each sample. Every whole model is compared with that."""
