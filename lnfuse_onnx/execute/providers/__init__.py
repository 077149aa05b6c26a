"""One file for each provider. Only the worker process imports them."""
