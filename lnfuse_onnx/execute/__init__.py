"""Run models in other software, in one child process, so that its crashes are not ours.

`session` and `worker` are the parent's side. `serve` and the providers run in the child alone.
"""
