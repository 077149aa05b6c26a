"""Run models in other software, in one child process, so that its crashes are not ours.

`session` and `worker` are the parent's side. `serve` and the back ends run in the child alone.
"""
