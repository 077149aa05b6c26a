"""The checks: each site, the whole model, and that the result still loads."""
