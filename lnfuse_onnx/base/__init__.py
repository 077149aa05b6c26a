"""What every other package may use: errors, limits, element types and walks over protobufs."""
