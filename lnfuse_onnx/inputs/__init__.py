"""What models are run on: the user's samples, made-up inputs, and stress values for a site."""
